// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One endpoint, whose peer, device and clock are moved by hand.

use crate::nic::{Device, Nic, SimLink, Work};
use crate::stream::{self, Pages, Stream, UserBuffer, URGENT};
use sdp_protocol::wire::{Capabilities, Header, Message, Sequence};
use sdp_protocol::{
    Completion, Config, Endpoint, Failure, Instant, Peer, Receiving, RecvOptions, Remote,
    SendOptions, Sending, Settings, Span, Step,
};
use std::rc::Rc;

/// The most rounds of posting and completing that one event may set off without sending a byte.
const SETTLE_LIMIT: usize = 1000;
/// The same in all. A peer with tiny buffers makes many messages of what is queued.
const DRAIN_LIMIT: usize = 1_000_000;

/// An operation that the endpoint posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// Any message but SrcAvail and SinkAvail.
    Send(Message),
    /// A SrcAvail, with its length and that of its payload.
    Advertise(u32, usize),
    /// A SinkAvail, with its length and NonDiscards.
    SinkAvail(u32, u32),
    /// A message that invalidates one of the peer's keys.
    SendWithInvalidate(Message),
    WriteDirect(u32),
    WriteStaged(u32),
    Probe,
    Register,
    LocalInvalidate,
    ReadDirect(u32),
    ReadStaged(u32),
}

/// How a script begins. The default is the side that accepted one of our own peers.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub config: Config,
    pub settings: Settings,
    pub peer: Peer,
    pub device: Device,
    /// Whether the connection is the upgrade of a TCP connection.
    pub upgrade: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            config: Config {
                active: false,
                small_buffer: 4096,
                large_buffer: 32768,
                start_large: false,
                initial_posted: 8,
                max_posted: 64,
                copy_limit: 256,
                can_register: true,
                pipelines: true,
                min_advert_timeout: Span::millis(10),
                write_burst: usize::MAX,
                can_read: true,
                crossing_reads_stall: false,
                can_stage: true,
                stages_alone: false,
                sends_are_acknowledged: true,
                max_unsignalled: 0,
                probes_are_answered: true,
                sequence_base: 0,
            },
            settings: Settings::default(),
            peer: Peer {
                credits: 8,
                buffer_size: 4096,
                marked: true,
                capabilities: Capabilities::READS,
                round_trip: Span(0),
            },
            device: Device::SOUND,
            upgrade: false,
        }
    }
}

/// A call that has not returned, with its buffer.
pub struct Call<C>(pub C, pub UserBuffer);

pub struct Script {
    pub endpoint: Endpoint<SimLink>,
    pub nic: Rc<Nic>,
    pub now: Instant,
    /// The header of the peer's next message. It acknowledges all that [`Self::posted`] has shown.
    pub next: Header,
    /// The header of the endpoint's latest message that was shown.
    pub last: Header,
    /// How many entries of the send queue have been shown.
    shown: usize,
    /// The buffer of the latest SinkAvail that was.
    sink_buffer: Option<Remote>,
    outgoing: Rc<Stream>,
    incoming: Rc<Stream>,
}

impl Script {
    pub fn new(setup: Setup) -> Self {
        let Setup { config, settings, peer, device, upgrade } = setup;
        let (nic, now) = (Nic::new("script", device, Rc::default()), Instant(0));
        let endpoint = Endpoint::make(SimLink(nic.clone()), config, settings, now, |it| it);
        let mut endpoint = endpoint.expect("an endpoint");
        if upgrade {
            endpoint.expect_switch().expect("slots");
        }
        endpoint.establish(peer, now);
        let base = Sequence(config.sequence_base);
        let last = Header { sequence: base, acknowledged: base, ..Header::default() };
        let next = Header { credits: peer.credits, sequence: base.next(), ..last };
        let (outgoing, incoming) = Default::default();
        Self { endpoint, nic, now, next, last, shown: 0, sink_buffer: None, outgoing, incoming }
    }

