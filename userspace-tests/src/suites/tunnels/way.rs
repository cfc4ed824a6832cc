//! The ways into a tunnel, and which choosers each can serve.

use super::case::Chooser;

const THROUGH_INTERFACE: [&str; 2] =
    ["via 198.19.1.$PEER dev tunnel", "via 2001:db8:19:1::$PEER dev tunnel"];

/// How packets get into a tunnel.
#[derive(Clone, Copy)]
pub enum Way {
    /// By a route through the interface `tunnel`.
    Interface,
    /// By a route that ends in these words, for IPv4 and for IPv6.
    Route([&'static str; 2]),
    /// The same to another gateway. One that every packet for the peer takes is RDMA's too.
    Gateway([&'static str; 2]),
    /// By an IPsec policy with this template.
    Policy(&'static str),
    /// By tc, from the link's egress to the interface `tunnel`.
    Redirect,
    /// The same by nftables' `fwd`.
    Forward,
    /// Only by binding to the interface `tunnel`.
    Binding,
}

impl Way {
    /// Whether a route lookup tells of it.
    pub fn is_routed(self) -> bool {
        !matches!(self, Self::Redirect | Self::Forward)
    }

    pub fn knows(self, chooser: Chooser) -> bool {
        match chooser {
            _ if matches!(self, Self::Binding) => chooser == Chooser::BoundDevice,
            Chooser::BoundDevice | Chooser::TunnelAddress => matches!(self, Self::Interface),
            Chooser::NoMark => matches!(self, Self::Interface | Self::Route(_)),
            Chooser::RuleUser => self.routes().is_some(),
            Chooser::Destination => !matches!(self, Self::Gateway(_)),
            _ => true,
        }
    }

    /// What `sdp sockets` must say.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Policy(_) => "secured",
            _ => "diverted",
        }
    }

    pub fn routes(self) -> Option<[&'static str; 2]> {
        match self {
            Self::Interface => Some(THROUGH_INTERFACE),
            Self::Route(routes) | Self::Gateway(routes) => Some(routes),
            Self::Policy(_) | Self::Redirect | Self::Forward | Self::Binding => None,
        }
    }
}
