// SPDX-License-Identifier: GPL-2.0

//! The argument of the ioctls of direct placement.

use super::super::bindings;
use super::{Outgoing, Socket};
use crate::sys::prelude::*;
use core::cell::Cell;
use kernel::error::to_result;
use kernel::types::Opaque;
use kernel::uaccess::UserSlice;

/// A copy of a `struct sdp_iorange`.
pub(crate) struct Placement {
    pub(crate) command: u32,
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) offset: i64,
    pub(crate) protection: u32,
    pub(crate) flags: u32,
    place: UserPtr,
    /// Two messages at once could be swapped, and one would then outlive its header.
    has_message: Cell<bool>,
}

impl Placement {
    /// Returns `None` for another ioctl.
    pub(super) fn read(command: u32, argument: usize) -> Option<Result<Self>> {
        let (commands, place) =
            (bindings::SDP_IOC_MAP..=bindings::SDP_IOC_WRITE, UserPtr::from_addr(argument));
        commands.contains(&command).then(|| {
            let mut reader = UserSlice::new(place, size_of::<bindings::sdp_iorange>()).reader();
            let (offset, address, len) = (reader.read()?, reader.read()?, reader.read()?);
            Ok(Self {
                command,
                address,
                len,
                offset,
                protection: reader.read()?,
                flags: reader.read()?,
                place,
                has_message: Cell::new(false),
            })
        })
    }

    /// Tells the program the offset, which is the first member.
    pub(crate) fn answer(&self, offset: i64) -> Result {
        UserSlice::new(self.place, size_of::<i64>()).writer().write(&offset)
    }

    /// Runs `send` on the range as a message, which may not block if the socket may not. It can
    /// be done once.
    pub(crate) fn with_message<T>(
        &self,
        socket: &Socket,
        send: impl FnOnce(&mut Outgoing) -> Result<T>,
    ) -> Result<T> {
        if self.has_message.replace(true) {
            return Err(EINVAL);
        }
        let header = Opaque::<bindings::msghdr>::zeroed();
        let (address, len) =
            (usize::try_from(self.address).map_err(|_| EFAULT)?, self.len as usize);
        // SAFETY: The header is ours and zeroed, and the range is only ever taken as the user's.
        to_result(unsafe { bindings::sdp_msghdr_import(header.get(), address, len) })?;
        // SAFETY: It is ours until this call returns, and its iterator is a source.
        let mut message = unsafe { Outgoing::new(header.get()) }?;
        let nonblocking = if socket.is_nonblocking() { bindings::MSG_DONTWAIT } else { 0 };
        message.set_flags(self.flags & !bindings::MSG_SPLICE_PAGES | nonblocking);
        send(&mut message)
    }
}
