//! The `sdp` command. `arguments` defines it, and `main` leads to each subcommand's module.

#![deny(unsafe_code)]

mod arguments;
mod check;
mod choices;
mod config;
mod devices;
mod drain;
mod fabric;
mod installation;
mod namespace;
mod reason;
mod report;
mod run;
mod self_test;
mod sockets;
mod stats;
mod status;

use std::io::{self, Write};

use clap::{CommandFactory, Parser};
use sdp_protocol::coverage::Verb;

use arguments::{Arguments, Command, ConfigCommand};

/// Runs the command line, and returns the exit status.
pub fn main() -> u8 {
    let passed = match Arguments::parse().command {
        Command::Run(options) => return run::run(options),
        Command::Enable { target, ports, except_ports } => {
            choices::choose(Verb::Enable, &target, [ports, except_ports]).map(|()| true)
        }
        Command::Disable(target) => {
            choices::choose(Verb::Disable, &target, [None; 2]).map(|()| true)
        }
        Command::Forget(target) => choices::choose(Verb::Forget, &target, [None; 2]).map(|()| true),
        Command::Restore { file, dry_run } => choices::restore(file, dry_run).map(|()| true),
        Command::Status(view) => status::show(&view).map(|()| true),
        Command::Drain { device } => drain::drain(device.as_deref()),
        Command::Resume { device } => drain::resume(device.as_deref()).map(|()| true),
        Command::Sockets(options) => sockets::show(&options).map(|()| true),
        Command::Stats(options) => stats::show(&options).map(|()| true),
        Command::Check { self_test: Some(host), .. } => self_test::run(host.as_deref()),
        Command::Check { serve: true, .. } => self_test::serve(),
        Command::Check { peer, .. } => check::check(peer.as_ref()),
        Command::Config(ConfigCommand::Check { file }) => config::check(file),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "sdp", &mut script);
            io::stdout().write_all(&script).map(|()| true).map_err(Into::into)
        }
    };
    match passed {
        Ok(passed) => u8::from(!passed),
        Err(error) => {
            say(format_args!("{error:#}"));
            1
        }
    }
}

/// Tells the user, if there is anybody to tell.
fn say(message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "sdp: {message}");
}
