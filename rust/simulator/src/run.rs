// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One run: setting it up, watching it, and judging how it ended.

use crate::fabric::Fabric;
use crate::host::Host;
use crate::legacy::LegacyProgram;
use crate::nic::{Device, Nic, Tally};
use crate::program::{Plan, Program};
use crate::random::{delay, Chance};
use crate::scenario::{Mishap, Pairing, Scenario, KEEPALIVE};
use crate::scheduler::{self, now, sleep, spawn, trace};
use sdp_protocol::wire::{HelloParams, Purpose};
use sdp_protocol::{Endpoint, Failure, Instant, Path, Peer, Span};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// How long a connection rests before it must be idle.
const REST: Span = Span::seconds(15);
/// How long readers stall, which is more than a control message may wait for credits.
const READERS_AWAY: Span = Span::seconds(70);
/// How long a healthy connection may move no byte, which is less than any timer that gives up.
const STALL_LIMIT: Span = Span::seconds(20);
/// The same after a mishap, which is more than any such timer.
const RECOVERY_LIMIT: Span = Span::seconds(400);
/// How many steps may pass without a byte moving.
const CHATTER_LIMIT: usize = 20_000;

struct World {
    scenario: Scenario,
    pairing: Pairing,
    fabric: Rc<Fabric>,
    plan: Rc<Plan>,
    programs: Vec<Rc<Program>>,
    legacy: Option<Rc<LegacyProgram>>,
    established: Cell<usize>,
}

/// Plays one seed, and adds what our endpoints did to `tally`. With `traced`, prints every step.
pub fn run(seed: u64, pairing: Pairing, traced: bool, tally: &Rc<RefCell<Tally>>) {
    scheduler::reset();
    scheduler::TRACING.set(traced);
    fastrand::seed(seed);
    let scenario = Scenario::random(pairing == Pairing::Ours);
    trace!("{scenario:#?}");
    let world = World::new(scenario, pairing, tally);
    spawn(world.clone().conduct());
    world.watch();
    world.judge();
    scheduler::reset();
}

impl World {
    fn new(scenario: Scenario, pairing: Pairing, tally: &Rc<RefCell<Tally>>) -> Rc<Self> {
        let (fabric, plan) = (Rc::new(scenario.fabric.clone()), Rc::new(Plan::default()));
        let ours = pairing == Pairing::Ours;
        let second = if ours { scenario.machines[1].device } else { Device::SOUND };
        let nics = [("a", scenario.machines[0].device), ("b", second)]
            .map(|(name, device)| Nic::new(name, device, tally.clone()));
        let programs = (0..if ours { 2 } else { 1 }).map(|side| {
            let host = Host::new(scenario.machines[side], nics[side].clone());
            Program::new(host, scenario.habits[side], plan.clone(), side)
        });
        let programs: Vec<_> = programs.collect();
        let mut hello_params: Vec<_> = (programs.iter())
            .map(|program| program.host.endpoint.borrow().hello_params(Purpose::Native, [0; 16]))
            .collect();
        let legacy = (!ours).then(|| {
            let (character, nic) = ((scenario.machines[1], scenario.habits[1]), nics[1].clone());
            let (legacy, params) =
                LegacyProgram::new(pairing, character, nic, plan.clone(), &hello_params[0]);
            hello_params.push(params);
            spawn(legacy.clone().run(fabric.clone(), nics[0].clone()));
            legacy
        });
        fabric.carry(&nics[0], &nics[1], true);
        fabric.carry(&nics[1], &nics[0], ours);
        let established = Cell::new(0);
        let world =
            Rc::new(Self { scenario, pairing, fabric, plan, programs, legacy, established });
        for side in 0..world.programs.len() {
            spawn(world.clone().start(side, hello_params[1 - side], nics[1 - side].clone()));
        }
        world
    }

    /// Either side may start first, so that data can overtake the end of the handshake.
    async fn start(self: Rc<Self>, side: usize, params: HelloParams, peer: Rc<Nic>) {
        sleep(delay(self.fabric.latency)).await;
        let (program, round_trip) = (&self.programs[side], delay(self.fabric.latency));
        let host = &program.host;
        host.nic.interrupted.set(true);
        host.change("is established", |endpoint| {
            endpoint
                .establish(Peer::new(&params, self.pairing == Pairing::Ofed, round_trip), now());
            if self.fabric.iwarp && host.machine.config.active {
                endpoint.announce();
            }
        });
        self.established.set(self.established.get() + 1);
        spawn(host.clone().work(self.fabric.clone(), peer));
        spawn(program.clone().run());
    }

