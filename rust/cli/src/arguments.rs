//! The command line. The comments here are its help.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueHint};
use sdp_policy::Mode;
use sdp_protocol::coverage::{Ports, Scope};

use crate::check::Peer;
use crate::report::View;

const STATUS: &str = "\
Exit status: 0 for success, 1 for a failure or a failed check, 2 for a wrong command line.";

const RUN_EPILOGUE: &str = "\
Examples:
  sdp run redis-server
  sdp run --mode strict iperf3 -c 192.0.2.2

The program takes over this process, so the exit status is its own, or else 125 if sdp
fails, 126 if the program cannot be executed and 127 if it is not found.";

const ENABLE_EPILOGUE: &str = "\
Examples:
  sdp enable --permanent
  sdp enable --unit redis-server
  sdp enable --all-namespaces --except-ports 22

Without an option it is for this network namespace. The narrowest choice wins: a cgroup or a
unit over a namespace, and that over all namespaces. It needs CAP_NET_ADMIN over the host.";

const DRAIN_EPILOGUE: &str = "\
Exit status: 0 once no socket uses the device, 1 if some still do, 2 for a wrong command line.";

/// Run programs over RDMA with the Sockets Direct Protocol, and see how they fare
#[derive(Parser)]
#[command(name = "sdp", version, after_help = STATUS)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is only one")]
pub enum Command {
    /// Have new TCP connections use RDMA while they are busy, whatever their programs
    #[command(after_help = ENABLE_EPILOGUE)]
    Enable {
        #[command(flatten)]
        target: Target,
        /// Only for servers at these ports, as in 80,8000-8099
        #[arg(long, value_name = "LIST")]
        ports: Option<Ports>,
        /// Not for servers at these ports
        #[arg(long, value_name = "LIST")]
        except_ports: Option<Ports>,
    },
    /// Leave new TCP connections alone, whatever a wider choice says
    Disable(Target),
    /// Take an enable or a disable back, so that a wider choice applies
    Forget(Target),
    /// Make the choices those of /etc/sdp.conf, as each boot does
    #[command(after_help = STATUS)]
    Restore {
        /// Another file
        #[arg(value_hint = ValueHint::FilePath)]
        file: Option<PathBuf>,
        /// Only report the file's mistakes, or print what it means
        #[arg(short = 'n', long)]
        dry_run: bool,
    },
    /// Show what is enabled, and how each RDMA device is doing
    Status(View),
    /// Move every stream that can off an RDMA device, and keep new ones off it
    #[command(after_help = DRAIN_EPILOGUE)]
    Drain {
        /// Its name, as `rdma link` shows it [default: all devices]
        device: Option<String>,
    },
    /// Let streams use a drained device again
    Resume {
        /// Its name [default: all devices]
        device: Option<String>,
    },
    /// Run a program with its TCP connections moved onto RDMA
    #[command(after_help = RUN_EPILOGUE)]
    Run(RunOptions),
    /// List the SDP sockets of this network namespace, and why any is still on TCP
    Sockets(SocketsOptions),
    /// Show the counters of this network namespace
    Stats(StatsOptions),
    /// Find out what keeps connections off RDMA, and its cure
    #[command(after_help = STATUS)]
    Check {
        /// A server to try, with one connection that sends nothing
        #[arg(value_name = "HOST:PORT")]
        #[arg(group = "what")]
        peer: Option<Peer>,
        /// Prove every path with checksums, on this host alone or with another, and print a report
        #[arg(long, value_name = "HOST", group = "what")]
        self_test: Option<Option<String>>,
        /// Be the other host of one self-test
        #[arg(long, group = "what")]
        serve: bool,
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

/// Whose sockets a choice is about, and for how long.
#[derive(Args)]
pub struct Target {
    /// For the sockets that this unit of systemd's makes
    #[arg(long, value_name = "NAME", value_parser = Scope::unit, group = "scope")]
    pub unit: Option<Scope>,
    /// For the sockets that are made in this cgroup, or below it
    #[arg(long, value_name = "PATH", value_parser = Scope::cgroup, group = "scope")]
    pub cgroup: Option<Scope>,
    /// For every network namespace, and those that are made later
    #[arg(short = 'A', long, group = "scope")]
    pub all_namespaces: bool,
    /// Keep it across boots, in /etc/sdp.conf
    #[arg(long)]
    pub permanent: bool,
}

#[derive(Args)]
pub struct SocketsOptions {
    #[command(flatten)]
    pub view: View,
    /// Add mode, queues, bytes by path, device, queue pair and the last move's cause
    #[arg(short = 'W', long)]
    pub wide: bool,
    /// Only those with this port at either end
    #[arg(long)]
    pub port: Option<u16>,
    /// Only those of the processes with this name or number
    #[arg(long)]
    pub process: Option<String>,
    /// Only those on this transport
    #[arg(long, value_parser = ["tcp", "upgraded", "native", "udp", "ud"])]
    pub transport: Option<String>,
    /// Those of every network namespace, which takes root
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
}

#[derive(Args)]
pub struct StatsOptions {
    #[command(flatten)]
    pub view: View,
    /// Include the counters that are zero, as the other formats always do
    #[arg(short, long)]
    pub all: bool,
    /// Print them for Prometheus, with the devices' own
    #[arg(long, conflicts_with = "json")]
    pub openmetrics: bool,
    /// Those of every network namespace, which takes root
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
}

fn mode_parser() -> impl TypedValueParser<Value = Mode> {
    let value = |mode: Mode| {
        PossibleValue::new(mode.name()).help(match mode {
            Mode::Auto => "Use RDMA while a connection is busy, and TCP otherwise",
            Mode::Strict => "No payload crosses TCP: a connection that cannot upgrade fails",
            Mode::Native => "No TCP at all, for peers that speak native SDP; bypasses the firewall",
        })
    };
    PossibleValuesParser::new(Mode::ALL.map(value)).try_map(|name| {
        Mode::ALL.into_iter().find(|mode| mode.name() == name).ok_or("no such mode")
    })
}

#[test]
fn the_definition_is_consistent() {
    <Arguments as clap::CommandFactory>::command().debug_assert();
}
