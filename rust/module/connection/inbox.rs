// SPDX-License-Identifier: GPL-2.0

//! Where callbacks leave word for the work item.

use super::life::{Life, Step};
use super::{ConnectError, Connection};
use crate::base::stats::Counter;
use crate::protocol::wire::{HelloParams, Rejection};
use crate::sys::cm::{Event, Handler};
use crate::sys::prelude::*;
use crate::sys::verbs::CompletionHandler;
use crate::sys::work::Work;
use core::sync::atomic::{AtomicU32, Ordering};
use kernel::sync::{new_spinlock, Arc, ArcBorrow, SpinLock};

/// Something that has happened, at least once.
#[derive(Clone, Copy)]
pub(super) enum Note {
    /// Nothing in particular, or something in [`Mail`].
    Attention,
    AddressResolved,
    RouteResolved,
    Admitted,
    Established,
    /// A completion came before the connection was open.
    EarlyData,
    Disconnected,
    /// The wait for the connection manager has lasted too long.
    Expired,
    Abort,
    DeviceRemoved,
    DeviceFailed,
    PortChanged,
}

#[derive(Clone, Copy)]
pub(super) struct Notes(u32);

impl Notes {
    pub(super) fn has(self, note: Note) -> bool {
        self.0 & 1 << note as u32 != 0
    }

    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }
}

/// What does not fit in a bit. Only process context touches it.
#[derive(Default)]
pub(super) struct Mail {
    /// The beginning of the connection's life, from the thread that connected or answered.
    pub(super) start: Option<Life>,
    /// The HelloAck, and the number of the queue pair that it came with.
    pub(super) answer: Option<(HelloParams, u32)>,
    pub(super) connect_error: Option<ConnectError>,
}

#[pin_data]
pub(super) struct Inbox {
    notes: AtomicU32,
    #[pin]
    mail: SpinLock<Mail>,
}

impl Inbox {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self { notes: AtomicU32::new(0), mail <- new_spinlock!(Mail::default()) })
    }

    pub(super) fn peek(&self) -> Notes {
        Notes(self.notes.load(Ordering::Acquire))
    }

    pub(super) fn take_notes(&self) -> Notes {
        Notes(self.notes.swap(0, Ordering::AcqRel))
    }

    /// Puts back notes that came before their time.
    pub(super) fn restore(&self, notes: Notes) {
        self.notes.fetch_or(notes.0, Ordering::AcqRel);
    }

    pub(super) fn take_start(&self) -> Option<Life> {
        self.mail.lock().start.take()
    }

    pub(super) fn take_mail(&self) -> Mail {
        core::mem::take(&mut self.mail.lock())
    }
}

impl Connection {
    /// It may be called in any context.
    pub(super) fn post(self: &Arc<Self>, note: Note) {
        self.inbox.notes.fetch_or(1 << note as u32, Ordering::AcqRel);
        Work::<Step>::schedule(self);
    }

    pub(super) fn mail(self: &Arc<Self>, write: impl FnOnce(&mut Mail)) {
        write(&mut self.inbox.mail.lock());
        self.post(Note::Attention);
    }
}

impl CompletionHandler for Connection {
    fn completion(this: ArcBorrow<'_, Self>) {
        this.count(Counter::Interrupts);
        Self::polled(this);
    }

    #[inline(always)]
    fn polled(this: ArcBorrow<'_, Self>) {
        let this: Arc<Self> = this.into();
        this.signalled.store(true, Ordering::SeqCst);
        if this.status().is_connecting() {
            this.post(Note::EarlyData);
        }
        this.wake();
    }
}

impl Handler for Connection {
    fn event(this: ArcBorrow<'_, Self>, event: Event<'_>) {
        let this: Arc<Self> = this.into();
        let cause = match event {
            Event::AddressResolved => return this.post(Note::AddressResolved),
            Event::RouteResolved => return this.post(Note::RouteResolved),
            Event::Established => return this.post(Note::Established),
            Event::Disconnected => return this.post(Note::Disconnected),
            Event::DeviceRemoved => return this.post(Note::DeviceRemoved),
            Event::Accepted(private, queue_pair) => match HelloParams::parse_ack(private) {
                Ok(params) => return this.mail(|mail| mail.answer = Some((params, queue_pair))),
                Err(_) => ConnectError::Malformed,
            },
            Event::Unresolved(error) => ConnectError::Unresolved(error),
            Event::Rejected(private) => ConnectError::Refused(private.map(Rejection::parse)),
            Event::Stale => ConnectError::Stale,
            Event::Unanswered => ConnectError::Silent,
            Event::Failed => ConnectError::Broken(ECONNABORTED),
        };
        this.mail(|mail| mail.connect_error = mail.connect_error.or(Some(cause)));
    }
}
