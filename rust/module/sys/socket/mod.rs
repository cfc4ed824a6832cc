// SPDX-License-Identifier: GPL-2.0

//! Sockets: the objects, the arguments of their calls, and the tables of those calls.

mod accept_queue;
mod control;
mod family;
mod file;
mod inert;
mod inet;
mod message;
mod mptcp;
mod option;
mod packet;
mod placement;
mod proto_ops;
pub(crate) mod route;
mod sock;
pub(crate) mod tap;
mod tcp;
mod tcp_calls;
mod tcp_data_ready;
mod tcp_queues;
pub(crate) mod tcp_tables;
mod udp;
mod udp_overlay;
mod ulp;
mod ulp_attach;
mod ulp_former;
mod ulp_trigger;

pub(crate) use family::{Family, NewSocket, Registration};
pub(crate) use file::{PollTable, Socket};
pub(crate) use inert::InertOptions;
pub(crate) use inet::Inet;
pub(crate) use message::{Incoming, Message, Outgoing};
pub(crate) use mptcp::{Acceptor, MptcpListener, PlainChild};
pub(crate) use option::{OptionIn, OptionOut};
pub(crate) use packet::{Packet, ReceiveMetadata};
pub(crate) use placement::Placement;
pub(crate) use proto_ops::{Accept, ProtoOps};
pub(crate) use sock::{Flag, Sock, SockOptions};
pub(crate) use tcp::{Lookup, Tcp};
pub(crate) use tcp_calls::{KernelSocket, TcpSocket};
pub(crate) use tcp_queues::{LockedTcp, Mark, Segments};
pub(crate) use udp::{SendMetadata, Udp, UdpSocket};
pub(crate) use udp_overlay::OverUdp;
pub(crate) use ulp::{Handshake, Heritage, Registration as UlpRegistration, Ulp};
pub(crate) use ulp_trigger::{Candidate, Trigger, Watcher};
