// SPDX-License-Identifier: GPL-2.0

//! Datagram sockets: UDP sockets that send by unreliable-datagram queue pair where they can.
//!
//! Whoever holds the socket's lock collects what has arrived, over UDP and on its queue pairs: a
//! calling thread when there is one, and the work item otherwise (`collect.rs`). Only the work item
//! answers control messages (`exchange.rs`), and makes and destroys RDMA objects (`upkeep.rs`).
//! Callbacks record and wake.
//!
//! Lock order: `lookups`, `state`, UDP's own locks. `cork` is taken
//! alone. None is held across a page fault, nor `state` while a queue pair is made or destroyed.

mod calls;
mod collect;
mod cork;
mod exchange;
mod inbox;
mod recv;
mod route;
mod send;
mod ud_endpoint;
mod upkeep;

use crate::base::namespace::{DatagramRow, Listed, Listing, Namespace, Row};
use crate::base::now;
use crate::base::owner::Owner;
use crate::base::stats::Counter;
use crate::protocol::datagram::{Destination, Slots, Table, UdpHeader, UDP_HEADER_LEN};
use crate::sys::address::{shown, wildcard};
use crate::sys::prelude::*;
use crate::sys::socket::{OverUdp, Sock, Udp};
use crate::sys::task::{self, WaitQueue};
use crate::sys::verbs::{AddressHandle, CompletionHandler};
use crate::sys::work::Work;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*};
use cork::Cork;
use exchange::ControlMessage;
use inbox::{Inbox, Queue};
use kernel::sync::{new_mutex, Arc, ArcBorrow, Mutex};
use ud_endpoint::UdEndpoint;
use upkeep::{Lookups, Tick, Upkeep};

/// What may have arrived since it was last collected, as bits of [`Datagram::news`].
const OVER_UDP: u32 = 1;
const OVER_UD: u32 = 2;

impl<T> Slots<T> for KVVec<T> {
    fn try_insert(&mut self, index: usize, value: T) -> Option<()> {
        self.reserve(1, GFP_MAYFAIL).ok()?;
        self.insert_within_capacity(index, value).ok()
    }

    fn keep(&mut self, keep: impl FnMut(&mut T) -> bool) {
        self.retain(keep);
    }
}

/// The outcomes of datagrams that each socket counts, in the order of the status file.
#[derive(Clone, Copy)]
enum Outcome {
    SentOverUdp,
    ReceivedOverUdp,
    SentOverUd,
    ReceivedOverUd,
    NoRoom,
}

#[derive(Default)]
struct DatagramState {
    inbox: Inbox,
    /// Control messages that await the work item.
    control_messages: Queue<ControlMessage>,
    table: Table<KVVec<Destination<AddressHandle>>>,
    /// One for each local address that is in use.
    endpoints: KVec<UdEndpoint>,
    /// Which of them is served first next time.
    turn: usize,
    /// How many destinations the namespace's gauge holds.
    counted: usize,
    /// Whether [`Tick`] is pending.
    is_ticking: bool,
    is_closed: bool,
}

#[pin_data]
pub(crate) struct Datagram {
    udp: Arc<Udp>,
    namespace: Arc<Namespace>,
    listing: Listing,
    owner: Owner,
    /// The key of its cookies.
    secret: (u64, u64),
    #[pin]
    state: Mutex<DatagramState>,
    #[pin]
    lookups: Mutex<Lookups>,
    #[pin]
    cork: Cork,
    news: AtomicU32,
    /// The threads in `recv`, which will collect before they leave.
    waiters: AtomicU32,
    /// Where they sleep.
    #[pin]
    sleepers: WaitQueue,
    /// For those who do not hold the lock: whether the inbox has anything, how many datagrams it
    /// has ever taken, which wraps, and whether some send queue is full.
    is_readable: AtomicBool,
    arrivals: AtomicU32,
    is_congested: AtomicBool,
    outcomes: [AtomicU64; 5],
    #[pin]
    work: Work<Upkeep>,
    #[pin]
    timer: Work<Tick>,
}

impl Datagram {
    fn count(&self, counter: Counter) {
        self.namespace.stats.count(counter);
    }

    fn record(&self, outcome: Outcome) {
        self.count(match outcome {
            Outcome::SentOverUdp => Counter::DatagramsSentOverUdp,
            Outcome::ReceivedOverUdp => Counter::DatagramsReceivedOverUdp,
            Outcome::SentOverUd => Counter::DatagramsSentOverUd,
            Outcome::ReceivedOverUd => Counter::DatagramsReceivedOverUd,
            Outcome::NoRoom => Counter::DatagramsWithoutRoom,
        });
        self.outcomes.get(outcome as usize).map(|count| count.fetch_add(1, Relaxed));
    }

    /// Has somebody collect. It may be called in any context.
    fn announce(this: ArcBorrow<'_, Self>, news: u32) {
        this.news.fetch_or(news, SeqCst);
        if this.waiters.load(SeqCst) > 0 {
            this.sleepers.wake_all();
        } else {
            Work::<Upkeep>::schedule(&this.into());
        }
    }
}

impl OverUdp for Datagram {
    const HEADER_LEN: usize = UDP_HEADER_LEN;

    fn create(udp: Arc<Udp>, sock: &Sock) -> Result<Arc<Self>> {
        let random = || u64::from_ne_bytes(task::random());
        let socket = try_pin_init!(Self {
            udp,
            namespace: Namespace::of(sock.net())?,
            listing: Listing::default(),
            owner: Owner::of(sock)?,
            secret: (random(), random()),
            state <- new_mutex!(DatagramState::default()),
            lookups <- new_mutex!(Lookups::default()),
            cork <- Cork::new(),
            news: AtomicU32::new(0),
            waiters: AtomicU32::new(0),
            sleepers <- WaitQueue::new(),
            is_readable: AtomicBool::new(false),
            arrivals: AtomicU32::new(0),
            is_congested: AtomicBool::new(false),
            outcomes: Default::default(),
            work <- Work::new(),
            timer <- Work::new(),
        });
        let socket = Arc::pin_init(socket, GFP_MAYFAIL)?;
        socket.namespace.list(socket.clone())?;
        Ok(socket)
    }

    fn arrived(this: ArcBorrow<'_, Self>) {
        Self::announce(this, OVER_UDP);
    }

    fn is_own(header: &[u8]) -> bool {
        UdpHeader::is_control(header)
    }
}

impl CompletionHandler for Datagram {
    fn completion(this: ArcBorrow<'_, Self>) {
        Self::announce(this, OVER_UD);
    }
}

impl Listed for Datagram {
    fn listing(&self) -> &Listing {
        &self.listing
    }

    fn row(&self) -> Option<Row> {
        None
    }

    fn datagram_row(&self) -> Option<DatagramRow> {
        let (udp, ipv6, now) = (&self.udp, self.udp.is_ipv6(), now());
        let mut state = self.state.lock();
        (udp.port() != 0).then(|| DatagramRow {
            local: shown(udp.local(), ipv6),
            peer: shown(udp.peer().unwrap_or(wildcard(ipv6)), ipv6),
            is_connected: udp.peer().is_some(),
            uid: udp.shown_uid(),
            inode: udp.inode(),
            unread: state.inbox.bytes(),
            unsent: state.unsent(udp),
            has_lease: state.table.all().iter().any(|entry| entry.lease(now).is_some()),
            counts: self.outcomes.each_ref().map(|count| count.load(Relaxed)),
            pair: state.endpoints.first().map(UdEndpoint::row),
        })
    }
}
