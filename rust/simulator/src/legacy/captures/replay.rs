// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Drives the model's engine through a transcript, one step at a time.
//!
//! The steps are what a capture does not show: when OFED saw each of our packets, and when its
//! program ran. No step chooses what is sent. The engine sends all that its rules make due, and
//! each operation must be the next that OFED performed, at about the same time.

use super::transcript::{Call, Operation, Position, Transcript};
use crate::legacy::engine::{Connection, Engine, Flavour, SRC_AVAIL_TIMEOUT};
use crate::nic::{Device, Nic, SimLink, Work};
use crate::scheduler::{self, earlier, now};
use crate::stream::{Pages, URGENT};
use sdp_protocol::wire::HEADER_LEN;
use sdp_protocol::{Instant, Span};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

/// How long a packet may wait for the engine, and how far the engine's times may be from OFED's.
/// The captures are of emulated machines.
const SLACK: Span = Span::millis(25);
/// Linux's default `SO_RCVBUF`, which OFED's programs kept.
const RECEIVE_BUFFER: usize = 212_992;
/// The payload of OFED's largest buffer. It reposts after each buffer that a receive copies.
const LARGE_BUFFER: usize = 32_768;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Our next message completes a receive.
    Deliver,
    /// OFED's Read completes. That is on another completion queue, so messages may overtake it.
    CompleteRead,
    /// The program makes the call that OFED's next operation implies.
    Call,
    /// The program takes bytes that have arrived.
    Receive,
    Advance,
    PollForCredits,
    /// The engine does what is due, and then time passes.
    Wait,
}

/// Why a step leads nowhere.
pub enum DeadEnd {
    /// It cannot be taken now.
    Impossible,
    /// The model did this, and OFED did not.
    Differs(String),
}

fn require(condition: bool) -> Result<(), DeadEnd> {
    condition.then_some(()).ok_or(DeadEnd::Impossible)
}

/// How much of each part of the transcript is done.
#[derive(Default, Hash)]
struct Progress {
    inputs: usize,
    read_responses: usize,
    outputs: usize,
    /// The output whose call was made last.
    called: Option<usize>,
    /// The entries of the send queue that have been compared. They wait behind a Read.
    compared: usize,
    /// When the program cancels its advertisement, unless it has.
    cancel_at: Option<Instant>,
}

pub struct Replay<'a> {
    transcript: &'a Transcript,
    nic: Rc<Nic>,
    engine: Engine,
    progress: Progress,
}

impl<'a> Replay<'a> {
    /// Opens the connection. It takes over the thread's virtual clock.
    pub fn new(transcript: &'a Transcript) -> Result<Self, String> {
        scheduler::reset();
        scheduler::advance_to(transcript.start);
        let nic = Nic::new("ofed", Device::SOUND, Rc::default());
        let mut engine = Engine {
            link: SimLink(nic.clone()),
            flavour: Flavour::LateOfed,
            capacity: transcript.ofed.buffer_size as usize - HEADER_LEN,
            max_capacity: LARGE_BUFFER,
            receive_buffer: RECEIVE_BUFFER,
            peer_capacity: transcript.ours.buffer_size as usize - HEADER_LEN,
            no_delay: false,
            connection: Connection::default(),
        };
        let (credits, wanted) = (engine.open(transcript.ours.credits), transcript.ofed.credits);
        if credits != wanted {
            return Err(format!("OFED opens with {wanted} credits, and the model with {credits}"));
        }
        Ok(Self { transcript, nic, engine, progress: Progress::default() })
    }

    /// How many of OFED's operations the model has reproduced.
    pub fn matched(&self) -> usize {
        self.progress.outputs
    }

    /// Whether nothing is left of the transcript.
    pub fn is_at_end(&self) -> bool {
        self.matched() == self.transcript.outputs.len()
            && self.oldest_waiting().is_none()
            && now() >= self.transcript.end.time
    }

