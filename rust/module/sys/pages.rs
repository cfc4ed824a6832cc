// SPDX-License-Identifier: GPL-2.0

//! A program's pages, pinned for the length of one call.

use super::bindings;
use kernel::error::to_result;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

/// The most bytes in one [`Pages`], and the pages that they may touch.
const MAX_LEN: usize = 1 << 20;
pub(crate) const MAX_PAGES: usize = MAX_LEN / PAGE_SIZE + 1;

/// A range of user memory that is pinned, and charged to `RLIMIT_MEMLOCK`.
///
/// # Invariants
///
/// Each of `pages` is pinned once. The range begins `offset` bytes into the first, and they are
/// just enough to cover it.
pub(crate) struct Pages {
    pages: KVec<*mut bindings::page>,
    offset: usize,
    len: usize,
    /// Whether they were pinned for the device to write.
    writable: bool,
    charge: bindings::ubuf_info_msgzc_mmpin,
}

// SAFETY: Pages may be unpinned and uncharged by any thread.
unsafe impl Send for Pages {}

impl Pages {
    /// Pins up to `len` of the next bytes of an iterator, and leaves it where it was.
    ///
    /// # Safety
    ///
    /// The iterator is the caller's alone, is over the current task's memory, and is a destination
    /// if and only if `writable`.
    pub(super) unsafe fn pin(
        iterator: *mut bindings::iov_iter,
        len: usize,
        writable: bool,
    ) -> Result<Self> {
        let len = len.min(MAX_LEN);
        let most = len.div_ceil(PAGE_SIZE).saturating_add(1);
        let pages = KVec::with_capacity(most, GFP_KERNEL_ACCOUNT | __GFP_NOWARN)?;
        let mut this = Self { pages, offset: 0, len: 0, writable, charge: Default::default() };
        // SAFETY: The charge is empty, and `drop` takes it back.
        to_result(unsafe { bindings::mm_account_pinned_pages(&mut this.charge, len) })?;
        let mut array = this.pages.as_mut_ptr();
        // SAFETY: The array has room for `most` pages, and the caller vouches for the iterator.
        let pinned = unsafe {
            bindings::iov_iter_extract_pages(
                iterator,
                &mut array,
                len,
                most as u32,
                0,
                &mut this.offset,
            )
        };
        this.len = usize::try_from(pinned).ok().filter(|&len| len > 0).ok_or(EFAULT)?;
        // SAFETY: The call above advanced it by this much.
        unsafe { bindings::iov_iter_revert(iterator, this.len) };
        // SAFETY: The call filled in, and pinned, the pages that cover what it returned.
        unsafe { this.pages.inc_len(this.offset.saturating_add(this.len).div_ceil(PAGE_SIZE)) };
        Ok(this)
    }

    pub(super) fn is_writable(&self) -> bool {
        self.writable
    }

    /// Each page, with the offset and the length of the range's part of it.
    pub(super) fn parts(
        &self,
    ) -> impl ExactSizeIterator<Item = (*mut bindings::page, usize, usize)> + '_ {
        let (mut offset, mut left) = (self.offset, self.len);
        self.pages.iter().map(move |&page| {
            let (start, len) = (core::mem::take(&mut offset), left);
            let len = len.min(PAGE_SIZE.saturating_sub(start));
            left = left.saturating_sub(len);
            (page, start, len)
        })
    }

    /// Copies the first bytes, as many as there are and as fit.
    pub(crate) fn copy_head(&self, mut to: &mut [u8]) {
        for (page, offset, len) in self.parts() {
            let Some((part, rest)) =
                to.split_at_mut_checked(len.min(to.len())).filter(|(part, _)| !part.is_empty())
            else {
                return;
            };
            // SAFETY: The page is pinned, the range lies within it, and `part` is that long.
            unsafe {
                bindings::sdp_copy_from_page(part.as_mut_ptr().cast(), page, offset, part.len())
            };
            to = rest;
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe {
            bindings::unpin_user_pages_dirty_lock(
                self.pages.as_mut_ptr(),
                self.pages.len(),
                self.writable,
            )
        };
        // SAFETY: The charge is empty or was made by `pin`.
        unsafe { bindings::mm_unaccount_pinned_pages(&mut self.charge) };
    }
}
