//! `sdp-bench agent`: the benchmark's hands on one host.
//!
//! It takes a line of JSON on its standard input for each request, and answers with one. So it
//! listens nowhere, and is reached by whatever remote shell its user trusts. When its input ends
//! it kills what it started, and puts back what it changed.

mod machine;
mod postgres;
mod redis;
mod running;
mod smc;

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{ensure, Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{json, Value};

pub use machine::{Gid, Table};
use machine::{Scratch, Setting};
use postgres::Cluster;
pub use postgres::{AS_POSTGRES, POSTGRES_ROLE};
pub use running::Launch;
use running::Running;

/// The longest wait for a program.
const PATIENCE: Duration = Duration::from_secs(600);
/// The longest wait for a server to listen.
const START_UP: Duration = Duration::from_secs(60);

/// A program, by its process ID.
pub type Id = u32;

#[derive(Debug, Deserialize, Serialize)]
pub enum Request {
    /// The host's name, kernel and number of CPUs.
    Describe,
    Counters,
    /// A parameter of the module.
    Parameter(String),
    /// Writes to a file of settings, until `Reset`.
    Set {
        path: String,
        value: String,
    },
    /// Gives SMC the enterprise ID that it needs, until the agent ends.
    EnableSmc,
    /// The RoCE device, if any, by which this host reaches an address.
    Gid(IpAddr),
    /// A private folder, until `Reset`.
    Scratch,
    Start(Launch, Vec<String>),
    AwaitListener(Id, Table, u16),
    /// A program's next line of output.
    Hear(Id),
    /// Gives a program an empty line of input.
    Prompt(Id),
    /// The nanoseconds for which a program has had a CPU.
    Cpu(Id),
    /// Waits for a program to succeed, and gives the rest of its output.
    Finish(Id),
    /// Waits until the Redis at this socket has so many clients, all at work.
    AwaitClients {
        socket: String,
        clients: u64,
    },
    /// Waits for it to serve so many more requests. Gives their count and their microseconds.
    CountRequests {
        socket: String,
        requests: u64,
    },
    /// A PostgreSQL cluster, until the agent ends. Gives the folders of its programs and its data.
    Cluster,
    /// Waits until its server takes connections.
    AwaitCluster(Id),
    /// Kills every program, and undoes every `Set`.
    Reset,
}

pub type Reply = Result<Value, String>;

#[derive(Default)]
struct Agent {
    programs: HashMap<Id, Running>,
    settings: Vec<Setting>,
    scratch: Option<Scratch>,
    cluster: Option<Cluster>,
    smc: Option<smc::Enabled>,
}

impl Agent {
    fn program(&mut self, id: Id) -> Result<&mut Running> {
        self.programs.get_mut(&id).context("no such program")
    }

    fn answer(&mut self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Describe => json!(machine::describe()?),
            Request::Counters => match &mut self.smc {
                Some(smc) => json!(machine::counters()?.plus(&smc.counters()?)),
                None => json!(machine::counters()?),
            },
            Request::Parameter(name) => json!(machine::parameter(&name)?),
            Request::Set { path, value } => {
                self.settings.push(Setting::change(path.into(), &value)?);
                Value::Null
            }
            Request::EnableSmc => {
                self.smc = Some(smc::Enabled::new()?);
                Value::Null
            }
            Request::Gid(address) => json!(machine::gid_toward(address)?),
            Request::Scratch => {
                self.scratch = None;
                json!(self.scratch.insert(Scratch::new("sdp-bench")?).path())
            }
            Request::Start(launch, words) => {
                let program = Running::start(launch, &words)?;
                let id = program.id();
                self.programs.insert(id, program);
                json!(id)
            }
            Request::AwaitListener(id, table, port) => {
                let server = self.program(id)?;
                json!(eventually("the server to listen", START_UP, || {
                    server.check_alive()?;
                    table.has_listener(port)
                })?)
            }
            Request::Hear(id) => json!(self.program(id)?.hear()?),
            Request::Prompt(id) => json!(self.program(id)?.prompt()?),
            Request::Cpu(id) => json!(self.program(id)?.cpu()?),
            Request::Finish(id) => json!(self.program(id)?.finish()?),
            Request::AwaitClients { socket, clients } => {
                json!(redis::await_clients(&socket, clients)?)
            }
            Request::CountRequests { socket, requests } => json!(redis::count(&socket, requests)?),
            Request::Cluster => {
                let cluster = self.cluster.take().map_or_else(Cluster::new, Ok)?;
                let cluster = self.cluster.insert(cluster);
                json!((&cluster.bin, &cluster.data))
            }
            Request::AwaitCluster(id) => json!(eventually("PostgreSQL", START_UP, || {
                self.program(id)?.check_alive()?;
                Ok(self.cluster.as_ref().is_some_and(|cluster| cluster.is_ready(id)))
            })?),
            Request::Reset => {
                self.programs.clear();
                self.settings.clear();
                self.scratch = None;
                Value::Null
            }
        })
    }
}

pub fn serve() -> Result<()> {
    use io::Write;
    machine::allow_many_files()?;
    let mut agent = Agent::default();
    for line in io::stdin().lines() {
        let request = serde_json::from_str(&line?).context("the other sdp-bench is not like us")?;
        let reply: Reply = agent.answer(request).map_err(|error| format!("{error:#}"));
        writeln!(io::stdout(), "{}", json!(reply))?;
    }
    Ok(())
}

/// Waits up to `limit` for a condition.
pub fn eventually(
    what: &str,
    limit: Duration,
    mut condition: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(5));
    while !condition()? {
        ensure!(start.elapsed() < limit, "waited {limit:?} in vain for {what}");
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
    Ok(())
}
