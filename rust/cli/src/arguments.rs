//! The command line. The comments here are its help.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueHint};
use sdp_policy::Mode;

use crate::check::Peer;

const STATUS: &str = "\
Exit status: 0 for success, 1 for a failure or a failed check, 2 for a wrong command line.";

const RUN_EPILOGUE: &str = "\
Examples:
  sdp run redis-server
  sdp run --mode strict iperf3 -c 192.0.2.2

The program takes over this process, so the exit status is its own, or else 125 if sdp
fails, 126 if the program cannot be executed and 127 if it is not found.";

/// Run programs over RDMA with the Sockets Direct Protocol, and see how they fare
#[derive(Parser)]
#[command(name = "sdp", version, after_help = STATUS)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a program with its TCP connections moved onto RDMA
    #[command(after_help = RUN_EPILOGUE)]
    Run(RunOptions),
    /// List the SDP sockets of this network namespace, and why any is still on TCP
    Sockets(View),
    /// Show the counters of this network namespace
    Stats {
        #[command(flatten)]
        view: View,
        /// Include the counters that are zero, as --json always does
        #[arg(short, long)]
        all: bool,
    },
    /// Find out what keeps connections off RDMA, and its cure
    #[command(after_help = STATUS)]
    Check {
        /// A server to try, with one connection that sends nothing
        #[arg(value_name = "HOST:PORT")]
        peer: Option<Peer>,
    },
    /// Work with rule files
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Print a script that completes sdp's arguments
    #[command(after_help = "Example:\n  source <(sdp completions bash)")]
    Completions {
        /// The shell to write it for
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Report the mistakes in a rule file, or print what it means
    #[command(after_help = STATUS)]
    Check {
        /// The file, or - for standard input [default: $LIBSDP_CONFIG_FILE, or /etc/libsdp.conf]
        #[arg(value_hint = ValueHint::FilePath)]
        file: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct RunOptions {
    /// How much to insist on RDMA [default: $LIBSDP_MODE, or auto]
    #[arg(short, long, value_parser = mode_parser())]
    pub mode: Option<Mode>,
    /// The rule file [default: $LIBSDP_CONFIG_FILE, or /etc/libsdp.conf]
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub config: Option<PathBuf>,
    /// Treat the program as static: for a script that starts Go or static programs
    #[arg(long)]
    pub supervise: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
}

/// How a report is shown.
#[derive(Args)]
pub struct View {
    /// Print JSON, one line for each report
    #[arg(short, long)]
    pub json: bool,
    /// Report again every second, or every SECONDS, until interrupted
    #[arg(short, long, value_name = "SECONDS", value_parser = interval)]
    #[arg(num_args = 0..=1, default_missing_value = "1")]
    pub watch: Option<Duration>,
}

fn mode_parser() -> impl TypedValueParser<Value = Mode> {
    let value = |mode: Mode| {
        PossibleValue::new(mode.name()).help(match mode {
            Mode::Auto => "Upgrade long-lived or busy connections; otherwise stay on TCP",
            Mode::Strict => "No payload crosses TCP: a connection that cannot upgrade fails",
            Mode::Native => "No TCP at all, for peers that speak native SDP; bypasses the firewall",
        })
    };
    PossibleValuesParser::new(Mode::ALL.map(value)).try_map(|name| {
        Mode::ALL.into_iter().find(|mode| mode.name() == name).ok_or("no such mode")
    })
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(seconds @ 0.1..=86400.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("give a number of seconds from 0.1 to 86400"),
    }
}

#[test]
fn the_definition_is_consistent() {
    <Arguments as clap::CommandFactory>::command().debug_assert();
}
