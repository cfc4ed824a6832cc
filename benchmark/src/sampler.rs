//! The taking of one sample, on a transport that the hosts offer.

use anyhow::{Context, Result};

use crate::agent::Request;
use crate::counters::{SMC_BYTES, SMC_FALLBACKS};
use crate::ends::{Job, Path};
use crate::programs::{Program, Sample};
use crate::rig::Rig;
use crate::transport::Transport;

/// How many connections SMC-R may leave on TCP while it sets up its devices.
const SMC_ATTEMPTS: usize = 4;
const POLLING_TIME: &str = "/etc/rdma/rsocket/polling_time";

pub struct Sampler {
    pub rig: Rig,
    /// Whether SMC-R works, once that has been tried.
    smc: Option<bool>,
}

impl Sampler {
    pub fn new(rig: Rig) -> Self {
        Self { rig, smc: None }
    }

    /// Whether these hosts can run a transport. It is said once if SMC-R cannot.
    pub fn offers(&mut self, transport: Transport) -> bool {
        match (transport, self.smc) {
            // It takes a file in /etc, and with CPUs to spare it is no help to rsockets.
            (Transport::RsocketsNoSpin, _) => self.rig.lab,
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
        self.rig.client.tell(Request::EnableSmc)?;
        self.rig.server.tell(Request::EnableSmc)?;
        let trial = Program::Own(Job::Flow { size: 64, path: Path::Default }, 16);
        let mut outcome = self.sample(trial, Transport::Smc);
        for _ in 1..SMC_ATTEMPTS {
            outcome = outcome.or_else(|_| self.sample(trial, Transport::Smc));
        }
        outcome.map(drop)
    }

    /// Runs a program once. That fails unless the counters bear out the transport.
    pub fn sample(&mut self, program: Program, transport: Transport) -> Result<Sample> {
        let rig = &mut self.rig;
        rig.address.set_port(rig.port().checked_add(1).context("no ports are left")?);
        rig.settle()?;
        if transport == Transport::RsocketsNoSpin {
            rig.set(POLLING_TIME, "0")?;
        }
        let before = rig.counters()?;
        let sample = program.run(rig, transport);
        rig.client.tell(Request::Reset)?;
        rig.server.tell(Request::Reset)?;
        let (sample, rise) = (sample?, rig.counters()?.since(&before));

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
        if matches!(transport, Transport::Upgraded | Transport::Resumable) {
            rise.at_least("upgrades", 2)?;
        }
        Ok(sample)
    }
}
