//! The last field of a rule: `{*|ADDRESS[/PREFIX]}:{*|PORT|PORT-PORT}`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use crate::word::{number, quoted};

const ALL_PORTS: RangeInclusive<u16> = 0..=u16::MAX;

/// A set of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosts {
    /// `*`, or `0.0.0.0`: everything, in either family.
    Any,
    /// As in libsdp, a prefix of 0 means this very address, just as no prefix does.
    Network { address: IpAddr, prefix: Option<u8> },
}

/// A set of addresses and ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub hosts: Hosts,
    pub ports: RangeInclusive<u16>,
}

impl Hosts {
    fn parse(text: &str) -> Result<Self, String> {
        if text == "*" {
            return Ok(Self::Any);
        }
        // Brackets may enclose the address, or the address and its prefix.
        let (host, prefix) = match unbracket(text).split_once('/') {
            Some((host, prefix)) => (unbracket(host), Some(prefix)),
            None => (unbracket(text), None),
        };
        let address: IpAddr = host.parse().map_err(|_| {
            format!("{} is not an IP address: write one in numbers, or `*`", quoted(host))
        })?;
        let most = if address.is_ipv4() { 32 } else { 128 };
        let prefix = prefix.map(|text| number(text, "prefix length", most)).transpose()?;
        Ok(if address == Ipv4Addr::UNSPECIFIED {
            Self::Any
        } else {
            Self::Network { address, prefix }
        })
    }

    fn contains(self, candidate: IpAddr) -> bool {
        let Self::Network { address, prefix } = self else { return true };
        let prefix = prefix.filter(|&bits| bits != 0);
        // An IPv4-mapped address is IPv4 on the wire, so IPv4 rules apply to it too.
        match (address, candidate.to_canonical(), candidate) {
            // libsdp does not mask the rule's own IPv4 address.
            (IpAddr::V4(network), IpAddr::V4(host), _) => mask_v4(host, prefix) == network,
            (IpAddr::V6(network), _, IpAddr::V6(host)) => {
                mask_v6(host, prefix) == mask_v6(network, prefix)
            }
            _ => false,
        }
    }
}

impl Endpoint {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let no_port = || format!("{} has no port: add `:*` for all of them", quoted(text));
        let (hosts, ports) = text.rsplit_once(':').ok_or_else(no_port)?;
        let hosts = Hosts::parse(hosts).map_err(|cause| match Hosts::parse(text) {
            Ok(_) => no_port(),
            Err(_) => cause,
        })?;
        let port = |text| number(text, "port", u16::MAX);
        let ports = match ports.split_once('-') {
            Some((first, last)) => port(first)?..=port(last)?,
            None if ports == "*" => ALL_PORTS,
            None => port(ports).map(|port| port..=port)?,
        };
        Ok(Self { hosts, ports })
    }

    /// Whether an address is in the set.
    pub fn contains(&self, address: SocketAddr) -> bool {
        self.ports.contains(&address.port()) && self.hosts.contains(address.ip())
    }

    /// Whether every address is.
    pub fn is_everything(&self) -> bool {
        self.hosts == Hosts::Any && self.ports == ALL_PORTS
    }

    /// Why this is unlikely to match what its author meant.
    pub(crate) fn doubt(&self) -> Option<String> {
        match self.hosts {
            _ if self.ports.is_empty() => {
                let (first, last) = (self.ports.start(), self.ports.end());
                Some(format!("no port is in {first}-{last}: write {last}-{first}"))
            }
            Hosts::Network { address, prefix: Some(0) } => {
                Some(format!("{address}/0 matches {address} alone: write `*` for every address"))
            }
            Hosts::Network { address: IpAddr::V4(address), prefix: Some(bits) } => {
                let network = mask_v4(address, Some(bits));
                (network != address).then(|| {
                    format!(
                        "{address}/{bits} has host bits, so never matches: write {network}/{bits}"
                    )
                })
            }
            _ => None,
        }
    }
}

fn unbracket(text: &str) -> &str {
    text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text)
}

fn mask_v4(address: Ipv4Addr, prefix: Option<u8>) -> Ipv4Addr {
    let hosts = prefix.and_then(|bits| u32::MAX.checked_shr(bits.into()));
    address & Ipv4Addr::from(!hosts.unwrap_or(0))
}

fn mask_v6(address: Ipv6Addr, prefix: Option<u8>) -> Ipv6Addr {
    let hosts = prefix.and_then(|bits| u128::MAX.checked_shr(bits.into()));
    address & Ipv6Addr::from(!hosts.unwrap_or(0))
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.hosts {
            Hosts::Any => f.write_str("*")?,
            Hosts::Network { address, prefix } => {
                match address {
                    IpAddr::V4(address) => write!(f, "{address}")?,
                    IpAddr::V6(address) => write!(f, "[{address}]")?,
                }
                prefix.map_or(Ok(()), |bits| write!(f, "/{bits}"))?;
            }
        }
        match (self.ports.start(), self.ports.end()) {
            _ if self.ports == ALL_PORTS => f.write_str(":*"),
            (first, last) if first == last => write!(f, ":{first}"),
            (first, last) => write!(f, ":{first}-{last}"),
        }
    }
}
