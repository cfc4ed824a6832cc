//! The self-test's step for datagrams.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::{bail, Result};
use sdp_abi::{AF_INET6_SDP, AF_INET_SDP};
use socket2::{Socket, Type};

use super::session::{row, Session, LIMIT};
use super::{check_seal, machine, sealed, Outcome};

/// From one that is sent inline to one that just fits a packet on ordinary Ethernet.
const SIZES: [usize; 3] = [5, 150, 900];
const PAUSE: Duration = Duration::from_millis(20);

/// Sends rounds of datagrams until all of one have come by UD send at both ends.
pub fn prove(session: &mut Session) -> Result<Outcome> {
    if session.ours.ip() == session.theirs.ip() {
        return Ok(Outcome::Skipped("they use RDMA only between two hosts"));
    }
    if !session.both(!session.device.as_deref().is_some_and(machine::is_iwarp))? {
        return Ok(Outcome::Skipped("iWARP has none"));
    }
    let family = if session.ours.is_ipv6() { AF_INET6_SDP } else { AF_INET_SDP };
    let socket = Socket::new(family.into(), Type::DGRAM, None)?;
    socket.bind(&session.ours.into())?;
    socket.connect(&session.theirs.into())?;
    socket.set_read_timeout(Some(PAUSE))?;
    let (socket, began) = (UdpSocket::from(socket), Instant::now());
    let by_ud = || Ok::<u64, anyhow::Error>(row(&socket)?["ud_rx"].as_u64().unwrap_or(0));
    while began.elapsed() < LIMIT {
        let before = by_ud()?;
        session.swap(0)?;
        SIZES.into_iter().try_for_each(|len| socket.send(&sealed(len)).map(drop))?;
        let mut total = 0;
        for _ in SIZES {
            let mut bytes = [0; 1024];
            match socket.recv(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                received => {
                    let len = received?;
                    check_seal(&bytes[..len])?;
                    total += len;
                }
            }
        }
        if session
            .both(total == SIZES.iter().sum::<usize>() && by_ud()? - before >= SIZES.len() as u64)?
        {
            return Ok(Outcome::Proved(total as u64));
        }
    }
    bail!("they are lost, or stay on UDP")
}
