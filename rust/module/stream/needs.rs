// SPDX-License-Identifier: GPL-2.0

//! Which of TCP's options and control messages need TCP. One that is not listed here does.
//!
//! The tables give numbers, since an older kernel lacks some of the names. `lint::options` compares
//! both with the kernel's headers. For each option that needs TCP, `sdp_sock_is_protected` or
//! `sdp_sock_uses_packets` in `sys/helpers.c` must see that a socket has it already.
//!
//! No ioctl needs TCP. `SIOCINQ`, `SIOCOUTQ`, `SIOCOUTQNSD` and `SIOCATMARK` are honoured, TCP
//! records no time for `SIOCGSTAMP`, and the others are about the file or the host.

use crate::sys::abi::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP, SO_RCVLOWAT};
use crate::sys::socket::{OptionIn, Outgoing};
use Need::*;
use Rule::*;
use When::*;

const _: () = assert!(SOL_SOCKET == 1 && SO_RCVLOWAT == 18, "the numbers are asm-generic's");

/// Why an option needs TCP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// It guards TCP's packets, and so nothing that goes by RDMA.
    Protection,
    /// It acts on TCP's packets, or reports on them.
    Feature,
    /// A feature that depends on TCP's sequence numbers, and so must be set after any replay.
    Sequence,
    /// A feature that strict and native sockets accept, and do without.
    Preference,
    /// Nothing is known about it.
    Unlisted,
}

/// The values that turn an option on.
#[derive(Clone, Copy)]
enum When {
    Always,
    NonEmpty,
    NonZero,
    One,
    /// A rate of 32 or 64 bits, in which all ones mean no limit.
    Limited,
}

#[derive(Clone, Copy)]
enum Rule {
    /// It has its effect on RDMA too.
    Honoured,
    /// It has no effect on a stream that a program or an administrator relies on.
    Inert,
    Tcp(Need, When),
}

macro_rules! table {
    ($table:ident; $($level:ident { $($rule:expr => $($name:ident = $number:literal),+;)+ })+) => {
        fn $table(level: u32, name: u32) -> Rule {
            match (level, name) {
                $($($(($level, $number) => $rule,)+)+)+
                _ => Tcp(Unlisted, Always),
            }
        }
    };
}

