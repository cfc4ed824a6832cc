//! SMC's generic netlink family, as `<linux/smc.h>` has it.
//!
//! SMC falls back to TCP in silence, and over RoCE version 2 always does unless both hosts have
//! the same enterprise ID.

use std::io::{self, Read, Write};
use std::iter;

use anyhow::{Context, Result};
use libc::{CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME, CTRL_CMD_GETFAMILY, GENL_ID_CTRL};
use libc::{NLMSG_DONE, NLMSG_ERROR, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST};
use socket2::{Socket, Type};

use crate::counters::{Counters, SMC_BYTES, SMC_CONNECTIONS, SMC_FALLBACKS};

const AF_SMC: i32 = 43;
const FAMILY_NAME: &[u8] = b"SMC_GEN_NETLINK\0";
const ENTERPRISE_ID: &[u8; 33] = b"SDP-BENCH                       \0";

// Commands.
const GET_STATS: u8 = 7;
const GET_FBACK_STATS: u8 = 8;
const ADD_UEID: u8 = 10;
const REMOVE_UEID: u8 = 11;

// Attributes, each with those that it is nested in.
const EID_TABLE_ENTRY: u16 = 1;
const SMCR_CLIENTS: [[u16; 3]; 2] = [[7, 2, 7], [7, 2, 8]];
const SMCR_RX_BYTES: [u16; 3] = [7, 2, 16];
const FALLBACKS: [[u16; 2]; 2] = [[8, 2], [8, 3]];

/// The lengths of netlink's header, and of generic netlink's after it.
const HEADER: usize = 16;
const GENERIC_HEADER: usize = 4;

/// The contents of a nested attribute.
fn attribute<'a>(mut bytes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    let Some((&wanted, inner)) = path.split_first() else { return Some(bytes) };
    loop {
        let [a, b, c, d] = *bytes.first_chunk()?;
        let (length, kind) = (usize::from(u16::from_ne_bytes([a, b])), u16::from_ne_bytes([c, d]));
        let contents = bytes.get(4..length)?;
        if kind & libc::NLA_TYPE_MASK as u16 == wanted {
            return attribute(contents, inner);
        }
        bytes = bytes.get(length.next_multiple_of(4)..)?;
    }
}

fn number(bytes: &[u8], path: &[u16]) -> Option<u64> {
    attribute(bytes, path)?.first_chunk().copied().map(u64::from_ne_bytes)
}

/// Sends a command with one attribute, or without one asks for a dump. Returns the attributes of
/// the first answer, if there is any.
fn exchange(family: u16, command: u8, argument: Option<(u16, &[u8])>) -> io::Result<Vec<u8>> {
    let mut body = vec![command, 1, 0, 0];
    if let Some((kind, value)) = argument {
        body.extend([4 + value.len() as u16, kind].into_iter().flat_map(u16::to_ne_bytes));
        body.extend(value);
        body.resize(body.len().next_multiple_of(4), 0);
    }
    let flags = NLM_F_REQUEST | if argument.is_some() { NLM_F_ACK } else { NLM_F_DUMP };
    let mut message = ((HEADER + body.len()) as u32).to_ne_bytes().to_vec();
    message.extend([family, flags as u16].into_iter().flat_map(u16::to_ne_bytes));
    message.extend(iter::repeat_n(0, 8).chain(body));

    let protocol = Some(libc::NETLINK_GENERIC.into());
    let mut socket = Socket::new(libc::AF_NETLINK.into(), Type::RAW, protocol)?;
    socket.write_all(&message)?;
    let mut reply = vec![0; 1 << 15];
    let received = socket.read(&mut reply)?;
    let word = |at: usize| i32::from_ne_bytes(*reply[at..].first_chunk().expect("it is long"));
    match (u16::from_ne_bytes([reply[4], reply[5]]).into(), word(HEADER)) {
        (NLMSG_ERROR | NLMSG_DONE, 0) => Ok(Vec::new()),
        (NLMSG_ERROR | NLMSG_DONE, error) => Err(io::Error::from_raw_os_error(-error)),
        _ => {
            let attributes = reply.get(HEADER + GENERIC_HEADER..received.min(word(0) as usize));
            Ok(attributes.ok_or(io::ErrorKind::InvalidData)?.to_vec())
        }
    }
}

/// SMC with our enterprise ID, which is taken away again when this is dropped.
pub struct Enabled {
    family: u16,
    added: bool,
}

impl Enabled {
    pub fn new() -> Result<Self> {
        // This loads it, if it is a module.
        Socket::new(AF_SMC.into(), Type::STREAM, None).context("the kernel has no SMC")?;
        let name = Some((CTRL_ATTR_FAMILY_NAME as u16, FAMILY_NAME));
        let found = exchange(GENL_ID_CTRL as u16, CTRL_CMD_GETFAMILY as u8, name)?;
        let id = attribute(&found, &[CTRL_ATTR_FAMILY_ID as u16]).and_then(<[u8]>::first_chunk);
        let family = u16::from_ne_bytes(*id.context("SMC has no netlink family")?);
        match exchange(family, ADD_UEID, Some((EID_TABLE_ENTRY, ENTERPRISE_ID))) {
            Ok(_) => Ok(Self { family, added: true }),
            // Two namespaces of one kernel have one table.
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => {
                Ok(Self { family, added: false })
            }
            Err(error) => Err(error).context("giving SMC an enterprise ID"),
        }
    }

    pub fn counters(&self) -> Result<Counters> {
        let stats = exchange(self.family, GET_STATS, None)?;
        let fallbacks = exchange(self.family, GET_FBACK_STATS, None)?;
        let mut counters = Counters::default();
        counters.add(SMC_BYTES, number(&stats, &SMCR_RX_BYTES).context("SMC counts no bytes")?);
        for path in SMCR_CLIENTS {
            counters.add(SMC_CONNECTIONS, number(&stats, &path).context("SMC counts no clients")?);
        }
        // Until there has been one, the dump is empty.
        for path in FALLBACKS {
            counters.add(SMC_FALLBACKS, number(&fallbacks, &path).unwrap_or(0));
        }
        Ok(counters)
    }
}

impl Drop for Enabled {
    fn drop(&mut self) {
        if self.added {
            let _ = exchange(self.family, REMOVE_UEID, Some((EID_TABLE_ENTRY, ENTERPRISE_ID)));
        }
    }
}
