// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Which TCP sockets are put in auto mode without asking: the choices of `sdp enable`.
//!
//! The module and the command share this, so a choice is the same line of text in
//! `/proc/net/sdp_choices` and in `/etc/sdp.conf`.

mod choice;
mod ports;
mod scope;

pub use choice::{Choice, Mistake, Verb};
pub use ports::{Ports, MAX_RANGES};
pub use scope::{Name, Origin, Scope, HOST_NAMESPACE, MAX_NAME};

/// The most choices that a host can have.
pub const MAX_CHOICES: usize = 1024;

/// Whether a socket is covered. `port` is its server's. The narrowest choice that applies decides.
pub fn covers<'a>(
    choices: impl Iterator<Item = &'a Choice>,
    socket: &impl Origin,
    port: u16,
) -> bool {
    let ranked = choices.filter_map(|choice| Some((choice.scope.narrowness(socket)?, choice)));
    ranked.max_by_key(|&(narrowness, _)| narrowness).is_some_and(|(_, it)| it.admits(port))
}