table! {
    option;
    SOL_SOCKET {
        Honoured => SO_REUSEADDR = 2, SO_REUSEPORT = 15, SO_INCOMING_CPU = 49, SO_SNDBUF = 7,
            SO_RCVBUF = 8, SO_SNDBUFFORCE = 32, SO_RCVBUFFORCE = 33, SO_BUF_LOCK = 72,
            SO_KEEPALIVE = 9, SO_OOBINLINE = 10, SO_LINGER = 13, SO_RCVLOWAT = 18,
            SO_RCVTIMEO_OLD = 20, SO_SNDTIMEO_OLD = 21, SO_RCVTIMEO_NEW = 66, SO_SNDTIMEO_NEW = 67,
            SO_PEEK_OFF = 42, SO_ZEROCOPY = 60, SO_SELECT_ERR_QUEUE = 45, SO_DETACH_FILTER = 27,
            SO_LOCK_FILTER = 44, SO_DETACH_REUSEPORT_BPF = 68;
        // The route is checked again after each of these.
        Honoured => SO_DONTROUTE = 5, SO_BINDTODEVICE = 25, SO_BINDTOIFINDEX = 62, SO_MARK = 36;
        // Hints.
        Inert => SO_DEBUG = 1, SO_PRIORITY = 12, SO_BUSY_POLL = 46, SO_PREFER_BUSY_POLL = 69,
            SO_BUSY_POLL_BUDGET = 70, SO_CNX_ADVICE = 53, SO_RESERVE_MEM = 73, SO_TXREHASH = 74,
            SO_DEVMEM_DONTNEED = 80;
        // These are for other kinds of socket or of link.
        Inert => SO_BROADCAST = 6, SO_NO_CHECK = 11, SO_BSDCOMPAT = 14, SO_RXQ_OVFL = 40,
            SO_WIFI_STATUS = 41, SO_NOFCS = 43, SO_RCVMARK = 75, SO_RCVPRIORITY = 82;
        // TCP does not let these be set.
        Inert => SO_TYPE = 3, SO_ERROR = 4, SO_PASSCRED = 16, SO_PEERCRED = 17, SO_SNDLOWAT = 19,
            SO_SECURITY_AUTHENTICATION = 22, SO_SECURITY_ENCRYPTION_TRANSPORT = 23,
            SO_SECURITY_ENCRYPTION_NETWORK = 24, SO_PEERNAME = 28, SO_ACCEPTCONN = 30,
            SO_PEERSEC = 31, SO_PASSSEC = 34, SO_PROTOCOL = 38, SO_DOMAIN = 39,
            SO_BPF_EXTENSIONS = 48, SO_MEMINFO = 55, SO_INCOMING_NAPI_ID = 56, SO_COOKIE = 57,
            SO_PEERGROUPS = 59, SO_NETNS_COOKIE = 71, SO_PASSPIDFD = 76, SO_PEERPIDFD = 77,
            SO_DEVMEM_LINEAR = 78, SO_DEVMEM_DMABUF = 79, SO_PASSRIGHTS = 83, SO_INQ = 84,
            SO_RIGHTS_NOTRUNC = 85;
        Tcp(Protection, Always) => SO_ATTACH_FILTER = 26, SO_ATTACH_BPF = 50,
            SO_ATTACH_REUSEPORT_CBPF = 51, SO_ATTACH_REUSEPORT_EBPF = 52;
        Tcp(Feature, Limited) => SO_MAX_PACING_RATE = 47;
        Tcp(Feature, Always) => SO_TXTIME = 61;
        Tcp(Feature, NonZero) => SO_TIMESTAMPNS_OLD = 35, SO_TIMESTAMPNS_NEW = 64;
        Tcp(Preference, NonZero) => SO_TIMESTAMP_OLD = 29, SO_TIMESTAMP_NEW = 63;
        Tcp(Sequence, NonZero) => SO_TIMESTAMPING_OLD = 37, SO_TIMESTAMPING_NEW = 65;
    }
    SOL_TCP {
        Honoured => TCP_NODELAY = 1, TCP_CORK = 3, TCP_KEEPIDLE = 4, TCP_KEEPINTVL = 5,
            TCP_KEEPCNT = 6, TCP_USER_TIMEOUT = 18, TCP_NOTSENT_LOWAT = 25, TCP_INQ = 36,
            TCP_INFO = 11;
        // These act on the handshake, which is TCP's.
        Honoured => TCP_SYNCNT = 7, TCP_DEFER_ACCEPT = 9, TCP_FASTOPEN = 23,
            TCP_FASTOPEN_CONNECT = 30, TCP_FASTOPEN_KEY = 33, TCP_FASTOPEN_NO_COOKIE = 34,
            TCP_SAVE_SYN = 27, TCP_SAVED_SYN = 28;
        // `ulp/options.rs` has a case for each of these.
        Honoured => TCP_ULP = 31, TCP_ZEROCOPY_RECEIVE = 35;
        // These tune what the device does in TCP's place.
        Inert => TCP_MAXSEG = 2, TCP_LINGER2 = 8, TCP_WINDOW_CLAMP = 10, TCP_QUICKACK = 12,
            TCP_CONGESTION = 13, TCP_THIN_LINEAR_TIMEOUTS = 16, TCP_THIN_DUPACK = 17,
            TCP_RTO_MAX_MS = 44, TCP_RTO_MIN_US = 45, TCP_DELACK_MAX_US = 46;
        // These work only after `TCP_REPAIR` or with a key, and so only on TCP.
        Inert => TCP_REPAIR_QUEUE = 20, TCP_QUEUE_SEQ = 21, TCP_REPAIR_OPTIONS = 22,
            TCP_TIMESTAMP = 24, TCP_REPAIR_WINDOW = 29, TCP_AO_DEL_KEY = 39, TCP_AO_REPAIR = 42;
        // TCP does not let these be set.
        Inert => TCP_CC_INFO = 26, TCP_AO_GET_KEYS = 41, TCP_IS_MPTCP = 43;
        Tcp(Protection, Always) => TCP_MD5SIG = 14, TCP_MD5SIG_EXT = 32, TCP_AO_ADD_KEY = 38,
            TCP_AO_INFO = 40;
        Tcp(Feature, NonZero) => TCP_TX_DELAY = 37;
        Tcp(Sequence, One) => TCP_REPAIR = 19;
    }
    SOL_IP {
        Honoured => IP_TOS = 1, IP_FREEBIND = 15, IP_TRANSPARENT = 19, IP_BIND_ADDRESS_NO_PORT = 24,
            IP_LOCAL_PORT_RANGE = 51;
        // These tune what the device does in IP's place.
        Inert => IP_TTL = 2, IP_MTU_DISCOVER = 10, IP_RECVERR = 11, IP_RECVERR_RFC4884 = 26;
        // These are for datagrams and raw sockets.
        Inert => IP_HDRINCL = 3, IP_ROUTER_ALERT = 5, IP_RECVOPTS = 6, IP_RETOPTS = 7,
            IP_PKTINFO = 8, IP_RECVTTL = 12, IP_RECVTOS = 13, IP_PASSSEC = 18, IP_ORIGDSTADDR = 20,
            IP_NODEFRAG = 22, IP_CHECKSUM = 23, IP_RECVFRAGSIZE = 25, IP_UNICAST_IF = 50,
            IP_MULTICAST_IF = 32, IP_MULTICAST_TTL = 33, IP_MULTICAST_LOOP = 34,
            IP_MULTICAST_ALL = 49, IP_ADD_MEMBERSHIP = 35, IP_DROP_MEMBERSHIP = 36,
            IP_UNBLOCK_SOURCE = 37, IP_BLOCK_SOURCE = 38, IP_ADD_SOURCE_MEMBERSHIP = 39,
            IP_DROP_SOURCE_MEMBERSHIP = 40, IP_MSFILTER = 41, MCAST_JOIN_GROUP = 42,
            MCAST_BLOCK_SOURCE = 43, MCAST_UNBLOCK_SOURCE = 44, MCAST_LEAVE_GROUP = 45,
            MCAST_JOIN_SOURCE_GROUP = 46, MCAST_LEAVE_SOURCE_GROUP = 47, MCAST_MSFILTER = 48;
        // TCP does not let these be set.
        Inert => IP_PKTOPTIONS = 9, IP_MTU = 14, IP_PROTOCOL = 52;
        Tcp(Protection, NonEmpty) => IP_IPSEC_POLICY = 16, IP_XFRM_POLICY = 17;
        Tcp(Protection, NonZero) => IP_MINTTL = 21;
        Tcp(Feature, NonEmpty) => IP_OPTIONS = 4;
    }
    SOL_IPV6 {
        Honoured => IPV6_V6ONLY = 26, IPV6_TCLASS = 67, IPV6_FREEBIND = 78, IPV6_TRANSPARENT = 75,
            IPV6_ADDR_PREFERENCES = 72, IPV6_PKTINFO = 50;
        // `ulp/options.rs` refuses this one.
        Inert => IPV6_ADDRFORM = 1;
        // These tune what the device does in IP's place.
        Inert => IPV6_UNICAST_HOPS = 16, IPV6_MTU_DISCOVER = 23, IPV6_MTU = 24, IPV6_RECVERR = 25,
            IPV6_RECVERR_RFC4884 = 31, IPV6_FLOWLABEL_MGR = 32, IPV6_FLOWINFO_SEND = 33,
            IPV6_AUTOFLOWLABEL = 70, IPV6_USE_MIN_MTU = 63;
        // These are for datagrams and raw sockets.
        Inert => IPV6_2292PKTINFO = 2, IPV6_2292HOPOPTS = 3, IPV6_2292DSTOPTS = 4,
            IPV6_2292RTHDR = 5, IPV6_2292HOPLIMIT = 8, IPV6_CHECKSUM = 7, IPV6_FLOWINFO = 11,
            IPV6_HDRINCL = 36, IPV6_ROUTER_ALERT = 22, IPV6_ROUTER_ALERT_ISOLATE = 30,
            IPV6_RECVPKTINFO = 49, IPV6_RECVHOPLIMIT = 51, IPV6_RECVHOPOPTS = 53, IPV6_RECVRTHDR = 56,
            IPV6_RECVDSTOPTS = 58, IPV6_RECVPATHMTU = 60, IPV6_RECVTCLASS = 66,
            IPV6_RECVFRAGSIZE = 77, IPV6_ORIGDSTADDR = 74, IPV6_DONTFRAG = 62, IPV6_UNICAST_IF = 76,
            IPV6_MULTICAST_IF = 17, IPV6_MULTICAST_HOPS = 18, IPV6_MULTICAST_LOOP = 19,
            IPV6_MULTICAST_ALL = 29, IPV6_ADD_MEMBERSHIP = 20, IPV6_DROP_MEMBERSHIP = 21,
            IPV6_JOIN_ANYCAST = 27, IPV6_LEAVE_ANYCAST = 28;
        // TCP does not let these be set.
        Inert => IPV6_NEXTHOP = 9, IPV6_AUTHHDR = 10, IPV6_HOPLIMIT = 52, IPV6_PATHMTU = 61;
        Tcp(Protection, NonEmpty) => IPV6_IPSEC_POLICY = 34, IPV6_XFRM_POLICY = 35;
        Tcp(Protection, NonZero) => IPV6_MINHOPCOUNT = 73;
        Tcp(Feature, NonEmpty) => IPV6_2292PKTOPTIONS = 6, IPV6_HOPOPTS = 54,
            IPV6_RTHDRDSTOPTS = 55, IPV6_RTHDR = 57, IPV6_DSTOPTS = 59;
    }
}

