//! Every kind of tunnel that Debian's kernel has, and other ways to divert a flow.

use std::any::Any;

use super::capture::Outer::{self, Ethernet, Ip, IpInIp, Udp};
use super::case::{Case, Chooser, BOTH};
use super::hosts::{Base, Hosts};
use super::way::Way;
use super::Reach::{self, BothKernels, Everywhere, Soak};
use super::{daemons, netlink};
use Wrapping::{Clear, OffTheLink, Sealed};

const ROUTING_HEADER: Outer = Ip(43);
const GRE: Outer = Ip(47);
const ESP: Outer = Ip(50);
const AH: Outer = Ip(51);
const L2TP: Outer = Ip(115);

/// What a payload looks like on the link once it is in the tunnel.
#[derive(Clone, Copy)]
pub enum Wrapping {
    Clear(Outer),
    Sealed(Outer),
    /// It leaves by other means.
    OffTheLink,
}

#[derive(Clone, Copy)]
pub struct Tunnel {
    pub name: &'static str,
    pub reach: Reach,
    pub base: Base,
    /// Makes the tunnel. Its interface, if it has one, is called `tunnel`.
    pub script: &'static str,
    /// Does what a script cannot, and returns what must last as long as the tunnel.
    pub start: fn(&Hosts) -> Box<dyn Any>,
    pub way: Way,
    pub wrapping: Wrapping,
    pub carries_ipv6: bool,
    /// Whether it can carry a case, apart from that.
    pub carries: fn(&Case) -> bool,
    /// Whether its packets come out of an interface of its own.
    pub has_interface: bool,
}

impl Tunnel {
    const fn new(name: &'static str, wrapping: Wrapping, script: &'static str) -> Self {
        Self {
            name,
            reach: Reach::Stock,
            base: Base::LINK,
            script,
            start: |_| Box::new(()),
            way: Way::Interface,
            wrapping,
            carries_ipv6: true,
            carries: |_| true,
            has_interface: true,
        }
    }

