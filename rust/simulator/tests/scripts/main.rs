// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Single exchanges between one endpoint and a peer that is moved by hand.

mod closing;
mod credits;
mod memory;
mod pipelined;
mod resizing;
mod switching;
mod timers;
mod transfer;
mod unsignalled;
mod violations;
mod zero_copy;

use sdp_protocol::wire::{Capabilities, Message};
use sdp_protocol::{SendOptions, Sending, Step};
use sdp_simulator::script::{Call, Posted, Script, Setup};
use sdp_simulator::Pages;

const UPDATE: Posted = Posted::Send(Message::UPDATE);
/// The payload of a full small buffer.
const SEGMENT: usize = 4080;
/// The length of an advertisement, of its payload when it is ours, and of the rest.
const ADVERT: u32 = 100_000;
const INLINE: usize = 224;
const REST: u32 = ADVERT - INLINE as u32;

fn with(change: impl FnOnce(&mut Setup)) -> Script {
    let mut setup = Setup::default();
    change(&mut setup);
    Script::new(setup)
}

fn ours() -> Script {
    with(|_| ())
}

/// A peer that announces all that we do, and whose buffers are large.
fn capable() -> Script {
    with(|setup| {
        setup.peer.capabilities = setup.config.capabilities();
        (setup.peer.credits, setup.peer.buffer_size) = (32, 32768);
    })
}

fn ofed() -> Script {
    with(|setup| (setup.peer.marked, setup.peer.buffer_size) = (false, 32784))
}

fn iwarp() -> Script {
    with(|setup| (setup.config.sends_are_acknowledged, setup.config.can_stage) = (false, false))
}

fn data(payload: usize) -> Message {
    Message::Data { payload, urgent: false }
}

fn begin_zcopy(script: &Script) -> Call<Sending<Pages>> {
    script
        .begin_send(ADVERT as usize, SendOptions { zcopy_above: Some(65536), ..Default::default() })
}

/// Begins a send call, whose SrcAvail reaches the peer.
fn advertise(script: &mut Script) -> Call<Sending<Pages>> {
    let mut call = begin_zcopy(script);
    assert_eq!(script.resume_send(&mut call), Step::ZeroCopy);
    assert_eq!(script.settle(), [Posted::Advertise(ADVERT, INLINE)]);
    call
}
