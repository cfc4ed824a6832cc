//! One end of a self-test: the connection that keeps it in step with the other, and its sockets.

use std::ffi::c_int;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure, Context, Result};
use sdp_abi::{SDP_MODE_AUTO, SDP_MODE_NATIVE, SDP_MODE_TCP};
use sdp_policy::ulp;
use socket2::{Domain, SockRef, Socket, Type};

use crate::report::{self, Record};
use crate::{devices, installation};

/// The server's port, for TCP and UDP.
pub const PORT: u16 = 27028;
/// How long one call may wait, and how long a path may take to show that it is used.
pub const LIMIT: Duration = Duration::from_secs(10);
/// How long one end waits for the other to finish a step.
const STEP_LIMIT: Duration = Duration::from_secs(90);
const GREETING: &str = "sdp-self-test-1";
/// The longest line between the ends.
const LINE: u64 = 32;

pub struct Session {
    control: BufReader<TcpStream>,
    /// Only the server has one.
    listener: Option<TcpListener>,
    /// The other end's verdict on this step, if it has given that in place of an answer.
    verdict: Option<bool>,
    pub ours: SocketAddr,
    pub theirs: SocketAddr,
    /// The RDMA device that the steps have used.
    pub device: Option<String>,
}

fn socket(address: SocketAddr, mode: c_int) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    ulp::attach(socket.as_fd())?;
    ulp::set_mode(socket.as_fd(), mode)?;
    Ok(socket)
}

fn listen_in(mode: c_int, address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket(address, mode)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(4).map(|()| socket.into())
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    listen_in(SDP_MODE_AUTO, address)
}

pub fn listen_everywhere() -> io::Result<TcpListener> {
    match listen((Ipv6Addr::UNSPECIFIED, PORT).into()) {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            listen((Ipv4Addr::UNSPECIFIED, PORT).into())
        }
        result => result,
    }
}

fn connect_in(mode: c_int, address: SocketAddr) -> io::Result<TcpStream> {
    let socket = socket(address, mode)?;
    socket.connect_timeout(&address.into(), LIMIT).map(|()| socket.into())
}

fn accept_within(listener: &TcpListener, limit: Duration) -> Result<TcpStream> {
    let listener = SockRef::from(listener);
    listener.set_read_timeout(Some(limit))?;
    match listener.accept() {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!("nobody has connected"),
        accepted => Ok(accepted?.0.into()),
    }
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// A socket's line of the module's table.
pub fn row(socket: impl AsFd) -> Result<Record> {
    let inode = nix::sys::stat::fstat(socket)?.st_ino;
    let table = installation::proc_net("sdp_sockets")?;
    let row = report::records(&table).find(|row| row["inode"] == inode);
    row.context("the module does not list the socket")
}

impl Session {
    pub fn connect(host: &str, port: u16) -> Result<Self> {
        let mut outcome = Err(anyhow!("the name has no address"));
        for address in (host.trim_matches(['[', ']']), port).to_socket_addrs()? {
            outcome = outcome.or_else(|_| Ok(connect_in(SDP_MODE_TCP, address)?));
        }
        Self::new(outcome?, None)
    }

    pub fn accept(listener: TcpListener, limit: Duration) -> Result<Self> {
        let mut session = Self::new(accept_within(&listener, limit)?, Some(listener))?;
        ensure!(session.hear()? == GREETING, "the peer is no self-test of this version");
        Ok(session)
    }

    fn new(mut control: TcpStream, listener: Option<TcpListener>) -> Result<Self> {
        control.set_nodelay(true)?;
        control.set_read_timeout(Some(STEP_LIMIT))?;
        if listener.is_none() {
            writeln!(control, "{GREETING}")?;
        }
        let (ours, theirs) = (canonical(control.local_addr()?), canonical(control.peer_addr()?));
        Ok(Self {
            control: BufReader::new(control),
            listener,
            verdict: None,
            ours,
            theirs,
            device: None,
        })
    }

    pub fn is_server(&self) -> bool {
        self.listener.is_some()
    }

    fn hear(&mut self) -> Result<String> {
        let mut line = String::new();
        self.control.by_ref().take(LINE).read_line(&mut line)?;
        line.strip_suffix('\n').map(String::from).context("the other end has broken off")
    }

    /// Tells the other end a number, and returns the one that it tells at this point.
    pub fn swap(&mut self, ours: u64) -> Result<u64> {
        writeln!(self.control.get_ref(), "{ours}")?;
        let line = self.hear()?;
        self.verdict = line.parse().ok();
        line.parse().ok().context("it has failed at the other end")
    }

    /// Whether something holds at both ends.
    pub fn both(&mut self, holds: bool) -> Result<bool> {
        Ok(self.swap(holds.into())? != 0 && holds)
    }

    /// Ends a step, and returns whether the other end has passed it.
    pub fn conclude(&mut self, has_passed: bool) -> Result<bool> {
        writeln!(self.control.get_ref(), "{has_passed}")?;
        // It may have told a number for a part of the step that this end did not reach.
        for _ in 0..2 {
            if self.verdict.is_none() {
                self.verdict = self.hear()?.parse().ok();
            }
        }
        self.verdict.take().context("the other end is out of step")
    }

    /// A native connection, which may use every path of its device.
    pub fn native(&mut self) -> Result<TcpStream> {
        let mut here = self.ours;
        here.set_port(0);
        let listener = self.is_server().then(|| listen_in(SDP_MODE_NATIVE, here)).transpose()?;
        let port =
            listener.as_ref().map(TcpListener::local_addr).transpose()?.map_or(0, |it| it.port());
        let mut there = self.theirs;
        there.set_port(self.swap(port.into())?.try_into()?);
        let stream = self
            .join(SDP_MODE_NATIVE, there, listener)
            .context("no RDMA connection: see `sdp check`")?;
        self.device = Some(report::text(&row(&stream)?, "device"));
        Ok(stream)
    }

    /// A connection in auto mode.
    pub fn auto(&mut self) -> Result<TcpStream> {
        let listener = self.listener.as_ref().map(TcpListener::try_clone).transpose()?;
        self.join(SDP_MODE_AUTO, self.theirs, listener)
    }

    fn join(
        &mut self,
        mode: c_int,
        there: SocketAddr,
        listener: Option<TcpListener>,
    ) -> Result<TcpStream> {
        let connected = listener.is_none().then(|| connect_in(mode, there)).transpose()?;
        self.swap(0)?;
        let stream = match listener {
            Some(listener) => accept_within(&listener, LIMIT)?,
            None => connected.context("no socket")?,
        };
        ensure!(
            canonical(stream.peer_addr()?).ip() == self.theirs.ip(),
            "a stranger has connected"
        );
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(LIMIT))?;
        stream.set_write_timeout(Some(LIMIT))?;
        Ok(stream)
    }

    /// Whether the devices at both ends have a `feature`.
    pub fn devices_have(&mut self, feature: fn(&devices::Device) -> bool) -> Result<bool> {
        let is_ours = |device: &devices::Device| Some(&device.name) == self.device.as_ref();
        let has = devices::read()?.iter().any(|device| is_ours(device) && feature(device));
        self.both(has)
    }
}
