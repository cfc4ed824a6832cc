// SPDX-License-Identifier: GPL-2.0

//! RDMA devices, as they come and go.

use super::super::{bindings, Once};
use super::queues::{RECEIVE_DEPTH, SEND_DEPTH};
use super::quirks::Quirks;
use crate::sys::prelude::*;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicPtr, Ordering};
use kernel::error::{from_result, to_result};
use kernel::sync::{Arc, Completion};
use kernel::types::Opaque;

/// # Invariants
///
/// The device is registered: its removal waits for `released`.
struct Handle {
    device: NonNull<bindings::ib_device>,
    quirks: Quirks,
    released: Arc<Completion>,
}

// SAFETY: A device may be used on any thread.
unsafe impl Send for Handle {}
// SAFETY: As above.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        self.released.complete_all();
    }
}

/// A device's name, with `?` for whatever is blank or not ASCII.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DeviceName([u8; 64]);

impl DeviceName {
    /// Fails for one that is too long.
    pub(crate) fn new(text: &[u8]) -> Result<Self> {
        let mut name = [0; 64];
        for (to, &from) in name.get_mut(..text.len()).ok_or(EINVAL)?.iter_mut().zip(text) {
            *to = if from.is_ascii_graphic() { from } else { b'?' };
        }
        Ok(Self(name))
    }
}

impl core::fmt::Display for DeviceName {
    fn fmt(&self, out: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let text = self.0.split(|&byte| byte == 0).next().unwrap_or_default();
        out.write_str(core::str::from_utf8(text).unwrap_or_default())
    }
}

/// An RDMA device. It cannot be removed while a clone of this exists, and everything that is made
/// on it holds one.
#[derive(Clone)]
pub(crate) struct Device(Arc<Handle>);

impl Device {
    pub(in crate::sys) fn raw(&self) -> *mut bindings::ib_device {
        self.0.device.as_ptr()
    }

    accessors! {
        pub(crate) fn is_iwarp() -> bool = sdp_ib_device_is_iwarp;
        pub(super) fn needs_sync() -> bool = sdp_dma_needs_sync;
        pub(super) fn vectors() -> i32 = sdp_ib_device_vectors;
        fn raw_attributes() -> *const bindings::ib_device_attr = sdp_ib_device_attr;
    }

    pub(crate) fn quirks(&self) -> &Quirks {
        &self.0.quirks
    }

    /// An administrator may change it at any time.
    pub(crate) fn name(&self) -> DeviceName {
        let mut name = [0; 64];
        // SAFETY: The device is valid, and `name` is writable for its length.
        unsafe { bindings::sdp_ib_device_name(self.raw(), name.as_mut_ptr().cast(), name.len()) };
        let text = name.split(|&byte| byte == 0).next().unwrap_or_default();
        DeviceName::new(text).unwrap_or(DeviceName(name))
    }

    /// Whether it is iWARP hardware, which has a TCP of its own.
    pub(crate) fn is_iwarp_card(&self) -> bool {
        self.is_iwarp() && !self.quirks().uses_kernel_tcp
    }

    fn wait_for_clones(self) {
        let released = self.0.released.clone();
        drop(self);
        released.wait_for_completion();
    }

    /// A number that no other present device has.
    pub(crate) fn id(&self) -> usize {
        self.raw().addr()
    }

    pub(super) fn attributes(&self) -> &bindings::ib_device_attr {
        // SAFETY: They are part of the device, and fixed once it is registered.
        unsafe { &*self.raw_attributes() }
    }

    /// Why it cannot carry a connection at all, if it cannot.
    pub(crate) fn refusal(&self) -> Option<&'static str> {
        let limits = self.attributes();
        if self.quirks().no_kernel_rc {
            return Some("no_kernel_queue_pairs");
        }
        ((limits.max_qp_wr as usize) < SEND_DEPTH.max(RECEIVE_DEPTH)
            || (limits.max_cqe as usize) < SEND_DEPTH + RECEIVE_DEPTH)
            .then_some("queues_too_short")
    }

    /// The most pages in one fast registration: 0 if it has none for pages of our size.
    pub(crate) fn registration_pages(&self) -> usize {
        let attributes = self.attributes();
        let able = attributes.device_cap_flags & bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64 != 0
            && attributes.page_size_cap & kernel::page::PAGE_SIZE as u64 != 0
            && !self.quirks().no_local_invalidate;
        if able {
            attributes.max_fast_reg_page_list_len as usize
        } else {
            0
        }
    }

    /// How many RDMA Reads it can serve at once, and how many it can make, up to OFED's four.
    pub(in crate::sys) fn read_depths(&self) -> (u8, u8) {
        let attributes = self.attributes();
        (attributes.max_qp_rd_atom.min(4) as u8, attributes.max_qp_init_rd_atom.min(4) as u8)
    }
}

/// Something that has happened to a device.
#[derive(Clone, Copy)]
pub(crate) enum DeviceEvent {
    /// One of its ports has gone down or come up.
    Port,
    /// InfiniBand's subnet manager has changed a port's address or its partition keys.
    Address,
    /// It has failed as a whole, and may complete nothing more.
    Fatal,
}

