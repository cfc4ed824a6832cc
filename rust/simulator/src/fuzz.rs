// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The bodies of the fuzz targets. `cargo test` replays the corpus through the same functions.

pub use crate::datagram::datagram;

use crate::nic::Device;
use crate::random::Chance;
use crate::scenario::memory_limit;
use crate::script::{Call, Script, Setup};
use crate::stream::{Pages, UserBuffer};
use sdp_protocol::wire::{
    Capabilities, Extent, Hello, HelloParams, Message, Mode, Sequence, HEADER_LEN,
};
use sdp_protocol::{
    Buffer, Failure, Keepalive, Placing, Reach, Receiving, RecvOptions, Remote, SendOptions,
    Sending, Span, Step,
};
use std::rc::Rc;

/// The most actions of one input.
const MAX_ACTIONS: usize = 1000;
/// The calls of each kind that may be in progress at once.
const THREADS: usize = 2;
/// Longer than all the timers that may run one after another when a closed socket's peer is mute.
const LONGEST_END: Span = Span::seconds(600);

/// Decodes bytes as each kind of message. What is accepted must encode to the same meaning.
pub fn decode(bytes: &[u8]) {
    if let Ok((header, message)) = Message::parse(bytes) {
        assert_eq!(message.wire_len(), bytes.len());
        let mut again = vec![0; bytes.len()];
        message.emit(&header, &mut again);
        assert_eq!(Message::parse(&again), Ok((header, message)));
        // Only flags and padding may be ignored.
        let end = if matches!(message, Message::PathProbe(_)) {
            HEADER_LEN
        } else {
            message.header_len()
        };
        assert_eq!(again[2..end], bytes[2..end]);
    }
    if let Ok(hello) = Hello::parse(bytes) {
        assert_eq!(Hello::parse(&hello.emit()), Ok(hello));
    }
    if let Ok(params) = HelloParams::parse_ack(bytes) {
        assert_eq!(HelloParams::parse_ack(&params.emit_ack()), Ok(params));
    }
}

/// Takes bytes as a list of what a hostile peer, the device, the clock and a program do.
///
/// Whatever that is, the endpoint must not panic, overrun a queue or its memory, send a malformed
/// message, keep a call's pages or outlive its socket for long.
pub fn endpoint(bytes: &[u8]) {
    fastrand::seed(0);
    let mut input = Input(bytes);
    let setup = input.setup();
    let (sends, recvs) = Default::default();
    let mut player = Player { script: Script::new(setup), setup, input, sends, recvs };
    for _ in 0..MAX_ACTIONS {
        if player.input.0.is_empty() {
            break;
        }
        player.act();
        player.check();
    }
    player.end();
}

/// What is left of the input. Past its end it reads as zeros.
struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        let (&first, rest) = self.0.split_first().unwrap_or((&0, &[]));
        self.0 = rest;
        first
    }

    fn flags(&mut self) -> [bool; 8] {
        let byte = self.byte();
        std::array::from_fn(|bit| byte & (1 << bit) != 0)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// A number below 2^19, in floating point.
    fn size(&mut self) -> usize {
        let byte = usize::from(self.byte());
        (byte & 0xf) << (byte >> 4)
    }

    fn word(&mut self) -> u32 {
        let size = self.size() as u32;
        self.pick(&[size, size, size + 1, 1 << 31, u32::MAX - size])
    }

    fn remote(&mut self) -> Remote {
        Remote { key: 1, address: self.word().into(), len: self.word() }
    }

    fn setup(&mut self) -> Setup {
        let Setup { mut config, mut settings, mut peer, mut device, .. } = Setup::default();
        let [active, start_large, fixed, iwarp, unmarked, unread, wraps, tiny] = self.flags();
        (config.active, config.start_large, config.can_register) = (active, start_large, !fixed);
        (config.can_stage, config.sends_are_acknowledged) = (!iwarp, !iwarp);
        config.crossing_reads_stall = iwarp;
        config.sequence_base = if wraps { u32::MAX - 3 } else { 0 };
        if tiny {
            (config.small_buffer, config.large_buffer, config.copy_limit) = (64, 512, 64);
        }
        peer.marked = !unmarked;
        peer.capabilities = if unmarked { Capabilities::READS } else { config.capabilities() }
            .with(Capabilities::READS, !unread);
        peer.credits = self.pick(&[8, 3, 4, 64, u16::MAX]);
        peer.buffer_size = self.pick(&[config.small_buffer, 37, 32784, u32::MAX as usize]);
        settings.send_buffer = self.pick(&[32, 1, 4]) * config.large_buffer;
        settings.receive_buffer = self.pick(&[32, 1, 8]) * config.large_buffer;
        let upgrade;
        (device.send_depth, upgrade) =
            self.pick(&[(64, false), (1, false), (4, false), (64, true), (1, true), (4, false)]);
        Setup { config, settings, peer, device, upgrade }
    }
}

struct Player<'a> {
    script: Script,
    setup: Setup,
    input: Input<'a>,
    sends: [Option<Call<Sending<Pages>>>; THREADS],
    recvs: [Option<Call<Receiving<Pages>>>; THREADS],
}

