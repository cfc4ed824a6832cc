//! The tunnels that no program of the guest can configure, by generic netlink.

use std::any::Any;
use std::io::{self, Read};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;

use nix::net::if_::if_nametoindex;
use socket2::{Domain, Socket, Type};

use super::hosts::Hosts;

pub const OVPN_PORT: u16 = 1194;
const OVPN_IFINDEX: u16 = 1;
const OVPN_PEER_ID: u16 = 1;
/// The lengths of `struct nlmsghdr` and `struct genlmsghdr`.
const HEADER: usize = 16;
const GENERIC_HEADER: usize = 4;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len() as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_ne_bytes())
}

fn address(kind: u16, value: IpAddr) -> Vec<u8> {
    match value {
        IpAddr::V4(value) => attribute(kind, &value.octets()),
        IpAddr::V6(value) => attribute(kind, &value.octets()),
    }
}

fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &parts.concat())
}

/// A family of the calling thread's namespace.
struct Family(u16);

impl Family {
    fn named(name: &str) -> Self {
        let name = attribute(libc::CTRL_ATTR_FAMILY_NAME as u16, format!("{name}\0").as_bytes());
        let reply = Self(libc::GENL_ID_CTRL as u16).call(libc::CTRL_CMD_GETFAMILY as u8, &[name]);
        let field = |at: usize| u16::from_ne_bytes([reply[at], reply[at + 1]]);
        let mut at = HEADER + GENERIC_HEADER;
        while i32::from(field(at + 2)) != libc::CTRL_ATTR_FAMILY_ID {
            at += usize::from(field(at)).next_multiple_of(4);
        }
        Self(field(at + 4))
    }

    /// Sends a command that must succeed, and returns the first answer.
    #[track_caller]
    fn call(&self, command: u8, attributes: &[Vec<u8>]) -> Vec<u8> {
        let (domain, protocol) = (Domain::from(libc::AF_NETLINK), libc::NETLINK_GENERIC.into());
        let mut socket = Socket::new(domain, Type::RAW, Some(protocol)).unwrap();
        let body = [vec![command, 1, 0, 0], attributes.concat()].concat();
        let length = (HEADER + body.len()) as u32;
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let header: [&[u8]; 4] =
            [&length.to_ne_bytes(), &self.0.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]];
        socket.send(&[header.concat(), body].concat()).unwrap();
        let mut reply = vec![0; 8192];
        let length = socket.read(&mut reply).unwrap();
        reply.truncate(length);
        if reply[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes() {
            let errno = -i32::from_ne_bytes(*reply[HEADER..].first_chunk().unwrap());
            assert_eq!(errno, 0, "command {command}: {}", io::Error::from_raw_os_error(errno));
        }
        reply
    }
}

/// Gives GTP a context for each of the peer's IPv4 addresses, and for each IPv6 prefix.
pub fn gtp(hosts: &Hosts) -> Box<dyn Any> {
    // From <linux/gtp.h>.
    const NEWPDP: u8 = 0;
    const LINK: u16 = 1;
    const VERSION: u16 = 2;
    const PEER_ADDRESS: u16 = 4;
    const MS_ADDRESS: u16 = 5;
    const I_TEI: u16 = 8;
    const O_TEI: u16 = 9;
    const MS_ADDR6: u16 = 12;
    const FAMILY: u16 = 13;

    let inner =
        ["$NET4$PEER", "$NET41$PEER", "$NET42$PEER", "198.19.1.$PEER", "$NET6", "2001:db8:19:1::"];
    hosts.each(|end| {
        for (inner, id) in inner.map(|inner| hosts.address(end, inner)).into_iter().zip(1..) {
            let (kind, family) = if inner.is_ipv6() {
                (MS_ADDR6, libc::AF_INET6)
            } else {
                (MS_ADDRESS, libc::AF_INET)
            };
            let context = [
                number(LINK, if_nametoindex("tunnel").unwrap()),
                number(VERSION, 1),
                number(I_TEI, id),
                number(O_TEI, id),
                address(PEER_ADDRESS, hosts.address(end, "$THERE4")),
                address(kind, inner),
                attribute(FAMILY, &[family as u8]),
            ];
            Family::named("gtp").call(NEWPDP, &context);
        }
    });
    Box::new(())
}

/// Gives OpenVPN's data channel, on the interface `tunnel`, its one peer and the socket for that.
pub fn add_ovpn_peer(socket: &impl AsRawFd, details: &[Vec<u8>]) {
    // From <linux/ovpn.h>.
    const PEER_NEW: u8 = 1;
    const PEER: u16 = 2;
    const SOCKET: u16 = 6;

    let peer =
        [&[number(OVPN_PEER_ID, 7), number(SOCKET, socket.as_raw_fd() as u32)], details].concat();
    let interface = number(OVPN_IFINDEX, if_nametoindex("tunnel").unwrap());
    Family::named("ovpn").call(PEER_NEW, &[interface, nested(PEER, &peer)]);
}

/// Gives it a UDP socket, a peer and a key.
pub fn ovpn(hosts: &Hosts) -> Box<dyn Any> {
    // From <linux/ovpn.h>.
    const KEY_NEW: u8 = 6;
    const KEYCONF: u16 = 3;
    const REMOTE_IPV4: u16 = 2;
    const REMOTE_PORT: u16 = 5;
    const SLOT: u16 = 2;
    const KEY_ID: u16 = 3;
    const CIPHER_ALG: u16 = 4;
    const ENCRYPT_DIR: u16 = 5;
    const DECRYPT_DIR: u16 = 6;
    const CIPHER_KEY: u16 = 1;
    const NONCE_TAIL: u16 = 2;
    const AES_GCM: u32 = 1;

    Box::new(hosts.each(|end| {
        let socket = UdpSocket::bind((hosts.address(end, "$HERE4"), OVPN_PORT)).unwrap();
        let (family, interface) = (Family::named("ovpn"), if_nametoindex("tunnel").unwrap());
        let remote = [
            address(REMOTE_IPV4, hosts.address(end, "$THERE4")),
            attribute(REMOTE_PORT, &OVPN_PORT.to_be_bytes()),
        ];
        add_ovpn_peer(&socket, &remote);
        let key = [attribute(CIPHER_KEY, &[7; 16]), attribute(NONCE_TAIL, &[7; 8])];
        let keys = [
            number(OVPN_PEER_ID, 7),
            number(SLOT, 0),
            number(KEY_ID, 0),
            number(CIPHER_ALG, AES_GCM),
            nested(ENCRYPT_DIR, &key),
            nested(DECRYPT_DIR, &key),
        ];
        family.call(KEY_NEW, &[number(OVPN_IFINDEX, interface), nested(KEYCONF, &keys)]);
        socket
    }))
}
