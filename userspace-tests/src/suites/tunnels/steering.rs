//! The rules, policies and filters that send a [`Chooser`]'s packets into a tunnel.

use std::any::Any;
use std::net::{SocketAddr, UdpSocket};

use socket2::SockRef;

use super::case::{Case, Chooser, Kind, EXEMPT_MARK, MARK, NFT_USER, RULE_USER};
use super::catalogue::Tunnel;
use super::hosts::Hosts;
use super::way::Way;
use crate::fixture::{eventually, provider, Provider};

/// The subnets of RDMA's addresses, by family.
const SUBNETS: [&str; 2] = ["$NET40/24", "$NET6/64"];
const PREFIXES: [&str; 2] = ["$NET4", "$NET6"];
const IP: [&str; 2] = ["ip", "ip -6"];

const INTERFACE: &str = "
    ip link set tunnel up
    ip address replace 198.19.1.$ME/24 dev tunnel
    ip address add 2001:db8:19:1::$ME/64 dev tunnel nodad
    ip address add fe80::1:$ME/64 dev tunnel nodad
";

/// Packets from odd ports come out of the tunnel as if they had arrived by RDMA's interface.
const DISGUISE: &str = "
    tc qdisc add dev tunnel clsact
    tc filter add dev tunnel ingress protocol ip u32 match ip dst $NET40/24 match ip sport 1 1 \
        action mirred ingress redirect dev $CARRIER
    tc filter add dev tunnel ingress protocol ipv6 u32 match ip6 dst $NET6/64 match ip6 sport 1 1 \
        action mirred ingress redirect dev $CARRIER
";

/// Two hosts, with a working tunnel between them and every chooser in force.
pub struct Site {
    pub hosts: Hosts,
    _daemons: Box<dyn Any>,
}

impl Site {
    /// A policy names single ports and addresses, so it must know the cases.
    pub fn new(tunnel: &Tunnel, cases: &[Case]) -> Self {
        let hosts = Hosts::new(tunnel.base, tunnel.script);
        let daemons = (tunnel.start)(&hosts);
        let families: &[usize] = match tunnel.way {
            Way::Binding => &[],
            _ if tunnel.carries_ipv6 => &[0, 1],
            _ => &[0],
        };
        let mut script = Vec::new();
        if tunnel.has_interface {
            script.push(INTERFACE.into());
        }
        for &family in families {
            script.push(match (tunnel.way, tunnel.way.routes()) {
                (_, Some(routes)) => rules(family, routes[family]),
                (Way::Policy(template), _) => policies(family, template, cases),
                (Way::Redirect, _) => redirections(family),
                _ => forwardings(family),
            });
        }
        if tunnel.has_interface && cases.iter().any(|case| case.is_disguised) {
            script.push(DISGUISE.into());
        }
        script.push(marks());
        hosts.finish(&script.join("\n"));
        families.iter().for_each(|&family| await_passage(&hosts, PREFIXES[family]));
        Self { hosts, _daemons: daemons }
    }
}

impl Drop for Site {
    /// With soft-iWARP the client's host is the initial namespace, which outlasts the test.
    fn drop(&mut self) {
        if provider() == Provider::Siw {
            let rules = "ip rule flush priority 1999\nip rule flush priority 2000";
            let script = format!("{rules}\nip link delete tunnel\nnft delete table inet choose");
            self.hosts.host(0).run(|| self.hosts.run_here(0, &script));
        }
    }
}

fn range(chooser: Chooser) -> String {
    format!("{}-{}", chooser.ports().start(), chooser.ports().end())
}

pub fn marks() -> String {
    let ports = range(Chooser::NftMark);
    let chain = "nft add chain inet choose output { type route hook output priority mangle; }";
    let mut lines = vec!["nft add table inet choose".into(), chain.to_owned()];
    for (family, subnet) in ["ip", "ip6"].into_iter().zip(SUBNETS) {
        let rule = format!("nft add rule inet choose output {family} daddr {subnet}");
        lines.push(format!("{rule} meta l4proto {{ tcp, udp }} th sport {ports} mark set {MARK}"));
        lines.push(format!("{rule} meta skuid {NFT_USER} mark set {MARK}"));
    }
    lines.join("\n")
}