table! {
    control_message;
    SOL_SOCKET {
        // TCP checks these, and then ignores them.
        Inert => SO_MARK = 36, SO_PRIORITY = 12, SCM_TXTIME = 61;
        Inert => SCM_RIGHTS = 1, SCM_CREDENTIALS = 2;
        // TCP does not let these be sent.
        Inert => SCM_TS_OPT_ID = 81, SCM_TIMESTAMPING_OPT_STATS = 54, SCM_TIMESTAMPING_PKTINFO = 58;
        Tcp(Feature, NonZero) => SO_TIMESTAMPING_OLD = 37, SO_TIMESTAMPING_NEW = 65,
            SCM_DEVMEM_DMABUF = 79;
    }
}

impl When {
    /// A value that cannot be read turns nothing on, since TCP refuses it.
    fn holds(self, value: &OptionIn) -> bool {
        match (self, value.len()) {
            (Always, _) => true,
            (NonEmpty, len) => len > 0,
            // Level IP takes a single byte too.
            (NonZero, ..4) => value.read().is_ok_and(|[byte]| byte != 0),
            (NonZero, _) => value.int().is_ok_and(|value| value != 0),
            (One, _) => value.int() == Ok(1),
            (Limited, ..8) => value.int().is_ok_and(|rate| rate != -1),
            (Limited, _) => value.read().is_ok_and(|rate| rate != [u8::MAX; 8]),
        }
    }
}

