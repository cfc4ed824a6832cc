//! The self-test's step for direct placement.

#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::ptr;

use anyhow::{Context, Result};
use sdp_iomap::{iomap, iounmap, iowrite};

use super::session::Session;
use super::streams::NO_ZERO_COPY;
use super::{check_seal, sealed, Outcome};

const LEN: usize = 256 << 10;

/// Each end maps a buffer, which the other fills.
pub fn prove(session: &mut Session) -> Result<Outcome> {
    let mut buffer = vec![0; LEN];
    let mut stream = session.native()?;
    if !session.devices_have(|it| it.has_zero_copy)? {
        return Ok(NO_ZERO_COPY);
    }
    let place = ptr::from_mut(buffer.as_mut_slice());
    // SAFETY: Nothing uses the buffer until it is unmapped, and the socket is closed before it goes.
    let mapped = match unsafe { iomap(&stream, place, libc::PROT_WRITE, 0) } {
        Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => false,
        result => result.map(|_| true).context("mapping")?,
    };
    if !session.both(mapped)? {
        return Ok(Outcome::Skipped(
            "no mapping can be made, as when DMA goes through bounce buffers",
        ));
    }
    // A byte follows the news of the mapping, and then the placed bytes.
    let meet = |stream: &mut std::net::TcpStream| {
        stream.write_all(&[0]).and_then(|()| stream.read_exact(&mut [0]))
    };
    meet(&mut stream)?;
    let (bytes, mut sent) = (sealed(LEN), 0);
    while sent < LEN {
        sent +=
            iowrite(&stream, &bytes[sent..], sent as i64, libc::MSG_NOSIGNAL).context("writing")?;
    }
    meet(&mut stream)?;
    iounmap(&stream, place).context("unmapping")?;
    check_seal(&buffer).map(|()| Outcome::Proved(LEN as u64))
}
