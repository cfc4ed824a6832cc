//! The command line.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::{env, process};

use anyhow::{ensure, Context, Result};
use lexopt::prelude::*;

use crate::rig::{Clock, Setup};
use crate::transport::Transport;
use crate::works;

const USAGE: &str = "\
usage: sdp-bench --server ADDRESS --shell COMMAND [OPTION]... [WORK]...
       sdp-bench --lab [OPTION]... [WORK]...

Measures SDP beside its peers, from this host to a server. Run it as root, with sdp.ko loaded
and sdp-bench, sdp, qperf, perftest, rdmacm-utils, Redis, nginx, wrk and PostgreSQL on both.

  --server ADDRESS  the server's IP address on the RDMA link
  --shell COMMAND   what runs a command on the server, such as 'ssh root@server'
  --lab             between namespaces a and b of a guest of qemu/run
  --only LIST       these transports alone, with commas between them
  --rounds N        how often to take each figure; the default is 5, and 1 under --icount
  --scale N         N times as many messages; the default is 100, and 1 with --lab
  --port N          the first of the server's ports, of which each sample takes one; 17000
  --output FOLDER   write the samples as JSON there, and the plot as SVG
";

const LAB_SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

pub struct Options {
    pub setup: Setup,
    pub works: Vec<String>,
    pub transports: Vec<Transport>,
    pub rounds: usize,
    pub output: Option<PathBuf>,
}

impl Options {
    pub fn parse() -> Result<Self> {
        let (mut server, mut shell, mut rounds, mut scale) = (None, None, None, None);
        let (mut lab, mut port, mut output) = (false, 17000, None);
        let (mut works, mut transports) = (Vec::new(), Transport::ALL.to_vec());
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Long("server") => server = Some(parser.value()?.parse()?),
                Long("shell") => shell = Some(parser.value()?.string()?),
                Long("lab") => lab = true,
                Long("only") => {
                    let list = parser.value()?.string()?;
                    transports = list.split(',').map(Transport::named).collect::<Result<_>>()?;
                }
                Long("rounds") => rounds = Some(parser.value()?.parse()?),
                Long("scale") => scale = Some(parser.value()?.parse()?),
                Long("port") => port = parser.value()?.parse()?,
                Long("output") => output = Some(parser.value()?.into()),
                Short('h') | Long("help") => {
                    let transports = Transport::ALL.map(Transport::key).join(", ");
                    println!("{USAGE}\nWorks: {}\nTransports: {transports}", works::names());
                    process::exit(0);
                }
                Value(name) => works.push(name.string()?),
                _ => return Err(argument.unexpected().into()),
            }
        }
        works::check(&works)?;

        let (server, shells) = if lab {
            ensure!(env::var_os("SDP_KERNEL").is_some(), "--lab is for a guest of qemu/run");
            ensure!(server.is_none() && shell.is_none(), "--lab has its own server");
            (LAB_SERVER.into(), ["a", "b"].map(|side| format!("nsenter --net=/run/netns/{side}")))
        } else {
            let server = server.context("--server or --lab is needed")?;
            (server, [String::new(), shell.context("--server needs --shell")?])
        };
        let shells = shells.map(|shell| shell.split_whitespace().map(Into::into).collect());
        let counts = env::var("SDP_ICOUNT").is_ok_and(|value| !value.is_empty());
        let clock = if counts { Clock::Instructions } else { Clock::Wall };
        let rounds = rounds.unwrap_or(if counts { 1 } else { 5 });
        let scale = scale.unwrap_or(if lab { 1 } else { 100 });
        ensure!((1..=1000).contains(&rounds), "--rounds is from 1 to 1000");
        ensure!((1..=10_000).contains(&scale), "--scale is from 1 to 10000");
        let setup = Setup { server, shells, lab, clock, scale, port };
        Ok(Self { setup, works, transports, rounds, output })
    }
}