impl Need {
    /// What setting an option to this value would need TCP for.
    pub(crate) fn of_option(level: u32, name: u32, value: &OptionIn) -> Option<Self> {
        match option(level, name) {
            Tcp(need, when) => when.holds(value).then_some(need),
            Honoured | Inert => None,
        }
    }

    /// Whether a socket that cannot use TCP refuses the option.
    pub(crate) fn is_binding(self) -> bool {
        self != Preference
    }
}

/// Whether an option is in the table.
pub(crate) fn is_listed(level: u32, name: u32) -> bool {
    !matches!(option(level, name), Tcp(Unlisted, _))
}

/// Whether setting an option to this value asks nothing of a socket.
pub(crate) fn is_idle_setting(level: u32, name: u32, value: &OptionIn) -> bool {
    match option(level, name) {
        Inert => true,
        Honoured => value.int() == Ok(0),
        Tcp(_, when) => !when.holds(value),
    }
}

/// Whether a control message of a send needs TCP. TCP ignores those of other levels.
#[cold]
pub(crate) fn control_needs_tcp(message: &Outgoing) -> bool {
    message.control_messages().any(|(level, kind, data)| match control_message(level, kind) {
        Tcp(_, NonZero) => data.iter().any(|&byte| byte != 0),
        Tcp(..) => level == SOL_SOCKET,
        Honoured | Inert => false,
    })
}
