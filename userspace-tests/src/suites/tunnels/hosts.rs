//! Two hosts of a test's own, and the scripts that configure both alike.
//!
//! A script has a command on each line. Starting a program is slow in a guest, so neighbouring lines
//! for `ip`, `tc` or `nft` go to one process. These words stand for what differs between the hosts:
//!
//! | Word | Meaning |
//! |---|---|
//! | `$ME`, `$PEER` | 1 on the client's host and 2 on the server's, and the reverse |
//! | `$LINK` | the veth that joins the hosts, where the capture is taken |
//! | `$DEVICE` | the RDMA device |
//! | `$CARRIER` | the interface with RDMA's addresses: that link, or one on top of it |
//! | `$NET4`, `$NET6` | the prefixes of those addresses, to which a host number is appended |
//! | `$HERE4`, `$THERE4`, `$HERE6`, `$THERE6` | further addresses there, for a tunnel's outer header |

use std::net::IpAddr;
use std::process::{self, Command};
use std::{fs, thread};

use crate::fixture::module::kernel_setting;
use crate::fixture::{output, provider, Parameter};
use crate::testbed::fabric::{Fabric, Host};
use crate::testbed::set;

const NET4: &str = "198.19.0.";
const NET6: &str = "2001:db8:19::";

/// Each host has three of RDMA's addresses in a family, so that routes can tell flows apart.
const ADDRESSES: &str = "
    ip address add $NET4$ME/24 dev $CARRIER
    ip address add $NET41$ME/24 dev $CARRIER
    ip address add $NET42$ME/24 dev $CARRIER
    ip address add $HERE4/24 dev $CARRIER
    ip address add $NET6$ME/64 dev $CARRIER nodad
    ip address add $NET61$ME/64 dev $CARRIER nodad
    ip address add $NET62$ME/64 dev $CARRIER nodad
    ip address add $HERE6/64 dev $CARRIER nodad
    ip address add fe80::$ME/64 dev $CARRIER nodad
";

/// What is between the link and RDMA's addresses.
#[derive(Clone, Copy)]
pub struct Base {
    /// It makes an interface called `upper`, unless it is empty.
    script: &'static str,
    /// Whether the RDMA device is on that interface, and not on the link.
    has_device: bool,
}

impl Base {
    pub const LINK: Self = Self { script: "", has_device: false };
    pub const VLAN: Self =
        Self { script: "ip link add upper link $LINK up type vlan id 42", has_device: false };
    pub const BOND: Self = Self::with_device(
        "ip link add upper up type bond mode active-backup
        ip link set $LINK down
        ip link set $LINK master upper",
    );

    /// Soft-RoCE receives through no interface above its own but a VLAN.
    pub const fn with_device(script: &'static str) -> Self {
        Self { script, has_device: true }
    }
}

/// The client's host is number 0 in arrays, and the server's number 1.
pub struct Hosts {
    fabric: Fabric,
    base: Base,
    _no_fallback_tunnels: Parameter,
}

impl Hosts {
    /// Hosts that have run a script. They have no RDMA devices yet.
    pub fn new(base: Base, script: &str) -> Self {
        // Each tunnel driver would otherwise add an interface to every namespace of the guest.
        let setting = kernel_setting("/proc/sys/net/core/fb_tunnels_only_for_init_net", 2);
        let hosts = Self { fabric: Fabric::without_devices(), base, _no_fallback_tunnels: setting };
        hosts.run(&[base.script, ADDRESSES, script].join("\n"));
        hosts
    }

    /// Runs a script and adds the devices, which then know every address from the start.
    pub fn finish(&self, script: &str) {
        let interface = if self.base.has_device { "$CARRIER" } else { "$LINK" };
        let kind = provider().name();
        self.run(&format!("{script}\nrdma link add $DEVICE type {kind} netdev {interface}"));
    }

    pub fn host(&self, end: usize) -> &Host {
        self.fabric.hosts()[end]
    }

    /// Does something in both hosts' namespaces at once.
    pub fn each<T: Send>(&self, action: impl Fn(usize) -> T + Sync) -> [T; 2] {
        thread::scope(|scope| {
            let action = &action;
            let threads = [0, 1].map(|end| scope.spawn(move || self.host(end).run(|| action(end))));
            threads.map(|thread| thread.join().expect("a host's part"))
        })
    }

    /// Replaces a script's words with their meanings on one host.
    pub fn expand(&self, end: usize, text: &str) -> String {
        let host = self.host(end);
        let words = [
            ("$CARRIER", if self.base.script.is_empty() { "$LINK" } else { "upper" }),
            ("$LINK", &host.link),
            ("$DEVICE", &host.device),
            ("$NET4", NET4),
            ("$NET6", NET6),
            ("$HERE4", "198.19.2.$ME"),
            ("$THERE4", "198.19.2.$PEER"),
            ("$HERE6", "2001:db8:19:2::$ME"),
            ("$THERE6", "2001:db8:19:2::$PEER"),
            ("$ME", ["1", "2"][end]),
            ("$PEER", ["2", "1"][end]),
        ];
        words.iter().fold(text.into(), |text, (word, meaning)| text.replace(word, meaning))
    }

    /// An address in a script's words.
    pub fn address(&self, end: usize, text: &str) -> IpAddr {
        self.expand(end, text).parse().expect(text)
    }

    pub fn run(&self, script: &str) {
        self.each(|end| self.run_here(end, script));
    }

    /// Runs a script on one host, which the calling thread is in.
    pub fn run_here(&self, end: usize, script: &str) {
        let script = self.expand(end, script);
        let lines: Vec<_> =
            script.lines().map(str::trim).filter(|line| !line.is_empty()).map(split).collect();
        for group in lines.chunk_by(|one, next| one.0 == next.0) {
            let (program, rests) = (group[0].0, group.iter().map(|line| line.1));
            match program.split(' ').next() {
                Some("ip" | "tc") => run_batch(end, &format!("{program} -batch"), rests),
                Some("nft") => run_batch(end, "nft --file", rests),
                Some("sysctl") => rests.for_each(|setting| {
                    let (name, value) = setting.split_once('=').expect(setting);
                    set(&format!("/proc/sys/{}", name.replace('.', "/")), value);
                }),
                _ => {
                    rests.for_each(|rest| drop(output(&mut command(&format!("{program} {rest}")))))
                }
            }
        }
    }
}

/// A line's program, with the option for a family if it has one, and the rest.
fn split(line: &str) -> (&str, &str) {
    let end = if line.starts_with("ip -") { "ip -6".len() } else { line.find(' ').expect(line) };
    (&line[..end], line[end..].trim_start())
}

pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().expect("a program"));
    command.args(words);
    command
}

fn run_batch<'a>(end: usize, program: &str, lines: impl Iterator<Item = &'a str>) {
    let path = format!("/tmp/tunnels-{}-{end}", process::id());
    let lines: Vec<_> = lines.collect();
    let text = lines.join("\n") + "\n";
    fs::write(&path, &text).unwrap();
    let result = command(program).arg(&path).output().expect(program);
    let complaint = String::from_utf8_lossy(&result.stderr);
    assert!(result.status.success(), "{program}: {complaint}{text}");
    fs::remove_file(path).unwrap();
}
