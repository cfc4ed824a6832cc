//! The module's reasons for leaving a connection on TCP, in words.

use std::ffi::c_int;

use sdp_abi::*;

/// The word that `sdp sockets` shows for a reason, what it means, and its cure.
pub fn explain(reason: c_int) -> (&'static str, &'static str, &'static str) {
    match reason {
        SDP_REASON_DISABLED => (
            "disabled",
            "upgrades are turned off",
            "write 1 to /sys/module/sdp/parameters/upgrade on both hosts",
        ),
        SDP_REASON_NO_DEVICE => (
            "no_device",
            "no RDMA device is behind the route",
            "route the peer through an interface that `rdma link` lists",
        ),
        SDP_REASON_UNRESOLVED => (
            "unresolved",
            "the peer's RDMA address or path could not be found",
            "check that the peer is on this fabric and, on InfiniBand, that a subnet manager runs",
        ),
        SDP_REASON_PEER_SILENT => (
            "peer_silent",
            "the peer answers TCP, but not RDMA",
            "run `sdp check` on the peer; for RoCE, let UDP port 4791 through every firewall",
        ),
        SDP_REASON_PEER_WITHOUT_SDP => (
            "peer_without_sdp",
            "the peer has RDMA, but nothing there takes upgrades",
            "on the peer, run `sdp enable`, or start the server with `sdp run`",
        ),
        SDP_REASON_PEER_REFUSED => (
            "peer_refused",
            "the peer's module would not take this connection",
            "see that `sdp status` on the peer covers that server, and reach it without NAT or a proxy",
        ),
        SDP_REASON_PEER_REMEMBERED => (
            "peer_remembered",
            "the peer failed a short while ago",
            "try again after the seconds in /sys/module/sdp/parameters/upgrade_memory_s",
        ),
        SDP_REASON_NO_RESOURCES => (
            "no_resources",
            "a host is out of queue pairs or memory",
            "close connections, or raise the cgroup's memory limit or /sys/module/sdp/parameters/max_connections",
        ),
        SDP_REASON_SECURED => (
            "secured",
            "the connection is under IPsec, TCP authentication or a filter, which RDMA would bypass",
            "exempt this peer from that protection, or leave it on TCP",
        ),
        SDP_REASON_DIVERTED => (
            "diverted",
            "its packets take a tunnel, NAT or another route, which RDMA would bypass",
            "route this peer by the RDMA interface in both directions, or leave it on TCP",
        ),
        SDP_REASON_CLOSING => (
            "closing",
            "the server closed the connection before it could move",
            "check that the server admits this host",
        ),
        SDP_REASON_PROBE_FAILED => (
            "probe_failed",
            "small RDMA packets pass, but full-size ones do not",
            "give both hosts, and every switch between them, the same MTU",
        ),
        SDP_REASON_LINK_FAILED | SDP_REASON_LINK_STALLED | SDP_REASON_PEER_LEFT => (
            "link_failed",
            "RDMA failed after the connection had moved, so it went back to TCP",
            "look at `rdma link` and the kernel's log on both hosts",
        ),
        SDP_REASON_DRAINED => (
            "drained",
            "the RDMA device at one end is out of service",
            "run `sdp resume` on the host whose `sdp status` says so",
        ),
        SDP_REASON_DEVICE_FAILED => (
            "device_failed",
            "this host's RDMA device refuses to make a connection",
            "look at the kernel's log, and reload the device's driver",
        ),
        _ => (
            "unfinished",
            "the upgrade did not finish",
            "run `sdp check` on the peer, and look at `sdp stats` on both hosts",
        ),
    }
}
