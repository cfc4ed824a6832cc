// SPDX-License-Identifier: GPL-2.0

//! Seeing where a socket's packets really go, after netfilter, IPsec and traffic control.

use super::super::bindings;
use super::super::net::Net;
use super::route::Flow;
use super::Sock;
use crate::sys::prelude::*;
use core::net::IpAddr;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use kernel::sync::aref::ARef;
use kernel::sync::SetOnce;
use kernel::types::Opaque;

/// ESP and AH.
const IPSEC_PROTOCOLS: [u8; 2] = [50, 51];

/// The first packet of a flow that a driver was given, with its addresses and ports in clear.
#[derive(Clone, Copy)]
pub(crate) struct Capture {
    pub(crate) interface: i32,
    /// Its first bytes, which on Ethernet are its destination.
    pub(crate) link_address: [u8; 6],
    /// Whether the card is to encrypt it, or IPsec would refuse an answer in clear.
    pub(crate) is_secured: bool,
}

/// What the kernel's list points to. It is freed without being dropped.
#[repr(C)]
struct TapState {
    tap: Opaque<bindings::sdp_tap>,
    /// The address of the socket, which is only compared.
    sock: usize,
    flow: Flow,
    capture: SetOnce<Capture>,
    /// The socket's packets that a driver was given, less those that were of the flow.
    mismatches: AtomicI32,
    /// Whether IPsec's header was on a packet that may have been the socket's.
    has_seen_ipsec: AtomicBool,
    /// Whether the flow went on to an interface that is not beneath the one of the capture.
    was_redirected: AtomicBool,
}

/// Watches for a flow's packets. Every packet of the namespace pays a little for each of these.
///
/// # Invariants
///
/// `state` is from `kmalloc`, and on the namespace's list.
pub(crate) struct Tap {
    state: NonNull<TapState>,
    _net: ARef<Net>,
}

// SAFETY: What the callbacks write is atomic, and any thread may remove a tap.
unsafe impl Send for Tap {}

impl Tap {
    pub(crate) fn new(sock: &Sock, flow: &Flow) -> Result<Self> {
        let state = TapState {
            tap: Opaque::zeroed(),
            sock: sock.raw().addr(),
            flow: *flow,
            capture: SetOnce::new(),
            mismatches: AtomicI32::new(0),
            has_seen_ipsec: AtomicBool::new(false),
            was_redirected: AtomicBool::new(false),
        };
        let state = NonNull::from(KBox::leak(KBox::new(state, GFP_MAYFAIL)?));
        // SAFETY: The tap begins a `TapState`, as the callbacks expect. `Self` holds the namespace.
        unsafe { bindings::sdp_tap_add(state.as_ptr().cast(), sock.raw(), Some(skip), Some(see)) };
        Ok(Self { state, _net: sock.net().into() })
    }

    fn state(&self) -> &TapState {
        // SAFETY: By the invariant.
        unsafe { self.state.as_ref() }
    }

    pub(crate) fn capture(&self) -> Option<Capture> {
        self.state().capture.copy()
    }

    /// Whether a packet of the socket has left as something else than the flow, or is leaving now.
    pub(crate) fn has_seen_mismatch(&self) -> bool {
        self.state().mismatches.load(Ordering::Relaxed) > 0
    }

    /// Whether one of those seems to have been under IPsec.
    pub(crate) fn has_seen_ipsec(&self) -> bool {
        self.state().has_seen_ipsec.load(Ordering::Relaxed)
    }

    /// Whether the flow was redirected after the capture, as by tc on a bond's member.
    pub(crate) fn was_redirected(&self) -> bool {
        self.state().was_redirected.load(Ordering::Relaxed)
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        // SAFETY: By the invariant. It is freed after the callbacks under way, and needs no drop.
        unsafe { bindings::sdp_tap_free(self.state.as_ptr().cast()) };
    }
}

/// Whether an IP packet that begins so has ESP or AH next.
fn is_ipsec(head: &[u8]) -> bool {
    let at = if head.first().is_some_and(|byte| byte >> 4 == 6) { 6 } else { 9 };
    head.get(at).is_some_and(|protocol| IPSEC_PROTOCOLS.contains(protocol))
}

