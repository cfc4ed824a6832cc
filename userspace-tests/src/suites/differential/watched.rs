//! What a run sees of a socket.

use std::fmt::{self, Display};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use libc::SOL_TCP;
use socket2::Socket;

use super::sys::{self, State};
use super::transcript::{outcome, Flags};
use super::Switch;

pub(super) struct Shared {
    pub name: String,
    pub socket: Socket,
    pub hidden: AtomicBool,
}

/// The run's hold on a socket, which does not keep it open.
pub(super) struct Watched {
    shared: Weak<Shared>,
    /// How many bytes it had sent by TCP when it switched.
    prefix: Option<usize>,
}

impl Watched {
    pub fn new(shared: &Arc<Shared>) -> Self {
        Self { shared: Arc::downgrade(shared), prefix: None }
    }

    fn visible(&self) -> Option<Arc<Shared>> {
        self.shared.upgrade().filter(|shared| !shared.hidden.load(Ordering::SeqCst))
    }

    pub fn awaits_acknowledgement(&self) -> bool {
        let info = self.visible().map(|shared| sys::tcp_info(&shared.socket).unwrap());
        info.is_some_and(|info| {
            !matches!(info.state(), State::Listen | State::SynSent) && info.unacked() != 0
        })
    }

    pub fn has_made(&self, switch: Switch) -> bool {
        self.shared.upgrade().is_none_or(|shared| switch.is_made(&shared.socket))
    }

    pub fn stir(&self, switch: Switch) {
        self.shared.upgrade().into_iter().for_each(|shared| switch.stir(&shared.socket));
    }

    pub fn check_path(&mut self, switch: Switch) {
        if let Some(shared) = self.shared.upgrade() {
            switch.check_path(&shared.socket, &mut self.prefix);
        }
    }

    pub fn acknowledge(&self) {
        if let Some(shared) = self.shared.upgrade() {
            sys::opt!(SOL_TCP, TCP_QUICKACK).set(&shared.socket, 1).unwrap();
        }
    }

    pub fn view(&self) -> Option<View> {
        let shared = self.visible()?;
        let socket = &shared.socket;
        let events = Flags::events(sys::poll(socket, sys::ALL_EVENTS, Duration::ZERO));
        let info = sys::tcp_info(socket).expect("TCP_INFO");
        let ioctl = |request| outcome(&sys::ioctl(socket, request));
        let queues = match info.state() {
            State::Listen => format!("{} to accept", info.unacked()),
            // What a dead connection failed to send depends on when it died, and on its SYN and FIN.
            State::Close => format!("in {}, mark {}", ioctl(sys::SIOCINQ), ioctl(sys::SIOCATMARK)),
            _ => format!(
                "in {}, mark {}, out {}",
                ioctl(sys::SIOCINQ),
                ioctl(sys::SIOCATMARK),
                ioctl(sys::SIOCOUTQ)
            ),
        };
        Some(View { name: shared.name.clone(), state: info.state(), queues, events })
    }
}

/// All that can be seen of a socket without changing it.
pub(super) struct View {
    name: String,
    state: State,
    queues: String,
    events: Flags,
}

impl View {
    pub fn is_connected(&self) -> bool {
        !matches!(self.state, State::Close | State::Listen | State::SynSent)
    }
}

impl Display for View {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {:?}, {}, {:?}", self.name, self.state, self.queues, self.events)
    }
}
