//! One run of a case over one transport, and the comparison of two.

use std::cell::{Cell, RefCell};
use std::fmt::{Debug, Write};
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, fs, io, process, thread};

use nix::sys::signal::Signal;

use super::quiet::Barrier;
use super::transcript::{outcome, Transcript};
use super::watched::Watched;
use super::{sys, Candidate, Switch};
use crate::fixture::{eventually, setting, Side, Transport};

/// How long anything that must happen may take.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Runs a case over TCP and then over `candidate`, and panics with a diff unless they agree.
pub fn compare(candidate: Candidate, case: impl Fn(&Run)) {
    let oracle = Run::new(Candidate::TCP, Transcript::default(), false);
    case(&oracle);
    let mut transcript = oracle.transcript.take();
    drop(oracle);
    if env::var_os("SDP_TRANSCRIPT").is_some() {
        println!("{}", transcript.diff(true));
    }
    transcript.rewind();

    let before = candidate.is_all_rdma().then(Counters::read);
    let run = Run::new(candidate, transcript, true);
    case(&run);
    run.check_paths();
    assert!(run.transcript.borrow().agrees(), "{candidate:?} (+) differs from TCP (-)");
    if let Some(before) = before {
        let after = Counters::read();
        // In auto mode a connection may be over before it moves. `upgraded::play` counts the moves.
        let must_connect = run.connected.get() && candidate.transport != Transport::Auto;
        assert!(!must_connect || after.connections > before.connections, "RDMA was unused");
        assert!(after.received - before.received >= run.received.get(), "bytes bypassed RDMA");
    }
}

/// The module's counts over both sides. Other tests add to them, so they are only lower bounds.
struct Counters {
    connections: u64,
    received: u64,
}

impl Counters {
    fn read() -> Self {
        let sides = [Side::A.stats(), Side::B.stats()];
        let sum = |label: &str| sides.iter().map(|stats| stats[label]).sum::<u64>();
        Self {
            connections: sum("connects") + sum("accepts") + sum("upgrades"),
            received: sum("rx_bytes"),
        }
    }
}

pub struct Run {
    pub transport: Transport,
    pub switch: Switch,
    transcript: RefCell<Transcript>,
    is_candidate: bool,
    /// A run over TCP has one.
    barrier: Option<Barrier>,
    sockets: RefCell<Vec<Watched>>,
    calls: RefCell<Vec<Call>>,
    connected: Cell<bool>,
    received: Cell<u64>,
}

impl Run {
    fn new(over: Candidate, transcript: Transcript, is_candidate: bool) -> Self {
        let Candidate { transport, switch } = over;
        Self {
            transport,
            switch,
            transcript: RefCell::new(transcript),
            is_candidate,
            barrier: (transport == Transport::Tcp).then(Barrier::on_this_processor),
            sockets: RefCell::default(),
            calls: RefCell::default(),
            connected: Cell::new(false),
            received: Cell::new(0),
        }
    }

    /// Records a value that must be the same in both runs.
    #[track_caller]
    pub fn note(&self, what: &str, value: impl Debug) {
        self.transcript.borrow_mut().record(what, format!("{value:?}"));
    }

    /// Records a call's value or errno.
    #[track_caller]
    pub fn result<T: Debug>(&self, what: &str, result: io::Result<T>) -> Option<T> {
        self.transcript.borrow_mut().record(what, outcome(&result));
        result.ok()
    }

    /// Records something that looking does not change, and that the candidate may reach later.
    #[track_caller]
    pub fn watch<T: Debug>(&self, what: &str, look: impl Fn() -> T) {
        self.converge(what, || format!("{:?}", look()));
    }

    /// Records the state of every socket and of every call in another thread, once it is final.
    #[track_caller]
    pub fn settle(&self) {
        self.sockets.borrow().iter().for_each(|socket| socket.stir(self.switch));
        self.await_switch();
        self.check_paths();
        self.converge("then", || self.state());
    }

    /// Lets a switch that the last call set off finish, with that call's bytes still on TCP.
    #[track_caller]
    fn await_switch(&self) {
        if self.transport == Transport::Auto {
            let mut late = Some(Instant::now() + PATIENCE / 10);
            eventually("the switch", || {
                if late.take_if(|late| *late < Instant::now()).is_some() {
                    println!(
                        "{:?} is late:\n{}",
                        self.switch,
                        Side::BOTH.map(|side| side.proc_net("sdp_sockets")).concat()
                    );
                }
                self.sockets.borrow().iter().all(|s| s.has_made(self.switch))
            });
        }
    }