    /// Equal for two replays that have the same future.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.engine, &self.progress, now()).hash(&mut hasher);
        hasher.finish()
    }

    pub fn take(&mut self, step: Step) -> Result<(), DeadEnd> {
        match step {
            Step::Deliver => self.deliver(),
            Step::CompleteRead => self.complete_read(),
            Step::Call => self.call(),
            Step::Receive => {
                let unread = &mut self.engine.connection.unread;
                require(!unread.is_empty())?;
                unread.drain(..unread.len().min(LARGE_BUFFER));
                self.advance()
            }
            Step::Advance => self.advance(),
            Step::PollForCredits => {
                self.engine.poll_for_credits();
                self.compare()
            }
            Step::Wait => self.advance().and_then(|()| self.wait()),
        }
    }

    /// OFED's next operation, or the end. Only what was captured before it can have caused it.
    fn horizon(&self) -> Position {
        self.transcript.outputs.get(self.matched()).map_or(self.transcript.end, |it| it.position)
    }

    /// The time of the oldest of our packets that the engine has not been given.
    fn oldest_waiting(&self) -> Option<Instant> {
        let input = self.transcript.inputs.get(self.progress.inputs);
        let response = self.transcript.read_responses.get(self.progress.read_responses);
        earlier(input.map(|input| input.position.time), response.map(|response| response.time))
    }

    fn deliver(&mut self) -> Result<(), DeadEnd> {
        let input = self.transcript.inputs.get(self.progress.inputs).ok_or(DeadEnd::Impossible)?;
        require(input.position.frame <= self.horizon().frame)?;
        let fits =
            self.nic.receives.borrow().front().is_some_and(|it| it.len() >= input.bytes.len());
        if fits != input.fits {
            let verb = if fits { "has a" } else { "has no" };
            return Err(DeadEnd::Differs(format!(
                "{verb} buffer for frame {}",
                input.position.frame
            )));
        }
        if fits {
            self.nic.deliver(&input.bytes, false, None);
        }
        self.progress.inputs += 1;
        Ok(())
    }

    fn complete_read(&mut self) -> Result<(), DeadEnd> {
        let response = self.transcript.read_responses.get(self.progress.read_responses);
        require(response.is_some_and(|response| response.frame <= self.horizon().frame))?;
        require(self.progress.compared > 0)?;
        self.progress.read_responses += 1;
        self.finish_work();
        self.compare()
    }

    fn call(&mut self) -> Result<(), DeadEnd> {
        let index = self.matched();
        let call = self.transcript.outputs.get(index).and_then(|output| output.call);
        require(self.progress.called.replace(index) != Some(index))?;
        let engine = &mut self.engine;
        let is_sending = engine.connection.advertisement.is_some();
        match call.ok_or(DeadEnd::Impossible)? {
            Call::Write { len, urgent } => {
                require(!is_sending)?;
                let mut bytes = vec![0; len];
                bytes[len - 1] = if urgent { URGENT } else { 0 };
                engine.write(&bytes);
            }
            Call::Advertise { len, in_page } => {
                require(!is_sending && engine.may_advertise())?;
                engine.advertise(Pages::mapped(0, len), in_page);
                self.progress.cancel_at = Some(now().after(SRC_AVAIL_TIMEOUT));
            }
            Call::Read(len) => {
                let Connection { unread, offer, offer_cancelled, reading, .. } = &engine.connection;
                require(unread.is_empty() && offer.is_some())?;
                require(!offer_cancelled && reading.is_none())?;
                engine.read(Pages::mapped(0, len));
            }
            Call::Shutdown => require(!is_sending && engine.shut_write())?,
        }
        self.compare()
    }

    /// Runs the engine, and the zero-copy send that may be waiting for it.
    fn advance(&mut self) -> Result<(), DeadEnd> {
        let (engine, cancel_at) = (&mut self.engine, &mut self.progress.cancel_at);
        engine.advance();
        if engine.is_settled() {
            (engine.connection.advertisement, *cancel_at) = (None, None);
        } else if cancel_at.take_if(|time| *time <= now() || engine.is_crossed()).is_some() {
            engine.cancel();
            engine.advance();
        }
        self.compare()
    }

    /// Moves the clock to the next time at which something is due. It cannot leave behind one of
    /// our packets, or one of OFED's operations.
    fn wait(&mut self) -> Result<(), DeadEnd> {
        let horizon = self.horizon().time;
        let delivery = self.oldest_waiting().map(|time| time.after(SLACK));
        let timers = [self.engine.connection.nagle_deadline, self.progress.cancel_at];
        let times = timers.into_iter().chain([delivery, Some(horizon)]).flatten();
        let next = times.filter(|&time| time > now()).min().ok_or(DeadEnd::Impossible)?;
        require(next <= horizon.after(SLACK) && delivery.is_none_or(|limit| next <= limit))?;
        scheduler::advance_to(next);
        Ok(())
    }

    /// Compares what the engine has posted with what OFED did next, and completes the Sends.
    fn compare(&mut self) -> Result<(), DeadEnd> {
        for work in self.nic.sends.borrow().iter().skip(self.progress.compared) {
            let operation = match work {
                Work::Send { message, .. } => Operation::send(message),
                Work::ReadToPages(_, range) => Operation::Read(*range),
                _ => unreachable!("the engine posts only Sends and Reads"),
            };
            let expected = self.transcript.outputs.get(self.progress.outputs);
            let Some(output) = expected.filter(|output| output.operation == operation) else {
                return Err(DeadEnd::Differs(format!("posts {operation:?}")));
            };
            if now().after(SLACK) < output.position.time {
                return Err(DeadEnd::Differs("posts the same too early".into()));
            }
            self.progress.outputs += 1;
            self.progress.compared += 1;
        }
        while matches!(self.nic.sends.borrow().front(), Some(Work::Send { .. })) {
            self.finish_work();
        }
        Ok(())
    }

    fn finish_work(&mut self) {
        self.nic.finish_work(0);
        self.progress.compared -= 1;
    }
}
