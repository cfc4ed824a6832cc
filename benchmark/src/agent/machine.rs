//! What an agent reads from its host, and the little that it changes there.

use std::fs::{self, DirBuilder, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, thread};

use anyhow::{Context, Result};
use nix::sys::resource::{getrlimit, setrlimit, Resource};
use nix::sys::utsname::uname;
use serde::{Deserialize, Serialize};

use crate::counters::Counters;

pub fn describe() -> Result<String> {
    let (system, cpus) = (uname()?, thread::available_parallelism()?.get());
    let [name, release] = [system.nodename(), system.release()].map(|word| word.to_string_lossy());
    Ok(format!("{name}, Linux {release}, {cpus} CPU{}", if cpus == 1 { "" } else { "s" }))
}

pub fn allow_many_files() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

fn read_modules(path: &str) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("is sdp.ko loaded? {path}"))
}

pub fn counters() -> Result<Counters> {
    Ok(Counters::parse(&read_modules("/proc/net/sdpstats")?))
}

pub fn parameter(name: &str) -> Result<u64> {
    Ok(read_modules(&format!("/sys/module/sdp/parameters/{name}"))?.trim().parse()?)
}

/// Where a listener shows.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Table {
    Tcp,
    Sdp,
    RdmaCm,
}

impl Table {
    pub fn has_listener(self, port: u16) -> Result<bool> {
        let has_port = |row: &str| {
            row.split_whitespace().nth(1).is_some_and(|at| at.ends_with(&format!(":{port:04X}")))
        };
        Ok(match self {
            Self::Tcp => ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().any(|path| {
                // Listeners come first, and thousands of rows may follow them.
                let file = File::open(path).into_iter();
                let rows = file.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
                let listens = |row: &String| row.split_whitespace().nth(3) == Some("0A");
                rows.skip(1).take_while(listens).any(|row| has_port(&row))
            }),
            Self::Sdp => read_modules("/proc/net/sdp")?.lines().any(|row| {
                let state = row.split_whitespace().last().unwrap_or_default();
                state.trim_start_matches('0') == "A" && has_port(row)
            }),
            Self::RdmaCm => {
                let ids = Command::new("rdma").args(["resource", "show", "cm_id"]).output();
                let ids = String::from_utf8(ids.context("running rdma")?.stdout)?;
                ids.lines().any(|id| id.contains("LISTEN") && id.contains(&format!(":{port}")))
            }
        })
    }
}

/// An entry of a RoCE device's table of addresses.
#[derive(Debug, Deserialize, Serialize)]
pub struct Gid {
    pub device: String,
    pub port: u32,
    pub index: u32,
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = (String, PathBuf)> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
}

/// Where an address has entries for both versions of RoCE, the later is version 2's.
pub fn gid_toward(peer: IpAddr) -> Result<Option<Gid>> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // This only looks up the route.
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect((peer, 9))?;
    let ours = socket.local_addr()?.ip();
    let is_ours = |path: &Path| {
        let gid = fs::read_to_string(path).ok().and_then(|gid| gid.trim().parse::<Ipv6Addr>().ok());
        gid.is_some_and(|gid| gid.to_canonical() == ours)
    };
    for (device, path) in entries("/sys/class/infiniband") {
        for (port, path) in entries(path.join("ports")) {
            let found = entries(path.join("gids")).filter(|(_, path)| is_ours(path));
            if let Some(index) = found.filter_map(|(index, _)| index.parse().ok()).max() {
                return Ok(Some(Gid { device, port: port.parse()?, index }));
            }
        }
    }
    Ok(None)
}

/// A file of settings, which is put back or removed when this is dropped.
pub struct Setting {
    path: PathBuf,
    former: Option<String>,
}

impl Setting {
    pub fn change(path: PathBuf, value: &str) -> Result<Self> {
        let former = fs::read_to_string(&path).ok();
        let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
        folder
            .and_then(|()| fs::write(&path, value))
            .with_context(|| path.display().to_string())?;
        Ok(Self { path, former })
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        let outcome = match &self.former {
            Some(former) => fs::write(&self.path, former),
            None => fs::remove_file(&self.path),
        };
        if let Err(error) = outcome {
            eprintln!("sdp-bench: restoring {}: {error}", self.path.display());
        }
    }
}

/// A private folder, which is removed when this is dropped.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new(name: &str) -> Result<Self> {
        let path = env::temp_dir().join(format!("{name}-{}", process::id()));
        DirBuilder::new().mode(0o700).create(&path).with_context(|| path.display().to_string())?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
