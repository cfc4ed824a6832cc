// SPDX-License-Identifier: GPL-2.0

//! The socket calls. Most are UDP's own, with what leases and the inbox add to them.

use super::inbox::{Inbox, Queue};
use super::upkeep::Tick;
use super::{Datagram, OVER_UD};
use crate::stream::{POLL_IN, POLL_OUT};
use crate::sys::abi::*;
use crate::sys::address::family;
use crate::sys::prelude::*;
use crate::sys::socket::{
    Accept, Incoming, OptionIn, OptionOut, Outgoing, PollTable, ProtoOps, Socket,
};
use crate::sys::work::Work;
use core::net::SocketAddr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use kernel::sync::{Arc, ArcBorrow};

/// `EPOLLWRBAND`, which UDP reports with [`POLL_OUT`].
const POLL_OUT_BAND: u32 = 0x200;

impl Datagram {
    /// The options that a path is made with.
    fn path_options(&self) -> impl PartialEq {
        let of_family = |ipv6| (self.udp.traffic_class(ipv6), self.udp.hop_limit(ipv6));
        (of_family(false), of_family(true), self.udp.route_options())
    }

    /// Ends the leases both ways, except those with one peer.
    fn forget_all_but(self: &Arc<Self>, peer: Option<SocketAddr>) {
        let is_other = |other: SocketAddr| Some(SocketAddr::new(other.ip(), other.port())) != peer;
        // What has arrived was for the socket as it was.
        let mut guard = self.collect();
        self.withdraw(&mut guard, |route| is_other(route.peer));
        guard.table.remove(|destination| is_other(destination.route().peer));
    }
}

impl ProtoOps for Datagram {
    fn bind(this: ArcBorrow<'_, Self>, socket: &Socket, address: &[u8]) -> Result {
        this.check_unicast(address)?;
        this.udp.on(socket)?.bind(address)
    }

    fn connect(this: ArcBorrow<'_, Self>, socket: &Socket, address: &[u8], _: bool) -> Result {
        let (this, disconnects) = (Arc::<Self>::from(this), family(address)? == AF_UNSPEC);
        if disconnects {
            // It may give up its port, from which the peers must be told.
            this.forget_all_but(None);
        } else {
            this.check_unicast(address)?;
            drop(this.collect());
        }
        this.udp.on(socket)?.connect(address)?;
        this.forget_all_but(this.udp.peer());
        Ok(())
    }

    fn listen(_: ArcBorrow<'_, Self>, _: &Socket, _: usize) -> Result {
        Err(EOPNOTSUPP)
    }

    fn accept(_: ArcBorrow<'_, Self>, _: &Socket, _: &mut Accept) -> Result {
        Err(EOPNOTSUPP)
    }

    fn name(&self, socket: &Socket, peer: i32) -> Result<SocketAddr> {
        self.udp.on(socket)?.name(peer)
    }

    fn poll(this: ArcBorrow<'_, Self>, socket: &Socket, table: &PollTable) -> u32 {
        let mut events = this.udp.on(socket).map_or(0, |socket| socket.poll(table));
        if this.news.load(SeqCst) != 0 {
            drop(Arc::<Self>::from(this).collect());
        }
        // UDP's queue may hold nothing but control messages.
        events &= !POLL_IN;
        if this.is_readable.load(Acquire) || this.udp.is_read_shut() {
            events |= POLL_IN;
        }
        if this.is_congested.load(Acquire) {
            socket.want_space();
            events &= !(POLL_OUT | POLL_OUT_BAND);
        }
        events
    }

    fn ioctl(this: ArcBorrow<'_, Self>, _: &Socket, command: u32) -> Option<Result<i32>> {
        let this = Arc::<Self>::from(this);
        let count = match command {
            SIOCINQ => this.collect().inbox.next_len().unwrap_or(0),
            SIOCOUTQ => {
                let mut guard = this.lock();
                guard.poll_queues(OVER_UD);
                guard.unsent(&this.udp)
            }
            _ => return None,
        };
        Some(Ok(count.try_into().unwrap_or(i32::MAX)))
    }

