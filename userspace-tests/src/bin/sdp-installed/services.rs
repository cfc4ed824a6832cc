//! Debian's own units, moved onto RDMA by the drop-ins.
//!
//! The clients are strict, so each fails unless its server takes the upgrade.

use std::fs;
use std::io::{Read, Write};
use std::time::Duration;

use sdp_tests::fixture::launch::{await_listener, Mode, Traffic};
use sdp_tests::fixture::{eventually_within, module, output, pattern, Side, Transport};

use crate::{shell, Way, LENGTH, SEED};

const UNITS: &str = "/etc/systemd/system";
const START_LIMIT: Duration = Duration::from_secs(300);

/// Links a drop-in as the manual says.
fn drop_in(way: &Way, unit: &str, name: &str) {
    shell(&format!(
        "mkdir -p {UNITS}/{unit}.d
        ln -s {}/share/sdp/systemd/{name}.conf {UNITS}/{unit}.d/sdp.conf
        systemctl daemon-reload",
        way.prefix
    ));
}

/// Runs a client on side A. It must print `LENGTH` bytes, all of which came by RDMA.
#[track_caller]
fn fetch(client: &[&str]) {
    let traffic = Traffic::start();
    let answer = output(Side::A.command("sdp").args(["run", "--mode=strict"]).args(client));
    assert!(answer.trim_end() == "x".repeat(LENGTH), "{answer:.200}");
    traffic.assert_rdma(Mode::Strict, 1, Side::A, LENGTH as u64);
}

/// Shows that `unit` is on TCP as Debian has it, and that its drop-in then loads the module.
fn move_over(way: &Way, unit: &str, port: u16, (drop_in_for, name): (&str, &str)) {
    shell(&format!("modprobe sdp; systemctl restart {unit}"));
    await_listener(Side::B, port);
    Transport::Strict.connect(Side::A, Side::B.address(false, port)).unwrap_err();
    module::unload();
    drop_in(way, drop_in_for, name);
    shell(&format!("systemctl restart {unit}"));
    assert!(module::is_loaded());
}

/// The unit has no reload.
pub fn redis(way: &Way) {
    shell("printf 'bind 192.0.2.2\nprotected-mode no\n' >>/etc/redis/redis.conf");
    let script = format!("return string.rep('x', {LENGTH})");
    let client = ["redis-cli", "-h", "192.0.2.2", "eval", &script, "0"];
    move_over(way, "redis-server", 6379, ("redis-server.service", "redis-server"));
    fetch(&client);
    shell("systemctl restart redis-server");
    fetch(&client);
    shell("systemctl stop redis-server");
}

pub fn nginx(way: &Way) {
    fs::write("/var/www/html/page", "x".repeat(LENGTH)).unwrap();
    let get = |port: u16| fetch(&["curl", "-fsS", &format!("http://192.0.2.2:{port}/page")]);
    move_over(way, "nginx", 80, ("nginx.service", "service"));
    get(80);
    shell("systemctl restart nginx");
    get(80);
    // A reload keeps one listener, and makes another.
    let server = "server { listen 8080; root /var/www/html; }";
    fs::write("/etc/nginx/conf.d/second.conf", server).unwrap();
    shell("systemctl reload nginx");
    await_listener(Side::B, 8080);
    get(8080);
    get(80);
    shell("systemctl stop nginx");
}

pub fn postgresql(way: &Way) {
    let version = shell("ls /etc/postgresql").trim().to_owned();
    let unit = format!("postgresql@{version}-main");
    let configure = |file: &str, line: &str| {
        shell(&format!("echo \"{line}\" >>/etc/postgresql/{version}/main/{file}"));
    };
    let query = format!("select repeat('x', {LENGTH})");
    let ask = |database| {
        fetch(&["psql", "-h", "192.0.2.2", "-U", "postgres", "-d", database, "-Atwc", &query]);
    };
    configure("postgresql.conf", "listen_addresses = '*'");
    configure("pg_hba.conf", "host postgres postgres 192.0.2.1/32 trust");
    move_over(way, &unit, 5432, ("postgresql@.service", "postgresql"));
    ask("postgres");
    shell(&format!("systemctl restart {unit}"));
    ask("postgres");
    // Only the reload lets a client into this database.
    configure("pg_hba.conf", "host template1 postgres 192.0.2.1/32 trust");
    shell(&format!("systemctl reload {unit}"));
    ask("template1");
    shell(&format!("pg_ctlcluster {version} main restart"));
    ask("postgres");
    shell(&format!("systemctl stop {unit}"));
    assert!(!shell("cat /proc/[0-9]*/comm 2>&1 || true").contains("sdp-supervisor"));
}

#[track_caller]
fn echo(port: u16) {
    const SHORT: usize = 20_000;
    let traffic = Traffic::start();
    let mut socket = Transport::Strict.connect(Side::A, Side::B.address(false, port)).unwrap();
    socket.write_all(&pattern::bytes(SEED, SHORT)).unwrap();
    let mut answer = vec![0; SHORT];
    socket.read_exact(&mut answer).unwrap();
    pattern::check(SEED, 0, &answer);
    traffic.assert_rdma(Mode::Strict, 1, Side::A, SHORT as u64);
}

pub fn socket_activation(way: &Way) {
    let unit = |name: &str, text: &str| fs::write(format!("{UNITS}/{name}"), text).unwrap();
    let accepting = "[Service]\nExecStart=socat ACCEPT-FD:3,fork PIPE\n";
    unit("each.socket", "[Socket]\nListenStream=7010\nAccept=yes\n");
    unit("each@.service", "[Service]\nExecStart=cat\nStandardInput=socket\n");
    unit("once.socket", "[Socket]\nListenStream=192.0.2.2:7011\n");
    unit("once.service", accepting);
    unit("preloaded.socket", "[Socket]\nListenStream=192.0.2.2:7012\n");
    unit("preloaded.service", accepting);
    drop_in(way, "each.socket", "socket");
    drop_in(way, "once.socket", "socket");
    drop_in(way, "preloaded.service", "service");
    shell("systemctl start each.socket once.socket preloaded.socket");

    // The very connection that starts the service is on RDMA.
    echo(7010);
    echo(7011);
    shell("systemctl restart once.service");
    echo(7011);

    // With the library alone, those after it are.
    let mut first = Transport::Tcp.connect(Side::A, Side::B.address(false, 7012)).unwrap();
    first.write_all(b"x").unwrap();
    first.read_exact(&mut [0]).unwrap();
    drop(first);
    echo(7012);
    shell("systemctl stop each.socket 'each@*' once.socket once.service preloaded.socket preloaded.service");
}

/// The links to the drop-ins dangle once SDP is removed. That must not keep a service down.
pub fn survive_without_sdp() {
    shell("systemctl daemon-reload; systemctl start redis-server nginx postgresql@$(ls /etc/postgresql)-main");
    eventually_within(START_LIMIT, "the services to listen", || {
        [6379, 80, 5432].into_iter().all(|port| Side::B.listens("tcp", port))
    });
    shell(&format!("rm {UNITS}/*.d/sdp.conf"));
}