    fn check_paths(&self) {
        if self.switch != Switch::Never {
            self.sockets.borrow_mut().iter_mut().for_each(|socket| socket.check_path(self.switch));
        }
    }

    #[track_caller]
    fn converge(&self, what: &str, look: impl Fn() -> String) {
        let patience = setting("SDP_PATIENCE").map_or(PATIENCE, Duration::from_secs);
        let deadline = Instant::now() + patience.min(PATIENCE);
        let expected = self.transcript.borrow().expected().map(String::from);
        let mut pause = Duration::from_millis(1);
        let mut previous = None;
        loop {
            let quiet = self.barrier.as_ref().is_none_or(|barrier| self.is_quiet(barrier));
            let value = look();
            let goal = if self.is_candidate { &expected } else { &previous };
            let reached = quiet && goal.as_ref() == Some(&value);
            if reached || Instant::now() > deadline {
                self.transcript.borrow_mut().record(what, value);
                return assert!(reached, "{:?} never reached the expected state", self.transport);
            }
            previous = quiet.then_some(value);
            if !quiet || self.is_candidate {
                thread::sleep(pause);
                pause = (pause * 3 / 2).min(Duration::from_millis(50));
            }
        }
    }

    /// Whether TCP has nothing left to do. Hurries its delayed acknowledgements along.
    fn is_quiet(&self, barrier: &Barrier) -> bool {
        let resting = self.calls.borrow().iter().all(|call| call.status().is_some());
        barrier.flush();
        let sockets = self.sockets.borrow();
        let acknowledged = !sockets.iter().any(Watched::awaits_acknowledgement);
        if !acknowledged {
            sockets.iter().for_each(Watched::acknowledge);
        }
        resting && acknowledged
    }

    fn state(&self) -> String {
        let mut state = String::new();
        for call in self.calls.borrow().iter() {
            write!(state, "\n{}: {}", call.what, call.status().unwrap_or("running")).unwrap();
        }
        for view in self.sockets.borrow().iter().filter_map(Watched::view) {
            self.connected.set(self.connected.get() || view.is_connected());
            write!(state, "\n{view}").unwrap();
        }
        state
    }

    /// Makes a call in another thread. From now on, "blocked" or its result is part of the state.
    #[track_caller]
    pub fn spawn<T: Debug>(
        &self,
        what: &str,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Call {
        let handle = Call { what: what.into(), thread: Arc::default(), result: Arc::default() };
        let own = handle.clone();
        thread::spawn(move || {
            own.thread.store(nix::unistd::gettid().as_raw(), Ordering::SeqCst);
            own.result.set(outcome(&call())).unwrap();
        });
        self.calls.borrow_mut().push(handle.clone());
        self.settle();
        handle
    }

    /// Sends a signal to the thread that makes a call.
    #[track_caller]
    pub fn interrupt(&self, call: &Call, signal: Signal) {
        self.result("signal", sys::signal_thread(call.thread.load(Ordering::SeqCst), signal));
        self.settle();
    }

    /// Counts bytes that must show in the module's counters.
    pub fn count_received(&self, bytes: usize) {
        self.connected.set(self.connected.get() || bytes > 0);
        self.received.set(self.received.get() + bytes as u64);
    }

    pub(super) fn follow(&self, socket: Watched) {
        self.sockets.borrow_mut().push(socket);
    }

    /// A port that no other test will bind or be given: it lies below the ephemeral range.
    pub fn private_port(&self) -> u16 {
        const FIRST: u32 = 10_000;
        const PER_PROCESS: u32 = 40;
        const PROCESSES: u32 = 500;
        let first = FIRST + process::id() % PROCESSES * PER_PROCESS;
        let is_free = |&port: &u16| {
            let address = SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into();
            let free = |side, transport: Transport| transport.socket(side, true).bind(&address);
            [Side::A, Side::B].into_iter().all(|side| {
                free(side, Transport::Tcp).is_ok() && free(side, self.transport).is_ok()
            })
        };
        (first..first + PER_PROCESS).map(|port| port as u16).find(is_free).expect("a free port")
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.transcript.borrow().diff(false));
        }
    }
}

/// A call that another thread makes.
#[derive(Clone)]
pub struct Call {
    what: String,
    thread: Arc<AtomicI32>,
    result: Arc<OnceLock<String>>,
}

impl Call {
    /// Its result, "blocked", or nothing while it runs.
    fn status(&self) -> Option<&str> {
        let path = || format!("/proc/self/task/{}/stat", self.thread.load(Ordering::SeqCst));
        let asleep = || fs::read_to_string(path()).is_ok_and(|stat| stat.contains(") S "));
        self.result.get().map(String::as_str).or_else(|| asleep().then_some("blocked"))
    }
}
