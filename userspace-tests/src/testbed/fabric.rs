//! Two hosts on a link of their own, which a test may impair, cut and take apart.
//!
//! The namespaces belong to the test's process, so they go however it ends, and take the link and
//! the devices with them.

use super::sys;
use crate::fixture::sys::enter_network;
use crate::fixture::{eventually, eventually_within, output, parameter, provider};
use crate::fixture::{Parameter, Provider, Side, Stats, Status, Transport};
use socket2::{SockAddr, Socket};
use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{self, Command};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::OnceLock;
use std::time::Duration;

/// The longest that a connection may take to go once its socket is closed and its peer is gone.
pub const SETTLING: Duration = Duration::from_secs(90);
/// Gives an RDMA MTU of 4096.
const MTU: u32 = 4200;

pub struct Host {
    namespace: File,
    /// Whether the test made it, and has to remove its device.
    is_own: bool,
    is_impaired: AtomicBool,
    pub link: String,
    pub device: String,
    pub address: Ipv4Addr,
}

/// `near` connects and `far` listens.
pub struct Fabric {
    pub near: Host,
    pub far: Host,
}

impl Fabric {
    /// The guest's own two sides, once earlier tests' connections have gone. They cost nothing to
    /// set up, and are for tests that remove nothing.
    pub fn standing() -> Fabric {
        let [near, far] = Side::BOTH.map(|side| Host {
            namespace: File::open(format!("/run/netns/{}", side.name())).unwrap(),
            is_own: false,
            is_impaired: false.into(),
            link: side.link().into(),
            device: side.device().into(),
            address: side.ipv4(),
        });
        let fabric = Fabric { near, far };
        eventually_within(SETTLING, "earlier connections to go", || {
            fabric.count("connections") == 0
        });
        fabric
    }

    /// Both hosts have an RDMA device.
    pub fn with_devices() -> Fabric {
        let fabric = Fabric::without_devices();
        fabric.near.add_device();
        fabric.far.add_device();
        fabric
    }

    pub fn without_devices() -> Fabric {
        static MADE: AtomicU8 = AtomicU8::new(0);
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let host = |namespace, end: u8| Host {
            namespace,
            is_own: true,
            is_impaired: false.into(),
            link: format!("t{}_{number}_{end}", process::id()),
            device: format!("d{}_{number}_{end}", process::id()),
            // From the range for benchmarks. A link may briefly outlive its test, hence the pid.
            address: Ipv4Addr::new(198, 18, process::id() as u8, number * 4 + end),
        };
        // siw connects only from the initial namespace.
        let near = match provider() {
            Provider::Siw => File::open("/proc/1/ns/net").unwrap(),
            Provider::Rxe => sys::new_namespace(),
        };
        let (near, far) = (host(near, 1), host(sys::new_namespace(), 2));
        let there = format!("/proc/{}/fd/{}", process::id(), far.namespace.as_raw_fd());
        // Soft-iWARP tells its listeners apart by the index of their link, whatever its namespace.
        let index = process::id() * 512 + u32::from(number) * 2;
        let end = |host: &Host, index| format!("{} index {index} mtu {MTU}", host.link);
        let pair =
            format!("{} type veth peer {} netns {there}", end(&near, index), end(&far, index + 1));
        near.bring_up(&format!("link add {pair}\n"));
        far.bring_up("");
        Fabric { near, far }
    }

    pub fn hosts(&self) -> [&Host; 2] {
        [&self.near, &self.far]
    }

    /// A connection: its near end and its far end.
    pub fn pair(&self) -> (Socket, Socket) {
        self.join(&self.far.listener())
    }

    /// The same, once it depends on RDMA in both directions.
    pub fn pair_on_rdma(&self) -> (Socket, Socket) {
        on_rdma(self.pair())
    }

    /// A connection to a listener of the far host.
    pub fn join(&self, listener: &Socket) -> (Socket, Socket) {
        let client = self.near.connect(&listener.local_addr().unwrap()).unwrap();
        (client, listener.accept().unwrap().0)
    }

    /// The same, once RDMA has carried a message each way. It takes the same few calls every time.
    pub fn join_on_rdma(&self, listener: &Socket) -> (Socket, Socket) {
        let pair = self.join(listener);
        let ends = || [&pair.0, &pair.1].map(Status::of);
        if transport() == Transport::Auto {
            super::flow::ping(&pair);
            eventually("the switch", || ends().iter().all(Status::is_upgraded));
        }
        super::flow::ping(&pair);
        assert!(ends().iter().all(|end| end.rdma_received > 0), "{:?}", ends());
        pair
    }

    /// Installs netem before there is traffic. A packet sent just then fails, and soft-RoCE takes
    /// that for the end of its queue pair.
    pub fn with_netem(self) -> Fabric {
        self.mend();
        self
    }

    /// Sets netem's parameters in both directions.
    pub fn impair(&self, netem: &str) {
        for host in self.hosts() {
            host.is_impaired.store(true, Ordering::Relaxed);
            host.tool(&format!(
                "tc qdisc replace dev {} root netem limit 10000 {netem}",
                host.link
            ));
        }
    }

    pub fn mend(&self) {
        // Deleting the discipline would drop what it holds.
        self.impair("delay 0ms loss 0%");
    }

    pub fn revive_devices(&self) {
        self.hosts().into_iter().for_each(Host::revive_device);
    }

    /// The sum of a counter over both hosts.
    pub fn count(&self, label: &str) -> u64 {
        self.near.count(label) + self.far.count(label)
    }
}

