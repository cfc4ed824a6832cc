// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Everything that a seed decides before its run begins.

use crate::fabric::Fabric;
use crate::nic::Device;
use crate::random::{one_in, pick, up_to, Chance};
use sdp_protocol::wire::HEADER_LEN;
use sdp_protocol::{Config, Keepalive, Settings, Span, COPY_MAX};
use std::cell::Cell;

/// Whom our endpoint talks to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Another of ours.
    Ours,
    /// A model of OFED, which may be sent SrcAvail.
    Ofed,
    /// A model of FreeBSD.
    FreeBsd,
}

/// A host: its device, its kernel and its socket.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub config: Config,
    pub settings: Settings,
    pub device: Device,
    /// The longest from a wake-up until its thread runs.
    pub latency: Span,
    pub signals: Chance,
    pub page_faults: Chance,
    pub slow_pages: Chance,
    pub failed_pins: Chance,
    pub spurious_wakes: Chance,
}

/// How a thread waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    Blocking,
    /// It polls, and then makes a call that could block.
    PollThenBlock,
    LevelTriggered,
    EdgeTriggered,
}

/// How a program ends a connection when nothing goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It shuts down after its last write, and closes at the end of file.
    Shutdown,
    /// It closes once it has written and read all that it expects to.
    Close,
    /// It does the same, but shuts down after its last write.
    ShutdownThenClose,
    /// It closes at the end of file.
    Follow,
}

/// The threads of one direction of a socket.
#[derive(Clone, Copy, Debug)]
pub struct Threads {
    pub count: usize,
    pub style: Style,
    /// The largest buffer of a call.
    pub largest: usize,
    pub pauses: Chance,
    pub longest_pause: Span,
}

#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub writers: Threads,
    pub readers: Threads,
    pub zcopy_above: Option<usize>,
    /// How often a send leaves its pages with the connection.
    pub detaches: Chance,
    pub sink_avail_above: Option<usize>,
    /// How often something of direct placement comes before a write.
    pub placements: Chance,
    pub urgent: Chance,
    pub more: Chance,
    pub corks: Chance,
    pub peeks: Chance,
    pub discards: Chance,
    pub waits_for_all: Chance,
    pub low_water: usize,
    pub ending: Ending,
}

/// What one side does to the connection at an arbitrary moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    ShutWrite,
    ShutBoth,
    /// The program is killed, which closes its socket.
    Kill,
    Abort,
    RemoveDevice,
    BreakPosts,
    CutLink,
}

/// Traffic that must all be read before the next round begins.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    /// What each side writes.
    pub bytes: [usize; 2],
    /// Whether both sides' readers stay away for long, while the writers fill every buffer.
    pub stall: bool,
    /// Whether the connection then rests until it counts as idle.
    pub rest: bool,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub fabric: Fabric,
    pub machines: [Machine; 2],
    pub habits: [Habits; 2],
    pub rounds: Vec<Round>,
    /// Each with its side, and the step of the run at which it happens.
    pub mishaps: Vec<(Mishap, usize, usize)>,
}

impl Scenario {
    /// `ours` says whether both sides are, which lets them start near the wrap of MSeq.
    pub fn random(ours: bool) -> Self {
        let fabric = Fabric {
            latency: Span(pick(&[0, 10, 100, 2_000, 30_000])),
            iwarp: ours && one_in(4),
            retries_forever: one_in(3),
            cut: Cell::new(false),
            swallows: Cell::new(false),
        };
        let base = if ours && one_in(2) { u32::MAX - up_to(200) as u32 } else { 0 };
        let sizes = buffer_sizes();
        let active = fastrand::usize(..2);
        let mut machines = [0, 1].map(|side| {
            let (small_buffer, large_buffer) = if one_in(8) { buffer_sizes() } else { sizes };
            let initial_posted = pick(&[4, 4, 5, 8, 8, 16]);
            Machine::random(Config {
                active: side == active,
                small_buffer,
                large_buffer,
                start_large: !ours && !one_in(4),
                initial_posted,
                max_posted: pick(&[4, 8, 16, 64, 64]).max(initial_posted),
                copy_limit: pick(&[64, 100, COPY_MAX]),
                can_register: !one_in(10),
                pipelines: !one_in(8),
                min_advert_timeout: Span::millis(pick(&[10, 10, 1000])),
                write_burst: pick(&[large_buffer, 8 * large_buffer, usize::MAX]),
                can_read: initial_posted != 5 || !ours,
                crossing_reads_stall: fabric.iwarp,
                can_stage: !fabric.iwarp || one_in(4),
                stages_alone: initial_posted == 8,
                sends_are_acknowledged: !fabric.iwarp,
                max_unsignalled: 15,
                probes_are_answered: !fabric.iwarp || initial_posted == 4,
                sequence_base: base,
            })
        });
        let smallest = machines.map(|machine| machine.config.small_buffer).into_iter().min();
        let volume = (smallest.expect("two sizes") * pick(&[4, 60, 500])).min(1 << 20);
        let mut habits = [0, 1].map(|_| Habits::random(volume));
        if ours && one_in(8) {
            machines.iter_mut().zip(&mut habits).for_each(favour_zero_copy);
        }
        if habits[0].ending == Ending::Follow && habits[1].ending == Ending::Follow {
            habits[0].ending = Ending::Close;
        }
        let rounds = (0..up_to(6)).map(|_| Round::random(volume)).collect();
        let mishaps = (0..pick(&[0, 0, 0, 1, 1, 2])).map(|_| {
            use Mishap::*;
            let mishap =
                pick(&[ShutWrite, ShutBoth, Kill, Abort, RemoveDevice, BreakPosts, CutLink]);
            (mishap, fastrand::usize(..2), 10 + up_to(3000))
        });
        Self { fabric, machines, habits, rounds, mishaps: mishaps.collect() }
    }
}

