//! A socket whose calls and state go into the transcript.

use std::fmt::{self, Debug};
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::sync::atomic::Ordering;
use std::sync::Arc;
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_TRUNC, SOL_SOCKET};
use socket2::{SockAddr, Socket};

use super::run::{Call, Run, PATIENCE};
use super::sys::{self, Opt};
use super::transcript::{Bytes, Flags};
use super::watched::{Shared, Watched};
use crate::fixture::{provider, Provider, Side};

/// Each method records its result. Those that may change any socket's state then settle the run.
pub struct Sock<'a> {
    run: &'a Run,
    shared: Arc<Shared>,
}

impl<'a> Sock<'a> {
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

impl Run {
    /// Makes a socket's state part of the transcript.
    pub fn adopt(&self, name: &str, socket: Socket) -> Sock {
        let shared = Arc::new(Shared { name: name.into(), socket, hidden: false.into() });
        self.follow(Watched::new(&shared));
        Sock { run: self, shared }
    }

    pub fn socket(&self, name: &str, side: Side) -> Sock {
        self.adopt(name, self.transport.socket(side, false))
    }

    pub fn socket6(&self, name: &str, side: Side) -> Sock {
        self.adopt(name, self.transport.socket(side, true))
    }

    /// A socket with a port of its own on side B's IPv4 address.
    pub fn bound(&self, name: &str) -> Sock {
        let socket = self.socket(name, Side::B);
        // Soft-iWARP needs the TCP port too, which TIME_WAIT must then not keep from it.
        socket.raw().set_reuse_address(provider() == Provider::Siw).unwrap();
        socket.raw().bind(&SocketAddr::from((Side::B.ipv4(), 0)).into()).unwrap();
        socket
    }

    pub fn listener(&self) -> Sock {
        let listener = self.bound("listener");
        sys::listen(listener.raw(), 16).unwrap();
        listener
    }

    /// A socket on side A that is connected to `listener`.
    #[track_caller]
    pub fn client(&self, name: &str, listener: &Sock) -> Sock {
        let client = self.socket(name, Side::A);
        client.connect(listener.address());
        client
    }

    /// A connected socket on side A that stays out of the transcript.
    #[track_caller]
    pub fn unrecorded_client(&self, address: SocketAddr) -> Socket {
        let client = self.transport.connect(Side::A, address).expect("connect");
        self.switch.wait_for(&client);
        client
    }

    /// A connected client and server.
    #[track_caller]
    pub fn pair(&self) -> (Sock, Sock) {
        self.pair_with(|_| ())
    }

    /// The same, from a client and a listener that have been through `prepare`.
    #[track_caller]
    pub fn pair_with(&self, prepare: impl Fn(&Socket)) -> (Sock, Sock) {
        let (listener, client) = (self.listener(), self.socket("client", Side::A));
        prepare(listener.raw());
        prepare(client.raw());
        client.raw().connect(&listener.address().into()).expect("connect");
        let server = self.adopt("server", listener.raw().accept().expect("accept").0);
        drop(listener);
        self.settle();
        (client, server)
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
