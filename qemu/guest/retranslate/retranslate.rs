// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Makes QEMU forget an `int3` that is no longer in the guest's memory.
//!
//! Linux patches a live instruction by putting `int3` over its first byte, and writes that byte
//! last. QEMU discards its translations of a byte before it stores to it. If the host preempts it
//! between the two, the other CPU translates the `int3` again, and nothing discards that.
//!
//! So when the kernel meets an `int3` that nobody owns, this stores to the byte without changing it,
//! and runs the instruction again. One that is really there comes straight back, uses up the
//! allowance, and ends in the usual oops.

use core::arch::asm;
use core::sync::atomic::{AtomicU32, Ordering};
use kernel::bindings::{notifier_block, pt_regs, NOTIFY_DONE, NOTIFY_STOP};
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::types::Opaque;

module! {
    type: Retranslate,
    name: "retranslate",
    description: "Discards QEMU's stale translations of patched kernel code",
    license: "Dual MIT/GPL",
}

/// How many times in one boot an instruction may be run again.
const ALLOWANCE: u32 = 100;
/// From `enum die_val`.
const DIE_INT3: c_ulong = 2;
/// The bit of CR0 that makes read-only pages so for the kernel too.
const WRITE_PROTECT: u64 = 1 << 16;

extern "C" {
    fn register_die_notifier(block: *mut c_void) -> c_int;
    fn unregister_die_notifier(block: *mut c_void) -> c_int;
}

/// # Invariants
///
/// The block is on the kernel's chain of die notifiers.
struct Retranslate(Pin<KBox<Opaque<notifier_block>>>);

// SAFETY: Only the kernel touches the block, under the chain's own lock.
unsafe impl Send for Retranslate {}
// SAFETY: A shared reference offers nothing.
unsafe impl Sync for Retranslate {}

impl kernel::Module for Retranslate {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let block = notifier_block { notifier_call: Some(notify), ..Default::default() };
        let block = KBox::pin(Opaque::new(block), GFP_KERNEL)?;
        // SAFETY: The block is pinned, and leaves the chain before it is freed.
        to_result(unsafe { register_die_notifier(block.get().cast()) })?;
        // INVARIANT: It has just been registered.
        Ok(Self(block))
    }
}

impl Drop for Retranslate {
    fn drop(&mut self) {
        // SAFETY: By the invariant, it is on the chain.
        unsafe { unregister_die_notifier(self.0.get().cast()) };
    }
}

/// # Safety
///
/// Only the chain of die notifiers may call it.
unsafe extern "C" fn notify(_: *mut notifier_block, event: c_ulong, args: *mut c_void) -> c_int {
    static USED: AtomicU32 = AtomicU32::new(0);

    if event != DIE_INT3 {
        return NOTIFY_DONE as c_int;
    }
    // SAFETY: `struct die_args` begins with a pointer to the trap's registers, which are ours now.
    let registers = unsafe { &mut **args.cast::<*mut pt_regs>() };
    let is_in_kernel = (registers.ip as isize) < 0;
    if !is_in_kernel || USED.fetch_add(1, Ordering::Relaxed) >= ALLOWANCE {
        return NOTIFY_DONE as c_int;
    }
    registers.ip -= 1;
    // SAFETY: The CPU has just run this byte, and a trap in the kernel leaves interrupts off.
    let byte = unsafe { store_unchanged(registers.ip as *mut u8) };
    pr_info!("int3 at {:#x}, where memory holds {byte:#04x}\n", registers.ip);
    NOTIFY_STOP as c_int
}

/// Stores to a read-only byte, atomically since the other CPU may be patching it. Returns its value.
///
/// # Safety
///
/// The byte must be mapped, and interrupts must be off.
unsafe fn store_unchanged(address: *mut u8) -> u8 {
    let mut byte = 0;
    // SAFETY: Adding zero changes no memory, and CR0 is restored before anything else can run here.
    unsafe {
        asm!(
            "mov {saved}, cr0",
            "and {lifted}, {saved}",
            "mov cr0, {lifted}",
            "lock xadd byte ptr [{address}], {byte}",
            "mov cr0, {saved}",
            saved = out(reg) _,
            lifted = inout(reg) !WRITE_PROTECT => _,
            address = in(reg) address,
            byte = inout(reg_byte) byte,
            options(nostack),
        );
    }
    byte
}
