//! The two halves of the tests that need separate kernels.
//!
//! `make test` boots a survivor with `--side a`, and a victim with `--side b --no-module`. The victim
//! first lacks the module, then serves connections, and then dies without a word. The two keep in
//! step through files in the directory that they share.
//!
//! `make soak` also boots the two [`generations`].

mod generations;
mod survivor;
mod victim;

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use sdp_tests::fixture::eventually_within;

/// The other guest may still be booting.
const CUE_LIMIT: Duration = Duration::from_secs(240);
const BLOCK: usize = 1 << 20;
const SEED: u64 = 2;

/// What the victim does with a connection. Each has a port of its own.
#[derive(Clone, Copy, Debug)]
#[repr(u16)]
enum Service {
    /// Holds it open, for a survivor that waits.
    Idle = 6001,
    /// The same, for a survivor that writes after the death.
    Deaf,
    /// Reads for ever.
    Sink,
    /// Writes for ever.
    Source,
}

impl Service {
    const ALL: [Self; 4] = [Self::Idle, Self::Deaf, Self::Sink, Self::Source];

    /// The survivor's cue that this connection is as its test wants it.
    fn ready(self) -> String {
        format!("{self:?}-ready")
    }
}

fn cue(name: &str) {
    fs::write(Path::new("/mnt").join(name), "").expect("writing to /mnt");
}

fn await_cue(name: &str) {
    eventually_within(CUE_LIMIT, name, || Path::new("/mnt").join(name).exists());
}

fn main() -> ExitCode {
    match std::env::args().nth(1).as_deref() {
        Some("survivor") => survivor::run(),
        Some("victim") => victim::run(),
        Some("present") => generations::present(),
        Some("released") => generations::released(),
        _ => {
            eprintln!("usage: sdp-two-guests survivor|victim|present|released");
            ExitCode::from(2)
        }
    }
}
