//! Changes to the guest's network, each undone when it is dropped.

use std::net::{Ipv4Addr, SocketAddr};

use crate::fixture::{output, Side};

pub fn run(side: Side, line: &str) {
    let mut words = line.split_whitespace();
    output(side.command(words.next().expect("a program")).args(words));
}

/// Runs a command when it is dropped.
pub struct Undo(Side, String);

impl Undo {
    pub fn by(side: Side, line: impl Into<String>) -> Self {
        Self(side, line.into())
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        // After a failure the harness rebuilds the network.
        if !std::thread::panicking() {
            run(self.0, &self.1);
        }
    }
}

/// A further address of B's. A remembers peers by address, so a test that makes one fail uses this.
pub fn spare_address(host: u8) -> (SocketAddr, Undo) {
    let (ip, link) = (Ipv4Addr::new(192, 0, 2, host), Side::B.link());
    run(Side::B, &format!("ip address add {ip}/24 dev {link}"));
    ((ip, 0).into(), Undo::by(Side::B, format!("ip address flush dev {link} to {ip}/32")))
}

/// Drops the RoCE packets above a length that arrive at a side. TCP is unaffected.
pub fn drop_roce(side: Side, above: usize) -> Undo {
    filter(side, "input", &format!("udp dport 4791 meta length > {above} drop"))
}

/// Gives a side a firewall of some rules, at one hook.
pub fn filter(side: Side, hook: &str, rules: &str) -> Undo {
    let chain = format!("chain {hook} {{ type filter hook {hook} priority 0 ; {rules} ; }}");
    run(side, &format!("nft table inet {hook}s {{ {chain} ; }}"));
    Undo::by(side, format!("nft delete table inet {hook}s"))
}
