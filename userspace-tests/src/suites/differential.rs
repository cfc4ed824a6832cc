//! TCP is the oracle: each case runs over TCP and then over another transport, and whatever the two
//! runs observe must agree. Documentation/differences.md lists the exceptions.
//!
//! A case is a function of a [`Run`]. The run over TCP writes a transcript of every call's result and,
//! once the network is quiet after each call, of every socket's state. The second run must get the
//! same results, and waits after each call until its sockets show the same state. So a case needs no
//! sleeps, and takes each step from the same state on both transports, however slow the machine is.
//!
//! With SDP_TRANSCRIPT set, a case prints its transcript. SDP_PATIENCE is how many seconds to wait
//! for a state, if fewer than 20.

mod cases;
mod differences;
pub mod quiet;
mod random;
mod run;
mod setup;
mod socket;
pub(super) mod sys;
mod transcript;
mod upgraded;
mod watched;

pub(super) use run::{compare, Call, Run, PATIENCE};
pub(super) use setup::{
    clogged, counting, cut_link, file_with, keep_alive, large_buffers, small_buffers, CLOG,
};
pub(super) use socket::Sock;
pub(super) use upgraded::{Candidate, Switch};

use crate::fixture::{kernel, Kernel, Provider, Transport};
use crate::Registry;

/// What is compared with TCP, over which devices, and whether only in the soak. TCP itself is among
/// them, to prove that the cases are deterministic.
const CANDIDATES: [(&str, Transport, Provider, bool); 5] = [
    ("sdp", Transport::Sdp, Provider::Rxe, false),
    ("siw", Transport::Sdp, Provider::Siw, true),
    ("tcp", Transport::Tcp, Provider::Rxe, true),
    ("strict", Transport::Strict, Provider::Rxe, true),
    ("auto", Transport::Auto, Provider::Rxe, true),
];

/// What a case needs of the guest.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// It changes links or parameters, or counts exactly.
    pub exclusive: bool,
    pub stock: bool,
    pub debug: bool,
    pub soak: bool,
    /// It is too long to repeat for any but native sockets on soft-RoCE.
    pub once: bool,
    /// Seconds, if the default is too few.
    pub timeout: Option<u64>,
}

impl Needs {
    pub const NOTHING: Self = Self {
        exclusive: false,
        stock: false,
        debug: false,
        soak: false,
        once: false,
        timeout: None,
    };
}

/// Registers cases under a common name, once for each candidate.
pub(super) struct Group<'a> {
    tests: &'a mut Registry,
    suite: &'static str,
    prefix: &'static str,
}

impl<'a> Group<'a> {
    pub fn new(tests: &'a mut Registry, suite: &'static str, prefix: &'static str) -> Self {
        Self { tests, suite, prefix }
    }

    pub fn add(&mut self, name: &str, case: impl Fn(&Run) + Copy + 'static) {
        self.add_with(name, Needs::NOTHING, case);
    }

    pub fn add_with(&mut self, name: &str, needs: Needs, case: impl Fn(&Run) + Copy + 'static) {
        self.add_test(name, needs, move |candidate| compare(candidate, case));
    }

    /// Adds a test that makes its own comparisons.
    pub fn add_test(
        &mut self,
        name: &str,
        needs: Needs,
        test: impl Fn(Candidate) + Copy + 'static,
    ) {
        for (label, transport, provider, soak) in CANDIDATES {
            if needs.once && label != "sdp" || label == "tcp" && kernel() == Kernel::Debug {
                continue;
            }
            let case = format!("{}::{}{name}", self.suite, self.prefix);
            let Some(needs) = upgraded::needs(transport, &case, needs) else { continue };
            let name = format!("{}::{label}::{}{name}", self.suite, self.prefix);
            let test = self.tests.add(name, move || upgraded::play(transport, &case, test));
            if let Some(seconds) = needs.timeout {
                test.timeout(seconds);
            }
            if needs.exclusive {
                test.exclusive();
            }
            match provider {
                Provider::Rxe => test.rxe_only(),
                Provider::Siw => test.siw_only(),
            };
            if needs.stock {
                test.stock_only();
            }
            if needs.debug {
                test.debug_only();
            }
            if needs.soak || soak {
                test.soak();
            }
        }
    }
}

/// Adds functions to a group, each under its own name.
macro_rules! add_cases {
    ($group:expr; $($case:ident),+ $(,)?) => { $($group.add(stringify!($case), $case);)+ };
}
pub(super) use add_cases;

pub fn register(tests: &mut Registry) {
    cases::register(tests);
    random::register(&mut Group::new(tests, "differential", "random::"));
    differences::register(tests);
}
