//! Choices change, and the module goes, while sockets connect and listen.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use socket2::{Protocol, Socket, Type};

use super::{add, has_protocol};
use crate::fixture::{eventually, module, parameter, Side, Transport::Tcp};
use crate::suites::upgrade::{exchange, join};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add(tests, "races::choices_change", || choices_change(10));
    add(tests, "races::module_goes", || module_goes(2));
    add(tests, "races::choices_change_often", || choices_change(300)).soak().timeout(900);
    add(tests, "races::module_goes_often", || module_goes(30)).soak().timeout(900);
}

/// The connections so far whose servers were plain, and those whose servers had the protocol.
#[derive(Default)]
struct Churn([AtomicUsize; 2]);

impl Churn {
    fn await_one(&self, is_covered: bool) {
        let count = || self.0[usize::from(is_covered)].load(Relaxed);
        let before = count();
        eventually("such a connection", || count() > before);
    }
}

/// Runs `meanwhile` while TCP's and MPTCP's listeners come and go, each with a few connections. The
/// threads `rest` between listeners.
fn under_churn(rest: Duration, meanwhile: impl FnOnce(&Churn)) {
    let (churn, stop) = (&Churn::default(), &AtomicBool::new(false));
    let serve = move |protocol| {
        while !stop.load(Relaxed) {
            let listener = Side::B
                .run(|| Socket::new(Tcp.domain(false), Type::STREAM, Some(protocol)))
                .unwrap();
            listener.bind(&Side::B.address(false, 0).into()).unwrap();
            listener.listen(4).unwrap();
            for _ in 0..3 {
                let (client, server) = join(Tcp.socket(Side::A, false), &listener);
                exchange(&client, &server);
                churn.0[usize::from(has_protocol(&server))].fetch_add(1, Relaxed);
            }
            drop(listener);
            thread::sleep(rest.mul_f64(fastrand::f64()));
        }
    };
    thread::scope(|scope| {
        [Protocol::TCP, Protocol::MPTCP]
            .into_iter()
            .for_each(|it| drop(scope.spawn(move || serve(it))));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| meanwhile(churn)));
        stop.store(true, Relaxed);
        outcome.unwrap();
    });
}

fn choose(verb: &str) -> std::io::Result<()> {
    fs::write("/proc/net/sdp_choices", format!("{verb} all-namespaces"))
}

fn choices_change(rounds: usize) {
    let _at_once = parameter("upgrade_after_ms", 0);
    under_churn(Duration::ZERO, |churn| {
        for round in 0..rounds {
            choose("enable").unwrap();
            churn.await_one(true);
            choose(["disable", "forget"][round % 2]).unwrap();
            churn.await_one(false);
        }
    });
}

/// It goes while it is enabled, at a moment when no socket holds it, and while choices are made.
fn module_goes(rounds: usize) {
    under_churn(Duration::from_secs(2), |churn| {
        for _ in 0..rounds {
            choose("enable").unwrap();
            churn.await_one(true);
            thread::scope(|scope| {
                scope.spawn(|| {
                    while choose("enable").is_ok() {
                        thread::sleep(Duration::from_millis(20))
                    }
                });
                eventually("the module to go", || module::try_unload().is_ok());
            });
            churn.await_one(false);
            module::load();
        }
    });
}
