//! System calls that nix and socket2 do not offer raw enough: any length, flag or option.
//! All the unsafe code of the differential and stream suites is here.

use std::fmt::{self, Display};
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{mem, ptr};

use io_uring::{squeue, IoUring};
use libc::{c_int, c_void, socklen_t};
use nix::errno::Errno;
use nix::sched::{setns, CloneFlags};
use nix::sys::signal::{sigaction, SaFlags, SigAction, SigHandler, SigSet, Signal};
use nix::unistd::{ForkResult, Pid};

use crate::fixture::{provider, Provider, Side};

pub const SIOCINQ: u64 = libc::FIONREAD;
pub const SIOCOUTQ: u64 = libc::TIOCOUTQ;
pub const SIOCATMARK: u64 = 0x8905;
pub const SIOCOUTQNSD: u64 = 0x894b;

pub const ALL_EVENTS: i16 = libc::POLLIN
    | libc::POLLPRI
    | libc::POLLOUT
    | libc::POLLRDNORM
    | libc::POLLRDBAND
    | libc::POLLWRNORM
    | libc::POLLWRBAND
    | libc::POLLRDHUP;

/// The most that the kernel may write for an option, an address or control messages.
const ROOM: usize = 512;

fn fd(file: &impl AsFd) -> c_int {
    file.as_fd().as_raw_fd()
}

/// A socket option.
#[derive(Clone, Copy)]
pub struct Opt {
    pub level: c_int,
    pub number: c_int,
    pub name: &'static str,
}

/// The option with a level and a name from libc.
macro_rules! opt {
    ($level:expr, $name:ident) => {
        $crate::suites::differential::sys::Opt {
            level: $level,
            number: libc::$name,
            name: stringify!($name),
        }
    };
}
pub(crate) use opt;

impl Opt {
    pub fn set(self, socket: &impl AsFd, value: c_int) -> io::Result<()> {
        self.set_bytes(socket, &value.to_ne_bytes())
    }

    pub fn get(self, socket: &impl AsFd) -> io::Result<c_int> {
        let bytes = self.get_bytes(socket, 4)?.try_into();
        bytes.map(c_int::from_ne_bytes).map_err(|_| io::Error::other("not an int"))
    }

    pub fn set_bytes(self, socket: &impl AsFd, value: &[u8]) -> io::Result<()> {
        let (pointer, length) = (value.as_ptr().cast(), value.len() as socklen_t);
        // SAFETY: The pointer and the length are a slice's.
        let status =
            unsafe { libc::setsockopt(fd(socket), self.level, self.number, pointer, length) };
        Ok(Errno::result(status).map(drop)?)
    }

    /// Offers `length` bytes, which may be negative.
    pub fn get_bytes(self, socket: &impl AsFd, length: i32) -> io::Result<Vec<u8>> {
        // SAFETY: `filled` passes a buffer with room for the length, and that length.
        filled(length, |pointer, length| unsafe {
            libc::getsockopt(fd(socket), self.level, self.number, pointer, length)
        })
    }
}