/// Pipelined mode and mapped sources need so much to go right that their races are otherwise rare.
fn favour_zero_copy((machine, habits): (&mut Machine, &mut Habits)) {
    (machine.config.can_register, machine.config.pipelines) = (true, true);
    let device = &mut machine.device;
    (device.failed_allocations, device.failed_registrations) = (Chance::NEVER, Chance::NEVER);
    (device.remaps, machine.failed_pins, machine.signals) = (Chance(5), Chance::NEVER, Chance(20));
    (habits.zcopy_above, habits.sink_avail_above) = (Some(0), Some(0));
    (habits.placements, habits.urgent, habits.low_water) = (Chance(40), Chance::NEVER, 1);
}

fn buffer_sizes() -> (usize, usize) {
    pick(&[(64, 65), (64, 256), (100, 1000), (512, 4096), (4096, 32768), (4096, 32768)])
}

/// Keepalive that is quick enough to run beside traffic, and slow enough for any fabric here.
pub const KEEPALIVE: Keepalive = Keepalive { idle: Span::seconds(1), timeout: Span::seconds(9) };

impl Machine {
    fn random(config: Config) -> Self {
        let buffer = || pick(&[1, 3, 8, 8, 32, 32, 200]) * config.large_buffer;
        let failed_allocations = if one_in(2) { Chance::sometimes(50) } else { Chance::NEVER };
        let mut machine = Self {
            config,
            settings: Settings {
                send_buffer: if one_in(8) { config.small_buffer / 2 } else { buffer() },
                receive_buffer: if one_in(8) { config.small_buffer } else { buffer() },
                unsent_limit: if one_in(6) { up_to(buffer()) } else { usize::MAX },
                urgent_inline: one_in(3),
                keepalive: one_in(8).then_some(KEEPALIVE),
                ..Settings::default()
            },
            device: Device {
                send_depth: pick(&[1, 2, 5, 16, 64, 300]),
                max_registration: pick(&[config.large_buffer * 3, 2 << 20, 2 << 20]),
                failed_allocations,
                failed_registrations: Chance::sometimes(30),
                failed_posts: Chance::NEVER,
                shortages: if one_in(2) { Chance::sometimes(90) } else { Chance::NEVER },
                // Without memory to queue the bytes in, that would end the connection.
                remaps: if failed_allocations == Chance::NEVER {
                    Chance::sometimes(50)
                } else {
                    Chance::NEVER
                },
                lingers: false,
            },
            latency: Span(pick(&[0, 10, 100, 5_000])),
            signals: Chance::sometimes(50),
            page_faults: Chance::sometimes(30),
            slow_pages: Chance::sometimes(50),
            failed_pins: Chance::sometimes(30),
            spurious_wakes: Chance(pick(&[0, 50])),
        };
        let most = machine.device.send_depth / 2;
        machine.config.max_unsignalled = most.min(config.max_unsignalled.into()) as u8;
        machine
    }
}

/// The most memory that a connection's buffers may take. Each socket buffer counts twice, since
/// spares of one size stay while the other is in use, and has a floor of a few messages. Headers
/// come on top, and a Send in flight holds a whole buffer.
pub fn memory_limit(config: &Config, settings: &Settings, device: &Device) -> usize {
    let buffers = 16 + device.send_depth;
    let unsent = settings.send_buffer * config.small_buffer / (config.small_buffer - HEADER_LEN);
    2 * (settings.receive_buffer + unsent) + buffers * config.large_buffer
}

impl Round {
    fn random(volume: usize) -> Self {
        let stall = one_in(8);
        let bytes = [0, 1].map(|_| match stall {
            true => volume,
            false if one_in(4) => 0,
            false => up_to(volume).max(up_to(volume)),
        });
        Self { bytes, stall, rest: one_in(3) }
    }
}

impl Ending {
    /// Whether the program stops reading without waiting for the end of file.
    pub fn counts(self) -> bool {
        matches!(self, Self::Close | Self::ShutdownThenClose)
    }
}

impl Threads {
    fn random(volume: usize) -> Self {
        use Style::*;
        Self {
            count: pick(&[1, 1, 2, 3]),
            style: pick(&[
                Blocking,
                Blocking,
                Blocking,
                PollThenBlock,
                LevelTriggered,
                EdgeTriggered,
            ]),
            largest: pick(&[volume / 50 + 8, volume, volume, 1 << 20]),
            pauses: Chance(pick(&[0, 5, 50])),
            longest_pause: Span(pick(&[100, 50_000, 8_000_000])),
        }
    }
}

impl Habits {
    fn random(volume: usize) -> Self {
        Self {
            writers: Threads::random(volume),
            readers: Threads::random(volume),
            zcopy_above: pick(&[None, Some(0), Some(volume / 100), Some(volume / 16)]),
            detaches: Chance(pick(&[0, 0, 30, 100])),
            sink_avail_above: pick(&[None, Some(0), Some(0), Some(volume / 100)]),
            placements: Chance::sometimes(40),
            urgent: Chance::sometimes(40),
            more: Chance::sometimes(60),
            corks: Chance::sometimes(20),
            peeks: Chance::sometimes(30),
            discards: Chance::sometimes(20),
            waits_for_all: Chance::sometimes(100),
            low_water: if one_in(4) { up_to(volume) } else { 1 },
            ending: pick(&[
                Ending::Shutdown,
                Ending::Close,
                Ending::ShutdownThenClose,
                Ending::Follow,
            ]),
        }
    }
}
