//! `sdp run`: becomes the program, after arranging that its sockets ask for SDP.
//!
//! Most programs get `libsdp.so` preloaded. Those that make their own system calls get a
//! supervisor instead. Both take their settings from the environment that is made here.

mod filter;
mod program;
mod supervisor;
mod sys;

use std::ffi::{CStr, CString};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path};
use std::{env, process};

use anyhow::{anyhow, bail, ensure, Context, Result};
use nix::errno::Errno;
use nix::unistd::execvp;
use sdp_policy::settings::{self, FILE_VARIABLE, FORCING_VARIABLES, MODE_VARIABLE};
use sdp_policy::{Policy, Settings};
use sdp_rules::Transport;

use crate::arguments::RunOptions;
use crate::{check, config, installation, say};
use program::Kind;

/// The exit statuses of `env` and its kin.
const FAILED: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Returns only if the program cannot be started, with the exit status.
pub fn run(options: RunOptions) -> u8 {
    let arguments: Vec<_> =
        options.program.iter().flat_map(|word| CString::new(word.as_bytes())).collect();
    if let Err(error) = arrange(&options, &arguments[0]) {
        say(format_args!("{error:#}"));
        return FAILED;
    }
    let Err(error) = execvp(&arguments[0], &arguments);
    say(format_args!("cannot run {:?}: {}", options.program[0], error.desc()));
    match error {
        Errno::ENOENT => NOT_FOUND,
        _ => NOT_EXECUTABLE,
    }
}

fn arrange(options: &RunOptions, name: &CStr) -> Result<()> {
    if let Some(mode) = options.mode {
        env::set_var(MODE_VARIABLE, mode.name());
    }
    if let Some(path) = &options.config {
        select_rules(path)?;
    }
    let settings = Settings::load(|name| env::var_os(name));
    let mode = settings.mode;
    // What is not there to run is reported by the attempt.
    let Some(path) = program::find(&options.program[0]) else { return Ok(()) };

    if mode.forbids_tcp() {
        check::try_module().map_err(|error| match error {
            Errno::ENOENT => anyhow!("{}: {}", installation::NO_MODULE, installation::MODULE_CURE),
            _ => anyhow!("cannot ask for SDP: {}", error.desc()),
        })?;
        let has_tcp_rules = settings.file.rules.iter().any(|rule| rule.transport == Transport::Tcp);
        if options.config.is_some() && has_tcp_rules {
            say(format_args!("warning: `use tcp` rules do not apply in {} mode", mode.name()));
        }
    }
    adopt_listeners(&Policy::new(&settings, name))?;

    let outcome = match Kind::of(&path) {
        Kind::Foreign => Err(anyhow!("it is built for another architecture")),
        Kind::Go | Kind::Static => supervisor::start(settings),
        _ if options.supervise => supervisor::start(settings),
        Kind::Privileged => Err(anyhow!("it gains privileges, so it ignores LD_PRELOAD")),
        Kind::Dynamic => Ok(preload()?),
    };
    match outcome.with_context(|| format!("{} cannot be moved onto RDMA", path.display())) {
        Err(error) if !mode.forbids_tcp() => {
            say(format_args!("warning: {error:#}"));
            Ok(())
        }
        outcome => outcome,
    }
}

/// A file that is named on the command line has to be right.
fn select_rules(path: &Path) -> Result<()> {
    let file = settings::read_rules(path).with_context(|| path.display().to_string())?;
    ensure!(config::report(&file, path), "not running with a faulty rule file");
    // The program and its children may change directory.
    env::set_var(FILE_VARIABLE, path::absolute(path)?);
    for name in FORCING_VARIABLES {
        env::remove_var(name);
    }
    Ok(())
}

/// The program will never call `listen()` on the listeners that it inherits.
fn adopt_listeners(policy: &Policy) -> Result<()> {
    let stderr = std::io::stderr();
    let log = policy.log(process::id(), Some(stderr.as_fd()));
    sys::each_descriptor(|inherited| policy.adopt(&log, inherited)).map_err(|_| {
        anyhow!("an inherited listener cannot be put in {} mode", policy.mode().name())
    })
}

fn preload() -> Result<()> {
    let library = installation::library()?;
    let is_separator = |byte: &u8| b" :".contains(byte);
    let ours = library.as_os_str().as_bytes();
    if ours.iter().any(is_separator) {
        bail!("cannot preload {}: its path has a space or a colon", library.display());
    }
    // After the others, since a sanitizer insists on being first.
    let mut list = env::var_os("LD_PRELOAD").unwrap_or_default();
    if !list.as_bytes().split(is_separator).any(|entry| entry == ours) {
        list.push(if list.is_empty() { "" } else { ":" });
        list.push(&library);
        env::set_var("LD_PRELOAD", list);
    }
    Ok(())
}
