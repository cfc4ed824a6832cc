//! What an administrator sees and does: the files in /proc, tracepoints and unloading.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use socket2::{Socket, Type};

use super::errno;
use super::sys::{self, query, Query};
use super::traffic::{counted, exchange, send, settle, transfer, MIB};
use crate::fixture::Side::{A, B};
use crate::fixture::Transport::Sdp;
use crate::fixture::{eventually, local_address, module, Side, Stats};
use crate::Registry;

const ESTABLISHED: &str = "1";
const LISTEN: &str = "A";

pub fn register(tests: &mut Registry) {
    for (version, ipv6) in [("ipv4", false), ("ipv6", true)] {
        tests.add(format!("native::proc_net_sdp_lists_{version}"), move || proc_net_sdp(ipv6));
    }
    tests.add("native::sdpstats_is_per_namespace", sdpstats_is_per_namespace).exclusive();
    tests.add("native::a_write_clears_sdpstats", a_write_clears_sdpstats).exclusive();
    tests.add("native::tracepoints_see_every_message", tracepoints).exclusive();
    tests.add("native::rmmod_waits_for_the_last_socket", rmmod).exclusive();
}

/// An address as `/proc/net/tcp` prints it.
fn hexadecimal(address: SocketAddr) -> String {
    let octets = match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let word = |bytes: &[u8]| format!("{:08X}", u32::from_ne_bytes(bytes.try_into().unwrap()));
    format!("{}:{:04X}", octets.chunks(4).map(word).collect::<Vec<_>>().concat(), address.port())
}

/// The fields after the index in a socket's row, if the side lists it.
fn row(side: Side, socket: &Socket) -> Option<Vec<String>> {
    let inode = fs::metadata(format!("/proc/self/fd/{}", socket.as_raw_fd())).unwrap().ino();
    let table = side.proc_net("sdp");
    assert!(table.lines().all(|line| line.len() == 149), "{table}");
    let heading: Vec<_> = table.lines().next().unwrap().split_whitespace().collect();
    assert_eq!(heading.join(" "), "sl local_address rem_address uid inode rx_queue tx_queue state");

    let mut rows = table.lines().skip(1).enumerate();
    rows.find_map(|(index, line)| {
        let rest = line.strip_prefix(&format!("{index:4}: ")).expect(line);
        assert!(rest.contains('\t'), "{line}");
        let fields: Vec<_> = rest.split_whitespace().map(String::from).collect();
        (fields[3] == inode.to_string()).then(|| [&fields[..3], &fields[4..]].concat())
    })
}

fn proc_net_sdp(ipv6: bool) {
    let listener = Sdp.listener_at(B, B.address(ipv6, 0));
    let client = Sdp.connect(A, local_address(&listener)).unwrap();
    let server = listener.accept().unwrap().0;
    send(&client, 0x2a, 0x2a);
    eventually("the bytes to arrive", || query(&server, Query::Unread).unwrap() == 0x2a);
    super::sys::await_sent(&client);

    let [near, far] = [&client, &server].map(|socket| hexadecimal(local_address(socket)));
    let nobody = format!("{}:0000", "0".repeat(if ipv6 { 32 } else { 8 }));
    assert_eq!(row(B, &listener).unwrap(), [&far, &nobody, "0", "00000000:00000000", LISTEN]);
    assert_eq!(row(B, &server).unwrap(), [&far, &near, "0", "0000002A:00000000", ESTABLISHED]);
    assert_eq!(row(A, &client).unwrap(), [&near, &far, "0", "00000000:00000000", ESTABLISHED]);
    assert_eq!((row(A, &server), row(B, &client)), (None, None));
}

fn sdpstats_is_per_namespace() {
    let [a, b] = counted(|| {
        let (client, server) = Sdp.pair();
        transfer(&client, &server, 1000, 1000);
    });
    assert_eq!((a["tx_bytes"], a["rx_bytes"], a["sdp_sendmsg() calls"]), (1000, 0, 1));
    assert_eq!((b["tx_bytes"], b["rx_bytes"], b["sdp_sendmsg() calls"]), (0, 1000, 0));
    assert_eq!((a["sdp_recvmsg() calls"], b["sdp_recvmsg() calls"]), (0, 1));

    sys::unshare_network();
    let text = fs::read_to_string("/proc/thread-self/net/sdpstats").unwrap();
    assert!(text.starts_with("SDP statistics:\n"), "{text}");
    let fresh = Stats::parse(&text);
    assert!(fresh.keys().eq(a.keys()) && fresh.values().all(|count| *count == 0), "{text}");
}

fn a_write_clears_sdpstats() {
    counted(|| {
        let (client, server) = Sdp.pair();
        exchange(&client, &server);
        A.clear_stats();
        let (a, b) = (A.stats(), B.stats());
        assert_eq!((a["tx_bytes"], a["rx_bytes"], a["connects"]), (0, 0, 0));
        assert_eq!(a["connections"], 1, "a gauge is not cleared");
        assert_eq!((b["tx_bytes"], b["rx_bytes"], b["accepts"]), (64, 64, 1));
    });
}

fn tracepoints() {
    let tracing = Path::new("/sys/kernel/tracing");
    let [a, b] = counted(|| {
        fs::write(tracing.join("trace"), "").unwrap();
        fs::write(tracing.join("events/sdp/enable"), "1").unwrap();
        let (client, server) = Sdp.pair();
        exchange(&client, &server);
        transfer(&client, &server, MIB, MIB);
    });
    fs::write(tracing.join("events/sdp/enable"), "0").unwrap();
    let trace = fs::read_to_string(tracing.join("trace")).unwrap();
    print!("{trace}");

    let events = |name| trace.matches(&format!(" {name}: ")).count() as u64;
    let messages = |prefix| -> u64 {
        let counters = a.iter().chain(b.iter()).filter(|(label, _)| label.starts_with(prefix));
        counters.map(|(_, count)| count).sum()
    };
    assert_eq!(events("sdp_send"), messages("post_send SDP_MID_"));
    assert_eq!(events("sdp_receive"), messages("recv SDP_MID_"));
    // Each end at least opens, begins to close, and closes.
    assert!(events("sdp_state") >= 6);
}

fn rmmod() {
    settle();
    let refused = || assert!(module::try_unload().unwrap_err().contains("in use"));
    let unconnected = Sdp.socket(A, true);
    refused();
    drop(unconnected);

    let (client, server) = Sdp.pair();
    refused();
    exchange(&client, &server);
    drop(client);
    refused();
    drop(server);

    module::unload();
    assert_eq!(errno(Socket::new(Sdp.domain(false), Type::STREAM, None)), libc::EAFNOSUPPORT);
    assert!(!A.run(|| Path::new("/proc/thread-self/net/sdpstats").exists()));
    module::load();
    let (client, server) = Sdp.pair();
    exchange(&client, &server);
}
