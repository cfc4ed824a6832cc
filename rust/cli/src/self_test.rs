//! `sdp check --self-test`: carries checksummed bytes by every path, and prints a report that is fit
//! to be published.
//!
//! Both ends take the same steps. A plain TCP connection keeps them in step, and each step has
//! sockets of its own, so that one failure spoils no other.

mod datagrams;
mod machine;
mod placement;
mod session;
mod streams;

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::thread;
use std::time::Duration;

use anyhow::{anyhow, bail, Context, Result};

use crate::{check, installation, say};
use session::{Session, PORT};

/// How long `--serve` waits for its peer.
const SERVE_LIMIT: Duration = Duration::from_secs(600);

/// How a step that has not failed has ended.
enum Outcome {
    /// So many bytes have arrived by its path.
    Proved(u64),
    Skipped(&'static str),
}

type Step = fn(&mut Session) -> Result<Outcome>;

const STEPS: [(&str, Step); 6] = [
    ("buffered", streams::buffered),
    ("read", streams::read),
    ("write", streams::write),
    ("placement", placement::prove),
    ("datagrams", datagrams::prove),
    ("moves", streams::moves),
];

/// Returns whether no step has failed.
pub fn run(host: Option<&str>) -> Result<bool> {
    need_module()?;
    if let Some(host) = host {
        let cure = "cannot reach the other host: run `sdp check --serve` there";
        let session =
            Session::connect(host, PORT).with_context(|| format!("{cure}, and allow port {PORT}"));
        return take_steps(session?, &mut io::stdout());
    }
    let listener = session::listen((Ipv4Addr::LOCALHOST, 0).into())?;
    let client = Session::connect("127.0.0.1", listener.local_addr()?.port())?;
    let server = Session::accept(listener, SERVE_LIMIT)?;
    thread::spawn(|| take_steps(server, &mut io::sink()));
    take_steps(client, &mut io::stdout())
}

pub fn serve() -> Result<bool> {
    need_module()?;
    let listener: TcpListener =
        session::listen_everywhere().with_context(|| format!("port {PORT}"))?;
    say("waiting ten minutes for `sdp check --self-test HOST` on the other host");
    take_steps(Session::accept(listener, SERVE_LIMIT)?, &mut io::stdout())
}

fn need_module() -> Result<()> {
    if check::try_module().is_err() && !installation::is_loaded() {
        bail!("{}: {}", installation::NO_MODULE, installation::MODULE_CURE);
    }
    Ok(())
}

fn take_steps(mut session: Session, out: &mut dyn Write) -> Result<bool> {
    let mut passed = true;
    for (name, step) in STEPS {
        let ours = step(&mut session);
        let outcome = match session.conclude(ours.is_ok()).context("the other end has gone")? {
            false if ours.is_ok() => Err(anyhow!("it has failed at the other end")),
            _ => ours,
        };
        passed &= outcome.is_ok();
        match outcome {
            Ok(Outcome::Proved(count)) => {
                writeln!(out, "ok    {name:10} {count} bytes, with equal checksums")
            }
            Ok(Outcome::Skipped(why)) => writeln!(out, "skip  {name:10} {why}"),
            Err(error) => writeln!(out, "FAIL  {name:10} {error:#}"),
        }?;
    }
    for (name, fact) in machine::describe(session.device.as_deref()) {
        writeln!(out, "note  {name:10} {fact}")?;
    }
    Ok(passed)
}

/// Random bytes that end with their checksum.
fn sealed(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len - size_of::<u32>()];
    fastrand::fill(&mut bytes);
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

fn check_seal(bytes: &[u8]) -> Result<()> {
    match bytes.split_last_chunk() {
        Some((body, sum)) if crc32fast::hash(body).to_be_bytes() == *sum => Ok(()),
        _ => bail!("the bytes have arrived with a wrong checksum"),
    }
}

#[test]
fn a_changed_bit_breaks_the_seal() {
    let mut bytes = sealed(100);
    assert!(bytes.len() == 100 && check_seal(&bytes).is_ok());
    bytes[50] ^= 1;
    assert!(check_seal(&bytes).is_err());
}