    /// Starts each round once the one before is read. After a mishap there is no waiting.
    async fn conduct(self: Rc<Self>) {
        let (plan, rounds) = (&self.plan, &self.scenario.rounds);
        for (index, round) in rounds.iter().enumerate() {
            let last = index + 1 == rounds.len();
            for (flow, bytes) in plan.flows.iter().zip(round.bytes) {
                flow.goal.set(flow.goal.get() + bytes);
                flow.unclaimed.set(flow.unclaimed.get() + bytes);
                flow.last.set(last);
            }
            if round.stall {
                plan.stalled.set(now().after(READERS_AWAY));
            }
            trace!("round {index}: {round:?}");
            plan.changed.ring(Span(0));
            let is_complete = || plan.flows.iter().all(|flow| flow.is_read() && flow.is_written());
            plan.until(|| last || self.plan.troubled.get() || is_complete()).await;
            if round.rest && !last {
                plan.pause(REST).await;
                let is_pinged = self.programs.iter().any(|program| program.host.pings());
                for program in self.programs.iter().filter(|_| !self.plan.troubled.get()) {
                    program.host.check_idle(self.pairing == Pairing::Ours, is_pinged);
                }
            }
        }
    }

    fn progress(&self) -> usize {
        let flows = self.plan.flows.iter();
        let streamed: usize =
            flows.map(|flow| flow.stream.written.get() + flow.stream.read.get()).sum();
        let sent = self.programs[0].host.nic.tally.borrow().bytes_out;
        streamed + (sent[Path::Placed as usize] + sent[Path::PlacedCopy as usize]) as usize
    }

    /// Runs until nothing is left to do, and fails if bytes stop moving before that.
    fn watch(&self) {
        let (mut steps, mut progress, mut moved) = (0, 0, (0, Instant(0)));
        while scheduler::step() {
            if self.established.get() == self.programs.len() {
                steps += 1;
                for &(mishap, side, _) in self.scenario.mishaps.iter().filter(|m| m.2 == steps) {
                    self.inflict(mishap, side);
                }
            }
            let limit = if self.plan.troubled.get() { RECOVERY_LIMIT } else { STALL_LIMIT };
            let stalled = now().since(moved.1.max(self.plan.excused.get())) > limit;
            assert!(!stalled, "stalled since {:?}", moved.1);
            assert!(steps - moved.0 < CHATTER_LIMIT, "chatter since {:?}", moved.1);
            if std::mem::replace(&mut progress, self.progress()) != progress {
                moved = (steps, now());
                self.plan.changed.ring(Span(0));
            }
        }
    }

    fn inflict(&self, mishap: Mishap, side: usize) {
        trace!("side {side} suffers {mishap:?}");
        self.plan.troubled.set(true);
        self.plan.changed.ring(Span(0));
        let program = match &self.legacy {
            Some(legacy) if side == 1 || mishap == Mishap::CutLink => return legacy.abort(),
            _ => &self.programs[side],
        };
        let host = &program.host;
        match mishap {
            Mishap::ShutWrite | Mishap::ShutBoth | Mishap::Kill if program.closed.get() => {}
            Mishap::ShutWrite => program.shut_write(),
            Mishap::ShutBoth => {
                program.shut_read.set(true);
                host.change("shuts its reading down", Endpoint::shut_read);
                program.shut_write();
            }
            Mishap::Kill => host.kill(),
            Mishap::Abort => host.change("aborts", Endpoint::abort),
            Mishap::RemoveDevice => {
                host.change("loses its device", |endpoint| endpoint.fail(Failure::DeviceRemoved));
            }
            Mishap::BreakPosts => {
                host.nic.device.set(Device { failed_posts: Chance(30), ..host.nic.device.get() });
            }
            Mishap::CutLink => {
                // Without keepalive a reader would rightly wait for ever.
                self.fabric.cut.set(true);
                for program in &self.programs {
                    program.host.configure(|settings| settings.keepalive = Some(KEEPALIVE));
                }
            }
        }
    }

    fn judge(&self) {
        let healthy = !self.plan.troubled.get();
        for program in &self.programs {
            let (host, name) = (&program.host, program.host.nic.name);
            assert!(program.closed.get(), "deadlock: the program of {name} never ends");
            assert!(host.destroyed.get(), "deadlock: the connection of {name} never ends");
            assert_eq!(host.nic.memory.get(), 0, "{name} keeps buffers after its end");
            let failure = host.failure();
            assert!(!matches!(failure, Some(Failure::Protocol(_))), "{name}: {failure:?}");
            assert!(!healthy || failure.is_none(), "{name} closes in good order with {failure:?}");
        }
        if let Some(legacy) = &self.legacy {
            assert!(legacy.has_ended(), "deadlock: the old peer never ends");
            assert!(!healthy || !legacy.wronged.get(), "the old peer is disconnected too early");
        }
        for (side, flow) in self.plan.flows.iter().enumerate() {
            let stream = &flow.stream;
            assert_eq!(Rc::strong_count(&stream.detached), 1, "pages outlive their connection");
            let whole = stream.end_seen.get().is_none_or(|end| end == stream.written.get());
            assert!(whole, "an end of file in the wrong place: {stream:?}");
            assert!(!healthy || flow.is_read() && flow.is_written(), "bytes are lost: {stream:?}");
            let inline = self.scenario.machines[1 - side].settings.urgent_inline;
            let left_out = stream.urgent.borrow().len();
            assert!(!healthy || !inline || left_out == 0, "inline urgent bytes are lost");
        }
    }
}
