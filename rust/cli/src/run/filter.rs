//! The seccomp filter, which picks out the calls that the supervisor must see first.
//!
//! It is no sandbox: whatever it does not know, it allows.

use std::ffi::c_long;
use std::mem::offset_of;

use libc::{
    seccomp_data, sock_filter, BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W,
};
use sdp_policy::Mode;

/// `AUDIT_ARCH_*`: the ELF machine, 64-bit, little-endian.
const ARCHITECTURE: u32 = 0xc000_0000 | MACHINE as u32;
#[cfg(target_arch = "x86_64")]
const MACHINE: u16 = elf::abi::EM_X86_64;
#[cfg(target_arch = "aarch64")]
const MACHINE: u16 = elf::abi::EM_AARCH64;
#[cfg(target_arch = "riscv64")]
const MACHINE: u16 = elf::abi::EM_RISCV;

/// The calls that send, each with the position of its flags.
const SENDS: [(c_long, usize); 3] =
    [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)];

pub fn build(mode: Mode) -> Vec<sock_filter> {
    let instruction = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    // Goes on if the test holds, and otherwise skips that many instructions.
    let require = |test, value, skip| instruction(BPF_JMP | test, value, skip);
    let allow = instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0);
    let notify = instruction(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0);

    let mut calls = Vec::new();
    for call in [libc::SYS_connect, libc::SYS_listen] {
        calls.extend([require(BPF_JEQ, call as u32, 1), notify]);
    }
    let mut notify_if = |call: c_long, argument: usize, test, value| {
        calls.extend([
            require(BPF_JEQ, call as u32, 4),
            load(offset_of!(seccomp_data, args) + argument * size_of::<u64>()),
            require(test, value as u32, 1),
            notify,
            allow,
        ]);
    };
    notify_if(libc::SYS_socket, 2, BPF_JEQ, libc::IPPROTO_MPTCP);
    if mode.forbids_tcp() {
        // Fast Open connects without `connect()`.
        for (call, flags) in SENDS {
            notify_if(call, flags, BPF_JSET, libc::MSG_FASTOPEN);
        }
    }

    let mut filter = vec![
        load(offset_of!(seccomp_data, arch)),
        require(BPF_JEQ, ARCHITECTURE, 1 + calls.len() as u8),
        load(offset_of!(seccomp_data, nr)),
    ];
    filter.extend(calls);
    filter.push(allow);
    filter
}
