// SPDX-License-Identifier: GPL-2.0

//! Files in `/proc/net`. Each is a series of numbered records, and a read renders only the next few.

use super::bindings;
use super::net::Net;
use crate::sys::prelude::*;
use core::ptr;
use kernel::error::from_result;
use kernel::seq_file::SeqFile;

/// Who may write to a file, and what that does with the text.
#[derive(Clone, Copy)]
pub(crate) enum Write {
    Nobody,
    /// The namespace's root user.
    Root(fn(&Net, &str) -> Result),
    /// Whoever had `CAP_NET_ADMIN` over the host when opening it.
    Administrator(fn(&Net, &str) -> Result),
}

pub(crate) struct ProcFile {
    pub(crate) name: &'static CStr,
    /// The number of the first record from this one on, if there is any.
    pub(crate) seek: fn(&Net, u64) -> Option<u64>,
    /// Prints a record, which may come out empty. It may sleep.
    pub(crate) show: fn(&Net, u64, &SeqFile) -> Result,
    pub(crate) write: Write,
}

/// The `seek` of a file that is all one record.
pub(crate) fn single(_: &Net, from: u64) -> Option<u64> {
    (from == 0).then_some(0)
}

static OPERATIONS: bindings::seq_operations = bindings::seq_operations {
    start: Some(start),
    stop: Some(stop),
    next: Some(next),
    show: Some(show),
};

impl ProcFile {
    /// # Safety
    ///
    /// The namespace is being set up or is alive, and [`Self::remove`] follows a success before
    /// either it or the module has gone.
    pub(super) unsafe fn create(&'static self, net: *mut bindings::net) -> Result {
        let mode = match self.write {
            Write::Nobody => 0o444,
            Write::Root(_) => 0o644,
            Write::Administrator(_) => 0o666,
        };
        // SAFETY: The namespace is valid.
        let folder = unsafe { bindings::sdp_net_proc(net) };
        let (name, data) = (self.name.as_char_ptr(), ptr::from_ref(self).cast_mut().cast());
        let size = bindings::SDP_SEQ_NET_SIZE;
        // SAFETY: The name, the operations and the data are static.
        let entry = unsafe {
            bindings::proc_create_net_data_write(
                name,
                mode,
                folder,
                &OPERATIONS,
                Some(write),
                size,
                data,
            )
        };
        (!entry.is_null()).then_some(()).ok_or(ENOMEM)
    }

    /// Waits for the calls that are using the file.
    ///
    /// # Safety
    ///
    /// It exists in that namespace.
    pub(super) unsafe fn remove(&self, net: *mut bindings::net) {
        // SAFETY: The namespace is valid.
        let folder = unsafe { bindings::sdp_net_proc(net) };
        // SAFETY: The caller vouches for the file.
        unsafe { bindings::remove_proc_entry(self.name.as_char_ptr(), folder) };
    }
}

/// # Safety
///
/// `seq` is an open file that `create` made, for `'a`.
unsafe fn opened<'a>(seq: *mut bindings::seq_file) -> (&'a ProcFile, &'a Net) {
    // SAFETY: The caller vouches for the file.
    let data = unsafe { bindings::sdp_seq_data(seq) };
    // SAFETY: As above.
    let net = unsafe { bindings::sdp_seq_net(seq) };
    // SAFETY: An open file holds its namespace.
    let net = unsafe { Net::from_raw(net) };
    // SAFETY: `create` made the data a pointer to a static `ProcFile`.
    (unsafe { &*data.cast() }, net)
}

/// Returns the record's number plus one, in place of a pointer.
///
/// # Safety
///
/// Only procfs calls this, as `seq_operations::start`.
unsafe extern "C" fn start(seq: *mut bindings::seq_file, position: *mut i64) -> *mut c_void {
    // SAFETY: procfs passes one of our files.
    let (file, net) = unsafe { opened(seq) };
    // SAFETY: The call has the position to itself.
    let position = unsafe { &mut *position };
    (file.seek)(net, *position as u64).map_or(ptr::null_mut(), |record| {
        *position = record as i64;
        ptr::without_provenance_mut((record as usize).wrapping_add(1))
    })
}

/// # Safety
///
/// Only procfs calls this, as `seq_operations::next`.
unsafe extern "C" fn next(
    seq: *mut bindings::seq_file,
    record: *mut c_void,
    position: *mut i64,
) -> *mut c_void {
    // SAFETY: The call has the position to itself.
    unsafe { position.write(record.addr() as i64) };
    // SAFETY: The arguments are those that it takes.
    unsafe { start(seq, position) }
}

extern "C" fn stop(_: *mut bindings::seq_file, _: *mut c_void) {}

/// # Safety
///
/// Only procfs calls this, as `seq_operations::show`.
unsafe extern "C" fn show(seq: *mut bindings::seq_file, record: *mut c_void) -> c_int {
    // SAFETY: procfs passes one of our files.
    let (file, net) = unsafe { opened(seq) };
    // SAFETY: A `show` function has the file to itself.
    let out = unsafe { SeqFile::from_raw(seq.cast()) };
    from_result(|| (file.show)(net, record.addr().wrapping_sub(1) as u64, out).map(|()| 0))
}

/// # Safety
///
/// Only procfs calls this, with its own copy of what was written.
unsafe extern "C" fn write(raw: *mut bindings::file, text: *mut c_char, len: usize) -> c_int {
    // SAFETY: procfs passes an open file.
    let seq = unsafe { bindings::sdp_file_seq(raw) };
    // SAFETY: It is one of ours.
    let (file, net) = unsafe { opened(seq) };
    // SAFETY: The copy has this length.
    let bytes = unsafe { core::slice::from_raw_parts(text.cast::<u8>(), len) };
    from_result(|| {
        let write = match file.write {
            Write::Nobody => return Err(EACCES),
            // SAFETY: The file is open.
            Write::Administrator(_) if !unsafe { bindings::sdp_file_is_host_admins(raw) } => {
                return Err(EPERM)
            }
            Write::Root(write) | Write::Administrator(write) => write,
        };
        // What is not text is given as none.
        write(net, core::str::from_utf8(bytes).unwrap_or_default()).map(|()| 0)
    })
}
