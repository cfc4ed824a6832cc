//! What a run observed, in words that can be compared and read.

use std::fmt::{self, Debug, Write};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::panic::Location;

use nix::errno::Errno;

/// How many agreeing lines lead up to the first difference. States that repeat are left out.
const CONTEXT: usize = 120;

struct Line {
    place: &'static Location<'static>,
    what: String,
    value: String,
    /// What the candidate saw, if that was something else.
    instead: Option<String>,
}

/// Written by the oracle's run, and then checked line by line by the candidate's.
#[derive(Default)]
pub struct Transcript {
    lines: Vec<Line>,
    /// How many lines the candidate has checked, once its turn has come.
    checked: Option<usize>,
}

impl Transcript {
    /// Ends the writing and starts the checking.
    pub fn rewind(&mut self) {
        assert!(!self.lines.is_empty(), "the case observes nothing");
        self.checked = Some(0);
    }

    /// What the candidate must observe next.
    pub fn expected(&self) -> Option<&str> {
        self.lines.get(self.checked?).map(|line| line.value.as_str())
    }

    #[track_caller]
    pub fn record(&mut self, what: &str, value: String) {
        let place = Location::caller();
        let Some(checked) = &mut self.checked else {
            return self.lines.push(Line { place, what: what.into(), value, instead: None });
        };
        let Some(line) = self.lines.get_mut(*checked).filter(|line| line.what == what) else {
            panic!("the runs have parted: TCP's did not observe {what} here");
        };
        *checked += 1;
        line.instead = (line.value != value).then_some(value);
    }

    pub fn agrees(&self) -> bool {
        self.checked == Some(self.lines.len()) && self.lines.iter().all(|l| l.instead.is_none())
    }

    /// The lines up to the present one, as a diff: TCP's are marked `-` and the candidate's `+`.
    pub fn diff(&self, whole: bool) -> String {
        let lines = &self.lines[..self.checked.unwrap_or(self.lines.len())];
        let first = lines.iter().position(|line| line.instead.is_some()).unwrap_or(lines.len());
        let mut text = String::new();
        let mut state = "";
        for (index, line) in lines.iter().enumerate() {
            let file = line.place.file().rsplit('/').next().unwrap_or_default();
            let head = format!("{file}:{} {}", line.place.line(), line.what);
            let mut show = |mark: char, value: &str| {
                let value = value.replace('\n', &format!("\n{mark}       "));
                writeln!(text, "{mark} {head}: {value}").unwrap();
            };
            let is_state = line.value.starts_with('\n');
            if let Some(instead) = &line.instead {
                show('-', &line.value);
                show('+', instead);
            } else if line.value != state && (whole || (index..index + CONTEXT).contains(&first)) {
                show(' ', &line.value);
            }
            if is_state {
                state = &line.value;
            }
        }
        text
    }
}

/// A call's value, or the name of its errno.
pub fn outcome<T: Debug>(result: &io::Result<T>) -> String {
    match result {
        Ok(value) => format!("{value:?}"),
        Err(error) => match error.raw_os_error() {
            Some(code) => format!("{:?}", Errno::from_raw(code)),
            None => error.to_string(),
        },
    }
}

/// Data: shown in full when short, and as a length and a hash otherwise.
#[derive(PartialEq)]
pub struct Bytes(pub Vec<u8>);

impl Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0.len() <= 48 {
            return write!(f, "\"{}\"", self.0.escape_ascii());
        }
        let mut hasher = DefaultHasher::new();
        self.0.hash(&mut hasher);
        write!(f, "{} bytes with hash {:x}", self.0.len(), hasher.finish())
    }
}

/// A set of flags, shown by name.
pub struct Flags(i32, &'static [(i32, &'static str)]);

macro_rules! named {
    ($($name:ident),+) => { &[$((libc::$name as i32, stringify!($name))),+] };
}

impl Flags {
    /// The events of poll or epoll.
    pub fn events(bits: impl Into<i32>) -> Self {
        let names = named![
            POLLIN, POLLPRI, POLLOUT, POLLERR, POLLHUP, POLLNVAL, POLLRDNORM, POLLRDBAND,
            POLLWRNORM, POLLWRBAND, POLLRDHUP
        ];
        Self(bits.into(), names)
    }

    pub fn message(bits: i32) -> Self {
        let names = named![
            MSG_OOB,
            MSG_PEEK,
            MSG_DONTROUTE,
            MSG_CTRUNC,
            MSG_TRUNC,
            MSG_DONTWAIT,
            MSG_EOR,
            MSG_WAITALL,
            MSG_CONFIRM,
            MSG_ERRQUEUE,
            MSG_NOSIGNAL,
            MSG_MORE
        ];
        Self(bits, names)
    }
}

impl Debug for Flags {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let set = self.1.iter().filter(|(bit, _)| self.0 & bit != 0);
        let mut names: Vec<_> = set.map(|(_, name)| name.to_string()).collect();
        let rest = self.1.iter().fold(self.0, |rest, (bit, _)| rest & !bit);
        if rest != 0 || names.is_empty() {
            names.push(format!("{rest:#x}"));
        }
        f.write_str(&names.join("|"))
    }
}