impl Display for Opt {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Lets `call` fill a buffer and set its length. Bytes that it does not write read as 0xee.
fn filled(
    length: i32,
    call: impl FnOnce(*mut c_void, &mut socklen_t) -> c_int,
) -> io::Result<Vec<u8>> {
    assert!(length <= ROOM as i32);
    let (mut buffer, mut length) = (vec![0xee; ROOM], length as socklen_t);
    Errno::result(call(buffer.as_mut_ptr().cast(), &mut length))?;
    buffer.truncate(length as usize);
    Ok(buffer)
}

pub fn getsockname(socket: &impl AsFd, length: i32) -> io::Result<Vec<u8>> {
    // SAFETY: `filled` passes a buffer with room for the length, and that length.
    filled(length, |name, length| unsafe { libc::getsockname(fd(socket), name.cast(), length) })
}

pub fn bind(socket: &impl AsFd, address: &[u8]) -> io::Result<()> {
    // SAFETY: The pointer and the length are a slice's.
    let status = unsafe { libc::bind(fd(socket), address.as_ptr().cast(), address.len() as _) };
    Ok(Errno::result(status).map(drop)?)
}

pub fn connect(socket: &impl AsFd, address: &[u8]) -> io::Result<()> {
    // SAFETY: The pointer and the length are a slice's.
    let status = unsafe { libc::connect(fd(socket), address.as_ptr().cast(), address.len() as _) };
    Ok(Errno::result(status).map(drop)?)
}

/// Listens from within the socket's namespace, which is where soft-iWARP then puts its own socket.
pub fn listen(socket: &socket2::Socket, backlog: c_int) -> io::Result<()> {
    const SIOCGSKNS: u64 = 0x894c;
    if provider() != Provider::Siw {
        return socket.listen(backlog);
    }
    // SAFETY: The request takes no argument.
    let namespace = Errno::result(unsafe { libc::ioctl(fd(socket), SIOCGSKNS) }).unwrap();
    // SAFETY: The kernel has just opened it for us.
    let namespace = unsafe { OwnedFd::from_raw_fd(namespace) };
    // `run` brings the thread back afterwards.
    Side::A.run(|| {
        setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
        socket.listen(backlog)
    })
}

pub fn shutdown(socket: &impl AsFd, how: c_int) -> io::Result<()> {
    // SAFETY: The call takes no pointer.
    Ok(Errno::result(unsafe { libc::shutdown(fd(socket), how) }).map(drop)?)
}

/// Returns as many bytes as the call did. Those that it did not write read as '?'.
pub fn recv(socket: &impl AsFd, length: usize, flags: c_int) -> io::Result<Vec<u8>> {
    let mut buffer = vec![b'?'; length];
    let flags = nix::sys::socket::MsgFlags::from_bits_retain(flags);
    let received = nix::sys::socket::recv(fd(socket), &mut buffer, flags)?;
    buffer.resize(received, b'?');
    Ok(buffer)
}

/// All that recvmsg returns.
pub struct Message {
    pub length: usize,
    pub parts: Vec<Vec<u8>>,
    pub flags: c_int,
    pub name_length: socklen_t,
    pub control: Vec<u8>,
}

pub fn recvmsg(socket: &impl AsFd, lengths: &[usize], flags: c_int) -> io::Result<Message> {
    let mut parts: Vec<_> = lengths.iter().map(|&length| vec![b'?'; length]).collect();
    let mut vector: Vec<_> = parts.iter_mut().map(|part| IoSliceMut::new(part)).collect();
    let (mut name, mut control) = ([0u8; 128], vec![0u8; ROOM]);
    // SAFETY: A msghdr is integers and pointers, for which zero is valid.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), name.len() as _);
    (header.msg_iov, header.msg_iovlen) = (vector.as_mut_ptr().cast(), vector.len());
    (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), control.len());
    // SAFETY: The header describes live buffers of ours, and an IoSliceMut is an iovec.
    let length = Errno::result(unsafe { libc::recvmsg(fd(socket), &mut header, flags) })? as usize;
    control.truncate(header.msg_controllen);
    Ok(Message { length, parts, flags: header.msg_flags, name_length: header.msg_namelen, control })
}

/// Reads into, or writes from, an address where nothing is mapped.
pub fn transfer_unmapped(socket: &impl AsFd, write: bool) -> io::Result<isize> {
    let status = if write {
        // SAFETY: The kernel checks the address, and nothing is mapped there.
        unsafe { libc::write(fd(socket), ptr::null(), 8) }
    } else {
        // SAFETY: As above.
        unsafe { libc::read(fd(socket), ptr::null_mut(), 8) }
    };
    Ok(Errno::result(status)?)
}

/// An ioctl that returns an int.
pub fn ioctl(socket: &impl AsFd, request: u64) -> io::Result<c_int> {
    let mut value = [0 as c_int; ROOM / 4];
    // SAFETY: No request of a socket's reads or writes more than this buffer, or follows a null.
    Errno::result(unsafe { libc::ioctl(fd(socket), request, value.as_mut_ptr()) })?;
    Ok(value[0])
}