    /// Encodes the peer's next message, with the next bytes of its stream as payload.
    pub fn encode(&mut self, message: Message) -> Vec<u8> {
        let mut bytes = vec![0; message.wire_len()];
        message.emit(&self.next, &mut bytes);
        self.next.sequence = self.next.sequence.next();
        let urgent = matches!(message, Message::Data { urgent: true, payload: 1.. });
        let (written, end) = (&self.incoming.written, bytes.len() - usize::from(urgent));
        stream::fill(written.get(), &mut bytes[message.header_len()..end]);
        written.set(written.get() + end - message.header_len());
        if urgent {
            bytes[end] = URGENT;
            self.incoming.urgent.borrow_mut().push(written.get());
        }
        bytes
    }

    pub fn receive_bytes(&mut self, bytes: &[u8]) {
        self.nic.deliver(bytes, true, None);
        self.endpoint.advance(self.now);
    }

    pub fn receive(&mut self, message: Message) {
        let bytes = self.encode(message);
        self.receive_bytes(&bytes);
    }

    /// Has the peer write its next bytes to the latest SinkAvail and report them, perhaps by Send
    /// with Invalidate.
    pub fn fill_sink_avail(&mut self, count: u32, invalidates: bool) {
        let (to, written) = (self.sink_buffer.take().expect("a SinkAvail"), &self.incoming.written);
        let position = written.replace(written.get() + count as usize);
        self.nic.land(&stream::bytes(position, count as usize), to.first(count as usize));
        let report = self.encode(Message::RdmaWrCompl(count));
        self.nic.deliver(&report, true, invalidates.then_some(to.key));
        self.endpoint.advance(self.now);
    }

    /// A SrcAvail for the peer's next bytes, whose address is their position.
    pub fn offer(&self, len: u32, payload: usize) -> Message {
        let buffer = Remote { key: 1, address: self.incoming.written.get() as u64, len };
        Message::SrcAvail { buffer, payload }
    }

    /// What has been posted since the last call. It has not completed.
    pub fn posted(&mut self) -> Vec<Posted> {
        let sends = self.nic.sends.borrow();
        let fresh = sends.iter().skip(std::mem::replace(&mut self.shown, sends.len()));
        let show = |work: &Work| match work {
            Work::Send { message, invalidates, .. } => {
                let (header, message) = Message::parse(message).expect("a well-formed message");
                assert_eq!(header.sequence, self.last.sequence.next());
                (self.last, self.next.acknowledged) = (header, header.sequence);
                match message {
                    Message::SrcAvail { buffer, payload } => Posted::Advertise(buffer.len, payload),
                    Message::SinkAvail { buffer, non_discards } => {
                        self.sink_buffer = Some(buffer);
                        Posted::SinkAvail(buffer.len, non_discards)
                    }
                    other if invalidates.is_some() => Posted::SendWithInvalidate(other),
                    other => Posted::Send(other),
                }
            }
            Work::Write { from: Ok(_), to, .. } => Posted::WriteDirect(to.len),
            Work::Write { from: Err(_), to, .. } => Posted::WriteStaged(to.len),
            Work::Register => Posted::Register,
            Work::Probe => Posted::Probe,
            Work::LocalInvalidate(_) => Posted::LocalInvalidate,
            Work::ReadToPages(_, from) => Posted::ReadDirect(from.len),
            Work::ReadToBuffer(_, from) => Posted::ReadStaged(from.len),
        };
        fresh.map(show).collect()
    }

    /// The payload of the messages that are posted and have not completed.
    pub fn payload(&self) -> Vec<u8> {
        let sends = self.nic.sends.borrow();
        let parts = sends.iter().filter_map(|work| match work {
            Work::Send { message, payload, .. } => Some(&message[message.len() - (*payload)?..]),
            _ => None,
        });
        parts.flatten().copied().collect()
    }

    /// Completes up to `count` of the operations that have been shown.
    pub fn complete(&mut self, count: usize) {
        for _ in 0..count.min(self.shown) {
            let position = match self.nic.sends.borrow()[0] {
                Work::ReadToPages(_, from) | Work::ReadToBuffer(_, from) => {
                    self.incoming.written.set(self.incoming.written.get() + from.len as usize);
                    from.address as usize
                }
                _ => 0,
            };
            self.nic.finish_work(position);
            self.shown -= 1;
        }
        self.endpoint.advance(self.now);
    }

