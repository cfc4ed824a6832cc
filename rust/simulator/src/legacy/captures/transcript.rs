// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A captured connection from OFED's side: what reached it, what it sent, and the calls that its
//! program must have made.

use super::roce::{Content, Packet};
use crate::legacy::engine::PAGE;
use sdp_protocol::wire::{Header, Hello, HelloParams, Message};
use sdp_protocol::{Instant, Remote, Span};

/// A gap between two full messages that is the program's doing, if no credits came in it.
const WRITER_PAUSE: Span = Span::millis(20);
const PSN_MASK: u32 = 0xff_ffff;

/// Where a packet is in its capture.
#[derive(Clone, Copy)]
pub struct Position {
    pub frame: usize,
    pub time: Instant,
}

/// One of our messages.
pub struct Input {
    pub position: Position,
    psn: u32,
    pub bytes: Vec<u8>,
    /// Whether OFED's device found a buffer for it, and did not end the connection with a NAK.
    pub fits: bool,
}

/// What is compared of an operation of OFED's or of the model's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send(Header, Message),
    Read(Remote),
}

impl Operation {
    /// Leaves out the key and address of a SrcAvail, which are the device's choice.
    pub fn send(bytes: &[u8]) -> Self {
        let (header, mut message) = Message::parse(bytes).expect("a valid message");
        if let Message::SrcAvail { buffer, .. } = &mut message {
            (buffer.key, buffer.address) = (0, 0);
        }
        Self::Send(header, message)
    }
}

/// A call of OFED's program.
#[derive(Clone, Copy)]
pub enum Call {
    Write {
        len: usize,
        urgent: bool,
    },
    /// A zero-copy send, from a buffer that has `in_page` bytes in its first page.
    Advertise {
        len: usize,
        in_page: usize,
    },
    /// A receive into a buffer of this size, that comes to our SrcAvail.
    Read(usize),
    Shutdown,
}

/// One of OFED's operations.
pub struct Output {
    pub position: Position,
    pub operation: Operation,
    /// The call of which it is the first sign.
    pub call: Option<Call>,
}

pub struct Transcript {
    pub ours: HelloParams,
    pub ofed: HelloParams,
    pub inputs: Vec<Input>,
    /// The ends of our responses to OFED's Reads.
    pub read_responses: Vec<Position>,
    pub outputs: Vec<Output>,
    pub start: Instant,
    pub end: Position,
}

fn position(packet: &Packet) -> Position {
    Position { frame: packet.frame, time: packet.time }
}

impl Transcript {
    /// Returns `None` if no request was accepted.
    pub fn new(packets: &[Packet]) -> Option<Self> {
        let (reply, ack) = packets.iter().find_map(|packet| match &packet.content {
            Content::Reply(bytes) => Some((packet, HelloParams::parse_ack(bytes))),
            _ => None,
        })?;
        let hello = packets.iter().find_map(|packet| match &packet.content {
            Content::Request(bytes) => Some(Hello::parse(bytes)),
            _ => None,
        });
        let hello = hello.expect("a REQ").expect("a valid Hello").params;
        let ack = ack.expect("a valid HelloAck");
        let we_accept = ack.marker.is_some();
        assert_ne!(hello.marker.is_some(), we_accept, "exactly one side must be ours");
        let (ours, ofed) = if we_accept { (ack, hello) } else { (hello, ack) };
        let (start, end) = (reply.time, position(packets.last()?));
        let (inputs, read_responses, outputs) = Default::default();
        let mut transcript = Self { ours, ofed, inputs, read_responses, outputs, start, end };
        for packet in packets {
            transcript.add(packet, (packet.source == reply.source) == we_accept);
        }
        transcript.join_writes();
        Some(transcript)
    }

    fn add(&mut self, packet: &Packet, is_ours: bool) {
        let (position, psn) = (position(packet), packet.psn);
        match (&packet.content, is_ours) {
            (Content::Send(bytes), true) if self.inputs.last().is_none_or(|last| last.fits) => {
                self.inputs.push(Input { position, psn, bytes: bytes.clone(), fits: true });
            }
            (Content::ReadResponse, true) => self.read_responses.push(position),
            (Content::Send(bytes), false) => {
                let (operation, call) = (Operation::send(bytes), implied_call(bytes));
                self.outputs.push(Output { position, operation, call });
            }
            (&Content::Read(range), false) => {
                let call = Some(Call::Read(range.len as usize));
                self.outputs.push(Output { position, operation: Operation::Read(range), call });
            }
            (Content::FatalNak, false) => {
                let distance = |&index: &usize| psn.wrapping_sub(self.inputs[index].psn) & PSN_MASK;
                let refused =
                    (0..self.inputs.len()).min_by_key(distance).expect("a Send to refuse");
                self.inputs.truncate(refused + 1);
                self.inputs[refused].fits = false;
            }
            _ => {}
        }
    }

    /// Makes one write of full messages and the partly filled one after them. The model has then
    /// to cut the bytes into messages itself, and to wait for credits and for Nagle's timer.
    fn join_writes(&mut self) {
        let is_full = |message: Message| message.wire_len() == self.ours.buffer_size as usize;
        // The length of the write that may go on, and the time and MSeqAck of its latest message.
        let mut open: Option<(&mut usize, Instant, _)> = None;
        for Output { position, operation, call } in &mut self.outputs {
            let &mut Operation::Send(header, message) = operation else { continue };
            if call.is_none() {
                continue;
            }
            let is_ordinary = matches!(call, Some(Call::Write { urgent: false, .. }));
            let earlier = open.take().filter(|&(_, time, acknowledged)| {
                let paused = position.time.since(time) > WRITER_PAUSE;
                is_ordinary && !(paused && is_full(message) && acknowledged == header.acknowledged)
            });
            let len = match (earlier, call) {
                (Some((len, ..)), call) => {
                    (*len, *call) = (*len + message.payload(), None);
                    len
                }
                (None, Some(Call::Write { len, urgent: false })) => len,
                _ => continue,
            };
            open = is_full(message).then_some((len, position.time, header.acknowledged));
        }
    }
}

/// The other messages are the protocol's own doing: the model must send them unprompted.
fn implied_call(bytes: &[u8]) -> Option<Call> {
    match Message::parse(bytes).ok()?.1 {
        Message::Data { payload: len @ 1.., urgent } => Some(Call::Write { len, urgent }),
        Message::SrcAvail { buffer, .. } => {
            let in_page = PAGE - buffer.address as usize % PAGE;
            Some(Call::Advertise { len: buffer.len as usize, in_page })
        }
        Message::DisConn => Some(Call::Shutdown),
        _ => None,
    }
}
