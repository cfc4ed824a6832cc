//! libsdp's log. Each line opens its destination and closes it again, and is dropped rather than
//! disturb the program.

use std::fmt::Arguments;
use std::io::{Cursor, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{SystemTime, UNIX_EPOCH};

use nix::fcntl::{open, openat, OFlag};
use nix::poll::{poll, PollFd, PollFlags, PollTimeout};
use nix::sys::socket::{sendto, socket, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{fstat, Mode};
use nix::unistd::{geteuid, mkdir, write};
use sdp_rules::{Destination, LogSettings};

/// The longest line, in bytes. The rest is cut off.
const LINE_LIMIT: usize = 512;
/// Room for the longest path that a rule file can give, and for what we add to it.
const PATH_LIMIT: usize = 1088;
/// A log file of this many bytes takes no more.
const FILE_LIMIT: libc::off_t = 64 << 20;

/// libsdp's levels, for `min-level`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Debug = 1,
    Call = 2,
    Comparison = 3,
    Verdict = 4,
    Summary = 7,
    Warning = 8,
    Error = 9,
}

/// Tells one open file from another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileId(libc::dev_t, libc::ino_t);

impl FileId {
    pub(crate) fn of(file: impl AsFd) -> Option<Self> {
        fstat(file).ok().map(|status| Self(status.st_dev, status.st_ino))
    }
}

/// The log of one process.
pub struct Log<'a> {
    pub(crate) settings: &'a LogSettings,
    pub(crate) program: &'a str,
    pub(crate) pid: u32,
    /// The process's descriptor 2, and what that was at the start.
    pub(crate) stderr: Option<(BorrowedFd<'a>, FileId)>,
}

impl Log<'_> {
    /// Writes a line, if its level is wanted.
    #[inline]
    pub fn write(&self, level: Level, message: Arguments<'_>) {
        if level as u32 >= self.settings.min_level {
            // There is nowhere to report a failure to report.
            let _ = match &self.settings.destination {
                Destination::Stderr => self.to_stderr(message),
                Destination::Syslog => self.to_syslog(level, message),
                Destination::File(path) => self.to_file(path, message),
            };
        }
    }

    /// Reports a fault in the settings. An error is also shown on standard error, since it may
    /// be what keeps the log from where its reader expects it.
    pub(crate) fn complain(&self, level: Level, message: &str) {
        self.write(level, format_args!("{message}"));
        if level == Level::Error && self.settings.destination != Destination::Stderr {
            let _ = self.to_stderr(format_args!("{message}"));
        }
    }

    fn line<'b>(
        &self,
        buffer: &'b mut [u8; LINE_LIMIT],
        prefix: Arguments<'_>,
        message: Arguments<'_>,
    ) -> &'b [u8] {
        let Self { program, pid, .. } = self;
        let text = format_into(
            &mut buffer[..LINE_LIMIT - 1],
            format_args!("{prefix}{program}[{pid}]: libsdp: {message}"),
        );
        let end = text.len();
        buffer[end] = b'\n';
        &buffer[..=end]
    }

    /// A program that has closed descriptor 2 may be using it for data by now. And a pipe that
    /// is full or broken would stop it or kill it.
    fn to_stderr(&self, message: Arguments<'_>) -> nix::Result<()> {
        let Some((stderr, original)) = self.stderr else { return Ok(()) };
        let mut ready = [PollFd::new(stderr, PollFlags::POLLOUT)];
        poll(&mut ready, PollTimeout::ZERO)?;
        if FileId::of(stderr) == Some(original) && ready[0].revents() == Some(PollFlags::POLLOUT) {
            write(stderr, self.line(&mut [0; LINE_LIMIT], format_args!(""), message))?;
        }
        Ok(())
    }

    /// `syslog(3)` would lock, keep a descriptor and share the program's own settings.
    fn to_syslog(&self, level: Level, message: Arguments<'_>) -> nix::Result<()> {
        let priority = libc::LOG_USER
            | match level {
                Level::Error => libc::LOG_ERR,
                Level::Warning => libc::LOG_WARNING,
                Level::Summary => libc::LOG_INFO,
                _ => libc::LOG_DEBUG,
            };
        let mut buffer = [0; LINE_LIMIT];
        let line = self.line(&mut buffer, format_args!("<{priority}>"), message);
        let socket = socket(AddressFamily::Unix, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        sendto(socket.as_raw_fd(), line, &UnixAddr::new("/dev/log")?, flags).map(drop)
    }

    /// As in libsdp, root writes only in `/var/log`, and others in a directory of their own.
    fn to_file(&self, path: &str, message: Arguments<'_>) -> nix::Result<()> {
        let user = geteuid();
        let careful = OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        let (directory, name) = if user.is_root() {
            let flags = OFlag::O_CLOEXEC | OFlag::O_DIRECTORY;
            (open("/var/log", flags, Mode::empty())?, path.rsplit('/').next().unwrap_or(path))
        } else {
            let parent = if path.contains('/') { "" } else { "/tmp/" };
            let mut buffer = [0; PATH_LIMIT];
            let path = format_into(&mut buffer, format_args!("{parent}{path}.{user}"));
            // Whether it was there already or not, it has to be ours alone.
            let _ = mkdir(path, Mode::S_IRWXU);
            let directory = open(path, careful | OFlag::O_DIRECTORY, Mode::empty())?;
            let status = fstat(&directory)?;
            if status.st_uid != user.as_raw() || status.st_mode & 0o022 != 0 {
                return Err(nix::Error::EACCES);
            }
            (directory, "log")
        };
        let flags = careful | OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CREAT;
        let file = openat(directory, name, flags, Mode::from_bits_truncate(0o640))?;
        if fstat(&file)?.st_size < FILE_LIMIT {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            let (seconds, millis) = (now.as_secs(), now.subsec_millis());
            let mut buffer = [0; LINE_LIMIT];
            write(file, self.line(&mut buffer, format_args!("{seconds}.{millis:03} "), message))?;
        }
        Ok(())
    }
}

/// As much of `text` as fits.
fn format_into<'a>(buffer: &'a mut [u8], text: Arguments<'_>) -> &'a [u8] {
    let mut cursor = Cursor::new(&mut *buffer);
    let _ = cursor.write_fmt(text);
    let end = cursor.position() as usize;
    &buffer[..end]
}
