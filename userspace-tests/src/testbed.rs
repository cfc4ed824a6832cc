//! What the tests of faults and limits share: a network that they may break, verified traffic to
//! run over it, and a check that nothing is left afterwards.

pub mod bpf;
pub mod fabric;
pub mod flow;
pub mod inject;
pub mod ledger;
pub mod memory;
pub mod placing;
pub mod sender;
mod stream;
pub mod sys;

use crate::harness::Test;
use crate::Registry;
use std::time::Duration;
use std::{io, panic, process, thread};

/// The errors with which a stream may end when its link or its peer fails.
pub const BROKEN: [i32; 4] = [libc::ECONNRESET, libc::ETIMEDOUT, libc::EPIPE, libc::ENOTCONN];

/// Adds a test that runs alone, as it must if it adds devices or keeps a [`ledger::Ledger`].
pub fn add(tests: &mut Registry, name: impl Into<String>, body: impl Fn() + 'static) -> &mut Test {
    let body = move || {
        end_soon_after_a_panic();
        body();
    };
    tests.add(name, body).exclusive().timeout(120)
}

/// Unwinding restores what a test has changed, but it also waits for threads that may be blocked.
fn end_soon_after_a_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        thread::spawn(|| {
            thread::sleep(Duration::from_secs(20));
            process::exit(1);
        });
    }));
}

/// The errno of a call that must have failed.
#[track_caller]
pub fn errno<T>(result: io::Result<T>) -> i32 {
    match result {
        Ok(_) => panic!("the call succeeded"),
        Err(error) => error.raw_os_error().unwrap_or_else(|| panic!("{error}")),
    }
}

/// The number after `label` in a file of `label number` lines, such as /proc/vmstat.
pub fn figure(path: &str, label: &str) -> i64 {
    let text = std::fs::read_to_string(path).unwrap();
    let mut lines = text.lines().map(str::split_whitespace);
    let number =
        lines.find_map(|mut words| (words.next() == Some(label)).then(|| words.next()).flatten());
    number.unwrap_or_else(|| panic!("{path} lacks {label}")).parse().unwrap()
}

/// Writes a setting of the kernel.
#[track_caller]
pub fn set(path: &str, value: impl ToString) {
    std::fs::write(path, value.to_string()).unwrap_or_else(|error| panic!("{path}: {error}"));
}