impl TapState {
    /// Whether an IP packet that begins so is of the flow, with no option or extension.
    fn matches(&self, head: &[u8]) -> bool {
        let Flow { local, peer, protocol, .. } = self.flow;
        let ports = [local.port().to_be_bytes(), peer.port().to_be_bytes()];
        let holds =
            |at: usize, field: &[u8]| head.get(at..).is_some_and(|rest| rest.starts_with(field));
        match (local.ip(), peer.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                holds(0, &[0x45])
                    && holds(9, &[protocol])
                    && holds(12, &from.octets())
                    && holds(16, &to.octets())
                    && holds(20, ports.as_flattened())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                head.first().is_some_and(|byte| byte >> 4 == 6)
                    && holds(6, &[protocol])
                    && holds(8, &from.octets())
                    && holds(24, &to.octets())
                    && holds(40, ports.as_flattened())
            }
            _ => false,
        }
    }

    /// # Safety
    ///
    /// These are the arguments of [`see`].
    unsafe fn inspect(&self, packet: *mut bindings::sk_buff, device: *mut bindings::net_device) {
        // SAFETY: The packet is valid, here and below.
        if !unsafe { bindings::sdp_sk_buff_is_outgoing_ip(packet) } {
            return;
        }
        let read = |offset: c_int, place: &mut [u8]| {
            // SAFETY: The place is writable for its length, and the call checks the range.
            unsafe {
                bindings::skb_copy_bits(
                    packet,
                    offset,
                    place.as_mut_ptr().cast(),
                    place.len() as c_int,
                ) == 0
            }
        };
        let (mut head, mut link_address) = ([0; 44], [0; 6]);
        let len = if self.flow.peer.is_ipv6() { 44 } else { 24 };
        // SAFETY: As above.
        let offset = unsafe { bindings::sdp_sk_buff_network_offset(packet) };
        if !(head.get_mut(..len).is_some_and(|head| read(offset, head)) && self.matches(&head)) {
            if is_ipsec(&head) && self.mismatches.load(Ordering::Relaxed) > 0 {
                self.has_seen_ipsec.store(true, Ordering::Relaxed);
            }
            return;
        }
        self.mismatches.fetch_sub(1, Ordering::Relaxed);
        // A VRF shows each packet before the interface that it leaves by does.
        // SAFETY: The device is valid, here and below.
        if unsafe { bindings::sdp_net_device_is_vrf(device) } {
            return;
        }
        if let Some(first) = self.capture.as_ref() {
            // SAFETY: As above, and this runs under RCU.
            if !unsafe { bindings::sdp_net_device_is_part_of(device, first.interface) } {
                self.was_redirected.store(true, Ordering::Relaxed);
            }
        } else if read(0, &mut link_address) {
            self.capture.populate(Capture {
                // SAFETY: As above.
                interface: unsafe { bindings::sdp_net_device_index(device) },
                link_address,
                // SAFETY: It is an IP packet with a device, and this runs under RCU.
                is_secured: unsafe { bindings::sdp_sk_buff_is_secured(packet) },
            });
        }
    }
}

/// Spares other sockets' packets the cloning.
///
/// # Safety
///
/// Only the kernel calls this, under RCU, as `id_match` of a [`TapState`].
unsafe extern "C" fn skip(tap: *mut bindings::packet_type, sock: *mut bindings::sock) -> bool {
    // SAFETY: The tap begins a `TapState`, which RCU keeps.
    let state = unsafe { &*tap.cast::<TapState>() };
    let is_ours = sock.addr() == state.sock;
    if is_ours {
        state.mismatches.fetch_add(1, Ordering::Relaxed);
    }
    !is_ours
}

/// # Safety
///
/// Only the kernel calls this, under RCU, as `func` of a [`TapState`].
unsafe extern "C" fn see(
    packet: *mut bindings::sk_buff,
    device: *mut bindings::net_device,
    tap: *mut bindings::packet_type,
    _: *mut bindings::net_device,
) -> c_int {
    // SAFETY: The tap begins a `TapState`, which RCU keeps.
    let state = unsafe { &*tap.cast::<TapState>() };
    // SAFETY: These are our arguments.
    unsafe { state.inspect(packet, device) };
    // SAFETY: The caller has given us a reference.
    unsafe { bindings::sdp_sk_buff_consume(packet) };
    0
}
