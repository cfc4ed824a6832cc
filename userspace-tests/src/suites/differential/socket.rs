//! A socket whose calls and state go into the transcript.

use std::fmt::{self, Debug, Display};
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_TRUNC, SOL_SOCKET, SOL_TCP};
use socket2::{SockAddr, Socket};

use super::run::{Call, Run, PATIENCE};
use super::sys::{self, Opt, State};
use super::transcript::{outcome, Bytes, Flags};
use super::Switch;

struct Shared {
    name: String,
    socket: Socket,
    hidden: AtomicBool,
}

/// Each method records its result. Those that may change any socket's state then settle the run.
pub struct Sock<'a> {
    run: &'a Run,
    shared: Arc<Shared>,
}

impl<'a> Sock<'a> {
    pub(super) fn new(run: &'a Run, name: &str, socket: Socket) -> (Self, Watched) {
        let shared = Arc::new(Shared { name: name.into(), socket, hidden: false.into() });
        let watched = Watched { shared: Arc::downgrade(&shared), prefix: None };
        (Self { run, shared }, watched)
    }

    /// For calls that are not to be recorded.
    pub fn raw(&self) -> &Socket {
        &self.shared.socket
    }

    /// Keeps the socket out of the state while that depends on capacities or on timers.
    pub fn hide(&self) {
        self.shared.hidden.store(true, Ordering::SeqCst);
    }

    pub fn show(&self) {
        self.shared.hidden.store(false, Ordering::SeqCst);
    }

    pub fn address(&self) -> SocketAddr {
        self.raw().local_addr().unwrap().as_socket().expect("an IP address")
    }

    /// Records a call that changes no socket's state.
    #[track_caller]
    pub fn ask<T: Debug>(
        &self,
        what: &str,
        call: impl FnOnce(&Socket) -> io::Result<T>,
    ) -> Option<T> {
        self.run.result(&format!("{}.{what}", self.shared.name), call(self.raw()))
    }

    /// Records any call, and the state after it.
    #[track_caller]
    pub fn call<T: Debug>(
        &self,
        what: &str,
        call: impl FnOnce(&Socket) -> io::Result<T>,
    ) -> Option<T> {
        let value = self.ask(what, call);
        self.run.settle();
        value
    }

    /// Makes a call in another thread, which keeps the socket open until it returns.
    #[track_caller]
    pub fn spawn<T: Debug>(
        &self,
        what: &str,
        call: impl FnOnce(&Socket) -> io::Result<T> + Send + 'static,
    ) -> Call {
        let shared = self.shared.clone();
        self.run.spawn(&format!("{}.{what}", shared.name), move || call(&shared.socket))
    }

    #[track_caller]
    pub fn spawn_recv(&self, length: usize, flags: i32) -> Call {
        let what = format!("recv({length}, {:?})", Flags::message(flags));
        self.spawn(&what, move |socket| sys::recv(socket, length, flags).map(Bytes))
    }

    #[track_caller]
    pub fn send(&self, data: &[u8]) {
        self.send_with(data, MSG_NOSIGNAL);
    }

    #[track_caller]
    pub fn send_with(&self, data: &[u8], flags: i32) {
        let shown = Flags::message(flags & !MSG_NOSIGNAL);
        let what = format!("send({:?}, {shown:?})", Bytes(data.into()));
        self.call(&what, |socket| socket.send_with_flags(data, flags));
    }

    /// Receives what is there, without blocking.
    #[track_caller]
    pub fn recv(&self, length: usize) {
        self.recv_with(length, MSG_DONTWAIT);
    }

    #[track_caller]
    pub fn recv_with(&self, length: usize, flags: i32) {
        let what = format!("recv({length}, {:?})", Flags::message(flags));
        let data = self.call(&what, |socket| sys::recv(socket, length, flags).map(Bytes));
        if flags & (MSG_PEEK | MSG_OOB | MSG_TRUNC) == 0 {
            self.run.count_received(data.map_or(0, |data| data.0.len()));
        }
    }

    /// Receives until the stream ends, and records the data and how it ended.
    #[track_caller]
    pub fn recv_to_end(&self) {
        let mut data = Vec::new();
        let end = io::Read::read_to_end(&mut self.raw(), &mut data);
        self.run.count_received(data.len());
        self.ask("stream", |_| Ok(Bytes(data)));
        self.call("end", |_| end.map(drop));
    }

