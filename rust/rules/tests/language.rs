//! What rule files mean. Files outlive releases, so an expectation here never changes.

use std::io;
use std::path::Path;

use sdp_rules::{Destination, RuleFile, Severity, DIAGNOSTIC_LIMIT, SIZE_LIMIT};

const CLEAN: &str = "\
log min-level 7 destination file libsdp.log
use tcp client ssh* *:22
use sdp server redis-server 192.0.2.0/24:6379-6380
use both client * [2001:db8::a]/64:*
";

fn parse(text: &str) -> RuleFile {
    RuleFile::parse(text.as_bytes())
}

fn matches(endpoint: &str, address: &str) -> bool {
    let file = parse(&format!("use sdp client * {endpoint}"));
    file.rules[0].endpoint.contains(address.parse().unwrap())
}

#[test]
fn untidy_files_mean_what_the_clean_one_means() {
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = [b"# caf\xe9\n", CLEAN.as_bytes()].concat();
    let texts = [
        CLEAN.into(),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n \t\n  "),
        CLEAN.replace('\n', " # use sdp\n"),
        CLEAN.replace('\n', "#\n\u{feff}"),
        CLEAN.replace(' ', "\t"),
        CLEAN.replace(' ', "\u{a0}"),
        CLEAN.trim_end().into(),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace("use", "USE").replace("client", "Client").replace("db8::a", "DB8::A"),
        CLEAN.replace("client", "connect").replace(" server", " listen"),
        CLEAN.replace("[2001:db8::a]/64", "2001:db8::a/64"),
        CLEAN.replace("[2001:db8::a]/64", "[2001:db8::a/64]"),
        CLEAN.replace("/24:6379-6380", " / 24 : 6379 - 6380"),
        CLEAN.replace("*:22", "0.0.0.0:22-22"),
        CLEAN.replace("min-level 7 ", "min-level 7\nLOG "),
        CLEAN.replace("min-level 7 ", "").replace(".log", ".log Min-Level 7"),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16, latin1]) {
        let file = RuleFile::parse(&bytes);
        assert_eq!(file.diagnostics, [], "{}", bytes.escape_ascii());
        assert_eq!(file.to_string(), CLEAN, "{}", bytes.escape_ascii());
    }
}

#[test]
fn addresses_match_as_in_libsdp() {
    for (endpoint, address, expected) in [
        ("*:*", "[::1]:0", true),
        ("0.0.0.0:80", "[2001:db8::1]:80", true),
        ("192.0.2.1:*", "192.0.2.1:9", true),
        ("192.0.2.1:*", "192.0.2.2:9", false),
        ("192.0.2.1/32:*", "192.0.2.1:9", true),
        ("192.0.2.1/0:*", "192.0.2.1:9", true),
        ("192.0.2.1/0:*", "192.0.2.2:9", false),
        ("192.0.2.0/25:*", "192.0.2.127:9", true),
        ("192.0.2.0/25:*", "192.0.2.128:9", false),
        ("192.0.2.1/24:*", "192.0.2.1:9", false),
        ("192.0.2.0/24:*", "[::ffff:192.0.2.7]:9", true),
        ("192.0.2.0/24:*", "[2001:db8::1]:9", false),
        ("::ffff:192.0.2.7:*", "[::ffff:192.0.2.7]:9", true),
        ("2001:db8::1:80", "[2001:db8::1]:80", true),
        ("2001:db8::1/64:*", "[2001:db8::2]:80", true),
        ("2001:db8::/64:*", "[2001:db8:0:1::]:80", false),
        ("::/0:*", "[::1]:80", false),
        (":::*", "[::]:80", true),
        (":::*", "0.0.0.0:80", false),
        ("*:10-20", "192.0.2.1:9", false),
        ("*:10-20", "192.0.2.1:10", true),
        ("*:10-20", "192.0.2.1:20", true),
        ("*:10-20", "192.0.2.1:21", false),
    ] {
        assert_eq!(matches(endpoint, address), expected, "{endpoint} against {address}");
    }
}

#[test]
fn programs_match_as_shell_patterns() {
    let pattern = &parse("use sdp client [rv]*-?li *:*").rules[0].program;
    assert!(pattern.matches(c"redis-cli") && pattern.matches(c"valkey-cli"));
    assert!(!pattern.matches(c"Redis-cli") && !pattern.matches(c"redis-client"));
}