/// RDMA's own lookups name their interface. The first rule keeps them out of the tunnel, which is
/// the dangerous case: soft-RoCE would otherwise follow some of these routes, as no card can.
pub fn rules(family: usize, route: &str) -> String {
    let (ip, subnet, prefix) = (IP[family], SUBNETS[family], PREFIXES[family]);
    let (sources, destinations) = (range(Chooser::SourcePort), range(Chooser::DestinationPort));
    format!(
        "{ip} route add {subnet} table 100 {route}
        {ip} route add {prefix}2$PEER table 101 {route}
        {ip} route add {prefix}1$PEER {route}
        {ip} route add {subnet} table 102 dev $CARRIER
        {ip} rule add priority 1999 oif $CARRIER lookup 102
        {ip} rule add priority 2000 fwmark {MARK} lookup 100
        {ip} rule add priority 2000 sport {sources} lookup 100
        {ip} rule add priority 2000 dport {destinations} lookup 100
        {ip} rule add priority 2000 uidrange {RULE_USER}-{RULE_USER} lookup 100
        {ip} rule add priority 2000 oif tunnel lookup 100
        {ip} rule add priority 2000 not fwmark {EXEMPT_MARK} lookup 101"
    )
}

/// Inbound, IPsec is optional, so that only the sender's own policy can keep it off RDMA.
fn policies(family: usize, template: &str, cases: &[Case]) -> String {
    let (subnet, prefix) = (SUBNETS[family], PREFIXES[family]);
    let add = format!("ip xfrm policy add src {subnet} dst");
    let inbound = template.replace("src $HERE4 dst $THERE4", "src $THERE4 dst $HERE4");
    let mut lines = vec![
        format!("{add} {subnet} dir in tmpl {inbound} level use"),
        format!("{add} {subnet} dir out mark {MARK} tmpl {template}"),
        format!("{add} {prefix}1$PEER dir out tmpl {template}"),
    ];
    for case in cases.iter().filter(|case| usize::from(case.ipv6) == family) {
        let selector = match case.chooser {
            Chooser::SourcePort => "sport",
            Chooser::DestinationPort => "dport",
            _ => continue,
        };
        let protocol = if case.kind == Kind::Datagram { "udp" } else { "tcp" };
        let port = case.port(0).max(case.port(1));
        lines.push(format!(
            "{add} {subnet} proto {protocol} {selector} {port} dir out tmpl {template}"
        ));
    }
    lines.join("\n")
}

/// The outer packet inherits the mark, which is cleared lest it be redirected again.
fn redirections(family: usize) -> String {
    let (subnet, prefix) = (SUBNETS[family], PREFIXES[family]);
    let add = format!("tc filter add dev $LINK egress protocol {}", ["ip", "ipv6"][family]);
    let action = "action skbedit mark 0 pipe action mirred egress redirect dev tunnel";
    let mut lines = vec![
        "tc qdisc replace dev $LINK clsact".into(),
        format!("{add} handle {MARK} fw {action}"),
    ];
    for protocol in ["tcp", "udp"] {
        let flower = format!("{add} flower ip_proto {protocol} dst_ip");
        let (sources, destinations) = (range(Chooser::SourcePort), range(Chooser::DestinationPort));
        lines.push(format!("{flower} {subnet} src_port {sources} {action}"));
        lines.push(format!("{flower} {subnet} dst_port {destinations} {action}"));
        lines.push(format!("{flower} {prefix}1$PEER dst_port 10000-19999 {action}"));
    }
    lines.join("\n")
}

fn forwardings(family: usize) -> String {
    let (ip, subnet, prefix) = (["ip", "ip6"][family], SUBNETS[family], PREFIXES[family]);
    let (sources, destinations) = (range(Chooser::SourcePort), range(Chooser::DestinationPort));
    let add = format!("nft add rule netdev divert egress meta l4proto {{ tcp, udp }} {ip} daddr");
    let gateway = ["198.19.1.$PEER", "2001:db8:19:1::$PEER"][family];
    let action = format!("fwd {ip} to {gateway} device tunnel");
    format!(
        "nft add table netdev divert
        nft add chain netdev divert egress {{ type filter hook egress device $LINK priority 0; }}
        {add} {subnet} mark {MARK} {action}
        {add} {subnet} th sport {sources} {action}
        {add} {subnet} th dport {destinations} {action}
        {add} {prefix}1$PEER th dport 10000-19999 {action}"
    )
}

/// Waits until marked UDP gets through both ways. Some tunnels must first find their peer.
fn await_passage(hosts: &Hosts, prefix: &str) {
    let sockets = [0, 1].map(|end| {
        // The port is even, and in no chooser's band.
        let address = SocketAddr::new(hosts.address(end, &format!("{prefix}$ME")), 9000);
        let socket = hosts.host(end).run(|| UdpSocket::bind(address)).unwrap();
        SockRef::from(&socket).set_mark(MARK).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    });
    for (from, to) in [(&sockets[0], &sockets[1]), (&sockets[1], &sockets[0])] {
        eventually(&format!("the tunnel to carry a packet from {:?}", from.local_addr()), || {
            // It may have no carrier yet.
            let _ = from.send_to(b"x", to.local_addr().unwrap());
            to.recv(&mut [0]).is_ok()
        });
    }
}
