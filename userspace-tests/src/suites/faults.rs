//! Things going wrong around the module. Each ends with the right error or intact data, and with
//! nothing left behind.

mod allocation;
mod churn;
mod isolation;
mod network;
mod paths;
mod pointers;
mod removal;

use crate::fixture::Transport;
use crate::harness::Test;
use crate::testbed::{self, fabric};
use crate::Registry;

/// The tests of one kind of socket.
struct Suite<'a> {
    tests: &'a mut Registry,
    prefix: &'static str,
    transport: Transport,
}

impl Suite<'_> {
    /// Adds a test that runs alone. Those of upgraded sockets are left to the soak, which runs only
    /// the `paths::` ones over soft-iWARP too.
    fn add(&mut self, name: impl AsRef<str>, body: impl Fn() + 'static) -> &mut Test {
        let on_both_providers = name.as_ref().starts_with("paths::");
        let (name, transport) =
            (format!("faults::{}{}", self.prefix, name.as_ref()), self.transport);
        let test = testbed::add(self.tests, name, move || {
            let _settings = fabric::choose(transport);
            body();
        });
        if transport != Transport::Sdp {
            test.soak();
        }
        if transport != Transport::Sdp && !on_both_providers {
            test.rxe_only();
        }
        test
    }

    /// Adds a long variant of a test, for native sockets, whose engine the others share.
    fn add_long(&mut self, name: impl AsRef<str>, body: impl Fn() + 'static) -> Option<&mut Test> {
        (self.transport == Transport::Sdp).then(|| self.add(name, body).soak().timeout(900))
    }
}

pub fn register(tests: &mut Registry) {
    pointers::register(tests);
    isolation::register(tests);
    let kinds =
        [("", Transport::Sdp), ("strict::", Transport::Strict), ("auto::", Transport::Auto)];
    for (prefix, transport) in kinds {
        let suite = &mut Suite { tests, prefix, transport };
        churn::register(suite);
        network::register(suite);
        paths::register(suite);
        removal::register(suite);
        allocation::register(suite);
    }
}
