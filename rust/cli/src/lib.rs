//! The `sdp` command. `arguments` defines it, and each subcommand has a module of its name.

#![deny(unsafe_code)]

mod arguments;
mod check;
mod config;
mod installation;
mod reason;
mod report;
mod run;
mod sockets;
mod stats;

use std::io::{self, Write};

use clap::{CommandFactory, Parser};

use arguments::{Arguments, Command, ConfigCommand};

/// Runs the command line, and returns the exit status.
pub fn main() -> u8 {
    let passed = match Arguments::parse().command {
        Command::Run(options) => return run::run(options),
        Command::Sockets(view) => sockets::show(&view).map(|()| true),
        Command::Stats { view, all } => stats::show(&view, all).map(|()| true),
        Command::Check { peer } => check::check(peer.as_ref()),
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
