//! A program that an agent has started.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{bail, ensure, Context, Result};
use nix::poll::{poll, PollFd, PollFlags, PollTimeout};
use nix::sys::signal::{killpg, Signal};
use nix::time::ClockId;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::{Id, PATIENCE};

const PRELOAD: &str = "libsdp_bench_preload.so";

/// What becomes of a program's TCP sockets.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Launch {
    Plain,
    Native,
    Smc,
    Strict,
    Auto,
}

impl Launch {
    /// Our own folder is searched first, so that nothing need be installed.
    fn command(self, words: &[String]) -> Result<Command> {
        let ourselves = env::current_exe()?;
        let folder = ourselves.parent().context("sdp-bench is in no folder")?;
        let launcher: &[&str] = match self {
            Self::Strict => &["sdp", "run", "--config", "/dev/null", "--mode", "strict"],
            Self::Auto => &["sdp", "run", "--config", "/dev/null", "--mode", "auto"],
            _ => &[],
        };
        let mut words = launcher.iter().copied().chain(words.iter().map(String::as_str));
        let mut command = Command::new(words.next().context("no program is named")?);
        let path = env::var("PATH").unwrap_or_default();
        command.args(words).env("PATH", format!("{}:{path}", folder.display()));
        let family = match self {
            Self::Native => "sdp",
            Self::Smc => "smc",
            _ => return Ok(command),
        };
        let preload = folder.join(PRELOAD);
        ensure!(preload.exists(), "{} is missing", preload.display());
        command.env("LD_PRELOAD", preload).env("SDP_BENCH_FAMILY", family);
        Ok(command)
    }
}

/// It is killed, with its children, when this is dropped.
pub struct Running {
    name: String,
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Running {
    pub fn start(launch: Launch, words: &[String]) -> Result<Self> {
        let mut command = launch.command(words)?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let program = command.get_program().to_string_lossy().into_owned();
        let mut child = command.spawn().with_context(|| format!("starting {program}"))?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { name: words.first().cloned().unwrap_or(program), child, output })
    }

    pub fn id(&self) -> Id {
        self.child.id()
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.id() as i32)
    }

    pub fn check_alive(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("{} ended early, with {status}", self.name),
            None => Ok(()),
        }
    }

    /// Reads up to a newline or the end. The wait is given up if the agent's master goes away.
    fn read_line(&mut self, text: &mut String) -> Result<usize> {
        if self.output.buffer().is_empty() {
            let master = io::stdin();
            let mut files = [
                PollFd::new(self.output.get_ref().as_fd(), PollFlags::POLLIN),
                PollFd::new(master.as_fd(), PollFlags::POLLIN),
            ];
            poll(&mut files, PollTimeout::try_from(PATIENCE)?)?;
            ensure!(files[0].any() == Some(true), "waited in vain for {}", self.name);
        }
        Ok(self.output.read_line(text)?)
    }

    pub fn hear(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.read_line(&mut line)? > 0, "{} ended early", self.name);
        Ok(line.trim().into())
    }

    pub fn prompt(&mut self) -> Result<()> {
        Ok(self.child.stdin.as_ref().expect("it is piped").write_all(b"\n")?)
    }

    pub fn cpu(&self) -> Result<u64> {
        Ok(Duration::from(ClockId::pid_cpu_clock_id(self.pid())?.now()?).as_nanos() as u64)
    }

    pub fn finish(&mut self) -> Result<String> {
        let mut text = String::new();
        while self.read_line(&mut text)? > 0 {}
        let status = self.child.wait()?;
        ensure!(status.success(), "{} ended with {status}: {text}", self.name);
        Ok(text)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Once it has been waited for, its ID may be another's.
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = killpg(self.pid(), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}
