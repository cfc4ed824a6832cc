// SPDX-License-Identifier: GPL-2.0

//! Holding a connection's lock, and the duties that come with it.
//!
//! A thread that holds a [`ConnectionGuard`] is a *waiter*: completions wake it instead of the work item, so a
//! blocked call is served without a detour. In return it polls before it sleeps and before it
//! leaves, and it stops being one before it does anything that could take long.

use super::inbox::Note;
use super::life::{Step, Timer};
use super::state::ConnectionState;
use super::{ConnectError, Connection, Endpoint, Host, Orphans, Tuning};
use crate::base::now;
use crate::base::params;
use crate::base::stats::Counter;
use crate::protocol::wire::Rejection;
use crate::protocol::{MappingId, Span, Wake};
use crate::sys::prelude::*;
use crate::sys::task::{self, Until, WaitQueue, FOREVER};
use crate::sys::work::Work;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use kernel::sync::{Arc, MutexGuard};

/// How often to poll again because completions came in while the queue was being armed.
const ARM_ROUNDS: usize = 4;
/// How long a dying task waits for the peer to let go of its pages.
pub(crate) const KILL_GRACE_MICROS: u64 = 2_000_000;

/// How long a call may still wait.
pub(crate) struct Wait {
    jiffies: isize,
}

impl Wait {
    /// `jiffies` is a socket's timeout, or 0 for a call that does not block.
    pub(crate) fn new(jiffies: isize) -> Self {
        Self { jiffies }
    }

    /// The jiffies that are left, if any are.
    pub(crate) fn left(&self) -> Option<isize> {
        (self.jiffies > 0).then_some(self.jiffies)
    }

    /// The error of a call that may not wait any longer, as TCP chooses it.
    pub(crate) fn check(&self) -> Result {
        match self.jiffies {
            0 => Err(EAGAIN),
            _ if !task::signal_pending() => Ok(()),
            FOREVER => Err(ERESTARTSYS),
            _ => Err(EINTR),
        }
    }

    /// Sleeps for up to `most` jiffies of the time that is left.
    pub(crate) fn sleep(
        &mut self,
        queues: [Option<&WaitQueue>; 2],
        most: isize,
        is_ready: impl FnOnce() -> bool,
    ) {
        let allowed = self.jiffies.min(most);
        let left = task::sleep(queues, Until::Signalled, allowed, is_ready);
        if self.jiffies != FOREVER {
            self.jiffies = self.jiffies.saturating_sub(allowed.saturating_sub(left));
        }
    }
}

pub(crate) struct ConnectionGuard<'a> {
    connection: &'a Arc<Connection>,
    /// `None` only while the thread sleeps.
    state: Option<MutexGuard<'a, ConnectionState>>,
    /// Whether other waiters may have something new to look at.
    changed: bool,
}

impl<'a> ConnectionGuard<'a> {
    pub(super) fn enter(connection: &'a Arc<Connection>) -> Self {
        connection.waiters.fetch_add(1, SeqCst);
        let mut guard = Self { connection, state: None, changed: false };
        guard.advance();
        guard
    }

    /// The same for a call that sends, which need not poll unless something may have come.
    pub(super) fn enter_to_send(connection: &'a Arc<Connection>) -> Self {
        connection.waiters.fetch_add(1, SeqCst);
        let mut guard = Self { connection, state: None, changed: false };
        let state = guard.state();
        let is_undisturbed = state.armed.is_some() && !connection.signalled.load(SeqCst);
        let endpoint = state.endpoint.as_mut().filter(|_| is_undisturbed);
        if !endpoint.is_some_and(|endpoint| endpoint.tell_time(now())) {
            guard.advance();
        }
        guard
    }

    pub(super) fn state(&mut self) -> &mut ConnectionState {
        self.state.get_or_insert_with(|| self.connection.state.lock())
    }

    /// The endpoint, unless the handshake is unfinished or has failed.
    pub(crate) fn endpoint(&mut self) -> Option<&mut Endpoint> {
        self.state().endpoint.as_deref_mut()
    }

    /// Why the handshake failed, if it has.
    pub(crate) fn connect_error(&mut self) -> Option<ConnectError> {
        self.state().connect_error
    }

    pub(crate) fn tuning(&mut self) -> &Tuning {
        &self.state().tuning
    }

    /// Says that other blocked calls should look again.
    pub(crate) fn touch(&mut self) {
        self.changed = true;
    }

    /// Runs an operation on the endpoint, if there is one, and has other blocked calls look again.
    pub(crate) fn apply(&mut self, operation: impl FnOnce(&mut Endpoint)) {
        self.endpoint().map(operation);
        self.touch();
    }

    pub(crate) fn tune(&mut self, tuning: Tuning) {
        self.state().tuning = tuning;
        self.apply(|endpoint| endpoint.configure(tuning.settings));
    }

