// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the machine asks its caller to do.

macro_rules! actions {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Actions that are due together come out in the order of this list.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Action { $($(#[$doc])* $name,)* }

        impl Action {
            /// Every action, in order.
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

actions! {
    /// The end of the peer's bytes on TCP is now known. Wake the blocked calls.
    PeerSwitched,
    /// Start a link to the server. Answer with `connecting` or `stay`.
    Connect,
    /// Find out whether TCP's packets go the link's way. Answer with `admit` or `give_up`, or
    /// observe again later.
    Trace,
    /// Get what a stream on RDMA needs. Answer with `commit` or `give_up`.
    Commit,
    /// A strict socket may be used from now on. Wake whoever waits for that.
    Ready,
    /// Count the bytes that TCP has been given, and send Switch.
    SendSwitch,
    /// Wake the pollers for what the link had to offer before they could see it.
    CatchUp,
    /// The last bytes on TCP are under the low-water mark, so TCP has woken no reader. Wake them.
    WakeReaders,
    /// Probe the link, since TCP suggests that the peer has left it.
    CheckLink,
    /// Abort the link, since the stream has been reset on TCP.
    AbortLink,
    /// Send a bare acknowledgement on TCP, and check the route. Answer with `give_up` if that has
    /// changed, or if a busier stream needs the link.
    Heartbeat,
    /// Close a link that the server refused for now. Another follows.
    CloseLink,
    /// Tell the client why its request is refused.
    RejectLink,
    /// Leave the link. Answer with `link_stranded`, or else let go of it and answer with
    /// `link_dropped`.
    DropLink,
    /// Give TCP the link's replay. Answer with `replayed` if it takes all.
    Replay,
    /// Look at the bytes that follow the peer's prefix on TCP. Answer with `read_resume`.
    ReadResume,
    /// Discard what TCP has of the peer's overlap, which is next to be read.
    SkipOverlap,
    /// In TCP's queue, put the link's unread bytes in the place of the overlap. Answer with
    /// `rejoined` if that is done.
    Rejoin,
    /// Discard the link's unread bytes, which TCP has brought too. Answer with `rejoined`.
    DiscardUnread,
    /// Shut TCP's reading, which the program did while a record could still come, and answer with
    /// `read_shut`. It comes before the link goes, since calls then ask TCP alone.
    ShutRead,
    /// Let go of a link that TCP has taken over from. Answer with `retired`.
    Retire,
    /// Reset TCP, with `ECONNRESET` for the program.
    ResetTcp,
    /// The same, with `EPIPE`.
    ResetTcpBroken,
    /// The same, with `ETIMEDOUT`.
    ResetTcpTimedOut,
    /// Both directions are on TCP again.
    FallBack,
    /// Send FIN on TCP.
    SendFin,
    /// Count the reason why the stream has left RDMA.
    CountReturn,
    /// Count the reason why the connection stayed on TCP.
    CountReason,
    /// Do not try this peer again for a while.
    RememberPeer,
    /// No upgrade is under way. Release what was kept for one, and wake the blocked calls.
    Release,
    /// A strict socket cannot be upgraded. Reset TCP, with the error for its reason.
    FailStrict,
    /// Wake the pollers, since the stream has changed its path.
    WakePollers,
    /// The socket is closed and its stream is over. Close the link, if any, and then TCP.
    Conclude,
    /// Call `observe` again.
    Observe,
}

/// The actions that are due.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Actions(u64);

const _: () = assert!(Action::ALL.len() <= u64::BITS as usize);

impl Actions {
    pub(super) fn push(&mut self, action: Action) {
        self.push_if(true, action);
    }

    pub(super) fn push_if(&mut self, is_due: bool, action: Action) {
        self.0 |= u64::from(is_due) << action as u32;
    }

    pub(super) fn pop(&mut self) -> Option<Action> {
        let action = *Action::ALL.get(self.0.trailing_zeros() as usize)?;
        self.0 &= !(1 << action as u32);
        Some(action)
    }
}
