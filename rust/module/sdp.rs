// SPDX-License-Identifier: GPL-2.0

//! The Sockets Direct Protocol: stream and datagram sockets over RDMA.
//!
//! `Documentation/architecture.md` draws the layers, and follows a byte through them.

#![deny(unsafe_code)]
// A panic is a kernel BUG.
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unreachable,
    clippy::unwrap_used
)]

#[allow(unreachable_pub, dead_code, unused_imports)]
#[path = "../protocol/src/mod.rs"]
mod protocol;

mod base;
mod connection;
mod control;
mod datagram;
mod native;
mod rdma;
mod stream;
mod sys;
mod ulp;
mod upgrade;

use crate::sys::prelude::*;

module! {
    type: Sdp,
    name: "sdp",
    description: "Sockets Direct Protocol: stream and datagram sockets over RDMA",
    license: "GPL",
}

/// The fields are made from the last to the first, and dropped from the first to the last.
/// The soundness of `sys` rests on this order: nothing outlives what it uses.
struct Sdp {
    _files: sys::pernet::Registration<control::Files>,
    _choices: sys::global::Owner<control::Choices>,
    _upgrade: sys::socket::UlpRegistration<upgrade::Upgrade>,
    _families: sys::socket::Registration<native::Native, datagram::Datagram>,
    _client: sys::verbs::ClientRegistration<rdma::Devices>,
    _closings: upgrade::Closings,
    _owners: base::owner::Registration,
    _queue: sys::work::Common,
    _notifiers: sys::mm::NotifierBarrier,
    _pollers: sys::global::Owner<sys::verbs::Pollers>,
    _orphans: sys::global::Owner<connection::Orphans>,
    _rendezvous: sys::pernet::Registration<upgrade::Rendezvous>,
    _ports: sys::pernet::Registration<native::Ports>,
    _port_holds: sys::pernet::Registration<rdma::PortHold>,
    _namespaces: sys::pernet::Registration<base::namespace::Namespace>,
    _services: sys::global::Owner<rdma::Services>,
    _devices: sys::global::Owner<rdma::Devices>,
}

impl kernel::Module for Sdp {
    fn init(_: &'static ThisModule) -> Result<Self> {
        Ok(Self {
            _devices: rdma::Devices::init()?,
            _services: rdma::Services::init()?,
            _namespaces: sys::pernet::Registration::new()?,
            _port_holds: sys::pernet::Registration::new()?,
            _ports: sys::pernet::Registration::new()?,
            _rendezvous: sys::pernet::Registration::new()?,
            _orphans: connection::Orphans::init()?,
            _pollers: sys::verbs::Pollers::init()?,
            _notifiers: sys::mm::NotifierBarrier,
            _queue: sys::work::Common::new()?,
            _owners: base::owner::Registration::new()?,
            _closings: upgrade::Closings,
            _client: sys::verbs::ClientRegistration::new()?,
            _families: sys::socket::Registration::new()?,
            _upgrade: sys::socket::UlpRegistration::new()?,
            _choices: control::Choices::init()?,
            _files: sys::pernet::Registration::new()?,
        })
    }
}

impl Drop for Sdp {
    /// No socket is open, but the last messages of closed ones may still be on their way.
    /// Unregistering the client resets those that are left.
    fn drop(&mut self) {
        connection::wait_for_orphans();
    }
}