impl Player<'_> {
    fn act(&mut self) {
        let (script, input) = (&mut self.script, &mut self.input);
        match input.byte() % 16 {
            0..=4 => self.speak(),
            5 => drop(script.posted()),
            6 => script.complete(input.byte().into()),
            7 => drop(script.settle()),
            8 => script.wait(Span::millis(input.size() as u64)),
            9 | 10 => self.send(),
            11 | 12 => self.recv(),
            13 => self.configure(),
            14 => {
                let [allocations, registrations, posts, shortages, remaps, ..] = input.flags();
                let chance = |fails| Chance(if fails { 60 } else { 0 });
                script.nic.device.set(Device {
                    failed_allocations: chance(allocations),
                    failed_registrations: chance(registrations),
                    failed_posts: chance(posts),
                    shortages: chance(shortages),
                    remaps: chance(remaps),
                    ..self.setup.device
                });
            }
            _ => match input.byte() % 18 {
                14 => self.map(),
                15 => script.endpoint.unmap(None),
                16 | 17 => self.place(),
                0 => script.endpoint.shut_read(),
                1 | 2 => script.endpoint.shut_write(),
                3 => script.endpoint.abort(),
                4 => script.endpoint.peer_disconnected(),
                5 => script.break_link(),
                6 => script.endpoint.fail(Failure::DeviceRemoved),
                7 => script.endpoint.want_all_queued(),
                8 => script.endpoint.announce(),
                9 => script.endpoint.push(),
                12 => script.endpoint.switch(input.word().into()),
                13 => script.endpoint.check_link(),
                peek => _ = script.endpoint.recv_urgent(peek == 10),
            },
        }
    }

    /// Delivers a message that is in order unless the input says otherwise.
    fn speak(&mut self) {
        let (script, input) = (&mut self.script, &mut self.input);
        let Some(room) = script.nic.receives.borrow().front().map(|buffer| buffer.len()) else {
            return;
        };
        let [urgent, pending, grants, lags, damaged, pipes, invalidates, _] = input.flags();
        let payload = input.size().min(room - 32);
        let message = match input.byte() % 24 {
            14 | 15 => Message::ModeChange {
                mode: input.pick(&[Mode::Pipelined, Mode::Combined, Mode::Buffered]),
                from_sink: urgent,
            },
            16 | 17 => Message::SinkAvail { buffer: input.remote(), non_discards: input.word() },
            18 => Message::RdmaWrCompl(input.word()),
            19 => {
                input.pick(&[Message::SinkAvailCancel, Message::SinkCancelAck, Message::UnmapAck])
            }
            20 | 21 => Message::Map(Extent {
                offset: input.word().into(),
                buffer: input.remote(),
                continues: urgent,
            }),
            22 => Message::Unmap { offset: input.word().into(), len: input.word().into() },
            0..=2 => Message::Data { payload, urgent },
            3 | 4 => script.offer(input.word(), payload),
            5 => Message::RdmaRdCompl(input.word()),
            6 => Message::ChRcvBuf(input.word()),
            7 => Message::ChRcvBufAck(input.word()),
            8 => Message::SendSm,
            9 => Message::SrcAvailCancel,
            10 => Message::DisConn,
            12 => Message::Switch(input.word().into()),
            13 => Message::PathProbe(payload),
            _ if urgent => Message::Ping,
            _ => Message::AbortConn,
        };
        (script.next.urgent_pending, script.next.requests_pipeline) = (pending, pipes);
        if grants {
            script.next.credits = input.word() as u16;
        }
        if lags {
            script.next.acknowledged = Sequence::previous(script.next.acknowledged);
        }
        let mut bytes = script.encode(message);
        if damaged {
            let place = usize::from(input.byte()) % message.header_len();
            bytes[place] = input.byte();
            bytes.truncate(bytes.len().saturating_sub(input.size()));
        }
        // The device refuses a key that is not live.
        let key = invalidates.then(|| u32::from(input.byte() % 8));
        script.nic.deliver(
            &bytes,
            true,
            key.filter(|&key| script.nic.regions.borrow().is_live(key)),
        );
        script.endpoint.advance(script.now);
    }

    /// Begins or continues a send call. A thread may be unlocked at any step.
    fn send(&mut self) {
        let [second, is_zcopy, more, urgent, interrupted, unpinnable, returns, detach] =
            self.input.flags();
        let options = SendOptions {
            zcopy_above: is_zcopy.then_some(0),
            detach,
            notified: detach && second,
            more,
            urgent,
        };
        let slot = &mut self.sends[usize::from(second)];
        let Call(mut call, mut buffer) =
            slot.take().unwrap_or_else(|| self.script.begin_send(self.input.size(), options));
        if interrupted {
            call.interrupt();
        }
        let step = self.script.endpoint.send(&mut call, &mut buffer);
        if let Step::Pin(len) = step {
            call.pinned((!unpinnable).then(|| buffer.pin(len)));
        }
        if is_last(step, returns) {
            self.script.endpoint.end_send(call);
            assert!(!buffer.is_pinned(), "a send returns with pages pinned");
        } else {
            *slot = Some(Call(call, buffer));
        }
    }

    /// The same for a receive call. What a hostile peer's bytes should be is not known.
    fn recv(&mut self) {
        let [second, blocking, peeks, discard, interrupted, unpinnable, returns, advertises] =
            self.input.flags();
        let slot = &mut self.recvs[usize::from(second)];
        let Call(mut call, buffer) = slot.take().unwrap_or_else(|| {
            let options = RecvOptions {
                blocking,
                sink_avail_above: advertises.then_some(0),
                peek: peeks.then(|| self.input.size()),
                discard,
            };
            self.script.begin_recv(self.input.size(), options)
        });
        let mut buffer = buffer.unchecked();
        if interrupted {
            call.interrupt();
        }
        let step = self.script.endpoint.recv(&mut call, &mut buffer);
        if let Step::Pin(len) = step {
            call.pinned((!unpinnable).then(|| buffer.pin(len)));
        }
        if is_last(step, returns) {
            self.script.endpoint.end_recv(call);
            assert!(!buffer.is_pinned(), "a receive returns with pages pinned");
        } else {
            *slot = Some(Call(call, buffer));
        }
    }

    fn map(&mut self) {
        let (endpoint, input) = (&mut self.script.endpoint, &mut self.input);
        let buffer = Buffer { owner: 0, address: input.size() as u64, len: input.size() as u64 };
        let reach = input.pick(&[Reach::Anywhere, Reach::Local, Reach::At(buffer.address)]);
        if let Some((id, _)) = endpoint.map(buffer, reach).ok().filter(|_| !endpoint.is_congested())
        {
            _ = endpoint.extend_mapping(id, Pages::mapped(0, buffer.len as usize));
        }
    }

    /// A whole write to the peer's mapping that does not block.
    fn place(&mut self) {
        let (offset, len) = (self.input.word().into(), self.input.size());
        let mut call = Placing::new(Buffer { owner: 0, address: 0, len: len as u64 }, offset, None);
        let outcome =
            self.script.endpoint.place(&mut call, &mut UserBuffer::new(&Rc::default(), len));
        assert!(outcome != Ok(Step::ZeroCopy) && self.script.endpoint.end_place(call) <= len);
    }

    fn configure(&mut self) {
        let [cork, urgent_inline, keepalive, timeout, small_send, small_receive, low, unsent] =
            self.input.flags();
        let (mut settings, size) = (self.setup.settings, self.input.size());
        (settings.cork, settings.urgent_inline) = (cork, urgent_inline);
        let idle = Span::seconds(size as u64 % 8 + 1);
        settings.keepalive = keepalive.then_some(Keepalive { idle, timeout: Span::seconds(3) });
        settings.user_timeout = timeout.then_some(Span::millis(size as u64 % 100_000 + 1));
        for (chosen, setting) in [
            (small_send, &mut settings.send_buffer),
            (small_receive, &mut settings.receive_buffer),
            (unsent, &mut settings.unsent_limit),
        ] {
            *setting = if chosen { size.min(*setting) } else { *setting };
        }
        settings.low_water = if low { size } else { 1 };
        self.script.endpoint.configure(settings);
    }

    fn check(&mut self) {
        let Setup { config, settings, device, .. } = &self.setup;
        let Script { endpoint, nic, .. } = &mut self.script;
        assert!(nic.receives.borrow().len() <= config.max_posted.into());
        // A peer that takes tiny messages can leave each slot of the send queue nearly empty.
        let slack = sdp_protocol::QUEUE_SLOTS * config.small_buffer;
        assert!(nic.memory.get() <= memory_limit(config, settings, device) + slack);
        assert!(endpoint.unread() <= endpoint.queued());
        assert!(endpoint.queued() as u64 <= endpoint.totals().bytes_in);
        let _ = (endpoint.take_news(), endpoint.readiness(), endpoint.wake(), endpoint.windows());
        if endpoint.is_finished() {
            self.script.tear_down();
        }
    }

    /// Kills the program while the peer and the device fall silent.
    fn end(mut self) {
        // With this input, `send` and `recv` interrupt the first thread and then the second.
        const KILL: &[u8] = &[0x50, 0x51];
        for is_last_chance in [false, true] {
            for thread in 0..THREADS {
                if self.sends[thread].is_some() {
                    self.input = Input(&KILL[thread..]);
                    self.send();
                }
                if self.recvs[thread].is_some() {
                    self.input = Input(&KILL[thread..]);
                    self.recv();
                }
            }
            let is_waiting =
                self.sends.iter().any(Option::is_some) || self.recvs.iter().any(Option::is_some);
            assert!(!(is_waiting && is_last_chance), "a killed call never returns");
            self.script.wait(if is_waiting { LONGEST_END } else { Span(0) });
            self.check();
        }
        self.script.endpoint.close();
        self.script.wait(LONGEST_END);
        self.script.tear_down();
        assert_eq!(self.script.nic.memory.get(), 0);
    }
}

fn is_last(step: Step, returns: bool) -> bool {
    matches!(step, Step::Done | Step::Closed) || returns && step != Step::ZeroCopy
}