impl Drop for Host {
    /// The kernel would remove the device later, in the middle of the next test.
    fn drop(&mut self) {
        if self.is_own && self.has_device() {
            // It may be going already, with its link.
            let _ = Command::new("rdma").args(["link", "delete", &self.device]).output();
        } else if !self.is_own && *self.is_impaired.get_mut() {
            self.tool(&format!("tc qdisc delete dev {} root", self.link));
        }
    }
}

impl Host {
    fn bring_up(&self, first: &str) {
        let Host { link, address, .. } = self;
        let script = format!("/tmp/{link}.ip");
        // Without IPv6 addresses, an idle link is silent.
        let rest =
            format!("link set {link} addrgenmode none\naddress add {address}/30 dev {link}\n");
        fs::write(&script, format!("{first}{rest}link set {link} up\nlink set lo up\n")).unwrap();
        self.tool(&format!("ip -batch {script}"));
        fs::remove_file(script).unwrap();
    }

    /// Runs `action` with the calling thread in this host's namespace.
    pub fn run<T>(&self, action: impl FnOnce() -> T) -> T {
        let home = File::open("/proc/thread-self/ns/net").unwrap();
        enter_network(&self.namespace).unwrap();
        let result = action();
        enter_network(&home).unwrap();
        result
    }

    /// Runs a command that must succeed, and returns its output.
    #[track_caller]
    pub fn tool(&self, command: &str) -> String {
        let words: Vec<_> = command.split_whitespace().collect();
        self.run(|| output(Command::new(words[0]).args(&words[1..])))
    }

    pub fn add_device(&self) {
        let kind = provider().name();
        self.tool(&format!("rdma link add {} type {kind} netdev {}", self.device, self.link));
    }

    /// Works round a fault of soft-RoCE's, and says so. One datagram that cannot be sent, for want of
    /// a route or of memory, leaves the device's management queue pair in error for good. No program
    /// can then connect through the device, so it is replaced.
    pub fn revive_device(&self) {
        if self.has_lost_management() {
            println!("soft-RoCE has lost the management queue pair of {}", self.device);
            self.remove_device();
            self.add_device();
        }
    }

    /// Whether the driver fails every queue pair when the link is set down, even a silent one. It
    /// tries that on the management queue pair, so the device must have no traffic.
    pub fn fails_pairs_with_its_link(&self) -> bool {
        self.set_link(false);
        self.set_link(true);
        let has_failed = self.has_lost_management();
        self.revive_device();
        has_failed
    }

    fn has_lost_management(&self) -> bool {
        let pairs = || self.tool(&format!("rdma resource show qp link {}/1", self.device));
        provider() == Provider::Rxe && pairs().contains("type GSI state ERR")
    }

    pub fn has_device(&self) -> bool {
        Path::new("/sys/class/infiniband").join(&self.device).exists()
    }

    pub fn remove_device(&self) {
        self.tool(&format!("rdma link delete {}", self.device));
    }

    /// Lets go of the namespace with the device still in it.
    pub fn abandon(mut self) {
        self.is_own = false;
    }

    pub fn set_link(&self, up: bool) {
        self.tool(&format!("ip link set {} {}", self.link, if up { "up" } else { "down" }));
    }

    pub fn socket(&self) -> Socket {
        self.run(socket).unwrap()
    }

    /// A socket that listens on this host's address.
    pub fn listener(&self) -> Socket {
        self.listen_on(self.address, 0)
    }

    pub fn listen_on(&self, address: Ipv4Addr, port: u16) -> Socket {
        let listener = self.socket();
        listener.bind(&SocketAddrV4::new(address, port).into()).unwrap();
        // siw listens in the calling thread's namespace.
        self.run(|| listener.listen(128)).unwrap();
        listener
    }

    pub fn connect(&self, address: &SockAddr) -> io::Result<Socket> {
        let client = self.run(socket)?;
        client.connect(address).map(|()| client)
    }

    pub fn port(&self, port: u16) -> SockAddr {
        SocketAddrV4::new(self.address, port).into()
    }

    pub fn proc_net(&self, name: &str) -> String {
        self.run(|| fs::read_to_string(format!("/proc/thread-self/net/{name}"))).unwrap()
    }

    pub fn stats(&self) -> Stats {
        Stats::parse(&self.proc_net("sdpstats"))
    }

    #[track_caller]
    pub fn count(&self, label: &str) -> u64 {
        self.stats()[label]
    }

    pub fn clear_counters(&self) {
        self.run(|| super::set("/proc/thread-self/net/sdpstats", 0));
    }
}

static TRANSPORT: OnceLock<Transport> = OnceLock::new();

/// Chooses the kind of all the test's sockets, which are otherwise native. In auto mode each then
/// begins its upgrade at once, so that the switch races whatever the test does.
pub fn choose(transport: Transport) -> [Parameter; 2] {
    TRANSPORT.set(transport).unwrap();
    [parameter("upgrade_after_ms", 0), parameter("upgrade_memory_s", 0)]
}

pub fn transport() -> Transport {
    TRANSPORT.get().copied().unwrap_or(Transport::Sdp)
}

/// A socket in the calling thread's namespace.
pub fn socket() -> io::Result<Socket> {
    transport().open(false)
}

/// Uses a connection until RDMA carries it both ways.
pub fn on_rdma(pair: (Socket, Socket)) -> (Socket, Socket) {
    eventually("RDMA to carry the stream", || {
        super::flow::ping(&pair);
        [&pair.0, &pair.1].iter().all(|end| Status::of(end).rdma_received > 0)
    });
    pair
}

pub fn port_of(socket: &Socket) -> u16 {
    socket.local_addr().unwrap().as_socket().unwrap().port()
}
