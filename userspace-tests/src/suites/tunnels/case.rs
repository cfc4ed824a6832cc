//! One pair of sockets: their kind, which of them is sent into the tunnel, and by what.

use std::fmt;
use std::ops::RangeInclusive;

use crate::fixture::Transport;

/// The mark that chooses the tunnel, and the one that `ip rule not fwmark` exempts from it.
pub const MARK: u32 = 1;
pub const EXEMPT_MARK: u32 = 2;
/// The users that `ip rule` and nftables send there.
pub const RULE_USER: u32 = 1001;
pub const NFT_USER: u32 = 1002;

/// Each band of ports has two for every case. All are below the ephemeral ones.
const BAND: u16 = 2000;
pub const FIRST_CONTROL: u16 = 900;

listed! {
    /// What sends a socket's packets into the tunnel.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Chooser {
        /// `SO_MARK`.
        SocketMark,
        /// A mark from an nftables chain of type `route`.
        NftMark,
        /// `ip rule not fwmark`, as wg-quick has it.
        NoMark,
        SourcePort,
        DestinationPort,
        /// `ip rule uidrange`.
        RuleUser,
        /// A mark from nftables' `meta skuid`.
        NftUser,
        /// The peer's address alone.
        Destination,
        /// `SO_BINDTODEVICE`.
        BoundDevice,
        /// The sockets have the addresses of the tunnel's own interfaces.
        TunnelAddress,
    }
}

impl Chooser {
    /// The ports by which it chooses.
    pub fn ports(self) -> RangeInclusive<u16> {
        let first = match self {
            Self::NftMark => 12_000,
            Self::SourcePort => 14_000,
            Self::DestinationPort => 16_000,
            _ => 10_000,
        };
        first..=first + BAND - 1
    }

    /// Whether only netfilter knows of it, which native sockets are outside.
    pub fn is_netfilter(self) -> bool {
        matches!(self, Self::NftMark | Self::NftUser)
    }

    /// Whether such a socket can talk only to one that is in the tunnel too.
    pub fn needs_both_ends(self) -> bool {
        matches!(self, Self::BoundDevice | Self::TunnelAddress)
    }
}

listed! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Kind {
        Auto,
        Strict,
        Native,
        Datagram,
    }
}

impl Kind {
    pub fn transport(self) -> Option<Transport> {
        match self {
            Self::Auto => Some(Transport::Auto),
            Self::Strict => Some(Transport::Strict),
            Self::Native => Some(Transport::Sdp),
            Self::Datagram => None,
        }
    }
}

/// Whether the chooser applies to the client, and to the server.
pub type Ends = [bool; 2];
pub const NEITHER: Ends = [false, false];
pub const SERVER: Ends = [false, true];
pub const BOTH: Ends = [true, true];
pub const ENDS: [Ends; 3] = [[true, false], SERVER, BOTH];

#[derive(Clone, Copy)]
pub struct Case {
    /// It gives the case its ports and its payload.
    pub number: u16,
    pub kind: Kind,
    pub chooser: Chooser,
    pub ends: Ends,
    pub ipv6: bool,
    /// Whether the tunnel's packets seem to arrive by RDMA's interface, as when a router has
    /// unwrapped them. The receiver then cannot make up for a sender that overlooks its tunnel.
    pub is_disguised: bool,
}

impl Case {
    pub fn new(number: u16, kind: Kind, chooser: Chooser, ends: Ends, ipv6: bool) -> Self {
        Self { number, kind, chooser, ends, ipv6, is_disguised: false }
    }

    /// Whether this is what chooses the tunnel for an end.
    pub fn chooses(&self, end: usize, chooser: Chooser) -> bool {
        self.ends[end] && self.chooser == chooser
    }

    /// An odd one asks for the disguise.
    pub fn port(&self, end: usize) -> u16 {
        let chosen = if self.chooser == Chooser::DestinationPort { 1 - end } else { end };
        let band = if self.ends[chosen] { self.chooser } else { Chooser::SocketMark };
        band.ports().start() + self.number * 2 + u16::from(self.is_disguised)
    }

    /// An end's address, in the words of a script.
    pub fn address(&self, end: usize) -> &'static str {
        let choices = if self.chooser == Chooser::TunnelAddress {
            ["198.19.1.$ME", "2001:db8:19:1::$ME"]
        } else if self.chooses(1 - end, Chooser::Destination) {
            ["$NET41$ME", "$NET61$ME"]
        } else if self.chooser == Chooser::NoMark {
            ["$NET42$ME", "$NET62$ME"]
        } else {
            ["$NET4$ME", "$NET6$ME"]
        };
        choices[usize::from(self.ipv6)]
    }

    pub fn mark(&self, end: usize) -> u32 {
        match (self.chooser, self.ends[end]) {
            (Chooser::SocketMark, true) => MARK,
            (Chooser::NoMark, false) => EXEMPT_MARK,
            _ => 0,
        }
    }

    pub fn user(&self, end: usize) -> u32 {
        match (self.chooser, self.ends[end]) {
            (Chooser::RuleUser, true) => RULE_USER,
            (Chooser::NftUser, true) => NFT_USER,
            _ => 0,
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, kind, chooser, .. } = self;
        let ends = match self.ends {
            NEITHER => "neither end",
            SERVER => "the server",
            BOTH => "both ends",
            _ => "the client",
        };
        let family = if self.ipv6 { 6 } else { 4 };
        let disguise = if self.is_disguised { ", disguised" } else { "" };
        write!(out, "case {number} ({kind:?}, IPv{family}, {chooser:?} at {ends}{disguise})")
    }
}

/// A stream and a datagram pair that nothing sends into the tunnel, for one batch.
pub fn controls(batch: usize) -> [Case; 2] {
    let (number, is_odd) = (FIRST_CONTROL + batch as u16 * 2, batch % 2 == 1);
    [(0, Kind::Auto, is_odd), (1, Kind::Datagram, !is_odd)].map(|(offset, kind, ipv6)| {
        Case::new(number + offset, kind, Chooser::SocketMark, NEITHER, ipv6)
    })
}
