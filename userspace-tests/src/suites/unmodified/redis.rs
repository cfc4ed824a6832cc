//! Redis: replication, idle clients, many clients and short connections.

use std::fs;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use super::{add, add_for_any_kernel, await_upgrades, finish, serve, share};
use crate::fixture::launch::{await_listener, run, scratch, Mode, Traffic};
use crate::fixture::{eventually, output, Background, Side};
use crate::Registry;

const PORT: u16 = 6379;

pub fn register(tests: &mut Registry) {
    add(tests, "redis_idle_clients_cost_nothing", idle_clients).soak();
    add(tests, "redis_from_1_to_256_clients", many_clients).soak();
    for mode in Mode::BOTH {
        let name = format!("redis_short_connections_{}", mode.name());
        let test = add_for_any_kernel(tests, &name, move || short_connections(mode));
        test.debug_only().rxe_only().soak().timeout(400);
    }
}

pub fn server_line(options: &str) -> String {
    let common = "--protected-mode no --loglevel warning --enable-debug-command yes";
    format!("redis-server {common} --repl-diskless-sync-delay 0 --dir {} {options}", scratch())
}

fn benchmark(mode: Mode, options: &str) {
    benchmark_with(mode, options, |_| {});
}

/// Runs `redis-benchmark` in A to its end, and does something meanwhile.
fn benchmark_with(mode: Mode, options: &str, meanwhile: impl FnOnce(&Background)) {
    let mut clients = mode.run(Side::A, &format!("redis-benchmark -h b --csv {options}"));
    let clients = Background::spawn(clients.stdout(Stdio::piped()));
    meanwhile(&clients);
    let said = finish(clients);
    println!("{options}: {}", said.lines().last().unwrap());
    assert!(said.contains("\"GET\"") || said.contains("\"SET\""), "{said}");
}

/// The replica, in A, gets a snapshot from a forked child of the primary, and then a live stream.
pub fn replica(mode: Mode) {
    const CLIENTS: u64 = 4;
    const WRITES: u64 = 400;
    const SIZE: u64 = 8192;
    let primary = |line: &str| output(&mut mode.run(Side::A, &format!("redis-cli -h b {line}")));
    let replica = |line: &str| output(&mut mode.run(Side::B, &format!("redis-cli -h a {line}")));
    let traffic = Traffic::afresh();
    let _primary = serve(mode, &server_line(""), PORT);
    primary("debug populate 2000 old 100");
    let follow = server_line("--dbfilename replica.rdb --replicaof b 6379");
    let follower = Background::spawn(&mut mode.run(Side::A, &follow));
    await_listener(Side::A, PORT);
    eventually("the snapshot", || replica("info replication").contains("master_link_status:up"));
    await_upgrades(&follower, 1);

    // Each client's first write waits until all are on RDMA.
    assert_eq!(primary("client pause 600000 write"), "OK\n");
    benchmark_with(
        mode,
        &format!("-t set -c {CLIENTS} -r 100000 -n {WRITES} -d {SIZE}"),
        |clients| {
            await_upgrades(clients, CLIENTS);
            assert_eq!(primary("client unpause"), "OK\n");
        },
    );
    let digest = primary("debug digest");
    assert!(primary("dbsize").trim().parse::<u64>().unwrap() > 2000);
    eventually("the replica to catch up", || replica("debug digest") == digest);
    for side in Side::BOTH {
        traffic.assert_rdma(mode, CLIENTS + 1, side, share(mode, WRITES * SIZE));
    }
}

/// How often the server has slept, and how many ticks of processor time it has had.
fn activity(server: &Background) -> (u64, u64) {
    let read = |file| fs::read_to_string(format!("/proc/{}/{file}", server.id())).unwrap();
    let (status, stat) = (read("status"), read("stat"));
    let sleeps = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    let times = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2);
    (sleeps.unwrap().trim().parse().unwrap(), times.map(|n| n.parse::<u64>().unwrap()).sum())
}

fn idle_clients() {
    const CLIENTS: u64 = 100;
    const SECONDS: u64 = 10;
    let traffic = Traffic::afresh();
    let server = serve(Mode::Strict, &server_line("--hz 1 --dynamic-hz no"), PORT);
    let line = format!("redis-benchmark -h b -I -c {CLIENTS}");
    let mut clients = Mode::Strict.run(Side::A, &line);
    let _clients = Background::spawn(clients.stdout(Stdio::null()));
    eventually("every client", || {
        let info = run(Side::A, "sdp run --mode strict redis-cli -h b info clients");
        info.contains(&format!("connected_clients:{}\r", CLIENTS + 1))
    });
    eventually("the asker to go", || {
        Side::BOTH.iter().all(|side| side.stats()["connections"] == CLIENTS)
    });
    // The completion of a connection's last send raises no interrupt. A timer collects it a
    // second later, and only then is the connection idle.
    eventually("the last sends to be reaped", || {
        let lately = Traffic::start();
        thread::sleep(Duration::from_secs(2));
        Side::BOTH.iter().all(|&side| lately.of(side)["completions"] == 0)
    });

    let (idle, before) = (Traffic::start(), activity(&server));
    thread::sleep(Duration::from_secs(SECONDS));
    let (after, quiet) = (activity(&server), Side::BOTH.map(|side| idle.of(side)));
    let (wakes, ticks) = (after.0 - before.0, after.1 - before.1);
    println!("{wakes} wakes and {ticks} ticks in {SECONDS} s");
    // Redis wakes itself once a second. Spinning would take 100 ticks a second.
    assert!(wakes <= 2 * SECONDS && ticks <= 5 * SECONDS);
    for side in quiet {
        assert_eq!((side["completions"], side["interrupts"]), (0, 0), "{side:?}");
    }
    traffic.assert_rdma(Mode::Strict, CLIENTS, Side::B, 1);
}

fn many_clients() {
    const REQUESTS: u64 = 2000;
    let _server = serve(Mode::Strict, &server_line(""), PORT);
    for clients in (0..=8).map(|power| 1 << power) {
        let traffic = Traffic::start();
        benchmark(Mode::Strict, &format!("-t get -n {REQUESTS} -c {clients}"));
        traffic.assert_rdma(Mode::Strict, clients, Side::B, REQUESTS * "GET key".len() as u64);
    }
}

/// The debug kernel's own checks and the closing audit judge this, beside the gauge here.
fn short_connections(mode: Mode) {
    const REQUESTS: u64 = 300;
    let traffic = Traffic::afresh();
    let server = serve(mode, &server_line(""), PORT);
    benchmark(mode, &format!("-t get -k 0 -c 100 -n {REQUESTS}"));
    if mode == Mode::Strict {
        traffic.assert_rdma(mode, REQUESTS, Side::B, REQUESTS * "GET key".len() as u64);
    }
    drop(server);
    eventually("every connection to end", || {
        Side::BOTH.iter().all(|side| side.stats()["connections"] == 0)
    });
    // In auto mode a connection may end at any point of its upgrade, but each is accounted for.
    let counters = traffic.of(Side::A);
    let stayed = counters.iter().filter(|(label, _)| label.starts_with("stayed_tcp "));
    let (moved, stayed) = (counters["upgrades"], stayed.map(|(_, count)| count).sum::<u64>());
    println!("{moved} moved and {stayed} stayed");
    assert!(moved + stayed >= REQUESTS, "{counters:?}");
    assert_eq!(counters["protocol_errors"] + traffic.of(Side::B)["protocol_errors"], 0);
}