    fn shutdown(this: ArcBorrow<'_, Self>, socket: &Socket, how: i32) -> Result {
        this.udp.on(socket)?.shutdown(how)
    }

    fn set_option(
        this: ArcBorrow<'_, Self>,
        socket: &Socket,
        level: u32,
        name: u32,
        value: &OptionIn,
    ) -> Result {
        let this = Arc::<Self>::from(this);
        let socket = this.udp.on(socket)?;
        match (level, name) {
            (SOL_UDP, UDP_CORK) => {
                let is_on = value.int()? != 0;
                this.cork.is_on.store(is_on, Relaxed);
                if !is_on {
                    this.uncork(socket);
                }
                Ok(())
            }
            // Each datagram has a header of its own, which would be in the way of all these.
            (SOL_UDP, UDP_SEGMENT | UDP_GRO)
            | (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_BPF)
            | (SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF | SO_ATTACH_REUSEPORT_EBPF) => Err(ENOPROTOOPT),
            // These reports come out of UDP's own `recvmsg`.
            (SOL_IPV6, IPV6_RECVPATHMTU) => Err(ENOPROTOOPT),
            (SOL_IP, IP_ADD_MEMBERSHIP | IP_ADD_SOURCE_MEMBERSHIP)
            | (SOL_IPV6, IPV6_ADD_MEMBERSHIP)
            | (SOL_IP | SOL_IPV6, MCAST_JOIN_GROUP | MCAST_JOIN_SOURCE_GROUP) => Err(EOPNOTSUPP),
            _ => {
                let before = this.path_options();
                socket.set_option(level, name, value)?;
                let steers = matches!(
                    (level, name),
                    (SOL_IP, IP_UNICAST_IF | IP_XFRM_POLICY | IP_IPSEC_POLICY)
                        | (SOL_IPV6, IPV6_UNICAST_IF | IPV6_XFRM_POLICY | IPV6_IPSEC_POLICY)
                );
                if steers || this.path_options() != before {
                    this.forget_all_but(None);
                }
                Ok(())
            }
        }
    }

    fn get_option(&self, socket: &Socket, level: u32, name: u32, value: &OptionOut) -> Result {
        match (level, name) {
            (SOL_UDP, UDP_CORK) => value.write_int(self.cork.is_on.load(Relaxed).into()),
            (SOL_UDP, UDP_ENCAP | UDP_SEGMENT | UDP_GRO) => Err(ENOPROTOOPT),
            _ => self.udp.on(socket)?.get_option(level, name, value),
        }
    }

    fn send(this: ArcBorrow<'_, Self>, socket: &Socket, message: &mut Outgoing) -> Result<usize> {
        let this = Arc::<Self>::from(this);
        let socket = this.udp.on(socket)?;
        message.notifying(&this.udp, |message| this.send_message(socket, message))
    }

    fn recv(
        this: ArcBorrow<'_, Self>,
        socket: &Socket,
        message: &mut Incoming,
        flags: u32,
    ) -> Result<usize> {
        if flags & MSG_ERRQUEUE != 0 {
            return this.udp.on(socket)?.take_queued_error(message, flags);
        }
        Arc::<Self>::from(this).recv_message(socket, message, flags)
    }

    fn push(this: ArcBorrow<'_, Self>, socket: &Socket) {
        let this = Arc::<Self>::from(this);
        if let Some(socket) = this.udp.on(socket).ok().filter(|_| !this.cork.is_on.load(Relaxed)) {
            this.uncork(socket);
        }
    }

    fn close(this: Arc<Self>, _: &Socket) {
        this.namespace.unlist(&this.listing);
        // Nobody is left to be told, and it would keep the peers from being told.
        this.udp.set_error(None);
        let mut guard = this.lock();
        this.withdraw(&mut guard, |_| true);
        (guard.inbox, guard.control_messages) = (Inbox::default(), Queue::default());
        (guard.is_closed, guard.needs_upkeep) = (true, true);
        Work::<Tick>::cancel(&this);
    }
}