/// An ioctl that takes an interface's name. Returns the rest of the ifreq.
pub fn interface_ioctl(socket: &impl AsFd, request: u64, link: &str) -> io::Result<Vec<u8>> {
    let mut ifreq = [0u8; size_of::<libc::ifreq>()];
    ifreq[..link.len()].copy_from_slice(link.as_bytes());
    // SAFETY: The buffer is as large as an ifreq, and any pointer in it is null.
    Errno::result(unsafe { libc::ioctl(fd(socket), request, ifreq.as_mut_ptr()) })?;
    Ok(ifreq[libc::IFNAMSIZ..].into())
}

const F_SETSIG: c_int = 10;

/// Has SIGURG sent to this process and, with `io`, SIGIO with its reason.
pub fn own(socket: &impl AsFd, io: bool) {
    let set = |command, value: c_int| {
        // SAFETY: Each of the commands below takes an int.
        Errno::result(unsafe { libc::fcntl(fd(socket), command, value) }).unwrap()
    };
    set(libc::F_SETOWN, Pid::this().as_raw());
    if io {
        set(F_SETSIG, libc::SIGIO);
        set(libc::F_SETFL, set(libc::F_GETFL, 0) | libc::O_ASYNC);
    }
}

/// Has any other thread preempt this one.
pub fn run_only_when_idle() {
    schedule(libc::SCHED_IDLE, 0);
}

/// Has this thread preempt any other.
pub fn run_when_woken() {
    schedule(libc::SCHED_FIFO, 1);
}

fn schedule(policy: c_int, sched_priority: c_int) {
    let parameters = libc::sched_param { sched_priority };
    // SAFETY: The parameters outlive the call.
    Errno::result(unsafe { libc::sched_setscheduler(0, policy, &parameters) }).unwrap();
}

/// Polls one file, through any signals.
pub fn poll(file: &impl AsFd, events: i16, timeout: Duration) -> i16 {
    let mut entry = libc::pollfd { fd: fd(file), events, revents: 0 };
    // SAFETY: There is one entry.
    while unsafe { libc::poll(&mut entry, 1, timeout.as_millis() as c_int) } < 0 {
        assert_eq!(Errno::last(), Errno::EINTR);
    }
    entry.revents
}

listed! {
    /// TCP's states, which it numbers from 1.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub enum State {
        Established,
        SynSent,
        SynRecv,
        FinWait1,
        FinWait2,
        TimeWait,
        Close,
        CloseWait,
        LastAck,
        Listen,
        Closing,
    }
}

/// A struct tcp_info, of which libc knows only the beginning.
pub struct TcpInfo(Vec<u8>);

pub fn tcp_info(socket: &impl AsFd) -> io::Result<TcpInfo> {
    opt!(libc::SOL_TCP, TCP_INFO).get_bytes(socket, ROOM as i32).map(TcpInfo)
}

macro_rules! fields {
    ($($name:ident: $type:ty = $offset:expr,)+) => {
        $(pub fn $name(&self) -> $type {
            <$type>::from_ne_bytes(self.0[$offset..][..size_of::<$type>()].try_into().unwrap())
        })+
    };
}

impl TcpInfo {
    pub fn state(&self) -> State {
        State::ALL[usize::from(self.0[0]) - 1]
    }

    fields! {
        rto: u32 = 8,
        snd_mss: u32 = 16,
        unacked: u32 = 24,
        sacked: u32 = 28,
        bytes_acked: u64 = 120,
        bytes_received: u64 = 128,
        notsent_bytes: u32 = 144,
        bytes_sent: u64 = 200,
        bytes_retrans: u64 = 208,
    }
}

/// For each signal, a bit for each si_code that it has come with. Bit 0 stands for all but 1 to 31.
static CAUGHT: [AtomicU32; 32] = [const { AtomicU32::new(0) }; 32];

