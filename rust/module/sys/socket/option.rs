// SPDX-License-Identifier: GPL-2.0

//! The values of `setsockopt` and `getsockopt`.

use super::super::bindings;
use crate::sys::prelude::*;
use kernel::uaccess::UserSlice;

/// A value being set.
///
/// # Invariants
///
/// `pointer` is to user memory, or to `len` bytes of the kernel's.
pub(crate) struct OptionIn {
    pub(super) pointer: bindings::sockptr_t,
    pub(super) len: u32,
}

impl OptionIn {
    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    /// The first bytes. Fewer than `N` is `EINVAL`.
    pub(crate) fn read<const N: usize>(&self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        if self.len() < N {
            return Err(EINVAL);
        }
        // SAFETY: `bytes` is `N` long, and the value is no shorter.
        match unsafe {
            bindings::sdp_copy_from_sockptr(bytes.as_mut_ptr().cast(), &self.pointer, N)
        } {
            0 => Ok(bytes),
            _ => Err(EFAULT),
        }
    }

    /// A name of up to 15 bytes, as TCP reads one, and zeros after it.
    pub(crate) fn name(&self) -> Result<[u8; 16]> {
        let (mut name, len) = ([0; 16], self.len().min(15));
        // SAFETY: `name` and the value are both at least `len` long.
        let failed = unsafe {
            bindings::sdp_copy_from_sockptr(name.as_mut_ptr().cast(), &self.pointer, len)
        };
        name.iter_mut().skip_while(|byte| **byte != 0).for_each(|byte| *byte = 0);
        (failed == 0).then_some(name).ok_or(EFAULT)
    }

    pub(crate) fn int(&self) -> Result<i32> {
        self.read().map(i32::from_ne_bytes)
    }
}

/// The program's room for a value, and for its length.
pub(crate) struct OptionOut {
    pub(super) value: UserPtr,
    pub(super) len: UserPtr,
}

impl OptionOut {
    pub(crate) fn room(&self) -> Result<usize> {
        let room: i32 = UserSlice::new(self.len, size_of::<i32>()).reader().read()?;
        room.try_into().map_err(|_| EINVAL)
    }

    /// Writes as much of a value as there is room for.
    pub(crate) fn write(&self, bytes: &[u8]) -> Result {
        let bytes = bytes.get(..self.room()?).unwrap_or(bytes);
        UserSlice::new(self.len, size_of::<i32>()).writer().write(&(bytes.len() as i32))?;
        UserSlice::new(self.value, bytes.len()).writer().write_slice(bytes)
    }

    pub(crate) fn write_int(&self, value: i32) -> Result {
        self.write(&value.to_ne_bytes())
    }

    pub(crate) fn write_tcp_info(&self, info: &bindings::tcp_info) -> Result {
        // SAFETY: The structure is integers without padding, as it must be to cross to programs.
        self.write(unsafe {
            core::slice::from_raw_parts(core::ptr::from_ref(info).cast(), size_of_val(info))
        })
    }
}
