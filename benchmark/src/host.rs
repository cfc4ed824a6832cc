//! One of the two hosts, by way of its agent.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{anyhow, ensure, Context, Result};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::agent::{Id, Launch, Reply, Request};

pub struct Host {
    role: &'static str,
    agent: Child,
    replies: BufReader<ChildStdout>,
}

impl Host {
    /// Starts the agent, which on another host must be at the same path as we are.
    pub fn reach(role: &'static str, shell: &[String]) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        if let Some((program, arguments)) = shell.split_first() {
            command = Command::new(program);
            command.args(arguments).arg(env::current_exe()?);
        } else {
            // It must outlive an interrupt, to clear up. A remote shell may need the terminal.
            command.process_group(0);
        }
        command.arg("agent").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut agent = command.spawn().with_context(|| format!("starting {command:?}"))?;
        let replies = BufReader::new(agent.stdout.take().expect("it is piped"));
        Ok(Self { role, agent, replies })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        let (role, mut line) = (self.role, String::new());
        let mut requests = self.agent.stdin.as_ref().expect("it is piped");
        let sent = requests.write_all(format!("{}\n", json!(request)).as_bytes());
        let answered = sent.is_ok() && self.replies.read_line(&mut line)? > 0;
        ensure!(answered, "sdp-bench is not running on the {role}");
        let reply: Reply =
            serde_json::from_str(&line).with_context(|| format!("the {role} says {line:?}"))?;
        Ok(serde_json::from_value(reply.map_err(|error| anyhow!("on the {role}: {error}"))?)?)
    }

    /// The process here that is the agent, or that reaches it.
    pub fn process(&self) -> u32 {
        self.agent.id()
    }

    /// Makes a request that has no result.
    pub fn tell(&mut self, request: Request) -> Result<()> {
        self.ask(request)
    }

    /// Starts a command line whose words hold no blanks.
    pub fn start(&mut self, launch: Launch, line: &str) -> Result<Id> {
        self.ask(Request::Start(launch, line.split_whitespace().map(Into::into).collect()))
    }

    /// Runs such a line, which must succeed, and returns its output.
    pub fn run(&mut self, launch: Launch, line: &str) -> Result<String> {
        let id = self.start(launch, line)?;
        self.ask(Request::Finish(id))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // This closes its input.
        let _ = self.agent.wait();
    }
}
