//! Ping-pongs of 64-byte datagrams: our own on sockets, and perftest's on raw verbs.

use std::process::Stdio;
use std::thread;
use std::time::Instant;

use sdp_tests::fixture::datagram::{Port, Protocol};
use sdp_tests::fixture::launch::{await_listener, command, run};
use sdp_tests::fixture::{Background, Side};

use crate::fresh_port;
use crate::work::Transport;

const SIZE: usize = 64;
const ROUNDS: u32 = 5000;

/// The mean nanoseconds one way. Both ends sleep while they wait, as perftest's do.
pub fn measure(transport: Transport) -> f64 {
    let protocol = match transport {
        Transport::Verbs => return raw_verbs(),
        Transport::Sdp => Protocol::Sdp,
        _ => Protocol::Udp,
    };
    let (client, server) = (protocol.on(Side::A, false), protocol.on(Side::B, false));
    let to = server.address();
    let on_ud = || if protocol == Protocol::Sdp { client.count("ud_tx+ud_rx") } else { 0 };
    if protocol == Protocol::Sdp {
        client.warm_both_ways(&server, to);
    }
    // A timeout would cost a timer for each receive.
    [&client, &server].into_iter().for_each(|port| port.set_read_timeout(None).unwrap());
    let (echo, before) = (thread::spawn(move || echo(&server)), on_ud());
    let (start, mut message) = (Instant::now(), [0; SIZE]);
    for _ in 0..ROUNDS {
        client.send_to(&message, to).unwrap();
        assert_eq!(client.recv_from(&mut message).unwrap(), (SIZE, to));
    }
    let elapsed = start.elapsed();
    echo.join().unwrap();
    assert_eq!((on_ud() - before) * 100 >= u64::from(2 * ROUNDS) * 99, protocol == Protocol::Sdp);
    elapsed.as_nanos() as f64 / f64::from(2 * ROUNDS)
}

fn echo(server: &Port) {
    let mut message = [0; SIZE];
    for _ in 0..ROUNDS {
        let from = server.recv_from(&mut message).unwrap().1;
        server.send_to(&message, from).unwrap();
    }
}

/// Without `--events` it spins, which on one CPU measures only the scheduler.
fn raw_verbs() -> f64 {
    let port = fresh_port();
    let line = |side: Side| {
        let options = format!("-s {SIZE} -n {ROUNDS} -p {port} -d {} -x 1", side.device());
        format!("ib_send_lat -c UD --events -F {options}")
    };
    let _server = Background::spawn(command(Side::B, &line(Side::B)).stdout(Stdio::null()));
    await_listener(Side::B, port);
    let report = run(Side::A, &format!("{} {}", line(Side::A), Side::B.ipv4()));
    let mut rows = report.lines().skip_while(|row| !row.contains("t_avg"));
    let column =
        rows.next().expect(&report).split_whitespace().position(|name| name.starts_with("t_avg"));
    let micros = rows.next().expect(&report).split_whitespace().nth(column.unwrap()).unwrap();
    micros.parse::<f64>().unwrap() * 1000.0
}