    /// Resets the connection, or gives up its handshake.
    pub(crate) fn abort(&mut self) {
        self.give_up(ConnectError::Aborted);
        self.apply(Endpoint::abort);
    }

    /// Refuses a request that has not been admitted, and says why.
    pub(crate) fn refuse(&mut self, rejection: Rejection) {
        self.give_up(ConnectError::Refused(Some(rejection)));
    }

    /// Fails the handshake, unless it is over.
    pub(super) fn give_up(&mut self, cause: ConnectError) {
        let state = self.state();
        if state.endpoint.is_none() && state.connect_error.is_none() {
            state.connect_error = Some(cause);
            self.touch();
        }
    }

    /// Hands the connection to another host, which is told where it stands.
    pub(crate) fn attach(&mut self, host: Arc<dyn Host>) {
        self.settle();
        let (connection, state) = (self.connection, self.state());
        host.changed(connection, state.published, state.error());
        state.host = Some(host);
    }

    /// Lets go of the host, after telling it the latest.
    pub(crate) fn detach(&mut self) {
        self.settle();
        self.state().host = None;
    }

    /// Makes the connection an orphan if it still has work to do.
    pub(super) fn orphan(&mut self) {
        let (connection, state) = (self.connection, self.state());
        if state.error().is_none() && !state.is_finished() && state.orphan.is_none() {
            let has_unsent = state.endpoint.as_ref().is_some_and(|endpoint| endpoint.unsent() > 0);
            state.orphan = Orphans::adopt(connection, has_unsent).ok();
        }
    }

    /// Polls the completion queue. Returns whether there was anything in it.
    fn advance(&mut self) -> bool {
        let (connection, state) = (self.connection, self.state());
        if connection.signalled.load(SeqCst) {
            connection.signalled.store(false, SeqCst);
            state.armed = None;
        }
        let progressed =
            state.endpoint.as_mut().is_some_and(|endpoint| endpoint.advance(now()) > 0);
        self.changed |= progressed;
        progressed
    }

    /// Arms the completion queue. Returns whether completions may have slipped past.
    #[inline(always)]
    fn arm(&mut self) -> bool {
        let (connection, state) = (self.connection, self.state());
        let Some(endpoint) = state.endpoint.as_mut().filter(|endpoint| !endpoint.is_finished())
        else {
            return false;
        };
        let wake = endpoint.wake();
        if state.armed >= Some(wake) {
            return false;
        }
        state.armed = Some(wake);
        connection.count(Counter::Arms);
        endpoint.link_mut().pair.as_mut().is_some_and(|pair| pair.arm(wake == Wake::Solicited))
    }

    /// Does everything that must be done before the lock is let go. Returns whether the connection
    /// moved on meanwhile, so that the caller must not sleep.
    fn settle(&mut self) -> bool {
        let (moved, unsettled) = if self.arm() { self.catch_up() } else { (false, false) };
        let (connection, state) = (self.connection, self.state());
        let (news, published) = state.publish(connection, false);
        let must_end = state.is_finished() && !core::mem::replace(&mut state.is_ending, true);
        set_timer(connection, state);
        if must_end || unsettled || news.backlog {
            connection.post(Note::Attention);
        }
        if (core::mem::take(&mut self.changed) || published) && connection.waiters.load(Relaxed) > 1
        {
            connection.sleepers.wake_all();
        }
        moved
    }

    /// Polls and arms again, after completions have slipped past. Returns whether the connection
    /// moved on, and whether more may have slipped past.
    #[inline(never)]
    fn catch_up(&mut self) -> (bool, bool) {
        let mut moved = false;
        for rounds_left in (0..ARM_ROUNDS).rev() {
            // An edge-triggered writer is owed the edge from full to writable that may follow.
            let (connection, state) = (self.connection, self.state());
            let (_, published) = state.publish(connection, false);
            self.changed |= published;
            moved |= self.advance();
            if rounds_left > 0 && !self.arm() {
                return (moved, false);
            }
        }
        (moved, true)
    }

    /// Polls for a moment, in place of a sleep. Each spin in vain doubles the number of waits that
    /// go without one, so a connection on which it does not pay all but stops.
    fn spin(&mut self) -> bool {
        let (connection, state) = (self.connection, self.state());
        let budget = params::RECV_POLL.get();
        if budget == 0 || state.endpoint.is_none() || task::should_yield() {
            return false;
        }
        if let Some(skips) = state.spin_skips.checked_sub(1) {
            state.spin_skips = skips;
            return false;
        }
        let end = now().after(Span(budget.into()));
        while now() < end && !task::should_yield() && connection.waiters.load(Relaxed) == 1 {
            if self.advance() {
                self.state().spin_penalty = 0;
                return true;
            }
            core::hint::spin_loop();
        }
        let state = self.state();
        state.spin_penalty = state.spin_penalty.saturating_mul(2).saturating_add(1);
        state.spin_skips = state.spin_penalty;
        false
    }