#[test]
fn a_mistake_is_named_and_ends_the_rules() {
    for (line, cause) in [
        ("usr sdp client * *:*", "expected `use` or `log`, found `usr`"),
        ("use rdma client * *:*", "expected `sdp`, `tcp` or `both`, found `rdma`"),
        ("use sdp", "`client` or `connect`, found the end of the line"),
        ("use sdp client *:*", "expected a program and then ADDRESS:PORT"),
        ("use sdp client * 192.0.2.1", "`192.0.2.1` has no port"),
        ("use sdp client * 2001:db8::1", "`2001:db8::1` has no port"),
        ("use sdp client * [2001:db8::1]", "`[2001:db8::1]` has no port"),
        ("use sdp client * db.example:80", "`db.example` is not an IP address"),
        ("use sdp client * 192.0.2.0/33:*", "`33` is not a prefix length"),
        ("use sdp client * *:65536", "`65536` is not a port"),
        ("use sdp client * *:80,443", "`80,443` is not a port"),
        ("use sdp client * *:80–90", "`80\\u{2013}90` is not a port"),
        ("use sdp client * *:80 90", "unexpected `90`"),
        ("use sdp client a\0 *:*", "this is not text"),
        ("log min-level high", "`high` is not a level"),
        ("log min-level 1 destination file", "expected a path"),
    ] {
        let file = parse(&format!("use tcp client * *:22\r\n\r\n{line}\nuse sdp client * *:*"));
        let message = file.first_mistake().expect(line).message(Path::new("x.conf"));
        assert!(message.starts_with("x.conf:3: error: ") && message.contains(cause), "{message}");
        assert_eq!(file.rules.len(), 1);
        assert_eq!(file.log, Default::default());
    }
}

#[test]
fn rules_that_cannot_be_meant_are_kept_with_a_warning() {
    for (rule, cause) in [
        ("* 192.0.2.1/24:*", "write 192.0.2.0/24"),
        ("* ::/0:*", "write `*`"),
        ("* *:90-80", "write 80-90"),
        ("/usr/bin/curl *:*", "without its directory"),
        ("\"curl\" *:*", "quotes"),
    ] {
        let file = parse(&format!("use sdp client {rule}"));
        assert_eq!((file.rules.len(), file.diagnostics[0].severity), (1, Severity::Warning));
        assert!(file.diagnostics[0].cause.contains(cause), "{:?}", file.diagnostics);
    }
}

#[test]
fn warnings_do_not_crowd_out_a_mistake() {
    let file = parse(&("use sdp client * *:9-1\n".repeat(100) + &"oops\n".repeat(100)));
    assert_eq!(file.first_mistake().unwrap().line, 101);
    assert_eq!(file.diagnostics.len(), 2 * DIAGNOSTIC_LIMIT);
}

#[test]
fn later_log_statements_amend_earlier_ones() {
    let log = parse("log destination syslog min-level 3\nlog min-level 8\nlog").log;
    assert_eq!((log.destination, log.min_level), (Destination::Syslog, 8));
}

#[test]
fn a_file_over_the_limit_is_refused() {
    assert!(RuleFile::read(&vec![b'#'; SIZE_LIMIT][..]).is_ok());
    assert_eq!(RuleFile::read(io::repeat(b'#')).unwrap_err().kind(), io::ErrorKind::FileTooLarge);
}

#[test]
fn datagram_rules_are_a_kind_apart() {
    assert_eq!(parse(CLEAN).datagram_rules, []);
    // A program may be called that.
    let file = parse("use sdp client datagram *:*");
    assert_eq!((file.rules.len(), file.datagram_rules.len()), (1, 0));

    let file = parse(&format!("USE udp Datagram dig # x\nuse sdp datagram iperf*\n{CLEAN}"));
    assert_eq!(file.to_string(), format!("{CLEAN}use udp datagram dig\nuse sdp datagram iperf*\n"));
    for mistake in [
        "use tcp datagram *",
        "use both datagram *",
        "use sdp datagram",
        "use sdp datagram * *:*",
        "use udp client * *:*",
    ] {
        let file = parse(&format!("{mistake}\nuse sdp datagram *"));
        assert!(file.first_mistake().is_some() && file.datagram_rules.is_empty(), "{mistake}");
    }
}