/// A user of RDMA devices.
pub(crate) trait Client: 'static {
    /// If it fails, it must do what `remove` does.
    fn add(device: Device) -> Result;

    /// Must bring about, without waiting for any program, the drop of every clone of the device.
    fn remove(device: &Device);

    /// It may sleep, but not wait for a device.
    fn event(device: &Device, event: DeviceEvent);
}

/// A client's data for a device.
///
/// # Invariants
///
/// It is boxed, and `handler` is registered from the end of `add` until `remove`.
#[repr(C)]
struct Attachment {
    handler: Opaque<bindings::ib_event_handler>,
    device: Device,
}

/// Keeps a client registered.
pub(crate) struct ClientRegistration<C>(NonNull<bindings::ib_client>, PhantomData<C>);

// SAFETY: The client is only handed to the kernel, from any thread.
unsafe impl<C> Send for ClientRegistration<C> {}
// SAFETY: It has no methods that take `&self`.
unsafe impl<C> Sync for ClientRegistration<C> {}

/// The client's structure, which its callbacks need too.
static CLIENT: AtomicPtr<bindings::ib_client> = AtomicPtr::new(ptr::null_mut());

impl<C: Client> ClientRegistration<C> {
    pub(crate) fn new() -> Result<Self> {
        static IS_MADE: Once = Once::new();
        IS_MADE.claim()?;
        let client = bindings::ib_client {
            name: c"sdp".as_char_ptr(),
            add: Some(Self::add),
            remove: Some(Self::remove),
            ..Default::default()
        };
        let client = NonNull::from(KBox::leak(KBox::new(client, GFP_KERNEL)?));
        CLIENT.store(client.as_ptr(), Ordering::Release);
        // SAFETY: The client stays allocated until `drop` has unregistered it.
        to_result(unsafe { bindings::ib_register_client(client.as_ptr()) }).inspect_err(|_| {
            // SAFETY: It was leaked above, and the kernel has not kept it.
            drop(unsafe { KBox::from_raw(client.as_ptr()) });
        })?;
        Ok(Self(client, PhantomData))
    }

    /// # Safety
    ///
    /// Only the kernel calls this, as `ib_client::add`.
    unsafe extern "C" fn add(raw: *mut bindings::ib_device) -> c_int {
        from_result(|| {
            let released = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
            // SAFETY: The device is valid for the call.
            let quirks = Quirks::of(unsafe { bindings::sdp_ib_device_driver(raw) });
            // INVARIANT: `remove` waits, and so does a failure below.
            let device = Device(Arc::new(
                Handle { device: NonNull::new(raw).ok_or(ENODEV)?, quirks, released },
                GFP_KERNEL,
            )?);
            let handler = bindings::ib_event_handler {
                device: raw,
                handler: Some(Self::event),
                ..Default::default()
            };
            let attachment =
                KBox::new(Attachment { handler: Opaque::new(handler), device }, GFP_KERNEL)?;
            if let Err(error) = C::add(attachment.device.clone()) {
                KBox::into_inner(attachment).device.wait_for_clones();
                return Err(error);
            }
            let (client, data) = (CLIENT.load(Ordering::Acquire), KBox::into_raw(attachment));
            // SAFETY: The handler begins the attachment, which stays until `remove` has unregistered it.
            unsafe { bindings::ib_register_event_handler(data.cast()) };
            // SAFETY: This is the client's `add`, where it may be called.
            unsafe { bindings::ib_set_client_data(raw, client, data.cast()) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// Only the kernel calls this, as `ib_client::remove`.
    unsafe extern "C" fn remove(_: *mut bindings::ib_device, data: *mut c_void) {
        // SAFETY: `add` registered the handler that begins this. The call waits for a running one.
        unsafe { bindings::ib_unregister_event_handler(data.cast()) };
        // SAFETY: `add` stored this box, and the kernel hands it back once.
        let Attachment { device, .. } = KBox::into_inner(unsafe { KBox::from_raw(data.cast()) });
        C::remove(&device);
        device.wait_for_clones();
    }

    /// # Safety
    ///
    /// Only the kernel calls this, as `ib_event_handler::handler`, which it does from a work item.
    unsafe extern "C" fn event(
        handler: *mut bindings::ib_event_handler,
        event: *mut bindings::ib_event,
    ) {
        // SAFETY: The event is valid for the call.
        let event = match unsafe { (*event).event } {
            bindings::IB_EVENT_PORT_ERR | bindings::IB_EVENT_PORT_ACTIVE => DeviceEvent::Port,
            bindings::IB_EVENT_LID_CHANGE
            | bindings::IB_EVENT_PKEY_CHANGE
            | bindings::IB_EVENT_CLIENT_REREGISTER => DeviceEvent::Address,
            bindings::IB_EVENT_DEVICE_FATAL => DeviceEvent::Fatal,
            _ => return,
        };
        // SAFETY: The handler begins an attachment, which is not freed while it is registered.
        C::event(unsafe { &(*handler.cast::<Attachment>()).device }, event);
    }
}

impl<C> Drop for ClientRegistration<C> {
    fn drop(&mut self) {
        // SAFETY: `new` registered it.
        unsafe { bindings::ib_unregister_client(self.0.as_ptr()) };
        // SAFETY: `new` leaked it, and the kernel has finished with it.
        drop(unsafe { KBox::from_raw(self.0.as_ptr()) });
    }
}
