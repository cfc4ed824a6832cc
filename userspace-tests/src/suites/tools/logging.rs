//! The library's log, and what it says about a faulty rule file.

use std::fs::{self, Permissions};
use std::os::unix::fs::{symlink, PermissionsExt};
use std::os::unix::net::UnixDatagram;

use super::probe::{free_address, PRELOADED};
use crate::fixture::launch::{command, scratch, write};
use crate::fixture::Side;
use crate::Registry;

const NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

pub fn register(tests: &mut Registry) {
    tests.add("tools::log_levels", levels).stock_only();
    tests.add("tools::log_destinations", destinations).stock_only();
    tests.add("tools::log_names_a_faulty_file", faulty_files).stock_only();
}

/// What a program prints on standard error as it tries one connection.
fn stderr(under: &str, rules: impl AsRef<[u8]>) -> String {
    let mut probe = command(Side::A, &format!("{under} sdp-probe connect {}", free_address()));
    let outcome = probe.env("LIBSDP_CONFIG_FILE", write("rules", rules)).output().unwrap();
    assert!(outcome.stdout.starts_with(b"Connection refused"), "{outcome:?}");
    String::from_utf8(outcome.stderr).unwrap()
}

fn levels() {
    const RULES: &str = "use sdp client * *:1\nuse sdp client other *:*\nuse tcp client sdp-* *:*";
    let all =
        ["2 rules for this program", "called", "line 1:", "line 3:", "line 3 matches", ": TCP"];
    for (level, count) in [(9, 0), (7, 1), (4, 2), (3, 4), (2, 5), (1, 6)] {
        for under in [PRELOADED, "sdp run --supervise"] {
            let log = stderr(under, format!("{RULES}\nlog min-level {level}"));
            assert_eq!(log.lines().count(), count, "{log}");
            for (line, part) in log.lines().zip(&all[all.len() - count..]) {
                assert!(line.starts_with("sdp-probe[") && line.contains(part), "{log}");
            }
        }
    }
}

fn destinations() {
    let to = |under: &str, destination: &str| {
        let rules = format!("use tcp client * *:*\nlog min-level 7 destination {destination}");
        assert_eq!(stderr(&format!("{under} {PRELOADED}"), rules), "");
    };
    let logged = |path: &str| fs::read_to_string(path).is_ok_and(|log| log.ends_with(": TCP\n"));
    let (directory, name) = (scratch(), format!("log-{}", std::process::id()));

    to("", &format!("file {directory}/{name}"));
    assert!(logged(&format!("/var/log/{name}")));
    to(NOBODY, &format!("file {name}"));
    assert!(logged(&format!("/tmp/{name}.65534/log")));
    to(NOBODY, &format!("file {directory}/mine"));
    assert!(logged(&format!("{directory}/mine.65534/log")));

    // Neither a link nor another user's directory is written through.
    symlink(format!("{directory}/mine.65534"), format!("{directory}/link.65534")).unwrap();
    fs::remove_file(format!("{directory}/mine.65534/log")).unwrap();
    to(NOBODY, &format!("file {directory}/link"));
    assert!(!logged(&format!("{directory}/mine.65534/log")));
    let foreign = format!("{directory}/foreign.65534");
    fs::create_dir(&foreign).unwrap();
    fs::set_permissions(&foreign, Permissions::from_mode(0o777)).unwrap();
    to(NOBODY, &format!("file {directory}/foreign"));
    assert!(!logged(&format!("{foreign}/log")));

    let syslog = UnixDatagram::bind("/dev/log").unwrap();
    to("", "syslog");
    fs::remove_file("/dev/log").unwrap();
    let mut buffer = [0; 512];
    let mut lines = std::iter::repeat_with(|| {
        let length = syslog.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..length]).into_owned()
    });
    assert!(lines.any(|line| line.starts_with("<14>sdp-probe[") && line.ends_with(": TCP\n")));
}

fn faulty_files() {
    let file = format!("{}/rules", scratch());
    let log = stderr(PRELOADED, "log min-level 7\nuse tcp client * *:*\nuse sdp clinet * *:*");
    let lines: Vec<_> = log.lines().collect();
    assert!(lines[0].contains(&format!("{file}:3: error: ")) && lines[0].contains("`clinet`"));
    assert!(lines[1].ends_with(": TCP"), "the rules before the mistake count: {log}");
    assert!(stderr(PRELOADED, vec![b'#'; (1 << 20) + 1]).contains("larger than 1 MiB"));
    for (setting, cause) in [
        ("LIBSDP_CONFIG_FILE=/nowhere", "/nowhere: No such file"),
        ("LIBSDP_CONFIG_FILE=/dev/zero", "/dev/zero: not a regular file"),
        ("LIBSDP_MODE=strcit", "LIBSDP_MODE is \"strcit\""),
    ] {
        let log = stderr(&format!("{PRELOADED} {setting}"), "");
        assert!(log.contains(cause), "{log}");
    }
}
