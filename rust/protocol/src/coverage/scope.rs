// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Whose sockets a choice is about.

use core::fmt;

/// The inode number of the initial network namespace, which Linux fixes.
pub const HOST_NAMESPACE: u32 = 0xEFFF_FFF9;
/// The longest name of a unit or path of a cgroup, in bytes.
pub const MAX_NAME: usize = 255;

/// The kinds of unit that have a cgroup.
const UNIT_SUFFIXES: [&str; 6] = [".service", ".scope", ".slice", ".socket", ".mount", ".swap"];

/// Where a socket was made.
pub trait Origin {
    /// The inode number of its network namespace.
    fn namespace(&self) -> u32;

    /// The names on the path of its cgroup, from the outermost.
    fn cgroups(&self) -> impl Iterator<Item = &[u8]>;
}

/// Printable ASCII without blanks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name {
    len: usize,
    bytes: [u8; MAX_NAME],
}

impl Name {
    fn join<'a>(parts: impl IntoIterator<Item = &'a str>) -> Result<Self, &'static str> {
        let mut name = Self { len: 0, bytes: [0; MAX_NAME] };
        for byte in parts.into_iter().flat_map(str::bytes) {
            if !byte.is_ascii_graphic() || b"\"'#*".contains(&byte) {
                return Err("a name is printable ASCII, without blanks, quotes, # or *");
            }
            *name.bytes.get_mut(name.len).ok_or("a name has at most 255 bytes")? = byte;
            name.len = name.len.saturating_add(1);
        }
        Ok(name)
    }

    fn bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }

    /// The text.
    pub fn as_str(&self) -> &str {
        core::str::from_utf8(self.bytes()).unwrap_or_default()
    }

    /// Whether `instance` is this unit's name with `@` and more before its suffix.
    fn is_template_of(&self, instance: &[u8]) -> bool {
        let dot = self.bytes().iter().rposition(|&byte| byte == b'.');
        let parts = dot.and_then(|dot| self.bytes().split_at_checked(dot));
        let middle =
            parts.and_then(|(stem, suffix)| instance.strip_prefix(stem)?.strip_suffix(suffix));
        middle.is_some_and(|middle| middle.starts_with(b"@"))
    }
}

/// From the widest to the narrowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Every socket of the host.
    AllNamespaces,
    /// Those of a network namespace, by its inode number.
    Namespace(u32),
    /// Those of a unit of systemd's, or of any instance of it, in whichever slice that is.
    Unit(Name),
    /// Those of a cgroup and its descendants. It need not exist.
    Cgroup(Name),
}

impl Scope {
    /// As for `systemctl`, a name without a suffix is a service's.
    pub fn unit(name: &str) -> Result<Self, &'static str> {
        let split = UNIT_SUFFIXES.iter().find_map(|&it| Some((name.strip_suffix(it)?, it)));
        let (stem, suffix) = split.unwrap_or((name, ".service"));
        match stem.strip_suffix('@').unwrap_or(stem) {
            stem if stem.is_empty() || stem.contains('/') => {
                Err("write a unit's name, as in redis-server.service")
            }
            stem => Name::join([stem, suffix]).map(Self::Unit),
        }
    }

    /// The path is from the root of the hierarchy, or that under `/sys/fs/cgroup`.
    pub fn cgroup(path: &str) -> Result<Self, &'static str> {
        let names = path.strip_prefix("/sys/fs/cgroup").unwrap_or(path).split('/');
        let names = names.filter(|name| !name.is_empty());
        if names.clone().next().is_none() || names.clone().any(|name| [".", ".."].contains(&name)) {
            return Err("write the path of a cgroup below the root, as in /system.slice");
        }
        Name::join(names.flat_map(|name| ["/", name])).map(Self::Cgroup)
    }

    /// How narrow it is, if a socket is in it. Units and cgroups are the narrower the deeper they are.
    pub fn narrowness(&self, socket: &impl Origin) -> Option<(usize, u8)> {
        match self {
            Self::AllNamespaces => Some((0, 0)),
            Self::Namespace(inode) => (socket.namespace() == *inode).then_some((0, 1)),
            Self::Unit(unit) => {
                let rank = |(depth, name): (usize, &[u8])| match unit.bytes() == name {
                    true => Some((depth, 1)),
                    false => unit.is_template_of(name).then_some((depth, 0)),
                };
                (1..).zip(socket.cgroups()).filter_map(rank).max()
            }
            Self::Cgroup(path) => {
                let (wanted, mut names) =
                    (path.bytes().split(|&it| it == b'/').skip(1), socket.cgroups());
                wanted.clone().all(|name| names.next() == Some(name)).then(|| (wanted.count(), 2))
            }
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllNamespaces => out.write_str("all-namespaces"),
            Self::Namespace(HOST_NAMESPACE) => out.write_str("host"),
            Self::Namespace(inode) => write!(out, "namespace {inode}"),
            Self::Unit(name) => write!(out, "unit {}", name.as_str()),
            Self::Cgroup(path) => write!(out, "cgroup {}", path.as_str()),
        }
    }
}
