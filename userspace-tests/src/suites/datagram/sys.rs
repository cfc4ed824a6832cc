//! Landlock, which no crate of ours wraps.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

const BIND_UDP: u64 = 1 << 2;
const CONNECT_SEND_UDP: u64 = 1 << 3;
const RULE_NET_PORT: u32 = 2;

/// Lets the calling thread bind only one UDP port, and send only to another.
pub fn confine_udp(bind: u16, send: u16) -> io::Result<()> {
    // The rights to files and to the network that it handles.
    let handled = [0, BIND_UDP | CONNECT_SEND_UDP];
    // SAFETY: The attributes are readable for the size given.
    let rules = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, &handled, 16, 0) };
    // SAFETY: It is a new descriptor.
    let rules = unsafe { OwnedFd::from_raw_fd(Errno::result(rules)? as i32) };
    let fd = rules.as_raw_fd();
    for rule in [[BIND_UDP, bind.into()], [CONNECT_SEND_UDP, send.into()]] {
        // SAFETY: The rule is two words, as its type says.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_landlock_add_rule, fd, RULE_NET_PORT, &rule, 0)
        })?;
    }
    // SAFETY: The call takes no pointer.
    Errno::result(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, fd, 0) })?;
    Ok(())
}