extern "C" fn record(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: The kernel passes a siginfo to a handler that was installed with SA_SIGINFO.
    let code = unsafe { (*info).si_code };
    let bit = if (1..32).contains(&code) { code } else { 0 };
    CAUGHT[signal as usize].fetch_or(1 << bit, Ordering::SeqCst);
}

/// Catches a signal from now on, and forgets that it has come before.
pub fn catch(signal: Signal, flags: SaFlags) {
    let action = SigAction::new(SigHandler::SigAction(record), flags, SigSet::empty());
    // SAFETY: The handler only updates an atomic.
    unsafe { sigaction(signal, &action) }.unwrap();
    CAUGHT[signal as usize].store(0, Ordering::SeqCst);
}

/// Has a socket send a real-time signal in place of `SIGIO`, which counts as that when it is caught.
/// `SIGIO` itself is dropped while another is pending, and its `si_code` with it.
pub fn queue_io_signals(socket: &impl AsFd) {
    extern "C" fn record_as_io(_: c_int, info: *mut libc::siginfo_t, context: *mut libc::c_void) {
        record(libc::SIGIO, info, context);
    }
    let handler = SigHandler::SigAction(record_as_io);
    let action: libc::sigaction =
        SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty()).into();
    // SAFETY: The action is valid, and its handler only updates an atomic.
    Errno::result(unsafe { libc::sigaction(libc::SIGRTMIN(), &action, std::ptr::null_mut()) })
        .unwrap();
    // SAFETY: The command takes an int.
    Errno::result(unsafe { libc::fcntl(fd(socket), F_SETSIG, libc::SIGRTMIN()) }).unwrap();
}

pub fn caught(signal: Signal) -> bool {
    CAUGHT[signal as usize].load(Ordering::SeqCst) != 0
}

pub fn caught_with(signal: Signal, code: u32) -> bool {
    CAUGHT[signal as usize].load(Ordering::SeqCst) & (1 << code) != 0
}

pub fn signal_thread(thread: c_int, signal: Signal) -> io::Result<()> {
    // SAFETY: The call takes no pointer.
    let status = unsafe { libc::tgkill(Pid::this().as_raw(), thread, signal as c_int) };
    Ok(Errno::result(status).map(drop)?)
}

/// Runs `child` in a new process, which exits with 0 unless it panics.
pub fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: The only locks that a test's other threads take are glibc's malloc's, which fork resets.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            let failed = catch_unwind(AssertUnwindSafe(child)).is_err();
            // SAFETY: Nothing of the parent's is to be flushed or dropped.
            unsafe { libc::_exit(failed.into()) }
        }
    }
}

/// Takes the one descriptor that comes with the next message.
pub fn receive_descriptor(socket: &impl AsFd) -> OwnedFd {
    let control = recvmsg(socket, &[1], 0).unwrap().control;
    let number = control[size_of::<libc::cmsghdr>()..][..4].try_into().unwrap();
    // SAFETY: The kernel has just opened it for us, and nothing else knows it.
    unsafe { OwnedFd::from_raw_fd(c_int::from_ne_bytes(number)) }
}

/// Submits the request that `build` makes from a buffer. The buffer is never freed, so it outlives the
/// request; `build` must use no other memory. Returns a way to read it once the request has completed.
pub fn submit(
    ring: &mut IoUring,
    data: &[u8],
    build: impl FnOnce(*mut u8, u32) -> squeue::Entry,
) -> impl Fn() -> Vec<u8> {
    let (pointer, length) = (Box::<[u8]>::into_raw(data.into()).cast::<u8>(), data.len());
    let entry = build(pointer, length as u32);
    // SAFETY: The entry refers only to the leaked buffer.
    unsafe { ring.submission().push(&entry) }.unwrap();
    ring.submit().unwrap();
    // SAFETY: Each byte is within the leaked buffer, to which there is no reference.
    move || (0..length).map(|at| unsafe { pointer.wrapping_add(at).read_volatile() }).collect()
}
