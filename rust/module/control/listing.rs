// SPDX-License-Identifier: GPL-2.0

//! The files that list a namespace's sockets.
//!
//! Their records are the heading, the places in the namespace's own list, and the buckets of TCP's
//! table of connections. No lock is held between two sockets, so a long list delays nobody else.

use crate::base::namespace::{DatagramRow, Listed, Namespace, PairRow, Row};
use crate::base::status::{state_name, Transport};
use crate::rdma::Devices;
use crate::sys::net::Net;
use crate::sys::prelude::*;
use crate::sys::socket::tcp_tables::Table;
use crate::upgrade::Upgrade;
use core::fmt::Write;
use core::net::{IpAddr, SocketAddr};
use kernel::seq_file::SeqFile;
use kernel::seq_print;
use kernel::sync::Arc;

const FIRST_PLACE: u64 = 1;
const FIRST_BUCKET: u64 = 1 << 32;

/// Programs find a column by its name, so more can be added.
const HEADING: &str = "type inode uid local remote state mode transport reason rx_queue tx_queue \
    tcp_tx tcp_rx bcopy_tx bcopy_rx zcopy_tx zcopy_rx staged_rx staged_tx placed_tx \
    udp_tx udp_rx ud_tx ud_rx drops device queue_pair can_leave last_move";

fn listed_from(net: &Net, record: u64) -> Option<(u64, Arc<dyn Listed>)> {
    let from = record.checked_sub(FIRST_PLACE).filter(|_| record < FIRST_BUCKET)?;
    let (place, socket) = Namespace::of(net).ok()?.listed_from(from as usize)?;
    Some((FIRST_PLACE.saturating_add(place as u64), socket))
}

pub(super) fn seek(net: &Net, from: u64) -> Option<u64> {
    let place = || listed_from(net, from).map(|(record, _)| record);
    let bucket = || {
        let from = from.saturating_sub(FIRST_BUCKET).try_into().ok()?;
        FIRST_BUCKET.checked_add(Table::connections(net).used_bucket(from)?.into())
    };
    (from < FIRST_PLACE).then_some(from).or_else(place).or_else(bucket)
}

/// Visits the open sockets of a record.
fn each_socket(net: &Net, record: u64, visit: &mut dyn FnMut(&dyn Listed)) -> Result {
    let Some(bucket) = record.checked_sub(FIRST_BUCKET) else {
        let listed = listed_from(net, record).filter(|&(found, _)| found == record);
        listed.iter().for_each(|(_, socket)| visit(&**socket));
        return Ok(());
    };
    for tcp in &Table::connections(net).bucket(bucket as u32)? {
        let is_shown = core::ptr::eq(tcp.net(), net) && tcp.is_accepted();
        let upgrade = is_shown.then(|| tcp.ulp_state::<Upgrade>()).flatten();
        upgrade.filter(|it| !it.listing.is_listed()).iter().for_each(|it| visit(&**it));
    }
    Ok(())
}

/// `/proc/net/sdp_sockets`.
pub(super) fn show(net: &Net, record: u64, file: &SeqFile) -> Result {
    if record < FIRST_PLACE {
        seq_print!(file, "{}\n", HEADING);
    }
    each_socket(net, record, &mut |socket| {
        socket.row().into_iter().for_each(|row| show_stream(file, row));
        socket.datagram_row().into_iter().for_each(|row| show_datagram(file, row));
    })
}

fn show_stream(file: &SeqFile, row: Row) {
    let Row { inode, uid, unread, unsent, report, .. } = row;
    let [local, peer] = [row.local, row.peer].map(|it| SocketAddr::new(it.ip(), it.port()));
    let state = state_name(row.state).to_str().unwrap_or_default();
    let (mode, transport, reason) =
        (row.mode.name(), report.transport.name(), report.reason.name());
    file.call_printf(format_args!(
        "stream {inode} {uid} {local} {peer} {state} {mode} {transport} {reason} {unread} {unsent}"
    ));
    end_row(
        file,
        (report.bytes(), Default::default()),
        row.pair,
        row.last_move.to_str().unwrap_or_default(),
    );
}

fn show_datagram(file: &SeqFile, row: DatagramRow) {
    let DatagramRow { inode, uid, local, peer, unread, unsent, .. } = row;
    let state = if row.is_connected { "ESTABLISHED" } else { "UNCONN" };
    let transport = if row.has_lease { "ud" } else { "udp" };
    file.call_printf(format_args!(
        "dgram {inode} {uid} {local} {peer} {state} none {transport} none {unread} {unsent}"
    ));
    end_row(file, (Default::default(), row.counts), row.pair, "none");
}

fn end_row(file: &SeqFile, counts: ([u64; 9], [u64; 5]), pair: Option<PairRow>, last_move: &str) {
    Iterator::chain(counts.0.iter(), &counts.1).for_each(|count| seq_print!(file, " {}", count));
    match pair.and_then(|pair| Some((Devices::name(pair.device)?, pair))) {
        Some((device, PairRow { number, is_optional, .. })) => {
            file.call_printf(format_args!(" {device} {number} {}", u8::from(is_optional)))
        }
        None => seq_print!(file, " none 0 0"),
    }
    seq_print!(file, " {}\n", last_move);
}

/// `/proc/net/sdp`, as OFED printed it.
pub(super) fn show_as_ofed(net: &Net, _: u64, file: &SeqFile) -> Result {
    let heading = "  sl  local_address rem_address        uid inode   rx_queue tx_queue state";
    seq_print!(file, "{:<149}\n", heading);
    let mut records =
        core::iter::successors(seek(net, FIRST_PLACE), |it| seek(net, it.checked_add(1)?));
    let mut number = 0u64;
    let mut show = |socket: &dyn Listed| {
        let Some(row) = socket.row().filter(|row| row.report.transport != Transport::Tcp) else {
            return;
        };
        let mut line = Line { file, len: 0 };
        let (local, peer) = (Hex(row.local), Hex(row.peer));
        let _ = write!(line, "{number:4}: {local} {peer} {:5} {}\t", row.uid, row.inode);
        let _ = write!(line, "{:08X}:{:08X} {:X}", row.unread, row.unsent, row.state);
        file.call_printf(format_args!("{:1$}\n", "", 149usize.saturating_sub(line.len)));
        number = number.wrapping_add(1);
    };
    records.try_for_each(|record| each_socket(net, record, &mut show))
}

/// A line whose length is counted as it is written.
struct Line<'a> {
    file: &'a SeqFile,
    len: usize,
}

impl Write for Line<'_> {
    fn write_str(&mut self, text: &str) -> core::fmt::Result {
        seq_print!(self.file, "{}", text);
        self.len = self.len.saturating_add(text.len());
        Ok(())
    }
}

/// An address as `/proc/net/tcp` prints it: each 32 bits in the machine's byte order.
struct Hex(SocketAddr);

impl core::fmt::Display for Hex {
    fn fmt(&self, out: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let mut words = |octets: &[u8]| {
            let mut words = octets.chunks(4).filter_map(<[u8]>::first_chunk);
            words.try_for_each(|word| write!(out, "{:08X}", u32::from_ne_bytes(*word)))
        };
        match self.0.ip() {
            IpAddr::V4(ip) => words(&ip.octets())?,
            IpAddr::V6(ip) => words(&ip.octets())?,
        }
        write!(out, ":{:04X}", self.0.port())
    }
}
