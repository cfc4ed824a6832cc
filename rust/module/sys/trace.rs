// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of `trace.h`.

use super::bindings;
use crate::sys::prelude::*;

/// Whether anybody listens to [`message`].
pub(crate) fn wants_messages() -> bool {
    // SAFETY: It only tests static keys.
    unsafe { bindings::sdp_traces_messages() }
}

/// A message that was sent or received. `fields` are its Len, Bufs, MSeq and MSeqAck.
pub(crate) fn message(connection: u64, sent: bool, name: &CStr, fields: (u32, u16, u32, u32)) {
    let trace = if sent { bindings::sdp_trace_send } else { bindings::sdp_trace_receive };
    // SAFETY: The name ends with a NUL, and is copied before the call returns.
    unsafe { trace(connection, name.as_char_ptr(), fields.0, fields.1, fields.2, fields.3) };
}

/// A change of a connection's state.
pub(crate) fn state(connection: u64, from: &CStr, to: &CStr, error: Option<Error>) {
    let errno = error.map_or(0, Error::to_errno);
    // SAFETY: The names end with a NUL, and are copied before the call returns.
    unsafe { bindings::sdp_trace_state(connection, from.as_char_ptr(), to.as_char_ptr(), errno) };
}

/// A stream's move to a connection, or back from one. `inode` is its socket's.
pub(crate) fn moved(connection: u64, inode: u64, to: &CStr, cause: &CStr) {
    // SAFETY: The names end with a NUL, and are copied before the call returns.
    unsafe { bindings::sdp_trace_move(connection, inode, to.as_char_ptr(), cause.as_char_ptr()) };
}

/// What went wrong underneath a connection.
pub(crate) fn failure(connection: u64, cause: &CStr, code: i32) {
    // SAFETY: The name ends with a NUL, and is copied before the call returns.
    unsafe { bindings::sdp_trace_failure(connection, cause.as_char_ptr(), code) };
}
