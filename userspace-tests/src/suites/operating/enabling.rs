//! Which sockets `sdp enable` reaches, and which choice wins.

use std::fs::{self, Permissions};
use std::os::unix::fs::{chown, PermissionsExt};
use std::process::{self, Stdio};

use serde_json::{json, Value};

use super::{add, earn_rdma, enable_both_sides, has_protocol, refusal, ring};
use crate::abi::{SDP_MODE_AUTO, SDP_MODE_TCP, SDP_REASON_DISABLED};
use crate::fixture::launch::{await_listener, command, run, write, Mode, Traffic};
use crate::fixture::{
    eventually, local_address, module, output, socket_in_mode, Background, Side, Status,
    Transport::*,
};
use crate::suites::tools::probe::{free_address, Probe, PLAIN};
use crate::suites::upgrade::{exchange, join};
use crate::Registry;

const NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

pub fn register(tests: &mut Registry) {
    add(tests, "enable::new_sockets", new_sockets);
    add(tests, "enable::open_listener", open_listener);
    add(tests, "enable::set_user_id", set_user_id);
    add(tests, "enable::go", go).stock_only();
    add(tests, "enable::io_uring", io_uring);
    add(tests, "enable::ports", ports);
    add(tests, "enable::narrowest_wins", narrowest_wins);
    add(tests, "enable::programs_choice_wins", programs_choice_wins);
    add(tests, "enable::needs_the_hosts_administrator", needs_the_hosts_administrator);
}

/// Whether a new connection's client and server have the protocol.
fn covered() -> [bool; 2] {
    let (client, server) = Tcp.pair();
    exchange(&client, &server);
    [&client, &server].map(has_protocol)
}

fn new_sockets() {
    let (old, old_server) = Tcp.pair();
    assert_eq!(covered(), [false, false]);
    run(Side::A, "sdp enable");
    assert_eq!(covered(), [true, false]);
    run(Side::B, "sdp enable");
    let pairs = [false, true].map(|ipv6| {
        join(Tcp.socket(Side::A, ipv6), &Tcp.listener_at(Side::B, Side::B.address(ipv6, 0)))
    });
    Side::BOTH.iter().for_each(|&side| drop(run(side, "sdp disable")));
    assert_eq!(covered(), [false, false]);
    pairs.iter().for_each(|(client, server)| earn_rdma(client, server));
    exchange(&old, &old_server);
    assert!(!has_protocol(&old) && !has_protocol(&old_server));
}

fn open_listener() {
    let listener = Tcp.listener(Side::B);
    let connect = || join(Auto.socket(Side::A, false), &listener);
    let _early = Tcp.connect(Side::A, local_address(&listener)).unwrap();
    run(Side::B, "sdp enable");
    assert!(!has_protocol(&listener.accept().unwrap().0));
    for _ in 0..2 {
        run(Side::B, "sdp enable");
        let (client, server) = connect();
        earn_rdma(&client, &server);
        run(Side::B, "sdp disable");
        assert!(!has_protocol(&connect().1));
    }
    assert!(module::try_unload().unwrap_err().contains("in use"));
}

fn set_user_id() {
    let program = write("probe", fs::read("/run/lab/bin/sdp-probe").unwrap());
    chown(&program, Some(65534), None).unwrap();
    fs::set_permissions(&program, Permissions::from_mode(0o4755)).unwrap();
    enable_both_sides();
    let address = free_address();
    let _server =
        Probe::start(Side::B, &mut command(Side::B, &format!("{program} serve {address}")))
            .unwrap();
    let mut client = command(Side::A, &format!("{program} connect {address}"));
    let socket =
        Probe::start(Side::A, client.stdin(Stdio::piped())).unwrap().assert_rdma("upgraded");
    assert_eq!(socket["uid"], 65534);
}

/// It is static, and listens by MPTCP. The first server is older than the choice.
fn go() {
    let serve = |port| {
        let server =
            Background::spawn(&mut command(Side::B, &format!("/out/go-http serve :{port}")));
        await_listener(Side::B, port);
        assert!(run(Side::B, "ss -MltnH").contains("mptcp"));
        server
    };
    let _older = serve(8090);
    enable_both_sides();
    let _younger = serve(8091);
    for port in [8090, 8091] {
        run(Side::A, &format!("sdp check b:{port}"));
        let traffic = Traffic::afresh();
        let mut client = command(Side::A, &format!("/out/go-http post http://192.0.2.2:{port}/ 2"));
        let mut client = Background::spawn(client.stdin(Stdio::piped()));
        eventually("posts to go by RDMA", || {
            Side::BOTH
                .iter()
                .all(|&it| traffic.of(it)["rx_bytes"] >= 4 << 20 && traffic.of(it)["upgrades"] >= 2)
        });
        assert!(client.wait().unwrap().success());
        traffic.assert_rdma(Mode::Auto, 2, Side::B, 4 << 20);
    }
}

