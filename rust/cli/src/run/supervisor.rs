//! The supervisor, which does for Go and static programs what `libsdp.so` does for the others.
//!
//! A seccomp filter holds each `connect()` and `listen()`. The supervisor borrows the socket, sets
//! its mode and lets the call go on, so the call itself runs with the program's own rights.
//!
//! Without a supervisor those calls would fail. So it belongs to no session, is nobody's child,
//! holds nothing of the program's open, and lives until the last filtered process has gone.

use std::ffi::{c_int, CStr};
use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{env, process};

use anyhow::{bail, Context, Result};
use libc::seccomp_notif;
use nix::errno::Errno;
use nix::poll::{poll, PollFd, PollFlags, PollTimeout};
use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::sys::socket::{sendmsg, ControlMessage, MsgFlags};
use nix::sys::uio::{process_vm_readv, RemoteIoVec};
use nix::sys::wait::waitpid;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, setsid, Pid};
use sdp_policy::{address, Level, Policy, Refusal, Settings};
use sdp_rules::Destination;

use super::program::Kind;
use super::{filter, sys};

/// The most of `argv[0]` that is read, in bytes.
const NAME_LIMIT: u64 = 4096;

/// Puts this process, and all that it becomes and starts, under a new supervisor.
pub fn start(settings: Settings) -> Result<()> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let Some(middle) = sys::fork()? else {
        drop(ours);
        let detached = setsid().is_ok() && matches!(sys::fork(), Ok(None));
        process::exit((detached && supervise(theirs, &settings).is_err()).into());
    };
    drop(theirs);
    // This fails if SIGCHLD is ignored, and then there is nothing to reap.
    let _ = waitpid(middle, None);

    let mut pid = [0; 4];
    ours.read_exact(&mut pid).context("its supervisor did not start")?;
    sys::allow_tracer(u32::from_ne_bytes(pid));
    let filter = filter::build(settings.mode);
    let listener = match sys::install_filter(&filter) {
        // Only those who may not administer the system have to give up set-user-ID programs.
        Err(Errno::EACCES) => prctl::set_no_new_privs().and_then(|()| sys::install_filter(&filter)),
        result => result,
    };
    let listener = match listener {
        Err(Errno::EBUSY) => bail!("this process has a seccomp supervisor already"),
        result => result.context("cannot install a seccomp filter")?,
    };
    let (byte, rights) = ([IoSlice::new(&[0])], [listener.as_raw_fd()]);
    let rights = [ControlMessage::ScmRights(&rights)];
    sendmsg::<()>(ours.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None)
        .context("its supervisor has died")?;
    Ok(())
}

fn supervise(launcher: UnixStream, settings: &Settings) -> Result<()> {
    // A service manager signals every process of a service, which may still have to connect
    // while it stops.
    SigSet::all().thread_block()?;
    prctl::set_name(c"sdp-supervisor")?;
    env::set_current_dir("/")?;
    let mut launcher = UnixStream::from(sys::keep_only(launcher.into())?);
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?;
    // It may be one of those three itself.
    std::mem::forget(null);

    launcher.write_all(&process::id().to_ne_bytes())?;
    let listener = sys::receive_descriptor(launcher.as_fd())?;
    drop(launcher);
    sys::wake_synchronously(listener.as_fd());

    loop {
        let mut events = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        if poll(&mut events, PollTimeout::NONE).is_err() {
            continue;
        }
        if events[0].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP)) {
            return Ok(());
        }
        // Either step fails if a signal has taken the caller out of its call.
        if let Ok(notice) = sys::receive_notice(listener.as_fd()) {
            let verdict = Call { listener: listener.as_fd(), notice }.prepare(settings);
            let _ = sys::answer(listener.as_fd(), notice.id, verdict.err().map(|_| Refusal::ERRNO));
        }
    }
}

/// A system call that is waiting for us.
struct Call<'a> {
    listener: BorrowedFd<'a>,
    notice: seccomp_notif,
}

impl Call<'_> {
    fn prepare(&self, settings: &Settings) -> Result<(), Refusal> {
        let (thread, call) = (self.notice.pid, libc::c_long::from(self.notice.data.nr));
        let mut name = Vec::new();
        let _ = File::open(format!("/proc/{thread}/cmdline"))
            .and_then(|file| file.take(NAME_LIMIT).read_to_end(&mut name));
        let policy = Policy::new(settings, CStr::from_bytes_until_nul(&name).unwrap_or_default());
        if call == libc::SYS_socket {
            return self.judge_mptcp(&policy);
        }

        let handle = sys::open_thread(thread);
        let borrow = |fd| sys::borrow_descriptor(handle.as_ref().map_err(|&e| e)?.as_fd(), fd);
        let logs_to_stderr = settings.file.log.destination == Destination::Stderr;
        let stderr = (logs_to_stderr || !settings.complaints.is_empty()).then(|| borrow(2));
        let stderr: Option<OwnedFd> = stderr.and_then(Result::ok);
        let log = policy.log(thread, stderr.as_ref().map(AsFd::as_fd));

        let outcome = borrow(self.notice.data.args[0] as c_int).and_then(|socket| {
            let destination = (call == libc::SYS_connect).then(|| self.address()).transpose()?;
            // Up to here, the thread might have died and its id gone to a stranger.
            sys::confirm_waiting(self.listener, self.notice.id)?;
            Ok(match destination {
                Some(Some(destination)) => policy.connect(&log, socket.as_fd(), destination),
                Some(None) => Ok(()),
                None if call == libc::SYS_listen => policy.listen(&log, socket.as_fd()),
                None => policy.guard(&log, socket.as_fd()),
            })
        });
        match outcome {
            Ok(verdict) => verdict,
            // The call is about to fail in the same way, or is over.
            Err(Errno::EBADF | Errno::EFAULT | Errno::ESRCH | Errno::ENOENT) => Ok(()),
            Err(error) => {
                let refused = policy.mode().forbids_tcp();
                let level = if refused { Level::Error } else { Level::Warning };
                log.write(level, format_args!("cannot reach the socket: {}", error.desc()));
                refused.then_some(Refusal).map_or(Ok(()), Err)
            }
        }
    }

    /// MPTCP takes no upper-layer protocol. Go asks for it unbidden, and uses TCP when refused.
    /// Any other program means it, and keeps it unless the mode forbids TCP.
    fn judge_mptcp(&self, policy: &Policy) -> Result<(), Refusal> {
        let is_go = || Kind::of(Path::new(&format!("/proc/{}/exe", self.notice.pid))) == Kind::Go;
        if policy.mode().forbids_tcp() || !policy.is_tcp_only() && is_go() {
            return Err(Refusal);
        }
        Ok(())
    }

    /// The destination of a `connect()`, if it is an IP address.
    fn address(&self) -> Result<Option<std::net::SocketAddr>, Errno> {
        let [_, base, length, ..] = self.notice.data.args;
        let mut buffer = [0; address::LENGTH];
        let head = &mut buffer[..address::LENGTH.min(length as u32 as usize)];
        let remote = RemoteIoVec { base: base as usize, len: head.len() };
        let thread = Pid::from_raw(self.notice.pid as libc::pid_t);
        let length = process_vm_readv(thread, &mut [IoSliceMut::new(head)], &[remote])?;
        Ok(address::parse(&buffer[..length]))
    }
}
