// SPDX-License-Identifier: GPL-2.0

//! State and `/proc/net` files for each network namespace.

use super::net::Net;
use super::proc_file::ProcFile;
use super::{bindings, Once};
use crate::sys::prelude::*;
use core::marker::PhantomData;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use kernel::error::{from_result, to_result};
use kernel::sync::{rcu, Arc, ArcBorrow};

/// Where a namespace's pointer to one type of state is found.
///
/// # Invariants
///
/// While `is_live` is set, and for a grace period afterwards, `id` is that of a [`Registration`].
pub(crate) struct Key {
    id: AtomicU32,
    is_live: AtomicBool,
    once: Once,
}

impl Key {
    pub(crate) const fn new() -> Self {
        Self { id: AtomicU32::new(0), is_live: AtomicBool::new(false), once: Once::new() }
    }
}

/// A type that has a [`Key`]. [`declare_key!`] implements it.
///
/// # Safety
///
/// `key` always returns the same one, which no other type has.
pub(crate) unsafe trait Keyed {
    fn key() -> &'static Key;
}

/// Gives a type its [`Key`].
macro_rules! declare_key {
    ($state:ty) => {
        #[allow(unsafe_code)]
        // SAFETY: The static is this function's own, and the function is not generic.
        unsafe impl $crate::sys::pernet::Keyed for $state {
            fn key() -> &'static $crate::sys::pernet::Key {
                static KEY: $crate::sys::pernet::Key = $crate::sys::pernet::Key::new();
                &KEY
            }
        }
    };
}
pub(crate) use declare_key;

/// What the module keeps for each namespace.
pub(crate) trait PerNet: Keyed + Sized + Send + Sync + 'static {
    const FILES: &'static [ProcFile] = &[];

    fn new() -> Result<Arc<Self>>;

    /// The namespace with this inode number has ended, or the module is unloading. It may sleep.
    fn exit(_inode: u32) {}
}

/// # Safety
///
/// `T` is registered, and the kernel has not finished its `exit` for this namespace.
unsafe fn slot<T: PerNet>(net: *mut bindings::net) -> *mut *const T {
    // SAFETY: The caller vouches that the namespace has this index.
    unsafe { bindings::sdp_net_generic(net, T::key().id.load(Ordering::Relaxed)) }.cast()
}

/// # Safety
///
/// The namespace's slot is filled, and `exit` does not empty it during `'a`.
unsafe fn borrow<'a, T: PerNet>(net: *mut bindings::net) -> ArcBorrow<'a, T> {
    // SAFETY: The caller vouches for the slot.
    let slot = unsafe { slot::<T>(net) };
    // SAFETY: `init` wrote it, and nothing writes it again.
    let state = unsafe { slot.read() };
    // SAFETY: It holds a reference until `exit`.
    unsafe { ArcBorrow::from_raw(state) }
}

/// A namespace's state, in any context. Fails only while `T` is not registered.
pub(crate) fn get<T: PerNet>(net: &Net) -> Result<Arc<T>> {
    let _rcu = rcu::read_lock();
    if !T::key().is_live.load(Ordering::Acquire) {
        return Err(ENODEV);
    }
    // SAFETY: RCU keeps `T` registered, and a namespace with references has not begun to exit.
    Ok(unsafe { borrow::<T>(net.raw()) }.into())
}

/// Keeps `T` registered.
pub(crate) struct Registration<T: PerNet>(KBox<bindings::pernet_operations>, PhantomData<T>);

// SAFETY: The table is only handed to the kernel, from any thread.
unsafe impl<T: PerNet> Send for Registration<T> {}
// SAFETY: It has no methods that take `&self`.
unsafe impl<T: PerNet> Sync for Registration<T> {}

impl<T: PerNet> Registration<T> {
    pub(crate) fn new() -> Result<Self> {
        T::key().once.claim()?;
        let table = bindings::pernet_operations {
            init: Some(Self::init),
            exit: Some(Self::exit),
            id: T::key().id.as_ptr(),
            size: size_of::<*const T>(),
            ..Default::default()
        };
        let mut table = KBox::new(table, GFP_KERNEL)?;
        // SAFETY: The table stays in its box until `drop` has unregistered it.
        to_result(unsafe { bindings::register_pernet_subsys(&mut *table) })?;
        T::key().is_live.store(true, Ordering::Release);
        Ok(Self(table, PhantomData))
    }

    /// # Safety
    ///
    /// Only the kernel calls this, for a namespace that is being set up or is alive.
    unsafe extern "C" fn init(net: *mut bindings::net) -> c_int {
        from_result(|| {
            // SAFETY: The kernel made the slot before this call.
            let slot = unsafe { slot::<T>(net) };
            let state = Arc::into_raw(T::new()?);
            // SAFETY: Nothing else uses the slot yet.
            unsafe { slot.write(state) };
            for (made, file) in T::FILES.iter().enumerate() {
                // SAFETY: The kernel vouches for the namespace, and `undo` removes the file.
                unsafe { file.create(net) }.inspect_err(|_| {
                    // SAFETY: The slot is filled, and so many files exist.
                    unsafe { Self::undo(net, made) }
                })?;
            }
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// Only the kernel calls this, once after `init` has succeeded.
    unsafe extern "C" fn exit(net: *mut bindings::net) {
        // SAFETY: `init` filled the slot and made all the files.
        unsafe { Self::undo(net, T::FILES.len()) };
        // SAFETY: The namespace is valid.
        T::exit(unsafe { bindings::sdp_net_inode(net) });
    }

    /// # Safety
    ///
    /// The namespace's slot is filled and never used again, and its first `files` files exist.
    unsafe fn undo(net: *mut bindings::net, files: usize) {
        for file in T::FILES.iter().take(files) {
            // SAFETY: The file exists.
            unsafe { file.remove(net) };
        }
        // SAFETY: The caller vouches for the slot.
        let slot = unsafe { slot::<T>(net) };
        // SAFETY: As above.
        let state = unsafe { slot.read() };
        // SAFETY: The slot's reference is ours now.
        drop(unsafe { Arc::from_raw(state) });
    }
}

impl<T: PerNet> Drop for Registration<T> {
    fn drop(&mut self) {
        T::key().is_live.store(false, Ordering::Relaxed);
        // SAFETY: It may be called in any process context.
        unsafe { bindings::synchronize_rcu_expedited() };
        // SAFETY: `new` registered this table.
        unsafe { bindings::unregister_pernet_subsys(&mut *self.0) };
    }
}
