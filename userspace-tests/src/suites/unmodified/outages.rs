//! PostgreSQL, Redis with a replica and nginx serve in auto mode, while RDMA fails at random.
//!
//! It lasts 30 minutes, or `SDP_SOAK_MINUTES`. `SDP_SOAK_SEED` repeats a run's faults.

use std::fs;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::{kill, Signal};
use nix::unistd::Pid;

use super::{add_for_any_kernel, finish, postgres, redis, serve};
use crate::fixture::launch::{run, scratch, write, Mode, Traffic};
use crate::fixture::module::defaults;
use crate::fixture::network::drop_roce;
use crate::fixture::{
    eventually, eventually_within, output, parameter, pattern, provider, setting,
};
use crate::fixture::{Background, Provider, Side};
use crate::Registry;

const AUTO: Mode = Mode::Auto;
/// For starting the servers, under KASAN.
const SET_UP: Duration = Duration::from_secs(900);
/// A stream pauses for up to 16 seconds before it asks again, and its guest is busy.
const RETURN: Duration = Duration::from_secs(120);

pub fn register(tests: &mut Registry) {
    let duration = Duration::from_secs_f64(setting("SDP_SOAK_MINUTES").unwrap_or(30.0) * 60.0);
    add_for_any_kernel(tests, "outages", move || outages(duration))
        .soak()
        .timeout((duration + SET_UP).as_secs());
}

fn start(command: &mut Command) -> Background {
    Background::spawn(command.stdout(Stdio::piped()))
}

/// One process, which serves a page in the clear and by kernel TLS.
fn start_nginx() -> Background {
    let directory = scratch();
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=b";
    run(Side::B, &format!("openssl req -x509 {key} -keyout {directory}/key -out {directory}/cert"));
    write("page", pattern::bytes(1, 32 << 10));
    let text = format!(
        "daemon off; master_process off; pid {directory}/pid; error_log {directory}/errors warn;
         events {{}}
         http {{
             sendfile on; access_log off; keepalive_requests 1000000000;
             server {{
                 listen 8081; listen 8443 ssl; root {directory};
                 ssl_certificate {directory}/cert; ssl_certificate_key {directory}/key;
                 ssl_conf_command Options KTLS;
             }}
         }}"
    );
    serve(AUTO, &format!("nginx -c {}", write("nginx.conf", text)), 8443)
}

/// Lasts a few seconds. Soft-iWARP's packets are TCP's, so it can only lose its device.
fn fail_rdma(rng: &mut Rng) {
    let (side, pause) = (Side::BOTH[rng.usize(..2)], Duration::from_millis(rng.u64(100..5000)));
    if provider() == Provider::Rxe && rng.u8(..4) != 0 {
        let _loss = drop_roce(side, [0, 200, 1000][rng.usize(..3)]);
        return sleep(pause);
    }
    let (device, kind) = (side.device(), if provider() == Provider::Rxe { "rxe" } else { "siw" });
    run(side, &format!("rdma link delete {device}"));
    sleep(pause);
    run(side, &format!("rdma link add {device} type {kind} netdev {}", side.link()));
}

fn describe(side: Side) {
    println!("{}{}", side.proc_net("sdp_sockets"), run(side, "rdma resource show qp"));
}

fn outages(duration: Duration) {
    let (_defaults, traffic) = (defaults(), Traffic::afresh());
    // Under KASAN these programs make some ten calls a second, which by default earns no queue pair.
    let _earning =
        [parameter("upgrade_after_bytes", 16 << 10), parameter("upgrade_after_calls", 16)];
    let (server_line, client) = postgres::cluster();
    let mut postgres = serve(AUTO, &server_line, 5432);
    eventually("PostgreSQL", || client(AUTO, "pg_isready").output().unwrap().status.success());
    output(&mut client(AUTO, "pgbench --initialize --init-steps dtgp"));
    let _nginx = start_nginx();
    let _primary = serve(AUTO, &redis::server_line(""), 6379);
    // Soft-iWARP cannot add a device while two namespaces take upgrades, so the replica has no port.
    let path = format!("{}/replica", scratch());
    let follow = redis::server_line(&format!(
        "--dbfilename replica.rdb --replicaof b 6379 --port 0 --unixsocket {path}"
    ));
    let _replica = Background::spawn(&mut AUTO.run(Side::A, &follow));
    eventually("the replica", || fs::exists(&path).unwrap());
    let primary = |line: &str| run(Side::A, &format!("redis-cli -h b {line}"));
    let replica = |line: &str| run(Side::B, &format!("redis-cli -s {path} {line}"));
    eventually("the snapshot", || replica("info replication").contains("master_link_status:up"));

    let seconds = duration.as_secs();
    let pgbench = start(&mut client(AUTO, &format!("pgbench -n -c 2 -T {seconds}")));
    let wrks = ["http://192.0.2.2:8081", "https://192.0.2.2:8443"].map(|site| {
        let line = format!("wrk -t 1 -c 2 -d {seconds} --timeout 60 {site}/page");
        start(&mut AUTO.run(Side::A, &line))
    });
    let line = "redis-benchmark -h b -q -l -t set -c 2 -r 1000 -d 2000";
    let mut writers = Background::spawn(AUTO.run(Side::A, line).stdout(Stdio::null()));

    let (seed, began) = (setting("SDP_SOAK_SEED").unwrap_or(fastrand::u64(..)), Instant::now());
    let (mut rng, mut faults) = (Rng::with_seed(seed), 0);
    println!("seed {seed}");
    while began.elapsed() < duration {
        let lately = Traffic::start();
        let mut late = Some(Instant::now() + RETURN / 2);
        eventually_within(RETURN, "RDMA to be in use", || {
            if late.take_if(|late| *late < Instant::now()).is_some() {
                Side::BOTH.into_iter().for_each(describe);
            }
            Side::BOTH.iter().map(|&side| lately.of(side)["rx_bytes"]).sum::<u64>() > 100_000
        });
        fail_rdma(&mut rng);
        faults += 1;
    }

    // redis-benchmark ends at its first error.
    assert!(writers.try_wait().unwrap().is_none());
    drop(writers);
    let said = finish(pgbench);
    assert!(said.contains("number of failed transactions: 0 "), "{said}");
    assert_eq!(output(client(AUTO, "psql -At -c").arg(postgres::BALANCED)), "t\n");
    kill(Pid::from_raw(postgres.id() as i32), Signal::SIGINT).unwrap();
    assert!(postgres.wait().unwrap().success());
    for said in wrks.map(finish) {
        assert!(!said.contains("errors") && !said.contains("Non-2xx"), "{said}");
    }
    assert_eq!(fs::read_to_string(scratch() + "/errors").unwrap(), "");
    let stats = primary("info stats");
    assert!(stats.contains("sync_full:1\r") && stats.contains("sync_partial_ok:0\r"), "{stats}");
    eventually("the replica to catch up", || replica("debug digest") == primary("debug digest"));
    let tls = Side::B.proc_net("tls_stat");
    assert!(tls.lines().any(|line| line.starts_with("TlsTxSw") && !line.ends_with("\t0")));

    let counters = Side::BOTH.map(|side| traffic.of(side));
    let [upgrades, returns, violations] = ["upgrades", "returns", "protocol_errors"]
        .map(|label| counters[0][label] + counters[1][label]);
    println!("{faults} faults, {upgrades} moves to RDMA and {returns} back");
    assert!(returns >= faults && violations == 0);
}