    /// Sends until the socket neither takes more nor is writable. Hide both ends first.
    pub fn fill(&self) -> usize {
        const LIMIT: usize = 64 << 20;
        let mut sent = 0;
        while sent < LIMIT {
            match self.raw().send_with_flags(&[b'f'; 16384], MSG_DONTWAIT | MSG_NOSIGNAL) {
                Ok(length) => sent += length,
                Err(error) => {
                    assert_eq!(error.kind(), io::ErrorKind::WouldBlock);
                    if sys::poll(self.raw(), libc::POLLOUT, Duration::from_millis(50)) == 0 {
                        return sent;
                    }
                }
            }
        }
        panic!("{} took {sent} bytes that nobody read", self.shared.name);
    }

    /// Blocks until one of `events`, and records which of them came.
    #[track_caller]
    pub fn wait_for(&self, events: i16) {
        let what = format!("poll({:?})", Flags::events(events));
        self.call(&what, |socket| Ok(Flags::events(sys::poll(socket, events, PATIENCE) & events)));
    }

    #[track_caller]
    pub fn bind(&self, address: impl Into<SocketAddr>) {
        let address = address.into();
        self.ask(&format!("bind({})", address.ip()), |socket| socket.bind(&address.into()));
    }

    #[track_caller]
    pub fn listen(&self, backlog: i32) {
        self.call(&format!("listen({backlog})"), |socket| sys::listen(socket, backlog));
    }

    #[track_caller]
    pub fn connect(&self, address: impl Into<SocketAddr>) {
        let address = address.into();
        self.call(&format!("connect({})", address.ip()), |socket| socket.connect(&address.into()));
    }

    /// Dissolves the association, by connecting to AF_UNSPEC.
    #[track_caller]
    pub fn disconnect(&self) {
        self.call("connect(AF_UNSPEC)", |socket| sys::connect(socket, &[0; 16]));
    }

    #[track_caller]
    pub fn try_accept(&self, name: &str) -> Option<Sock<'a>> {
        let mut child = None;
        self.call("accept", |socket| {
            let (socket, peer) = socket.accept()?;
            child = Some(self.run.adopt(name, socket));
            Ok(Name::from(peer))
        });
        child
    }

    #[track_caller]
    pub fn accept(&self, name: &str) -> Sock<'a> {
        self.try_accept(name).expect("accept")
    }

    #[track_caller]
    pub fn shutdown(&self, how: Shutdown) {
        self.call(&format!("shutdown({how:?})"), |socket| socket.shutdown(how));
    }

    #[track_caller]
    pub fn close(self) {
        let Self { run, shared } = self;
        run.note(&format!("{}.close", shared.name), ());
        drop(shared);
        run.settle();
    }

    /// Closes with a linger time of zero.
    #[track_caller]
    pub fn reset(self) {
        self.ask("linger(0)", |socket| socket.set_linger(Some(Duration::ZERO)));
        self.close();
    }

    pub fn nonblocking(self) -> Self {
        self.raw().set_nonblocking(true).unwrap();
        self
    }

    #[track_caller]
    pub fn set(&self, option: Opt, value: i32) {
        self.call(&format!("set({option}, {value})"), |socket| option.set(socket, value));
    }

    #[track_caller]
    pub fn get(&self, option: Opt) {
        self.ask(&format!("get({option})"), |socket| option.get(socket));
    }

    /// Takes the pending error.
    #[track_caller]
    pub fn error(&self) {
        let option = sys::opt!(SOL_SOCKET, SO_ERROR);
        self.call("get(SO_ERROR)", |socket| option.get(socket).map(nix::errno::Errno::from_raw));
    }

    #[track_caller]
    pub fn names(&self) {
        self.ask("getsockname", |socket| socket.local_addr().map(Name::from));
        self.ask("getpeername", |socket| socket.peer_addr().map(Name::from));
    }
}

/// An address without the number of its port, which differs from run to run.
pub struct Name(SockAddr);

impl From<SockAddr> for Name {
    fn from(address: SockAddr) -> Self {
        Self(address)
    }
}

impl Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(address) = self.0.as_socket() else {
            return write!(f, "family {}, length {}", self.0.family(), self.0.len());
        };
        let ip: IpAddr = address.ip();
        let scope = self.0.as_socket_ipv6().map_or(0, |address| address.scope_id());
        let port = if address.port() == 0 { "no port" } else { "a port" };
        write!(f, "{ip}, scope {scope}, {port}")
    }
}

/// The run's hold on a socket, which does not keep it open.
pub(super) struct Watched {
    shared: Weak<Shared>,
    /// How many bytes it had sent by TCP when it switched.
    prefix: Option<usize>,
}

impl Watched {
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
