//! The choices of `sdp enable`: their text, and which of them decides.

use sdp_protocol::coverage::{covers, Choice, Origin, HOST_NAMESPACE};

struct Socket(u32, &'static str);

impl Origin for Socket {
    fn namespace(&self) -> u32 {
        self.0
    }

    fn cgroups(&self) -> impl Iterator<Item = &[u8]> {
        self.1.split('/').skip(1).map(str::as_bytes)
    }
}

fn choice(line: &str) -> Choice {
    Choice::parse(line).unwrap().unwrap()
}

/// The answer must not depend on the order of the lines.
fn decide(lines: &[&str], socket: &Socket, port: u16) -> bool {
    let choices: Vec<_> = lines.iter().map(|line| choice(line)).collect();
    let is_covered = covers(choices.iter(), socket, port);
    assert_eq!(covers(choices.iter().rev(), socket, port), is_covered, "{lines:?}");
    is_covered
}

#[test]
fn each_scope_is_narrower_than_the_one_before() {
    let socket = Socket(HOST_NAMESPACE, "/system.slice/db@17.service/main");
    let scopes = [
        "all-namespaces",
        "host",
        "cgroup /system.slice",
        "unit db",
        "unit db@17",
        "cgroup /system.slice/db@17.service",
        "cgroup /system.slice/db@17.service/main",
    ];
    assert!(!decide(&[], &socket, 1));
    for (index, wide) in scopes.iter().enumerate() {
        for narrow in &scopes[index + 1..] {
            assert!(decide(&[&format!("disable {wide}"), &format!("enable {narrow}")], &socket, 1));
            assert!(!decide(
                &[&format!("enable {wide}"), &format!("disable {narrow}")],
                &socket,
                1
            ));
        }
    }
}

#[test]
fn a_similar_name_is_another_scope() {
    let socket = Socket(7, "/system.slice/redis-server.service");
    for scope in [
        "host",
        "namespace 8",
        "unit redis",
        "unit redis-server.scope",
        "unit redis-server@1",
        "cgroup /system",
        "cgroup /redis-server.service",
        "cgroup /system.slice/redis-server.service/below",
    ] {
        assert!(!decide(&[&format!("enable {scope}")], &socket, 1), "{scope}");
    }
    assert!(decide(&["enable namespace 7"], &socket, 1));
}

#[test]
fn the_narrowest_choice_has_the_last_word_on_ports() {
    let lines =
        ["enable host except-ports 22", "enable unit web ports 80,8000-8099 except-ports 8050"];
    let covered = |path| {
        let ports = [0, 22, 80, 81, 8000, 8050, 8099, 8100].into_iter();
        ports
            .filter(|&port| decide(&lines, &Socket(HOST_NAMESPACE, path), port))
            .collect::<Vec<_>>()
    };
    assert_eq!(covered("/web.service"), [80, 8000, 8099]);
    assert_eq!(covered("/other.service"), [0, 80, 81, 8000, 8050, 8099, 8100]);
}

#[test]
fn a_line_as_people_type_it_means_what_the_clean_one_does() {
    for (typed, clean) in [
        ("\tENABLE  Host # all of it", "enable host"),
        ("enable --all-namespaces --ports 80, 443-444", "enable all-namespaces ports 80,443-444"),
        ("enable host except-ports 22 except-ports 23", "enable host except-ports 22,23"),
        ("disable\u{a0}unit ssh", "disable unit ssh.service"),
        ("enable unit postgresql@.service", "enable unit postgresql.service"),
        ("forget cgroup /sys/fs/cgroup/a//b/", "forget cgroup /a/b"),
        ("enable cgroup a", "enable cgroup /a"),
    ] {
        assert_eq!((choice(typed), &*choice(typed).to_string()), (choice(clean), clean));
    }
    assert_eq!(Choice::parse("  # nothing"), Ok(None));
}

#[test]
fn a_mistake_names_its_word() {
    let (long, many) = ("x".repeat(256), ["1"; 33].join(","));
    for (line, word, advice) in [
        ("enabel host", "enabel", "enable or disable"),
        ("enable", "", "all-namespaces"),
        ("enable unit", "", "unit's name"),
        ("enable unit \"web\"", "\"web\"", "quotes"),
        ("enable unit web*", "web*", "ASCII"),
        (&format!("enable unit {long}"), &*long, "255"),
        ("enable cgroup /", "/", "below the root"),
        ("enable cgroup /a/../b", "/a/../b", "below the root"),
        ("enable host 80", "80", "ports"),
        ("enable host ports", "", "65535"),
        ("enable host ports 80,", "", "65535"),
        ("enable host ports 0", "0", "65535"),
        ("enable host ports http", "http", "65535"),
        ("enable host ports 9-8", "9-8", "lowest"),
        (&format!("enable host ports {many}"), &*many, "32"),
        ("disable host ports 80", "ports", "only enable"),
    ] {
        let mistake = Choice::parse(line).unwrap_err();
        assert!(mistake.word == word && mistake.advice.contains(advice), "{line}: {mistake:?}");
    }
}
