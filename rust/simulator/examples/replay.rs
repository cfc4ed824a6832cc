// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Plays one seed of the tests `seeds` or `switch`, and prints every step.

use sdp_simulator::{run, switch, Pairing};
use std::env;
use std::process::ExitCode;
use std::rc::Rc;

fn replay(arguments: &[String]) -> Option<()> {
    let [kind, seed] = arguments else { return None };
    let seed = seed.parse().ok()?;
    let against = |pairing| run(seed, pairing, true, &Rc::default());
    match kind.as_str() {
        "ours" => against(Pairing::Ours),
        "ofed" => against(Pairing::Ofed),
        "freebsd" => against(Pairing::FreeBsd),
        "switch" => println!("{:?}", switch::run(seed, true)),
        _ => return None,
    }
    println!("seed {seed} broke no rule");
    Some(())
}

fn main() -> ExitCode {
    if replay(&env::args().skip(1).collect::<Vec<_>>()).is_none() {
        eprintln!("usage: replay ours|ofed|freebsd|switch SEED");
        return ExitCode::from(2);
    }
    ExitCode::SUCCESS
}
