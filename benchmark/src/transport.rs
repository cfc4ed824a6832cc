//! What carries the bytes.

use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Native,
    /// TCP with both ends under `sdp run --mode strict`.
    Upgraded,
    /// The same in auto mode, once it is on RDMA. It keeps what it sends, so as to survive a failure.
    Resumable,
    /// TCP with both ends under `sdp run`.
    Auto,
    /// The same at one end, and a plain program at the other.
    AutoClient,
    AutoServer,
    Verbs,
    Rsockets,
    /// rsockets with `polling_time` 0. On one CPU its spinning can only waste instructions.
    RsocketsNoSpin,
    Smc,
    Tcp,
    Udp,
}

impl Transport {
    pub const ALL: [Self; 12] = [
        Self::Native,
        Self::Upgraded,
        Self::Resumable,
        Self::Auto,
        Self::AutoClient,
        Self::AutoServer,
        Self::Verbs,
        Self::Rsockets,
        Self::RsocketsNoSpin,
        Self::Smc,
        Self::Tcp,
        Self::Udp,
    ];

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Native => ("native", "Native"),
            Self::Upgraded => ("upgraded", "Upgraded"),
            Self::Resumable => ("resumable", "Auto, on RDMA"),
            Self::Auto => ("auto", "Auto"),
            Self::AutoClient => ("auto-client", "Auto, client only"),
            Self::AutoServer => ("auto-server", "Auto, server only"),
            Self::Verbs => ("verbs", "Raw verbs"),
            Self::Rsockets => ("rsockets", "rsockets"),
            Self::RsocketsNoSpin => ("rsockets-no-spin", "rsockets, no spin"),
            Self::Smc => ("smc", "SMC-R"),
            Self::Tcp => ("tcp", "TCP"),
            Self::Udp => ("udp", "UDP"),
        }
    }

    /// Its name on the command line and in JSON.
    pub fn key(self) -> &'static str {
        self.names().0
    }

    pub fn title(self) -> &'static str {
        self.names().1
    }

    pub fn named(key: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|transport| transport.key() == key);
        found.with_context(|| format!("no transport is called '{key}'"))
    }

    pub fn is_sdp(self) -> bool {
        matches!(self, Self::Native | Self::Upgraded | Self::Resumable)
    }

    pub fn is_rsockets(self) -> bool {
        matches!(self, Self::Rsockets | Self::RsocketsNoSpin)
    }
}