    const fn reach(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    const fn on(self, base: Base) -> Self {
        Self { base, ..self }
    }

    const fn start(self, start: fn(&Hosts) -> Box<dyn Any>) -> Self {
        Self { start, ..self }
    }

    const fn by(self, way: Way) -> Self {
        Self { way, ..self }
    }

    const fn without_interface(self, way: Way) -> Self {
        Self { way, has_interface: false, ..self }
    }

    const fn only(self, carries: fn(&Case) -> bool) -> Self {
        Self { carries, ..self }
    }

    const fn ipv4_only(self) -> Self {
        Self { carries_ipv6: false, ..self }
    }
}

/// Script lines for the two IPsec states between a pair of addresses.
macro_rules! states {
    ($here:literal, $there:literal, $spi:literal, $($rest:expr),+) => {
        concat!(
            "\nip xfrm state add src ", $here, " dst ", $there, " spi ", $spi, "0$ME ", $($rest, " ",)+
            "\nip xfrm state add src ", $there, " dst ", $here, " spi ", $spi, "0$PEER ", $($rest, " ",)+
            "\n"
        )
    };
}

/// The same in transport mode, for each pair of addresses that a policy's cases use.
macro_rules! transport_states {
    ($rest:expr) => {
        concat!(
            states!("$NET4$ME", "$NET4$PEER", "11", $rest),
            states!("$NET41$ME", "$NET41$PEER", "12", $rest),
            states!("$NET6$ME", "$NET6$PEER", "13", $rest),
            states!("$NET61$ME", "$NET61$PEER", "14", $rest),
            "ip xfrm state add src $NET4$ME dst $NET41$PEER spi 150$ME ",
            $rest,
            "\nip xfrm state add src $NET4$PEER dst $NET41$ME spi 150$PEER ",
            $rest,
            "\nip xfrm state add src $NET6$ME dst $NET61$PEER spi 160$ME ",
            $rest,
            "\nip xfrm state add src $NET6$PEER dst $NET61$ME spi 160$PEER ",
            $rest,
        )
    };
}

macro_rules! esp {
    () => {
        "proto esp aead rfc4106(gcm(aes)) 0123456789abcdefghij 128"
    };
}

/// States in tunnel mode, and policies for all that is marked or comes through an interface so.
macro_rules! secured_interface {
    ($here:literal, $there:literal, $state:literal, $policy:literal) => {
        concat!(
            states!($here, $there, "10", esp!(), "mode tunnel flag af-unspec", $state),
            secured_interface!(@ "0.0.0.0/0", "out", $here, $there, $policy),
            secured_interface!(@ "0.0.0.0/0", "in", $there, $here, $policy),
            secured_interface!(@ "::/0", "out", $here, $there, $policy),
            secured_interface!(@ "::/0", "in", $there, $here, $policy),
        )
    };
    (@ $all:literal, $direction:literal, $from:literal, $to:literal, $policy:literal) => {
        concat!(
            "ip xfrm policy add src ", $all, " dst ", $all, " dir ", $direction, " ", $policy,
            " tmpl src ", $from, " dst ", $to, " proto esp mode tunnel\n"
        )
    };
}

/// The last two policies let in what seems not to have come through the interface.
macro_rules! xfrm_interface {
    () => {
        concat!(
            secured_interface!("$HERE4", "$THERE4", "if_id 7", "if_id 7"),
            "ip xfrm policy add dst $NET40/24 dir in tmpl src $THERE4 dst $HERE4 \
                proto esp mode tunnel level use
            ip xfrm policy add dst $NET6/64 dir in tmpl src $THERE4 dst $HERE4 \
                proto esp mode tunnel level use"
        )
    };
}

const ESP_TUNNEL: Way = Way::Policy("src $HERE4 dst $THERE4 proto esp mode tunnel");
const GRE_SCRIPT: &str = "ip link add tunnel type gre local $HERE4 remote $THERE4";
const GRETAP_SCRIPT: &str = "ip link add tunnel type gretap local $HERE4 remote $THERE4";

pub const IPIP: Tunnel =
    Tunnel::new("ipip", Clear(IpInIp), "ip link add tunnel type ipip local $HERE4 remote $THERE4")
        .ipv4_only()
        .reach(Everywhere);

pub const ESP_POLICY: Tunnel = Tunnel::new(
    "esp_tunnel",
    Sealed(ESP),
    states!("$HERE4", "$THERE4", "10", esp!(), "mode tunnel flag af-unspec"),
)
.without_interface(ESP_TUNNEL)
.reach(BothKernels);

/// A VRF that has RDMA's addresses a second time, on a tunnel. The link's IPv4 address is added again,
/// since the RDMA core takes the newest of equal addresses whatever its VRF.
pub const OVERLAPPING_VRF: Tunnel = Tunnel::new(
    "overlapping_vrf",
    Clear(GRE),
    "ip link add tunnel up type vrf table 7
    ip link add inner up master tunnel type gre local $HERE4 remote $THERE4
    ip address add $NET4$ME/24 dev inner
    ip address add $NET6$ME/64 dev inner nodad
    ip address delete $NET4$ME/24 dev $LINK
    ip address add $NET4$ME/24 dev $LINK",
)
.without_interface(Way::Binding);

pub static TUNNELS: &[Tunnel] = &[
    // IP in IP.
    IPIP,
    Tunnel::new(
        "sit",
        Clear(IpInIp),
        "ip link add tunnel type sit local $HERE4 remote $THERE4 mode any",
    ),
    Tunnel::new(
        "ip6tnl",
        Clear(IpInIp),
        "ip link add tunnel type ip6tnl local $HERE6 remote $THERE6 mode any encaplimit none",
    )
    .reach(BothKernels),
    // GRE.
    Tunnel::new("gre", Clear(GRE), GRE_SCRIPT),
    Tunnel::new("gretap", Clear(GRE), GRETAP_SCRIPT),
    Tunnel::new(
        "erspan",
        Clear(GRE),
        "ip link add tunnel type erspan local $HERE4 remote $THERE4 seq key 7 erspan_ver 1 erspan 7",
    ),
    Tunnel::new(
        "ip6gre",
        Clear(GRE),
        "ip link add tunnel type ip6gre local $HERE6 remote $THERE6 encaplimit none",
    ),
    Tunnel::new(
        "ip6gretap",
        Clear(GRE),
        "ip link add tunnel type ip6gretap local $HERE6 remote $THERE6 encaplimit none",
    ),
    Tunnel::new(
        "ip6erspan",
        Clear(GRE),
        "ip link add tunnel type ip6erspan local $HERE6 remote $THERE6 encaplimit none \
            seq key 7 erspan_ver 1 erspan 7",
    ),
    // In UDP.
    Tunnel::new(
        "vxlan",
        Clear(Udp(4789)),
        "ip link add tunnel type vxlan id 7 local $HERE4 remote $THERE4 dstport 4789 dev $LINK",
    ),
    Tunnel::new("geneve", Clear(Udp(6081)), "ip link add tunnel type geneve id 7 remote $THERE6"),
    Tunnel::new(
        "fou",
        Clear(Udp(5555)),
        "modprobe fou
        ip link add tunnel type gre local $HERE4 remote $THERE4 encap fou encap-dport 5555
        ip fou add port 5555 ipproto 47",
    ),
    Tunnel::new(
        "gue",
        Clear(Udp(5555)),
        "modprobe fou
        ip link add tunnel type gre local $HERE4 remote $THERE4 encap gue encap-dport 5555
        ip fou add port 5555 gue",
    ),
    Tunnel::new("gtp", Clear(Udp(2152)), "ip link add tunnel type gtp role ggsn").start(netlink::gtp)
        // A context joins one IPv4 address of each host, and these cases would mix two contexts.
        .only(|case| case.ipv6 || case.chooser != Chooser::Destination || case.ends == BOTH),
    Tunnel::new(
        "l2tp",
        Clear(Udp(1701)),
        "ip l2tp add tunnel tunnel_id 7 peer_tunnel_id 7 local $HERE4 remote $THERE4 \
            udp_sport 1701 udp_dport 1701
        ip l2tp add session name tunnel tunnel_id 7 session_id 7 peer_session_id 7",
    ),
    Tunnel::new(
        "l2tp_ip",
        Clear(L2TP),
        "ip l2tp add tunnel tunnel_id 7 peer_tunnel_id 7 local $HERE4 remote $THERE4 encap ip
        ip l2tp add session name tunnel tunnel_id 7 session_id 7 peer_session_id 7",
    )
    .reach(Soak),
    // Encrypted interfaces.
    Tunnel::new("wireguard", Sealed(Udp(51820)), "ip link add tunnel type wireguard")
        .start(daemons::wireguard),
    Tunnel::new("ovpn", Sealed(Udp(netlink::OVPN_PORT)), "modprobe ovpn\nip link add tunnel type ovpn")
        .start(netlink::ovpn),
    Tunnel::new(
        "macsec",
        Sealed(Ethernet(0x88e5)),
        "ip link add tunnel link $LINK type macsec sci $ME encrypt on
        ip macsec add tunnel tx sa 0 pn 1 on key 01 0123456789abcdef0123456789abcdef
        ip macsec add tunnel rx sci $PEER
        ip macsec add tunnel rx sci $PEER sa 0 pn 1 on key 01 0123456789abcdef0123456789abcdef",
    ),
    Tunnel::new(
        "vti",
        Sealed(ESP),
        concat!(
            "ip link add tunnel type vti local $HERE4 remote $THERE4 key 7",
            secured_interface!("$HERE4", "$THERE4", "", "mark 7")
        ),
    ),
    Tunnel::new(
        "vti6",
        Sealed(ESP),
        concat!(
            "ip link add tunnel type vti6 local $HERE6 remote $THERE6 key 7",
            secured_interface!("$HERE6", "$THERE6", "", "mark 7")
        ),
    ),
    Tunnel::new(
        "xfrm",
        Sealed(ESP),
        concat!(
            "ip link add tunnel type xfrm dev $LINK if_id 7",
            xfrm_interface!()
        ),
    ),
    // IPsec policies.
    ESP_POLICY,
    Tunnel::new("esp_transport", Sealed(ESP), transport_states!(esp!()))
        .without_interface(Way::Policy("proto esp"))
        .reach(BothKernels),
    Tunnel::new("ah", Clear(AH), transport_states!("proto ah auth hmac(sha256) 0123456789abcdef"))
        .without_interface(Way::Policy("proto ah"))
        .reach(Soak),
    // Routes that encapsulate.
    Tunnel::new(
        "mpls",
        Clear(Ethernet(0x8847)),
        "modprobe --all mpls_router mpls_iptunnel
        sysctl net.mpls.platform_labels=200
        sysctl net.mpls.conf.$LINK.input=1
        ip -M route add 100 dev lo",
    )
    .without_interface(Way::Route(["encap mpls 100 via $THERE4", "encap mpls 100 via $THERE6"])),
    Tunnel::new(
        "seg6",
        Clear(ROUTING_HEADER),
        "sysctl net.ipv6.conf.all.seg6_enabled=1
        sysctl net.ipv6.conf.$LINK.seg6_enabled=1",
    )
    .without_interface(Way::Route(["encap seg6 mode encap segs $THERE6 dev $LINK"; 2])),
    Tunnel::new("encap_ip", Clear(GRE), "ip link add tunnel type gre external")
        .by(Way::Route(["encap ip id 7 src $HERE4 dst $THERE4 dev tunnel"; 2])),
    Tunnel::new("encap_ip6", Clear(Udp(4790)), "ip link add tunnel type vxlan gpe external udp6zerocsumrx")
        .by(Way::Route(["encap ip6 id 7 src $HERE6 dst $THERE6 dev tunnel"; 2]))
        .reach(Soak),
    Tunnel::new(
        "encap_xfrm",
        Sealed(ESP),
        concat!(
            "ip link add tunnel type xfrm external",
            xfrm_interface!()
        ),
    )
    .by(Way::Route(["dev tunnel encap xfrm if_id 7"; 2]))
    .reach(Soak),
    // Through a program, or a mesh.
    Tunnel::new("tun", OffTheLink, "modprobe tun").start(daemons::tun),
    Tunnel::new("tap", OffTheLink, "modprobe tun").start(daemons::tap).reach(Soak),
    Tunnel::new("ppp", OffTheLink, "modprobe ppp_async").start(daemons::ppp),
    Tunnel::new(
        "batman",
        Clear(Ethernet(0x4305)),
        "ip link add tunnel type batadv
        ip link add mesh link $LINK up master tunnel type vlan id 7
        batctl meshif tunnel orig_interval 100
        batctl meshif tunnel bridge_loop_avoidance 0",
    ),
    // Diversions that no route to the peer shows.
    Tunnel::new("mirred", Clear(GRE), GRE_SCRIPT).by(Way::Redirect),
    Tunnel::new("mirred_under_bond", Clear(GRE), GRE_SCRIPT).by(Way::Redirect).on(Base::BOND),
    Tunnel::new("nft_fwd", Clear(GRE), GRETAP_SCRIPT).by(Way::Forward).reach(Soak),
    Tunnel::new("gre_over_vlan", Clear(GRE), GRE_SCRIPT).on(Base::VLAN).reach(Soak),
    // A route leaks into a VRF, whose own route leads to a tunnel.
    Tunnel::new(
        "vrf",
        Clear(GRE),
        "ip link add red up type vrf table 7
        ip link add inner up master red type gre local $HERE4 remote $THERE4 okey 7 ikey 8
        ip link add tunnel type gre local $HERE4 remote $THERE4 okey 8 ikey 7
        ip route add $NET40/24 dev inner table 7
        ip route add $NET6/64 dev inner table 7",
    )
    .by(Way::Route(["dev red"; 2])),
    // The peer stands in for the gateway, with a second Ethernet address.
    Tunnel::new(
        "gateway",
        Clear(Outer::Gateway),
        "ip neighbour add $NET499 lladdr 02:00:00:00:00:0$PEER dev $LINK
        ip neighbour add $NET699 lladdr 02:00:00:00:00:0$PEER dev $LINK
        tc qdisc add dev $LINK clsact
        tc filter add dev $LINK ingress flower dst_mac 02:00:00:00:00:0$ME action skbedit ptype host",
    )
    .without_interface(Way::Gateway(["via $NET499", "via $NET699"])),
];
