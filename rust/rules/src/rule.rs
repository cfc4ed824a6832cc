//! What the statements of a rule file mean. Each prints as a line that reads back the same.

use std::fmt;

use crate::{Endpoint, Pattern};

/// What a rule chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Leave the socket alone.
    Tcp,
    /// Native SDP.
    Sdp,
    /// The upgrade, and native SDP with peers that do not offer TCP.
    Both,
}

/// Which call a rule is tested at, and so against which address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// `listen()`, against the local address.
    Server,
    /// `connect()`, against the destination.
    Client,
}

/// One `use` statement about stream sockets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// Where it is in its file, from 1.
    pub line: usize,
    pub transport: Transport,
    pub role: Role,
    pub program: Pattern,
    pub endpoint: Endpoint,
}

/// One `use` statement about datagram sockets. It has no address, because such a socket is SDP's or
/// UDP's from the moment that it is made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DatagramRule {
    /// Where it is in its file, from 1.
    pub line: usize,
    pub uses_sdp: bool,
    pub program: Pattern,
}

/// Where the log goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Stderr,
    Syslog,
    File(String),
}

/// What the `log` statements add up to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogSettings {
    pub destination: Destination,
    /// Messages below this level are dropped. Errors are at 9, the highest.
    pub min_level: u32,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self { destination: Destination::Stderr, min_level: 9 }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = match self.transport {
            Transport::Tcp => "tcp",
            Transport::Sdp => "sdp",
            Transport::Both => "both",
        };
        let role = match self.role {
            Role::Server => "server",
            Role::Client => "client",
        };
        write!(f, "use {transport} {role} {} {}", self.program, self.endpoint)
    }
}

impl fmt::Display for DatagramRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "use {} datagram {}", if self.uses_sdp { "sdp" } else { "udp" }, self.program)
    }
}

impl fmt::Display for LogSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "log min-level {} destination ", self.min_level)?;
        match &self.destination {
            Destination::Stderr => f.write_str("stderr"),
            Destination::Syslog => f.write_str("syslog"),
            Destination::File(path) => write!(f, "file {path}"),
        }
    }
}
