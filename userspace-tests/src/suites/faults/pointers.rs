//! Bad pointers, and buffers with a hole in them.

use crate::abi::{SDP_LAST_BIND_ERR, SDP_ZCOPY_THRESH};
use crate::fixture::{int_option, local_address, Side, Transport};
use crate::harness::audit::pinned_pages;
use crate::testbed::add;
use crate::testbed::flow::{self, bytes, verify, End};
use crate::testbed::sys::wild::{self, Call};
use crate::testbed::sys::{Holed, PAGE};
use crate::Registry;
use socket2::Socket;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread;

const SIZE: usize = 256 << 10;
const KINDS: [Transport; 4] = [Transport::Tcp, Transport::Sdp, Transport::Strict, Transport::Auto];

pub fn register(tests: &mut Registry) {
    tests.add("faults::pointers::calls", || KINDS.into_iter().for_each(calls));
    tests.add("faults::pointers::options", options);
    add(tests, "faults::pointers::hole_in_a_buffer", || {
        let (pins, before) = (pinned_pages(), Side::A.stats());
        for transport in KINDS {
            for hole in [0, PAGE, SIZE / 2, SIZE - PAGE] {
                send_with_hole(transport, hole);
                receive_with_hole(transport, hole);
                assert_eq!(pinned_pages(), pins);
            }
        }
        assert!(Side::A.stats().since(&before)["post_send SDP_MID_SRCAVAIL"] > 0);
    });
}

fn outcome(call: &Call, socket: &Socket) -> Result<usize, i32> {
    call.make(socket).map_err(|error| error.raw_os_error().unwrap())
}

fn calls(transport: Transport) {
    let faults = |call: &Call, socket: &Socket| {
        assert_eq!(outcome(call, socket), Err(libc::EFAULT), "{transport:?}: {}", call.name);
    };
    for call in wild::unconnected() {
        faults(&call, &transport.socket(Side::A, false));
    }
    let listener = transport.listener(Side::B);
    for call in wild::listening() {
        let client = transport.connect(Side::A, local_address(&listener)).unwrap();
        faults(&call, &listener);
        // The connection was taken, and must not be left open.
        assert_eq!(flow::read(&client, |_| 1).bytes, 0);
    }

    let (client, server) = transport.pair();
    flow::write(&client, |sent| 100 - sent);
    for call in wild::connected() {
        faults(&call, &server);
    }
    assert_eq!(flow::read(&server, |_| 1000), End { bytes: 100, error: None });
    flow::write(&server, |sent| 100 - sent);
    assert_eq!(flow::read(&client, |_| 1000), End { bytes: 100, error: None });
}

/// A bad pointer to an option that SDP knows gives what TCP gives, and never succeeds otherwise.
fn options() {
    let (tcp, sdp) = (Transport::Tcp.pair(), Transport::Sdp.pair());
    let mut known = 0;
    for level in [libc::SOL_SOCKET, libc::SOL_IP, libc::SOL_TCP] {
        for name in 0..90 {
            let is_ours =
                level == libc::SOL_TCP && [SDP_ZCOPY_THRESH, SDP_LAST_BIND_ERR].contains(&name);
            let is_known = int_option(&sdp.0, level, name).is_ok();
            known += usize::from(is_known);
            for call in wild::option(level, name) {
                let (expected, seen) = (outcome(&call, &tcp.0), outcome(&call, &sdp.0));
                let right = match seen {
                    Err(libc::EFAULT) => true,
                    Err(_) if is_ours => name == SDP_LAST_BIND_ERR && call.name == "setsockopt",
                    Err(_) => {
                        !is_known || expected != Err(libc::EFAULT) || call.name == "setsockopt"
                    }
                    Ok(_) => expected.is_ok(),
                };
                assert!(
                    right,
                    "{} of {level}/{name}: {seen:?}, and for TCP {expected:?}",
                    call.name
                );
            }
        }
    }
    assert!(known > 40, "only {known} options are known");
    flow::ping(&sdp);
}

/// The count that send returns is what arrives, and the stream goes on after it.
fn send_with_hole(transport: Transport, hole: usize) {
    let (mut client, server) = transport.pair();
    let reader = thread::spawn(move || flow::read(&server, |_| SIZE));
    let sent = Holed::new(bytes(0, SIZE), hole).send(&client).unwrap_or_else(|error| {
        assert_eq!(error.raw_os_error(), Some(libc::EFAULT));
        0
    });
    assert!(sent <= hole, "{transport:?}: sent {sent} bytes, with a hole at {hole}");
    client.write_all(bytes(sent, SIZE)).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(reader.join().unwrap(), End { bytes: sent + SIZE, error: None });
}

/// No byte is lost to a buffer that could not take it.
fn receive_with_hole(transport: Transport, hole: usize) {
    let (client, mut server) = transport.pair();
    let writer = thread::spawn(move || flow::write(&client, |sent| SIZE.min(2 * SIZE - sent)));
    let mut buffer = Holed::new(&vec![0; SIZE], hole);
    let mut received = 0;
    while received < SIZE {
        match buffer.receive(&server) {
            Ok(count) => {
                verify(received, &buffer.before_hole()[..count]);
                received += count;
                assert!(count > 0);
            }
            Err(error) => {
                assert_eq!(error.raw_os_error(), Some(libc::EFAULT));
                break;
            }
        }
    }
    let mut rest = Vec::new();
    server.read_to_end(&mut rest).unwrap();
    verify(received, &rest);
    assert_eq!(writer.join().unwrap(), End { bytes: received + rest.len(), error: None });
}