fn io_uring() {
    enable_both_sides();
    let address = free_address();
    let server = ring::serve(address.port());
    Probe::client(PLAIN, address).unwrap().assert_rdma("upgraded");
    server.join().unwrap();
}

fn ports() {
    let addresses = [(); 3].map(|()| free_address());
    let [first, second, third] = addresses.map(|address| address.port());
    let early = Tcp.listener_at(Side::B, addresses[0]);
    run(Side::A, &format!("sdp enable --except-ports {first}"));
    run(Side::B, &format!("sdp enable --ports {first}-{third} --except-ports {second}"));
    let listeners = [
        early,
        Tcp.listener_at(Side::B, addresses[1]),
        Tcp.listener_at(Side::B, addresses[2]),
        Tcp.listener(Side::B),
    ];
    let covered = listeners.map(|listener| {
        let (client, server) = join(Tcp.socket(Side::A, false), &listener);
        [&client, &server].map(has_protocol)
    });
    assert_eq!(covered, [[false, true], [true, false], [true, true], [true, false]]);
}

fn narrowest_wins() {
    const SLICE: &str = "/sys/fs/cgroup/test.slice";
    let unit = format!("{SLICE}/web@1.service");
    let enter = |cgroup: &str| {
        fs::write(format!("{cgroup}/cgroup.procs"), process::id().to_string()).unwrap()
    };
    let after = |line: &str| {
        run(Side::A, &format!("sdp {line}"));
        covered()
    };
    assert_eq!(after("enable --all-namespaces"), [true, true]);
    assert_eq!(after("disable"), [false, true]);
    // A unit's cgroup is made afresh whenever it starts.
    assert_eq!(after("enable --unit web"), [false, true]);
    fs::create_dir_all(&unit).unwrap();
    enter(&unit);
    assert_eq!(after("disable --cgroup /test.slice"), [true, true]);
    assert_eq!(after("forget --unit web"), [false, false]);
    assert_eq!(after(&format!("enable --cgroup {unit}")), [true, true]);
    enter("/sys/fs/cgroup");
    assert_eq!(covered(), [false, true]);
    assert_eq!(after("forget"), [true, true]);
    [&unit, SLICE].iter().for_each(|cgroup| fs::remove_dir(cgroup).unwrap());

    let status: Value = serde_json::from_str(&run(Side::A, "sdp status --json")).unwrap();
    let choices =
        status["choices"].as_array().unwrap().iter().map(|it| json!([it["for"], it["enabled"]]));
    let expected = json!([
        ["all-namespaces", true],
        ["cgroup /test.slice", false],
        ["cgroup /test.slice/web@1.service", true]
    ]);
    assert_eq!(choices.collect::<Value>(), expected);
    let table = run(Side::A, "sdp status");
    assert!(table.contains("all-namespaces ") && table.contains("rxe_a   active"), "{table}");
}

fn programs_choice_wins() {
    enable_both_sides();
    let (client, server) =
        join(socket_in_mode(Side::A, false, SDP_MODE_TCP), &Tcp.listener(Side::B));
    (0..300).for_each(|_| exchange(&client, &server));
    assert_eq!(Status::of(&client).reason, SDP_REASON_DISABLED);

    let (_server, address) = Probe::server(PLAIN);
    let ruled = format!("sdp run --config {}", write("rules", "use tcp client * *:*"));
    Probe::client(&ruled, address).unwrap().settle("reason", "disabled");

    // One asks before it listens, and the other only afterwards.
    let (asked, claimed) = (Auto.listener(Side::B), Tcp.listener(Side::B));
    crate::fixture::ask_for_upgrade(&claimed, SDP_MODE_AUTO).unwrap();
    run(Side::B, "sdp disable");
    for listener in [asked, claimed] {
        let (client, server) = join(Tcp.socket(Side::A, false), &listener);
        earn_rdma(&client, &server);
    }
}

fn needs_the_hosts_administrator() {
    for under in
        [NOBODY, "setpriv --bounding-set -net_admin", "unshare --user --map-root-user --net"]
    {
        for order in ["enable", "disable --all-namespaces", "drain", "resume"] {
            assert!(refusal(Side::A, &format!("{under} sdp {order}")).contains("CAP_NET_ADMIN"));
        }
    }
    assert_eq!(covered(), [false, false]);
    assert!(run(Side::A, &format!("{NOBODY} sdp status")).starts_with("Nothing is enabled."));
    output(&mut command(
        Side::A,
        &format!("{NOBODY} --inh-caps +net_admin --ambient-caps +net_admin sdp enable"),
    ));
    assert_eq!(covered(), [true, false]);
}
