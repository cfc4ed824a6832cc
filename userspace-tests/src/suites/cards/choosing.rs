//! A device that cannot serve is passed over, and spoils no other.

use socket2::{Domain, Socket, Type};

use super::add;
use crate::abi::SDP_REASON_NO_DEVICE;
use crate::fixture::{eventually, parameter, Transport};
use crate::suites::upgrade::assert_stays;
use crate::testbed::fabric::{port_of, Fabric, Host};
use crate::testbed::flow;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    for (card, why) in [("mana", "no_kernel_queue_pairs"), ("hfi1", "exposes_kernel_memory")] {
        add(tests, &format!("refused::{card}"), (card, Transport::Auto), move |it| {
            refused(it, why)
        });
    }
    add(tests, "idle_iwarp_port", ("mlx5", Transport::Sdp), idle_iwarp_port);
    add(tests, "loopback_needs_a_carrier", ("mlx5", Transport::Sdp), loopback_needs_a_carrier);
}

fn refused(fabric: &Fabric, why: &str) {
    let pair = fabric.pair();
    flow::ping(&pair);
    assert_stays(&pair.0, SDP_REASON_NO_DEVICE);
    assert_eq!(fabric.count("connects"), 0);
    let status = fabric.near.tool("sdp status");
    let says =
        |word| status.lines().any(|it| it.contains(&fabric.near.device) && it.contains(word));
    assert!(says("refused") && says(why), "{status}");
    let check =
        fabric.near.run(|| std::process::Command::new("sdp").arg("check").output()).unwrap();
    assert!(!check.status.success() && String::from_utf8_lossy(&check.stdout).contains(why));
}

/// Another device of a host's, on a link that leads nowhere and comes before the host's own.
struct Spare<'a>(&'a Host);

impl<'a> Spare<'a> {
    fn add(host: &'a Host, kind: &str) -> Self {
        host.tool("ip link add spare index 9 up type dummy");
        host.tool("ip address add 203.0.113.1/24 dev spare");
        host.tool(&format!("rdma link add spare type {kind} netdev spare"));
        Self(host)
    }
}

impl Drop for Spare<'_> {
    fn drop(&mut self) {
        self.0.tool("rdma link delete spare");
    }
}

/// iWARP shares TCP's ports, and RoCE does not.
fn idle_iwarp_port(fabric: &Fabric) {
    let _trust = parameter("trust_soft_iwarp_peers", 1);
    let _iwarp = Spare::add(&fabric.far, "siw");
    let tcp = fabric.far.run(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
    tcp.listen(1).unwrap();
    fabric.join_on_rdma(&fabric.far.listen_on(fabric.far.address, port_of(&tcp)));
}

/// On InfiniBand, a port without a carrier finds no path even to itself.
fn loopback_needs_a_carrier(fabric: &Fabric) {
    let (host, _spare) = (&fabric.near, Spare::add(&fabric.near, "rxe"));
    let carrier = || {
        let listener = host.listen_on([127, 0, 0, 1].into(), 0);
        let pair =
            (host.connect(&listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0);
        flow::ping(&pair);
        host.proc_net("sdp_sockets")
    };
    assert!(carrier().contains(" spare "));
    eventually("the connection to end", || host.count("connections") == 0);
    host.tool("ip link set spare carrier off");
    let sockets = carrier();
    assert!(sockets.contains(&host.device) && !sockets.contains(" spare "), "{sockets}");
}
