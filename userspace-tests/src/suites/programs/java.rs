//! OpenJDK turns the sockets that `com.sun.sdp.conf` names into SDP ones.

use std::fs;
use std::process::Command;

use crate::fixture::{eventually_within, output, Background, Side};

const PORT: u16 = 5021;
const LENGTH: u64 = 1 << 20;
const RULES: &str = "/tmp/java-sdp.conf";

fn log(role: &str) -> String {
    format!("/tmp/java-{role}.log")
}

/// `userspace-tests/java/Echo.java`, which `qemu/build` has compiled.
fn echo(side: Side, role: &str) -> Command {
    let mut java = side.command("java");
    java.args(["-Xint", "-XX:+UseSerialGC", "-Xmx64m", "-Djava.net.preferIPv4Stack=true"]);
    java.arg(format!("-Dcom.sun.sdp.conf={RULES}"));
    java.arg(format!("-Dcom.sun.sdp.debug={}", log(role)));
    java.args(["-cp", "/run/lab", "Echo", role]);
    java.args([Side::B.ipv4().to_string(), PORT.to_string(), LENGTH.to_string()]);
    java
}

pub fn client_and_server() {
    let host = Side::B.ipv4();
    fs::write(RULES, format!("bind {host} {PORT}\nconnect {host} {PORT}\n")).unwrap();
    Side::BOTH.into_iter().for_each(Side::clear_stats);

    let mut server = Background::spawn(&mut echo(Side::B, "server"));
    eventually_within(std::time::Duration::from_secs(180), "the server to listen", || {
        assert_eq!(server.try_wait().unwrap(), None, "the server has ended");
        Side::B.listens("sdp", PORT)
    });
    assert_eq!(output(&mut echo(Side::A, "client")), "the echo is exact\n");
    assert!(server.wait().unwrap().success());

    for (side, role) in [(Side::A, "client"), (Side::B, "server")] {
        let log = fs::read_to_string(log(role)).unwrap();
        assert!(log.contains("socket converted to SDP protocol"), "{role}: {log}");
        let stats = side.stats();
        assert_eq!((stats["tx_bytes"], stats["rx_bytes"]), (LENGTH, LENGTH), "{role}");
    }
}
