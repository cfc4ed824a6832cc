//! The self-test's steps for a stream's paths.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::{bail, ensure, Context, Result};
use sdp_policy::ulp::{self, Received};

use super::session::{Session, LIMIT};
use super::{check_seal, sealed, Outcome};
use crate::reason;

pub const NO_ZERO_COPY: Outcome = Outcome::Skipped("a device is not used for zero copy");
/// The largest that Linux has.
const PAGE: usize = 64 << 10;
const BULK: usize = 512 << 10;
/// Neither a sender nor a reader offers its peer a buffer this short.
const SHORT: usize = 64 << 10;
/// A step has so many rounds even on a host where they outlast [`LIMIT`].
const MIN_ROUNDS: u32 = 6;
/// From one that is sent inline to several buffers.
const SIZES: [usize; 6] = [5, 60, 200, 1000, 4080, 40_000];

/// Carries sealed bytes each way, in writes and reads of at most these sizes.
fn exchange(
    session: &Session,
    mut stream: &TcpStream,
    len: usize,
    [write, read]: [usize; 2],
) -> Result<()> {
    for sends in [session.is_server(), !session.is_server()] {
        if sends {
            sealed(len).chunks(write).try_for_each(|it| stream.write_all(it)).context("sending")?;
        } else {
            check_seal(&receive(stream, len, read).context("receiving")?)?;
        }
    }
    Ok(())
}

/// Each read begins a page: through bounce buffers, a registration that begins within one ends with it.
fn receive(mut stream: &TcpStream, len: usize, most: usize) -> Result<Vec<u8>> {
    let (mut bytes, mut room) = (Vec::new(), vec![0; most + PAGE]);
    let start = room.as_ptr().align_offset(PAGE);
    while bytes.len() < len {
        let buffer = &mut room[start..][..most.min(len - bytes.len())];
        let count = stream.read(buffer)?;
        ensure!(count > 0, "the stream has ended early");
        bytes.extend_from_slice(&buffer[..count]);
    }
    Ok(bytes)
}

/// What tells how many bytes have come by a path from now on. They count as they arrive.
fn meter(stream: &TcpStream, path: fn(Received) -> u64) -> Result<impl Fn() -> Result<u64> + '_> {
    let before = path(ulp::received(stream.as_fd())?);
    Ok(move || Ok(path(ulp::received(stream.as_fd())?) - before))
}

/// Repeats a round until it has counted bytes at both ends, and returns how many it has here.
fn until_used(session: &mut Session, round: impl Fn(&mut Session) -> Result<u64>) -> Result<u64> {
    let (began, mut count) = (Instant::now(), 0);
    for _ in (0..).take_while(|&rounds| rounds < MIN_ROUNDS || began.elapsed() < LIMIT) {
        count = round(session)?.max(count);
        if session.both(count > 0)? {
            return Ok(count);
        }
    }
    bail!("the bytes are right, but have gone another way")
}

pub fn buffered(session: &mut Session) -> Result<Outcome> {
    let stream = &session.native()?;
    let count = meter(stream, |it| it.bcopy)?;
    let round = |session: &mut Session| {
        SIZES.into_iter().try_for_each(|len| exchange(session, stream, len, [len; 2]))?;
        count()
    };
    until_used(session, round).map(Outcome::Proved)
}

/// The sender offers its pages, and the reader fetches them.
pub fn read(session: &mut Session) -> Result<Outcome> {
    let _probe = session.native()?;
    if !session.devices_have(|it| it.has_reads)? {
        return Ok(Outcome::Skipped("soft-RoCE has no Reads unless soft_roce_reads is 1"));
    }
    zero_copy(session, [BULK, SHORT])
}

/// The reader offers its pages. The sender offers none, so bytes reach them only by its Writes.
pub fn write(session: &mut Session) -> Result<Outcome> {
    zero_copy(session, [SHORT, BULK])
}

/// A connection that has missed its peer, as on a busy host, copies for ever longer before it tries
/// again. So each round has a new one.
fn zero_copy(session: &mut Session, sizes: [usize; 2]) -> Result<Outcome> {
    // It names the device only while the other end keeps it open.
    let _probe = session.native()?;
    if !session.devices_have(|it| it.has_zero_copy)? {
        return Ok(NO_ZERO_COPY);
    }
    let round = |session: &mut Session| {
        let stream = &session.native()?;
        let count = meter(stream, |it| it.zcopy)?;
        exchange(session, stream, 4 * BULK, sizes)?;
        count()
    };
    until_used(session, round).map(Outcome::Proved)
}

/// To RDMA, back to TCP, and to RDMA again.
pub fn moves(session: &mut Session) -> Result<Outcome> {
    let (stream, mut total) = (&session.auto()?, 0);
    for to_rdma in [true, false, true] {
        let count = meter(stream, if to_rdma { |it| it.bcopy } else { |it| it.tcp })?;
        let round = |session: &mut Session| {
            // If it cannot be asked for, the reason says why.
            let ask = if to_rdma { ulp::ask_to_move } else { ulp::ask_to_return };
            let _ = (!session.is_server()).then(|| ask(stream.as_fd()));
            exchange(session, stream, 20_000, [BULK; 2])?;
            count()
        };
        let why = || ulp::reason(stream.as_fd()).map_or("unknown", |it| reason::explain(it).0);
        total += until_used(session, round).with_context(why)?;
    }
    Ok(Outcome::Proved(total))
}
