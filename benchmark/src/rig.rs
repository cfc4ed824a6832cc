//! The two hosts, as the programs use them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;

use crate::agent::{eventually, Id, Launch, Request, Table};
use crate::counters::Counters;
use crate::host::Host;

pub const SOFT_ROCE_READS: &str = "/sys/module/sdp/parameters/soft_roce_reads";
/// The longest wait for closed connections to be gone.
const SETTLING: Duration = Duration::from_secs(120);

/// What a nanosecond of the hosts' clocks is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clock {
    Instructions,
    Wall,
}

/// Where the hosts are, and how they are to be driven.
pub struct Setup {
    pub server: IpAddr,
    /// The words before a command that is to run on the client, and on the server.
    pub shells: [Vec<String>; 2],
    /// Whether the hosts are a guest's, whose configuration we may change.
    pub lab: bool,
    pub clock: Clock,
    pub scale: u64,
    /// The first of the server's ports.
    pub port: u16,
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
    pub lab: bool,
    /// The SDP connections that other programs had when we began.
    bystanders: u64,
}

impl Rig {
    pub fn new(setup: &Setup) -> Result<Self> {
        let mut client = Host::reach("client", &setup.shells[0])?;
        let mut server = Host::reach("server", &setup.shells[1])?;
        let descriptions = [client.ask(Request::Describe)?, server.ask(Request::Describe)?];
        let mut rig = Self {
            client,
            server,
            descriptions,
            clock: setup.clock,
            scale: setup.scale,
            address: (setup.server, setup.port.saturating_sub(1)).into(),
            lab: setup.lab,
            bystanders: 0,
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
}
