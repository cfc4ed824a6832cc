// SPDX-License-Identifier: GPL-2.0

//! `/proc/net/sdp_choices`: which TCP sockets are put in auto mode without asking.

use crate::base::now;
use crate::protocol::coverage::{self, Choice, Origin, Scope, Verb, MAX_CHOICES};
use crate::protocol::Span;
use crate::sys::global::{Global, Owner};
use crate::sys::net::Net;
use crate::sys::prelude::*;
use crate::sys::rcu_box::RcuBox;
use crate::sys::socket::tcp_tables::Table;
use crate::sys::socket::{Candidate, Inet, MptcpListener, Trigger, Watcher};
use crate::sys::task;
use crate::upgrade::{MptcpServer, Upgrade};
use core::net::SocketAddr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use kernel::seq_file::SeqFile;
use kernel::sync::{new_mutex, rcu, Mutex};

/// How long a change waits for the calls that have listeners locked: for each, and for all together.
const WAIT_FOR_ONE: Span = Span::millis(100);
const WAIT_FOR_ALL: Span = Span::seconds(2);
const PAUSE: Span = Span::millis(1);

struct Entry {
    choice: Choice,
    /// Set when its namespace has ended, since that cannot wait for memory.
    is_stale: AtomicBool,
}

#[pin_data]
pub(crate) struct Choices {
    /// It is on while any choice enables. Its lock is the right to change `entries`.
    #[pin]
    trigger: Mutex<Trigger>,
    entries: RcuBox<KVVec<Entry>>,
}

static CHOICES: Global<Choices> = Global::new();

struct Socket<'a>(&'a Inet, &'a rcu::Guard);

impl Origin for Socket<'_> {
    fn namespace(&self) -> u32 {
        self.0.net().inode()
    }

    fn cgroups(&self) -> impl Iterator<Item = &[u8]> {
        self.0.cgroups(self.1)
    }
}

impl Choices {
    pub(crate) fn init() -> Result<Owner<Self>> {
        let entries = RcuBox::new(KBox::new(KVVec::new(), GFP_KERNEL)?);
        CHOICES.init(try_pin_init!(Self { trigger <- new_mutex!(Trigger::new::<Self>()), entries }))
    }

    fn all<'a>(&'a self, rcu: &'a rcu::Guard) -> impl Iterator<Item = &'a Choice> {
        self.entries.read(rcu).iter().filter(|it| !it.is_stale.load(Relaxed)).map(|it| &it.choice)
    }

    /// Whether a socket is covered, given its server's address. Loopback would never move, and a
    /// sockmap would refuse a socket that has our protocol.
    fn cover(socket: &Inet, server: SocketAddr) -> bool {
        let Ok(choices) = CHOICES.get() else { return false };
        let rcu = rcu::read_lock();
        coverage::covers(choices.all(&rcu), &Socket(socket, &rcu), server.port())
            && !server.ip().is_loopback()
            && !socket.has_sock_ops()
    }

    fn make(&self, choice: &Choice) -> Result {
        let mut trigger = self.trigger.lock();
        let room = self.all(&rcu::read_lock()).count().saturating_add(1);
        let mut entries = KBox::new(KVVec::with_capacity(room, GFP_KERNEL)?, GFP_KERNEL)?;
        let rcu = rcu::read_lock();
        let others = self.all(&rcu).filter(|other| other.scope != choice.scope);
        for &choice in Iterator::chain(others, (choice.verb != Verb::Forget).then_some(choice)) {
            entries.push_within_capacity(Entry { choice, is_stale: AtomicBool::new(false) })?;
        }
        drop(rcu);
        (entries.len() <= MAX_CHOICES).then_some(()).ok_or(ENOSPC)?;
        trigger.set(entries.iter().any(|entry| entry.choice.verb == Verb::Enable))?;
        self.entries.replace(entries);
        Ok(())
    }
}

/// A socket for which there is no memory stays on TCP.
impl Watcher for Choices {
    fn connecting(socket: &Candidate<'_>) {
        if Self::cover(socket, socket.peer()) && !socket.opens_fast() {
            let _ = Upgrade::cover_client(socket);
        }
    }

    fn listening(socket: &Candidate<'_>) {
        let _ = Upgrade::cover_listener(socket, Self::cover(socket, socket.local()));
    }

    fn listening_by_mptcp(socket: &MptcpListener<'_>) {
        if Self::cover(socket, socket.local()) {
            let _ = MptcpServer::cover(socket, |child| Self::cover(child, child.local()));
        }
    }
}

/// Only the initial namespace sees the choices for other namespaces.
pub(super) fn show(net: &Net, _: u64, file: &SeqFile) -> Result {
    let choices = CHOICES.get()?;
    let is_shown = |choice: &&Choice| match choice.scope {
        Scope::Namespace(inode) => inode == net.inode() || net.is_initial(),
        _ => true,
    };
    let rcu = rcu::read_lock();
    choices.all(&rcu).filter(is_shown).for_each(|it| file.call_printf(format_args!("{it}\n")));
    Ok(())
}

/// Makes one choice, and applies it to the listeners that are open.
pub(super) fn write(net: &Net, text: &str) -> Result {
    let choice = Choice::parse(text).ok().flatten().ok_or(EINVAL)?;
    match choice.scope {
        _ if choice.verb == Verb::Forget => {}
        // The number of a namespace that does not exist may be given to the next that is made.
        Scope::Namespace(inode) if ![net.inode(), coverage::HOST_NAMESPACE].contains(&inode) => {
            return Err(EINVAL)
        }
        Scope::Unit(_) | Scope::Cgroup(_) if !Inet::knows_cgroups() => return Err(EOPNOTSUPP),
        _ => {}
    }
    CHOICES.get()?.make(&choice)?;
    revisit_listeners(net)
}

/// Fails with `EAGAIN` if it has had to pass over any.
fn revisit_listeners(net: &Net) -> Result {
    let (table, last, mut result) = (Table::listeners(net), now().after(WAIT_FOR_ALL), Ok(()));
    for bucket in table.used_buckets() {
        for listener in &table.bucket(bucket)? {
            let due = now().after(WAIT_FOR_ONE).min(last);
            while !listener.try_revisit::<Choices>() {
                if now() >= due {
                    result = Err(EAGAIN);
                    break;
                }
                task::pause(PAUSE.0);
            }
        }
    }
    result
}

pub(super) fn forget_namespace(inode: u32) {
    let Ok(choices) = CHOICES.get() else { return };
    let (_unchanging, rcu) = (choices.trigger.lock(), rcu::read_lock());
    let entries = choices.entries.read(&rcu).iter();
    let ended = entries.filter(|entry| entry.choice.scope == Scope::Namespace(inode));
    ended.for_each(|entry| entry.is_stale.store(true, Relaxed));
}