    /// Lets go of the lock inside `sleep`, which gets the queue and a check to make once on it.
    fn sleep(&mut self, sleep: impl FnOnce(&WaitQueue, &mut dyn FnMut() -> bool)) {
        if self.spin() || self.settle() {
            return;
        }
        let (connection, state) = (self.connection, &mut self.state);
        sleep(&connection.sleepers, &mut || {
            *state = None;
            connection.signalled.load(SeqCst)
        });
        connection.count(Counter::WakeUps);
        self.advance();
    }

    /// Waits for a change. Fails at once if the call may not wait, or a signal is pending.
    pub(crate) fn wait(&mut self, wait: &mut Wait) -> Result {
        self.wait_up_to(wait, FOREVER)
    }

    /// The same, for at most so many jiffies.
    pub(crate) fn wait_up_to(&mut self, wait: &mut Wait, most: isize) -> Result {
        wait.check()?;
        self.sleep(|queue, signalled| wait.sleep([Some(queue), None], most, signalled));
        Ok(())
    }

    /// Waits for a change that a call cannot return without. Returns the jiffies that are left.
    pub(crate) fn wait_regardless(&mut self, until: Until, mut jiffies: isize) -> isize {
        self.sleep(|queue, signalled| {
            jiffies = task::sleep([Some(queue), None], until, jiffies, signalled)
        });
        jiffies
    }

    /// Ends one mapping or all, and waits until the peer cannot reach them. A dying task soon leaves
    /// that to the connection, which keeps the pages pinned.
    pub(crate) fn unmap(&mut self, which: Option<MappingId>) {
        self.apply(|endpoint| endpoint.unmap(which));
        let mut grace = task::jiffies(KILL_GRACE_MICROS);
        while grace > 0 && self.endpoint().is_some_and(|endpoint| endpoint.is_unmapping(which)) {
            if task::is_being_killed() || task::is_exiting() {
                grace = self.wait_regardless(Until::Woken, grace);
            } else {
                self.wait_regardless(Until::Killed, FOREVER);
            }
        }
    }

    /// Counts something in the connection's namespace.
    pub(crate) fn count(&self, counter: Counter) {
        self.connection.count(counter);
    }

    /// Does something that could take long, with the connection left to the work item.
    pub(crate) fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.leave();
        let result = work();
        self.connection.waiters.fetch_add(1, SeqCst);
        self.advance();
        result
    }

    fn leave(&mut self) {
        self.settle();
        self.state = None;
        self.connection.waiters.fetch_sub(1, SeqCst);
        // The callback may have counted on this thread.
        if self.connection.signalled.load(SeqCst) {
            self.connection.wake();
        }
    }
}

impl Drop for ConnectionGuard<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Connection {
    /// Has somebody poll the completion queue. It may be called in any context.
    pub(super) fn wake(self: &Arc<Self>) {
        if self.waiters.load(SeqCst) > 0 {
            self.sleepers.wake_all();
        } else {
            Work::<Step>::schedule(self);
        }
    }
}

/// Brings the timer forward if need be. One that runs early costs less than moving it each time.
#[inline(always)]
fn set_timer(connection: &Arc<Connection>, state: &mut ConnectionState) {
    let will_do = |endpoint: &Endpoint| {
        let [retry, leases] = endpoint.link().deadlines();
        retry.is_none()
            && leases.is_none()
            && state.timer.is_some_and(|set| endpoint.can_wait_until(set))
    };
    let is_connecting = state.cm_deadline.is_some() || state.stalls.is_some();
    if is_connecting || !state.endpoint.as_deref().is_some_and(will_do) {
        move_timer(connection, state);
    }
}

#[inline(never)]
fn move_timer(connection: &Arc<Connection>, state: &mut ConnectionState) {
    let will_do = |endpoint: &Endpoint| state.timer.is_some_and(|set| endpoint.can_wait_until(set));
    let endpoint = state.endpoint.as_deref();
    let own = endpoint.filter(|endpoint| !will_do(endpoint)).and_then(Endpoint::deadline);
    let [retry, leases] = endpoint.map_or([None; 2], |endpoint| endpoint.link().deadlines());
    let due = [own, retry, leases, state.cm_deadline, state.stalls].into_iter().flatten().min();
    if let Some(due) =
        due.filter(|&due| !state.has_ended && state.timer.is_none_or(|set| due < set))
    {
        state.timer = Some(due);
        Work::<Timer>::schedule_in(connection, task::jiffies(due.since(now()).0).max(1));
    }
}
