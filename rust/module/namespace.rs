// SPDX-License-Identifier: GPL-2.0

//! What the module keeps for each network namespace, and the files that show it.

use crate::connection::Status;
use crate::native::Ports;
use crate::stats::Stats;
use crate::sys::net::Net;
use crate::sys::pernet::{Key, PerNet, ProcFile};
use crate::upgrade::{Mode, Rendezvous, Report, Transport};
use core::fmt::Write;
use core::net::{IpAddr, SocketAddr};
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::seq_file::SeqFile;
use kernel::seq_print;
use kernel::sync::{new_mutex, Arc, Mutex};

/// A socket, as the status files show it.
pub(crate) struct Row {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) uid: u32,
    pub(crate) inode: u64,
    pub(crate) unread: usize,
    pub(crate) unsent: usize,
    /// By TCP's numbers.
    pub(crate) state: u8,
    pub(crate) mode: Mode,
    pub(crate) report: Report,
}

/// A datagram socket, as `/proc/net/sdp_sockets` shows it.
pub(crate) struct DatagramRow {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) is_connected: bool,
    pub(crate) uid: u32,
    pub(crate) inode: u64,
    pub(crate) unread: usize,
    pub(crate) unsent: usize,
    /// Whether it could send by UD to any destination.
    pub(crate) has_lease: bool,
    /// The last columns.
    pub(crate) counts: [u64; 5],
}

/// A socket that the status files list.
pub(crate) trait Listed: Send + Sync {
    /// `None` for a socket that neither listens nor has a connection.
    fn row(&self) -> Option<Row>;

    /// `None` for a stream socket, and for one that has no port.
    fn datagram_row(&self) -> Option<DatagramRow> {
        None
    }
}

#[pin_data]
pub(crate) struct Namespace {
    pub(crate) stats: Stats,
    #[pin]
    pub(crate) ports: Ports,
    #[pin]
    pub(crate) rendezvous: Rendezvous,
    /// The open sockets, by the addresses of their Rust halves. It is locked before any of them.
    #[pin]
    sockets: Mutex<RBTree<usize, Arc<dyn Listed>>>,
}

static KEY: Key<Namespace> = Key::new();

impl PerNet for Namespace {
    const FILES: &'static [ProcFile<Self>] = &[
        ProcFile { name: c"sdp", show: Self::show_sockets, write: None },
        ProcFile { name: c"sdp_sockets", show: Self::show_all, write: None },
        ProcFile {
            name: c"sdpstats",
            show: |namespace, file| namespace.stats.show(file),
            write: Some(|namespace| namespace.stats.clear()),
        },
    ];

    fn key() -> &'static Key<Self> {
        &KEY
    }

    fn new() -> Result<Arc<Self>> {
        let namespace = try_pin_init!(Self {
            stats: Stats::new()?,
            ports <- Ports::new(),
            rendezvous <- Rendezvous::new(),
            sockets <- new_mutex!(RBTree::new()),
        });
        Arc::pin_init(namespace, GFP_KERNEL)
    }
}

impl Namespace {
    pub(crate) fn of(net: &Net) -> Arc<Self> {
        KEY.get(net).into()
    }

    pub(crate) fn list(&self, socket: Arc<dyn Listed>) -> Result {
        let key = Arc::as_ptr(&socket).addr();
        self.sockets.lock().try_create_and_insert(key, socket, GFP_KERNEL_ACCOUNT).map(drop)
    }

    pub(crate) fn unlist<T: Listed>(&self, socket: &T) {
        let removed = self.sockets.lock().remove(&core::ptr::from_ref(socket).addr());
        drop(removed);
    }

    /// `/proc/net/sdp_sockets`, for programs. They find a column by its name, so more can be added.
    fn show_all(&self, file: &SeqFile) {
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
        for row in self.sockets.lock().values().filter_map(|socket| socket.row()) {
            let Row { inode, uid, unread, unsent, report, .. } = row;
            let [local, peer] =
                [row.local, row.peer].map(|address| SocketAddr::new(address.ip(), address.port()));
            let state = Status::state_name(row.state).to_str().unwrap_or_default();
            let (mode, transport, reason) =
                (row.mode.name(), report.transport.name(), report.reason.name());
            file.call_printf(format_args!("stream {inode} {uid} {local} {peer} {state} {mode} {transport} {reason} {unread} {unsent}"));
            end_row(report.bytes(), Default::default());
        }
        for row in self.sockets.lock().values().filter_map(|socket| socket.datagram_row()) {
            let DatagramRow { inode, uid, local, peer, unread, unsent, .. } = row;
            let state = if row.is_connected { "ESTABLISHED" } else { "UNCONN" };
            let transport = if row.has_lease { "ud" } else { "udp" };
            file.call_printf(format_args!("dgram {inode} {uid} {local} {peer} {state} none {transport} none {unread} {unsent}"));
            end_row(Default::default(), row.counts);
        }
    }

    /// `/proc/net/sdp`, as OFED printed it.
    fn show_sockets(&self, file: &SeqFile) {
        let heading = "  sl  local_address rem_address        uid inode   rx_queue tx_queue state";
        seq_print!(file, "{:<149}\n", heading);
        for (number, row) in self
            .sockets
            .lock()
            .values()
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
