//! This host's RDMA ports and network interfaces.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fmt, fs};

use nix::ifaddrs::getifaddrs;

/// A GID table is filled from its start and is mostly empty, so this many empty entries end it.
const GID_GAP: usize = 32;

/// A port of an RDMA device.
pub struct Port {
    pub device: String,
    name: String,
    pub active: bool,
    /// The interface that a soft-RoCE device was added to.
    parent: Option<String>,
    /// The network interfaces that it serves, in any namespace.
    pub interfaces: Vec<String>,
}

/// A network interface of this namespace.
pub struct Interface {
    pub name: String,
    pub addresses: Vec<IpAddr>,
}

impl Port {
    /// Whether the queue pair by which it makes connections has failed, as soft-RoCE's does when its
    /// link goes down. Only `rdma` can tell.
    pub fn is_broken(&self) -> bool {
        let filter = ["resource", "show", "qp", "link", &self.name, "type", "GSI", "state", "ERR"];
        let found = Command::new("rdma").args(filter).output();
        found.is_ok_and(|found| String::from_utf8_lossy(&found.stdout).contains("state ERR"))
    }

    /// The commands that replace it, if it is soft-RoCE's.
    pub fn replacement(&self) -> Option<String> {
        let (device, link) = (&self.device, self.parent.as_ref()?);
        Some(format!("rdma link delete {device}; rdma link add {device} type rxe netdev {link}"))
    }

    pub fn serves(&self, interface: &Interface) -> bool {
        self.interfaces.contains(&interface.name)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.interfaces.join(" "))
    }
}

pub fn ports() -> Vec<Port> {
    let mut ports = Vec::new();
    for device in entries(Path::new("/sys/class/infiniband")) {
        for port in entries(&device.join("ports")) {
            ports.push(Port {
                device: name(&device),
                name: format!("{}/{}", name(&device), name(&port)),
                active: word(&port.join("state")).is_some_and(|state| state.contains("ACTIVE")),
                parent: word(&device.join("parent")),
                interfaces: served_interfaces(&device, &port),
            });
        }
    }
    ports
}

/// RoCE and iWARP name them in their GIDs. IP over InfiniBand hangs them on the same card.
fn served_interfaces(device: &Path, port: &Path) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    let mut gap = 0;
    for index in 0..=u16::MAX {
        match word(&port.join(format!("gid_attrs/ndevs/{index}"))) {
            Some(name) => {
                gap = 0;
                names.push(name);
            }
            None if gap == GID_GAP => break,
            None => gap += 1,
        }
    }
    // A port that is down may have no GIDs, but soft-RoCE still names its interface.
    names.extend(word(&device.join("parent")));
    let index = name(port).parse::<u32>().ok().and_then(|number| number.checked_sub(1));
    for interface in entries(&device.join("device/net")) {
        if word(&interface.join("dev_port")).and_then(|text| text.parse().ok()) == index {
            names.push(name(&interface));
        }
    }
    names.sort();
    names.dedup();
    names
}

pub fn interfaces() -> Vec<Interface> {
    let mut interfaces: Vec<Interface> = Vec::new();
    for entry in getifaddrs().into_iter().flatten() {
        // An address's label is its interface's name, with or without `:suffix`.
        let name = entry.interface_name.split(':').next().unwrap_or_default();
        let address = entry.address.and_then(|address| {
            let ipv4 = address.as_sockaddr_in().map(|address| address.ip().into());
            ipv4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
        });
        match interfaces.iter_mut().find(|interface| interface.name == name) {
            Some(interface) => interface.addresses.extend(address),
            None => {
                interfaces.push(Interface { name: name.into(), addresses: Vec::from_iter(address) })
            }
        }
    }
    interfaces
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn word(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().into())
}
