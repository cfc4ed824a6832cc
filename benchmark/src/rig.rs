//! The two hosts, and the taking of one sample between them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::agent::{eventually, Id, Launch, Request, Table};
use crate::counters::{Counters, SMC_BYTES, SMC_FALLBACKS};
use crate::ends::{Job, Path};
use crate::host::Host;
use crate::options::Options;
use crate::programs::{Program, Sample};
use crate::transport::Transport;

/// The longest wait for closed connections to be gone.
const SETTLING: Duration = Duration::from_secs(120);
/// How many connections SMC-R may leave on TCP while it sets up its devices.
const SMC_ATTEMPTS: usize = 4;
const POLLING_TIME: &str = "/etc/rdma/rsocket/polling_time";

/// What a nanosecond of the hosts' clocks is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clock {
    Instructions,
    Wall,
}

pub struct Rig {
    pub client: Host,
    pub server: Host,
    /// What the client and the server say of themselves.
    pub descriptions: [String; 2],
    pub clock: Clock,
    /// Each program's count is multiplied by this.
    pub scale: u64,
    /// Where the present sample's server is. No earlier one has left connections there.
    pub address: SocketAddr,
    lab: bool,
    /// The SDP connections that other programs had when we began.
    bystanders: u64,
    /// Whether SMC-R works, once that has been tried.
    smc: Option<bool>,
}

impl Rig {
    pub fn new(options: &Options) -> Result<Self> {
        let mut client = Host::reach("client", &options.shells[0])?;
        let mut server = Host::reach("server", &options.shells[1])?;
        let descriptions = [client.ask(Request::Describe)?, server.ask(Request::Describe)?];
        let mut rig = Self {
            client,
            server,
            descriptions,
            clock: options.clock,
            scale: options.scale,
            address: (options.server, options.port.saturating_sub(1)).into(),
            lab: options.lab,
            bystanders: 0,
            smc: None,
        };
        rig.bystanders = rig.counters()?.get("connections");
        Ok(rig)
    }

    pub fn ip(&self) -> IpAddr {
        self.address.ip()
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    pub fn zero_copy_threshold(&mut self) -> Result<u64> {
        self.client.ask(Request::Parameter("sdp_zcopy_thresh".into()))
    }

    /// The sum of both hosts'.
    pub fn counters(&mut self) -> Result<Counters> {
        let client: Counters = self.client.ask(Request::Counters)?;
        Ok(client.plus(&self.server.ask(Request::Counters)?))
    }

    /// Changes a setting on both hosts, for the rest of this sample.
    pub fn set(&mut self, path: &str, value: &str) -> Result<()> {
        let request = || Request::Set { path: path.into(), value: value.into() };
        self.client.tell(request())?;
        // The lab's hosts have the same files.
        if self.lab {
            return Ok(());
        }
        self.server.tell(request())
    }

    /// Starts a server, and waits until it listens at this sample's port.
    pub fn serve(&mut self, launch: Launch, line: &str) -> Result<Id> {
        let table = if matches!(launch, Launch::Native) { Table::Sdp } else { Table::Tcp };
        self.serve_in(table, launch, line)
    }

    pub fn serve_in(&mut self, table: Table, launch: Launch, line: &str) -> Result<Id> {
        let id = self.server.start(launch, line)?;
        self.server.tell(Request::AwaitListener(id, table, self.port()))?;
        Ok(id)
    }

    /// Waits until the connections that we have closed are gone.
    pub fn settle(&mut self) -> Result<()> {
        let gone = || Ok(self.counters()?.get("connections") <= self.bystanders);
        eventually("SDP's connections to end", SETTLING, gone)
    }

    /// Whether these hosts can run a transport. It is said once if SMC-R cannot.
    pub fn offers(&mut self, transport: Transport) -> bool {
        match (transport, self.smc) {
            // It takes a file in /etc, and with CPUs to spare it is no help to rsockets.
            (Transport::RsocketsNoSpin, _) => self.lab,
            (Transport::Smc, Some(works)) => works,
            (Transport::Smc, None) => {
                let say = |error: &_| println!("\nSMC-R is left out: {error:#}");
                let works = self.start_smc().inspect_err(say).is_ok();
                *self.smc.insert(works)
            }
            _ => true,
        }
    }

    fn start_smc(&mut self) -> Result<()> {
        self.client.tell(Request::EnableSmc)?;
        self.server.tell(Request::EnableSmc)?;
        let trial = Program::Own(Job::Flow { size: 64, path: Path::Default }, 16);
        let mut outcome = self.sample(trial, Transport::Smc);
        for _ in 1..SMC_ATTEMPTS {
            outcome = outcome.or_else(|_| self.sample(trial, Transport::Smc));
        }
        outcome.map(drop)
    }

    /// Runs a program once. That fails unless the counters bear out the transport.
    pub fn sample(&mut self, program: Program, transport: Transport) -> Result<Sample> {
        self.address.set_port(self.port().checked_add(1).context("no ports are left")?);
        self.settle()?;
        if transport == Transport::RsocketsNoSpin {
            self.set(POLLING_TIME, "0")?;
        }
        let before = self.counters()?;
        let sample = program.run(self, transport);
        self.client.tell(Request::Reset)?;
        self.server.tell(Request::Reset)?;
        let (sample, rise) = (sample?, self.counters()?.since(&before));

        rise.unmoved(SMC_FALLBACKS)?;
        for (label, is_carrier) in
            [("rx_bytes", transport.is_sdp()), (SMC_BYTES, transport == Transport::Smc)]
        {
            if is_carrier {
                rise.at_least(label, sample.stream_bytes)?;
            } else {
                rise.unmoved(label)?;
            }
        }
        if transport == Transport::Upgraded {
            rise.at_least("upgrades", 2)?;
        }
        Ok(sample)
    }
}