    /// Completes everything until nothing more is posted, and returns what was.
    pub fn settle(&mut self) -> Vec<Posted> {
        let (mut all, mut idle_rounds) = (Vec::new(), 0);
        while idle_rounds < SETTLE_LIMIT && all.len() < DRAIN_LIMIT {
            let posted = self.posted();
            let has_payload =
                |it: &Posted| matches!(it, Posted::Send(Message::Data { payload: 1.., .. }));
            idle_rounds += usize::from(!posted.iter().any(has_payload));
            all.extend(posted);
            if self.shown == 0 {
                return all;
            }
            self.complete(usize::MAX);
        }
        panic!("the endpoint posts without end: {:?}", &all[all.len().saturating_sub(8)..]);
    }

    /// Fails the oldest operation, and with it the link.
    pub fn break_link(&mut self) {
        self.nic.complete(Completion::Failed(Failure::Reset), false);
        self.endpoint.advance(self.now);
    }

    /// Lets time pass, and runs each timer at its deadline.
    pub fn wait(&mut self, span: Span) {
        let end = self.now.after(span);
        while let Some(deadline) = self.endpoint.deadline().filter(|&deadline| deadline <= end) {
            self.now = self.now.max(deadline);
            for _ in 0..SETTLE_LIMIT {
                if self.endpoint.deadline().is_none_or(|deadline| deadline > self.now) {
                    break;
                }
                self.endpoint.advance(self.now);
                self.endpoint.expire();
            }
            let cleared = self.endpoint.deadline().is_none_or(|deadline| deadline > self.now);
            assert!(cleared, "a timer is due again and again");
        }
        self.now = end;
        self.endpoint.advance(end);
    }

    /// Destroys the link, as its owner does once the endpoint is finished.
    pub fn tear_down(&mut self) {
        assert!(self.endpoint.is_finished());
        let sink_buffer = self.nic.destroy();
        self.shown = 0;
        self.endpoint.link_destroyed(sink_buffer);
    }

    pub fn begin_send(&self, len: usize, options: SendOptions) -> Call<Sending<Pages>> {
        Call(Sending::new(options), UserBuffer::new(&self.outgoing, len).sending(options))
    }

    pub fn begin_recv(&self, len: usize, options: RecvOptions) -> Call<Receiving<Pages>> {
        let buffer = UserBuffer::new(&self.incoming, len).reading(options.peek, options.discard);
        Call(Receiving::new(options), buffer)
    }

    /// Takes a send call as far as it goes without waiting, pinning what it asks for.
    pub fn resume_send(&mut self, Call(call, buffer): &mut Call<Sending<Pages>>) -> Step {
        loop {
            match self.endpoint.send(call, buffer) {
                Step::Pin(len) => call.pinned(Some(buffer.pin(len))),
                step => return step,
            }
        }
    }

    /// The same for a receive call.
    pub fn resume_recv(&mut self, Call(call, buffer): &mut Call<Receiving<Pages>>) -> Step {
        loop {
            match self.endpoint.recv(call, buffer) {
                Step::Pin(len) => call.pinned(Some(buffer.pin(len))),
                step => return step,
            }
        }
    }

    /// A whole send call that does not block.
    pub fn write_with(&mut self, len: usize, options: SendOptions) -> (usize, Step) {
        let mut call = self.begin_send(len, options);
        let step = self.resume_send(&mut call);
        (self.endpoint.end_send(call.0), step)
    }

    pub fn write(&mut self, len: usize) -> (usize, Step) {
        self.write_with(len, SendOptions::default())
    }

    /// A whole receive call that does not block. The bytes are checked.
    pub fn read(&mut self, len: usize) -> (usize, Step) {
        let mut call = self.begin_recv(len, RecvOptions::default());
        let step = self.resume_recv(&mut call);
        (self.endpoint.end_recv(call.0), step)
    }
}
