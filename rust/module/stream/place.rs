// SPDX-License-Identifier: GPL-2.0

//! Direct placement: `sdp_iomap`, `sdp_iounmap` and `sdp_iowrite`.

use super::send::{self, Progress};
use super::{timeout, Stop};
use crate::connection::{Connection, ConnectionGuard};
use crate::protocol::{Buffer, MappingId, Placing, Reach, Refusal, Step};
use crate::sys::abi::{
    MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, SDP_IOC_MAP, SDP_IOC_UNMAP, SDP_IOC_WRITE,
    SDP_IOMAP_WRITE,
};
use crate::sys::mm;
use crate::sys::pages::Pages;
use crate::sys::prelude::*;
use crate::sys::socket::{Placement, Socket};
use crate::sys::task::{self, Until, FOREVER};
use kernel::page::PAGE_SIZE;
use kernel::sync::Arc;

fn error(refusal: Refusal) -> Error {
    match refusal {
        Refusal::Unsupported => EOPNOTSUPP,
        Refusal::Closed => ENOTCONN,
        Refusal::Invalid => EINVAL,
        Refusal::Overlap => EEXIST,
        Refusal::TooMany => ENOSPC,
        Refusal::NoMemory => ENOMEM,
        Refusal::Unmapped => ENXIO,
    }
}

/// Serves one of the three ioctls.
pub(crate) fn place(
    connection: &Arc<Connection>,
    socket: &Socket,
    request: &Placement,
) -> Result<usize> {
    let buffer = Buffer { owner: mm::current_id(), address: request.address, len: request.len };
    if request.command == SDP_IOC_WRITE {
        socket.may_send()?;
    }
    let guard = &mut connection.lock();
    match request.command {
        SDP_IOC_MAP => map(guard, buffer, request).map(|()| 0),
        SDP_IOC_UNMAP => {
            let id = guard.endpoint().ok_or(ENOTCONN)?.find_mapping(buffer).map_err(error)?;
            guard.unmap(Some(id));
            Ok(0)
        }
        _ => write(guard, socket, buffer, request),
    }
}

fn map(guard: &mut ConnectionGuard<'_>, buffer: Buffer, request: &Placement) -> Result {
    let reach = match (request.protection, request.offset) {
        (0, -1..) => Reach::Local,
        (SDP_IOMAP_WRITE, -1) => Reach::Anywhere,
        (SDP_IOMAP_WRITE, offset @ 0..) => Reach::At(offset as u64),
        _ => return Err(EINVAL),
    };
    let (id, offset) = guard.endpoint().ok_or(ENOTCONN)?.map(buffer, reach).map_err(error)?;
    let offset = offset.map_or(request.offset.max(0), |offset| offset as i64);
    fill(guard, id, buffer, reach != Reach::Local)
        .and_then(|()| guard.unlocked(|| request.answer(offset)))
        .inspect_err(|_| guard.unmap(Some(id)))
}

/// Pins and registers a mapping's pages, a part at a time.
fn fill(guard: &mut ConnectionGuard<'_>, id: MappingId, buffer: Buffer, writable: bool) -> Result {
    let [mut address, mut left] = [buffer.address, buffer.len].map(|value| value as usize);
    let mut most = usize::MAX;
    while left > 0 {
        let pages = guard.unlocked(|| Pages::pin_longterm(address, left.min(most), writable))?;
        while guard.endpoint().is_some_and(|endpoint| endpoint.is_congested())
            && !task::is_being_killed()
        {
            guard.wait_regardless(Until::Killed, FOREVER);
        }
        if task::is_being_killed() {
            return Err(EINTR);
        }
        let pinned = pages.len();
        let taken =
            guard.endpoint().ok_or(ENOTCONN)?.extend_mapping(id, pages).map_err(error)? as usize;
        guard.touch();
        // Pages that do not fit in the device's memory region would stay pinned for nothing.
        if taken < pinned {
            most = taken.checked_next_multiple_of(PAGE_SIZE).unwrap_or(most);
        }
        (address, left) = (address.saturating_add(taken), left.saturating_sub(taken));
    }
    Ok(())
}

fn write(
    guard: &mut ConnectionGuard<'_>,
    socket: &Socket,
    buffer: Buffer,
    request: &Placement,
) -> Result<usize> {
    if request.flags & !(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE) != 0 {
        return Err(EINVAL);
    }
    let offset = u64::try_from(request.offset).map_err(|_| EINVAL)?;
    guard.endpoint().ok_or(ENOTCONN)?;
    request.with_message(socket, |message| {
        let (sock, flags) = (socket.sock(), message.flags());
        let zcopy_above = send::threshold(guard).filter(|_| flags & MSG_DONTWAIT == 0);
        let mut call = Placing::new(buffer, offset, zcopy_above);
        let (mut progress, mut wait) = (Progress::default(), timeout(flags, sock.send_timeout()));
        let stop = loop {
            let step = guard
                .endpoint()
                .map_or(Ok(Step::Closed), |endpoint| endpoint.place(&mut call, message));
            let step = step.map_err(|refusal| Stop::Error(error(refusal)));
            if let Err(stop) = step.and_then(|step| {
                progress.follow(step, guard, socket, &mut call.send, message, &mut wait)
            }) {
                break stop;
            }
        };
        guard.touch();
        match (guard.endpoint().map_or(0, |endpoint| endpoint.end_place(call)), stop) {
            (0, Stop::Error(error)) => Err(error),
            (0, Stop::Closed) => Err(guard.unlocked(|| sock.broken_pipe(flags))),
            (count, _) => Ok(count),
        }
    })
}
