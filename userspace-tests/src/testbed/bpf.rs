//! BPF programs for the root cgroup. Each is attached until its link is dropped.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

const MAP_CREATE: i32 = 0;
const MAP_LOOKUP_ELEM: i32 = 1;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
/// `r0 = 1`, and `exit`.
const ALLOW: [u64; 2] = [0x1_0000_00b7, 0x95];

/// Two fields of 32 bits.
fn pair(first: i32, second: i32) -> u64 {
    u64::from(first as u32) | (u64::from(second as u32) << 32)
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

/// # Safety
///
/// The addresses among the attributes are valid for the command.
unsafe fn bpf(command: i32, attributes: &[u64]) -> nix::Result<i32> {
    let (pointer, len) = (attributes.as_ptr(), size_of_val(attributes));
    // SAFETY: The attributes are readable for their length, and the caller vouches for the rest.
    Errno::result(unsafe { libc::syscall(libc::SYS_bpf, command, pointer, len) } as i32)
}

/// # Safety
///
/// As for [`bpf`], and the command returns a descriptor.
unsafe fn open(command: i32, attributes: &[u64]) -> OwnedFd {
    // SAFETY: By the caller's promise.
    let descriptor = unsafe { bpf(command, attributes) }.unwrap();
    // SAFETY: The kernel has just opened it for us.
    unsafe { OwnedFd::from_raw_fd(descriptor) }
}

fn attach(kind: i32, hook: i32, code: &[u64]) -> OwnedFd {
    let (text, license) = (address(code.as_ptr()), address(c"GPL".as_ptr()));
    let load = [pair(kind, code.len() as i32), text, license, 0, 0, 0, 0, 0, pair(0, hook)];
    // SAFETY: The code is readable for its length, and the license is a string.
    let program = unsafe { open(PROG_LOAD, &load) };
    let cgroup = File::open("/sys/fs/cgroup").unwrap();
    // SAFETY: There is no address among them.
    unsafe { open(LINK_CREATE, &[pair(program.as_raw_fd(), cgroup.as_raw_fd()), pair(hook, 0)]) }
}

/// A hook that allows every UDP send.
pub fn hook_udp_sends() -> OwnedFd {
    const CGROUP_SOCK_ADDR: i32 = 18;
    const UDP4_SENDMSG: i32 = 14;
    attach(CGROUP_SOCK_ADDR, UDP4_SENDMSG, &ALLOW)
}

/// What a service mesh has: a program that puts each TCP socket into a sockmap.
pub struct Mesh {
    map: OwnedFd,
    _link: OwnedFd,
}

/// The moments at which it can, by their numbers in `bpf_sock_ops`.
#[derive(Clone, Copy)]
pub enum Event {
    Connected = 4,
    Accepted = 5,
    Listening = 11,
}

impl Mesh {
    pub fn attach() -> Self {
        const SOCKMAP: i32 = 15;
        const SOCK_OPS: i32 = 13;
        const CGROUP_SOCK_OPS: i32 = 3;
        // SAFETY: There is no address among them.
        let map = unsafe { open(MAP_CREATE, &[pair(SOCKMAP, 4), pair(8, 32)]) };
        let update = [
            0x0000_1261,                   // r2 = ops->op
            0xfffc_2a63,                   // key = r2
            pair(0x1218, map.as_raw_fd()), // r2 = map
            0,
            0xa3bf,           // r3 = r10
            pair(0x0307, -4), // r3 = &key
            0x04b7,           // r4 = BPF_ANY
            pair(0x85, 53),   // bpf_sock_map_update
        ];
        Self { _link: attach(SOCK_OPS, CGROUP_SOCK_OPS, &[&update[..], &ALLOW].concat()), map }
    }

    /// The cookie of the last socket that has entered the map at such a moment.
    pub fn last(&self, event: Event) -> Option<u64> {
        let (key, mut cookie) = (event as u32, 0u64);
        let lookup = [pair(self.map.as_raw_fd(), 0), address(&key), address(&raw mut cookie)];
        // SAFETY: The key is readable and the value writable, for the sizes that the map has.
        unsafe { bpf(MAP_LOOKUP_ELEM, &lookup) }.ok().map(|_| cookie)
    }
}
