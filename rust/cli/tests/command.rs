//! What the command does without the module: help, exit statuses and `config check`.

use std::fs;
use std::process::Command;

/// The exit status, standard output and standard error.
fn sdp(arguments: &[&str]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sdp"));
    // The loader skips a preload that is no library, and these programs make no socket.
    let library = env!("CARGO_BIN_EXE_sdp");
    let outcome = command.args(arguments).env("LIBSDP_LIBRARY", library).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (outcome.status.code().unwrap(), text(outcome.stdout), text(outcome.stderr))
}

fn file(name: &str, contents: &str) -> String {
    let path = format!("{}/{name}", env!("CARGO_TARGET_TMPDIR"));
    fs::write(&path, contents).unwrap();
    path
}

#[test]
fn every_subcommand_has_help_and_completions() {
    let (status, overview, _) = sdp(&["--help"]);
    assert_eq!(status, 0);
    let scripts = ["bash", "zsh", "fish"].map(|shell| sdp(&["completions", shell]).1);
    for name in [
        "enable",
        "disable",
        "forget",
        "restore",
        "status",
        "drain",
        "resume",
        "run",
        "sockets",
        "stats",
        "check",
        "config",
        "completions",
    ] {
        assert!(overview.contains(name) && scripts.iter().all(|script| script.contains(name)));
        let (status, help, _) = sdp(&[name, "--help"]);
        assert!(status == 0 && help.contains(&format!("Usage: sdp {name}")), "{help}");
    }
    assert_eq!(sdp(&["--version"]).1, format!("sdp {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_wrong_command_line_exits_with_2() {
    for (line, hint) in [
        ("", "Usage:"),
        ("socket", "'sockets'"),
        ("run", "<PROGRAM>"),
        ("run --mode fast true", "auto, strict, native"),
        ("run --mdoe strict true", "--mode"),
        ("stats --watch 0", "from 0.1 to 86400"),
        ("stats --watch nan", "from 0.1 to 86400"),
        ("enable --unit a --all-namespaces", "cannot be used with"),
        ("enable --ports 80-", "from 1 to 65535"),
        ("disable --cgroup /", "below the root"),
        ("check 192.0.2.2", "HOST:PORT"),
        ("check 2001:db8::2", "[2001:db8::2]:6379"),
        ("check b:0", "from 1 to 65535"),
    ] {
        let (status, said, complaint) = sdp(&line.split_whitespace().collect::<Vec<_>>());
        assert!(status == 2 && said.is_empty() && complaint.contains(hint), "{line}: {complaint}");
    }
}

#[test]
fn run_exits_as_env_does() {
    assert_eq!(sdp(&["run", "sh", "-c", "exit 42"]).0, 42);
    assert_eq!(sdp(&["run", "echo", "--mode", "--", "-h"]).1, "--mode -- -h\n");
    assert_eq!(sdp(&["run", "--", "no-such-program"]).0, 127);
    assert_eq!(sdp(&["run", &file("data", "")]).0, 126);
    assert_eq!(sdp(&["run", "--config", "/nowhere", "true"]).0, 125);
    let (status, said, complaint) = sdp(&["run", "--config", &file("bad", "oops"), "echo"]);
    assert!(status == 125 && said.is_empty() && complaint.contains("bad:1: error"), "{complaint}");
}

#[test]
fn config_check_prints_the_meaning_or_every_mistake() {
    let good = file("good", "USE Both Listen nginx 192.0.2.1/24:80 # web\r\n");
    let (status, meaning, warning) = sdp(&["config", "check", &good]);
    assert_eq!(
        meaning,
        "log min-level 9 destination stderr\nuse both server nginx 192.0.2.1/24:80\n"
    );
    assert!(status == 0 && warning.starts_with(&format!("{good}:1: warning: ")));

    let faulty = file("faulty", "use sdp\n\nuse tcp client * *:http\n");
    let (status, meaning, mistakes) = sdp(&["config", "check", &faulty]);
    let places: Vec<_> =
        mistakes.lines().filter_map(|line| line.split(": error: ").next()).collect();
    assert_eq!((status, &*meaning), (1, ""));
    assert_eq!(places, [format!("{faulty}:1"), format!("{faulty}:3")]);

    let (status, _, refusal) = sdp(&["config", "check", "/dev/zero"]);
    assert_eq!((status, &*refusal), (1, "sdp: /dev/zero: larger than 1 MiB\n"));
}

#[test]
fn a_file_of_choices_means_the_same_however_it_was_saved() {
    let clean = "enable host except-ports 22\ndisable unit ssh.service\n";
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let meaning = |bytes: &[u8]| {
        let path = file("choices", "");
        fs::write(&path, bytes).unwrap();
        sdp(&["restore", "--dry-run", &path])
    };
    for bytes in [
        clean.replace('\n', "\r\n").into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        format!("\u{feff}{}", clean.trim_end()).into_bytes(),
        [b"# caf\xe9\n", clean.as_bytes()].concat(),
        utf16(&format!("\u{feff}{clean}")),
    ] {
        assert_eq!(meaning(&bytes), (0, clean.into(), String::new()));
    }
    assert!(meaning(&utf16(clean)).2.contains("choices:1: error: it has NUL bytes"));

    let (status, said, mistakes) =
        meaning(b"enable host\n\nenable \x1b[2J\ndisable host\nenable namespace 7\n");
    assert_eq!((status, &*said), (1, ""));
    for part in [
        ":3: error: at `\\u{1b}[2J`",
        ":4: error: line 1 has made",
        ":5: error: a namespace's number",
    ] {
        assert!(mistakes.contains(part), "{mistakes}");
    }
}
