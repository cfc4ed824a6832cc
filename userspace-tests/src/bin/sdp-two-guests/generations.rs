//! Today's module on side A, and the first release's on side B, each as client and as server.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::process::{Command, ExitCode};
use std::thread;
use std::time::Duration;

use libc::IPPROTO_TCP;
use sdp_tests::abi::{SDP_MOVE, SDP_TRANSPORT_TCP};
use sdp_tests::fixture::{eventually, module, output, parameter, pattern, set_int_option};
use sdp_tests::fixture::{Side, Status, Transport};
use sdp_tests::harness::{self, audit, Tally};
use sdp_tests::Registry;
use socket2::Socket;

use crate::{await_cue, cue, BLOCK, SEED};

const KINDS: [Transport; 3] = [Transport::Auto, Transport::Strict, Transport::Sdp];
/// Long enough for zero copy, and short enough for a buffer.
const LENGTHS: [usize; 2] = [BLOCK, 100];

fn address(side: Side, kind: Transport) -> SocketAddr {
    side.address(false, 6100 + kind as u16)
}

/// Returns each message, until the stream ends.
fn echo(mut socket: &Socket) {
    for length in LENGTHS.into_iter().cycle() {
        let mut bytes = vec![0; length];
        if socket.read_exact(&mut bytes).and_then(|()| socket.write_all(&bytes)).is_err() {
            return;
        }
    }
}

fn round(mut socket: &Socket) {
    for length in LENGTHS {
        let mut bytes = pattern::bytes(SEED, length);
        socket.write_all(&bytes).unwrap();
        bytes.fill(0);
        socket.read_exact(&mut bytes).unwrap();
        pattern::check(SEED, 0, &bytes);
    }
}

/// Connects, and goes on until RDMA has brought a whole round.
fn dial(from: Side, to: Side, kind: Transport) -> Socket {
    let (before, socket) = (from.stats(), kind.connect(from, address(to, kind)).unwrap());
    eventually("RDMA to carry the stream", || {
        round(&socket);
        from.stats().since(&before)["rx_bytes"] > 2 * BLOCK as u64
    });
    socket
}

fn finish(mut socket: &Socket) {
    socket.shutdown(Shutdown::Write).unwrap();
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
}

fn as_server(kind: Transport) {
    let (before, listener) = (Side::A.stats(), kind.listener_at(Side::A, address(Side::A, kind)));
    cue(&format!("{kind:?}-listens"));
    echo(&listener.accept().unwrap().0);
    await_cue(&format!("{kind:?}-finished"));
    let rise = Side::A.stats().since(&before);
    assert!(rise["rx_bytes"] > BLOCK as u64 && rise["returns"] == 0);
}

/// Such a peer would take a replay for new bytes.
fn never_goes_back() {
    let _sooner = parameter("upgrade_idle_s", 1);
    let socket = dial(Side::A, Side::B, Transport::Auto);
    let error = set_int_option(&socket, IPPROTO_TCP, SDP_MOVE, SDP_TRANSPORT_TCP).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EBUSY));
    thread::sleep(Duration::from_secs(6));
    assert!(Status::of(&socket).is_upgraded());
    round(&socket);
    finish(&socket);
}

fn a_failure_resets() {
    let mut socket = dial(Side::A, Side::B, Transport::Auto);
    output(Command::new("rdma").args(["link", "delete", Side::A.device()]));
    assert_eq!(socket.read(&mut [0]).unwrap_err().raw_os_error(), Some(libc::ECONNRESET));
}

pub fn present() -> ExitCode {
    let (mut tests, mut tally) = (Registry::default(), Tally::default());
    for kind in KINDS {
        let as_client = move || finish(&dial(Side::A, Side::B, kind));
        tests.add(format!("released::{kind:?}::as_client"), as_client).exclusive();
        tests.add(format!("released::{kind:?}::as_server"), move || as_server(kind)).exclusive();
    }
    tests.add("released::never_goes_back", never_goes_back).exclusive();
    tests.add("released::a_failure_resets", a_failure_resets).exclusive();
    await_cue("listening");
    let defaults = module::defaults();
    harness::run(&tests.all(), 1, false, &mut tally);
    drop(defaults);
    cue("over");
    harness::run(&audit::checks().all(), 1, false, &mut tally);
    tally.finish()
}

pub fn released() -> ExitCode {
    output(Command::new("insmod").arg("/mnt/sdp.ko"));
    for kind in KINDS {
        let listener = kind.listener_at(Side::B, address(Side::B, kind));
        thread::spawn(move || loop {
            echo(&listener.accept().expect("accept").0);
        });
    }
    cue("listening");
    for kind in KINDS {
        await_cue(&format!("{kind:?}-listens"));
        finish(&dial(Side::B, Side::A, kind));
        cue(&format!("{kind:?}-finished"));
    }
    await_cue("over");
    ExitCode::SUCCESS
}
