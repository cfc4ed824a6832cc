// SPDX-License-Identifier: GPL-2.0

//! The files that list a namespace's sockets.

use super::namespace::{DatagramRow, Listed, Namespace, Row, Slot};
use super::status::{state_name, Transport};
use core::fmt::Write;
use core::net::{IpAddr, SocketAddr};
use kernel::seq_file::SeqFile;
use kernel::seq_print;
use kernel::sync::Arc;

impl Namespace {
    /// The list is unlocked while each is looked at, so a busy socket holds up only the reader.
    fn each_socket(&self) -> impl Iterator<Item = Arc<dyn Listed>> + '_ {
        let mut from: usize = 0;
        core::iter::from_fn(move || {
            let sockets = self.sockets.lock();
            sockets.slots.iter().skip(from).find_map(|slot| {
                from = from.saturating_add(1);
                let Slot::Used(socket) = slot else { return None };
                Some(socket.clone())
            })
        })
    }

    /// `/proc/net/sdp_sockets`, for programs. They find a column by its name, so more can be added.
    pub(super) fn show_all(&self, file: &SeqFile) {
        const BYTES: [&str; 9] = [
            "tcp_tx",
            "tcp_rx",
            "bcopy_tx",
            "bcopy_rx",
            "zcopy_tx",
            "zcopy_rx",
            "staged_rx",
            "staged_tx",
            "placed_tx",
        ];
        const DATAGRAMS: [&str; 5] = ["udp_tx", "udp_rx", "ud_tx", "ud_rx", "drops"];
        let end_row = |bytes: [u64; BYTES.len()], datagrams: [u64; DATAGRAMS.len()]| {
            [&bytes[..], &datagrams]
                .into_iter()
                .flatten()
                .for_each(|count| seq_print!(file, " {}", count));
            seq_print!(file, "\n");
        };
        seq_print!(
            file,
            "type inode uid local remote state mode transport reason rx_queue tx_queue"
        );
        [&BYTES[..], &DATAGRAMS]
            .into_iter()
            .flatten()
            .for_each(|name| seq_print!(file, " {}", name));
        seq_print!(file, "\n");
        for row in self.each_socket().filter_map(|socket| socket.row()) {
            let Row { inode, uid, unread, unsent, report, .. } = row;
            let [local, peer] =
                [row.local, row.peer].map(|address| SocketAddr::new(address.ip(), address.port()));
            let state = state_name(row.state).to_str().unwrap_or_default();
            let (mode, transport, reason) =
                (row.mode.name(), report.transport.name(), report.reason.name());
            file.call_printf(format_args!("stream {inode} {uid} {local} {peer} {state} {mode} {transport} {reason} {unread} {unsent}"));
            end_row(report.bytes(), Default::default());
        }
        for row in self.each_socket().filter_map(|socket| socket.datagram_row()) {
            let DatagramRow { inode, uid, local, peer, unread, unsent, .. } = row;
            let state = if row.is_connected { "ESTABLISHED" } else { "UNCONN" };
            let transport = if row.has_lease { "ud" } else { "udp" };
            file.call_printf(format_args!("dgram {inode} {uid} {local} {peer} {state} none {transport} none {unread} {unsent}"));
            end_row(Default::default(), row.counts);
        }
    }

    /// `/proc/net/sdp`, as OFED printed it.
    pub(super) fn show_sockets(&self, file: &SeqFile) {
        let heading = "  sl  local_address rem_address        uid inode   rx_queue tx_queue state";
        seq_print!(file, "{:<149}\n", heading);
        for (number, row) in self
            .each_socket()
            .filter_map(|socket| socket.row())
            .filter(|row| row.report.transport != Transport::Tcp)
            .enumerate()
        {
            let mut line = Line { file, len: 0 };
            let (local, peer) = (Hex(row.local), Hex(row.peer));
            let _ = write!(line, "{number:4}: {local} {peer} {:5} {}\t", row.uid, row.inode);
            let _ = write!(line, "{:08X}:{:08X} {:X}", row.unread, row.unsent, row.state);
            file.call_printf(format_args!("{:1$}\n", "", 149usize.saturating_sub(line.len)));
        }
    }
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
