// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A connection whose owner has no memory to spare.

use crate::*;
use sdp_protocol::Span;
use sdp_simulator::{Chance, Device};
use Message::{ChRcvBuf, ChRcvBufAck};

fn short() -> Script {
    with(|setup| setup.device.shortages = Chance(100))
}

#[test]
fn a_write_queues_little_until_there_is_memory_again() {
    let mut script = short();
    let (taken, step) = script.write(1 << 20);
    assert!((1..=32 << 10).contains(&taken) && step == Step::Blocked, "{taken} bytes, {step:?}");
    assert!(!script.endpoint.readiness().writable);

    script.nic.device.set(Device::SOUND);
    script.wait(Span::seconds(1));
    assert_eq!(script.write(256 << 10), (256 << 10, Step::Done));
}

#[test]
fn large_buffers_are_refused() {
    let mut script = short();
    script.receive(ChRcvBuf(32768));
    assert_eq!(script.settle(), [Posted::Send(ChRcvBufAck(4096))]);
}

#[test]
fn large_buffers_count_from_when_they_are_promised() {
    let mut script = ours();
    script.receive(ChRcvBuf(32768));
    assert!(script.nic.memory.get() < 100 << 10);
    assert_eq!(script.nic.held.get(), 8 * 32768);
}

#[test]
fn the_link_is_told_of_what_is_freed() {
    let mut script = ours();
    for _ in 0..20 {
        script.receive(data(SEGMENT));
        script.settle();
    }
    assert_eq!(script.nic.held.get(), script.nic.memory.get());
    script.read(1 << 20);
    script.settle();
    script.wait(Span::seconds(3));
    assert_eq!((script.nic.held.get(), script.nic.memory.get()), (8 * 4096, 8 * 4096));
}
