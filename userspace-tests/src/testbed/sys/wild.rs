//! Socket calls that are given a pointer to nothing.

use super::checked;
use libc::{c_int, c_long};
use socket2::Socket;
use std::io;
use std::os::fd::AsRawFd;

/// An address in the first page, which is never mapped.
const WILD: usize = 0x10;
/// What a length of a buffer is given as, and how much room a good buffer has.
const LENGTH: usize = 16;
const ROOM: usize = 64;

/// An argument that follows the descriptor.
#[derive(Clone, Copy)]
enum Argument {
    Number(usize),
    Wild,
    /// Points at these words, which the call may overwrite.
    Words(&'static [usize]),
    /// Points at a `msghdr`: its name, the base of its one vector (`None` for a wild array), and
    /// its control data. Each is 0 for none, or wild.
    Header(usize, Option<usize>, usize),
}

use Argument::{Header, Number, Wild, Words};

const SIZE: Argument = Number(LENGTH);
const ZERO: Argument = Number(0);
const BUFFER: Argument = Words(&[]);
const SIZE_POINTER: Argument = Words(&[LENGTH]);

/// One call with one bad pointer.
pub struct Call {
    pub name: &'static str,
    number: c_long,
    arguments: Vec<Argument>,
}

fn call(name: &'static str, number: c_long, arguments: &[Argument]) -> Call {
    Call { name, number, arguments: arguments.to_vec() }
}

impl Call {
    pub fn make(&self, socket: &Socket) -> io::Result<usize> {
        let mut memory = [[0; ROOM]; 5];
        let mut values = [0; 5];
        for ((argument, words), value) in self.arguments.iter().zip(&mut memory).zip(&mut values) {
            let here = words.as_mut_ptr() as usize;
            *value = match *argument {
                Number(number) => number,
                Wild => WILD,
                Words(content) => {
                    words[..content.len()].copy_from_slice(content);
                    here
                }
                Header(name, base, control) => {
                    let vector = base.map_or(WILD, |_| here + 7 * size_of::<usize>());
                    let length = |pointer| if pointer == 0 { 0 } else { LENGTH };
                    let base = base.unwrap_or(0);
                    let header = [name, length(name), vector, 1, control, length(control), 0];
                    words[..7].copy_from_slice(&header);
                    words[7..9].copy_from_slice(&[base, length(base)]);
                    here
                }
            };
        }
        let [a, b, c, d, e] = values;
        // SAFETY: Only this file makes a `Call`. Each pointer among its arguments is null, wild, or
        // into `memory`, with more room there than the call is told of or its command needs.
        checked(unsafe { libc::syscall(self.number, socket.as_raw_fd(), a, b, c, d, e) } as isize)
    }
}

/// Calls to make on a new socket.
pub fn unconnected() -> Vec<Call> {
    vec![
        call("bind", libc::SYS_bind, &[Wild, SIZE]),
        call("connect", libc::SYS_connect, &[Wild, SIZE]),
        call("getsockname, address", libc::SYS_getsockname, &[Wild, SIZE_POINTER]),
        call("getsockname, length", libc::SYS_getsockname, &[BUFFER, Wild]),
    ]
}

/// Calls to make on a listener. Each uses up a connection.
pub fn listening() -> Vec<Call> {
    vec![
        call("accept, address", libc::SYS_accept, &[Wild, SIZE_POINTER]),
        call("accept, length", libc::SYS_accept, &[BUFFER, Wild]),
    ]
}

/// Calls to make on a connection that has data to read. None may send or consume a byte.
pub fn connected() -> Vec<Call> {
    let flags = |flags: c_int| Number(flags as usize);
    let ioctl = |name, command: libc::c_ulong| {
        call(name, libc::SYS_ioctl, &[Number(command as usize), Wild])
    };
    const SIOCATMARK: libc::c_ulong = 0x8905;
    vec![
        call("getpeername, address", libc::SYS_getpeername, &[Wild, SIZE_POINTER]),
        call("getpeername, length", libc::SYS_getpeername, &[BUFFER, Wild]),
        call("write", libc::SYS_write, &[Wild, SIZE]),
        call("write, large", libc::SYS_write, &[Wild, Number(1 << 17)]),
        call("writev, array", libc::SYS_writev, &[Wild, Number(1)]),
        call("writev, base", libc::SYS_writev, &[Words(&[WILD, LENGTH]), Number(1)]),
        call("send, urgent", libc::SYS_sendto, &[Wild, SIZE, flags(libc::MSG_OOB)]),
        call("sendto, address", libc::SYS_sendto, &[BUFFER, SIZE, ZERO, Wild, SIZE]),
        call("sendmsg, header", libc::SYS_sendmsg, &[Wild]),
        call("sendmsg, name", libc::SYS_sendmsg, &[Header(WILD, Some(0), 0)]),
        call("sendmsg, array", libc::SYS_sendmsg, &[Header(0, None, 0)]),
        call("sendmsg, base", libc::SYS_sendmsg, &[Header(0, Some(WILD), 0)]),
        call("sendmsg, control", libc::SYS_sendmsg, &[Header(0, Some(0), WILD)]),
        call("sendmmsg", libc::SYS_sendmmsg, &[Wild, Number(1)]),
        call("read", libc::SYS_read, &[Wild, SIZE]),
        call("read, large", libc::SYS_read, &[Wild, Number(1 << 17)]),
        call("readv, array", libc::SYS_readv, &[Wild, Number(1)]),
        call("readv, base", libc::SYS_readv, &[Words(&[WILD, LENGTH]), Number(1)]),
        call("recv, peek", libc::SYS_recvfrom, &[Wild, SIZE, flags(libc::MSG_PEEK)]),
        call("recv, wait for all", libc::SYS_recvfrom, &[Wild, SIZE, flags(libc::MSG_WAITALL)]),
        call(
            "recvfrom, length",
            libc::SYS_recvfrom,
            &[BUFFER, SIZE, flags(libc::MSG_PEEK), BUFFER, Wild],
        ),
        call("recvmsg, header", libc::SYS_recvmsg, &[Wild]),
        call("recvmsg, array", libc::SYS_recvmsg, &[Header(0, None, 0)]),
        call("recvmsg, base", libc::SYS_recvmsg, &[Header(0, Some(WILD), 0)]),
        call("recvmmsg", libc::SYS_recvmmsg, &[Wild, Number(1)]),
        ioctl("FIONREAD", libc::FIONREAD),
        ioctl("FIONBIO", libc::FIONBIO),
        ioctl("SIOCOUTQ", libc::TIOCOUTQ),
        ioctl("SIOCOUTQNSD", libc::SIOCOUTQNSD),
        ioctl("SIOCATMARK", SIOCATMARK),
    ]
}

/// Reading an option with a bad value pointer and with a bad length pointer, and setting it.
pub fn option(level: c_int, name: c_int) -> Vec<Call> {
    let (level, name) = (Number(level as usize), Number(name as usize));
    vec![
        call("getsockopt, value", libc::SYS_getsockopt, &[level, name, Wild, SIZE_POINTER]),
        call("getsockopt, length", libc::SYS_getsockopt, &[level, name, BUFFER, Wild]),
        call("setsockopt", libc::SYS_setsockopt, &[level, name, Wild, SIZE]),
    ]
}
