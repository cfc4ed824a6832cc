//! What must hold for any input. The fuzzer searches with it, and a test replays its corpus.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::{Hosts, Rule, RuleFile, DIAGNOSTIC_LIMIT};

/// Panics if the parser or the matcher misbehaves on `bytes`.
pub fn check(bytes: &[u8]) {
    let file = RuleFile::parse(bytes);
    assert!(file.diagnostics.len() <= 2 * DIAGNOSTIC_LIMIT);
    for diagnostic in &file.diagnostics {
        assert!(diagnostic.cause.len() < 2048 && !diagnostic.cause.contains(char::is_control));
    }
    if let Some(mistake) = file.first_mistake() {
        assert!(file.rules.iter().all(|rule| rule.line < mistake.line));
        assert!(file.datagram_rules.iter().all(|rule| rule.line < mistake.line));
    }

    let clean = file.to_string();
    let untidy = format!("\u{feff}{}", clean.replace(' ', " \t").replace('\n', " # x\r\n"));
    for text in [clean, untidy] {
        let again = RuleFile::parse(text.as_bytes());
        assert_eq!(again.first_mistake(), None);
        assert_eq!(again.log, file.log);
        assert!(again.rules.iter().map(meaning).eq(file.rules.iter().map(meaning)));
        let [ours, theirs] = [&again, &file].map(|file| &file.datagram_rules);
        assert!(ours.iter().map(ToString::to_string).eq(theirs.iter().map(ToString::to_string)));
    }
    file.rules.iter().for_each(check_matching);
}

fn meaning(rule: &Rule) -> Rule {
    Rule { line: 0, ..rule.clone() }
}

/// A rule that draws no warning matches the address that it names, and no port beyond its own.
fn check_matching(rule: &Rule) {
    rule.program.matches(c"redis-server");
    let endpoint = &rule.endpoint;
    let named = match endpoint.hosts {
        Hosts::Any => [Ipv4Addr::BROADCAST.into(), Ipv6Addr::LOCALHOST.into()],
        Hosts::Network { address, .. } => [address; 2],
    };
    for host in named {
        let inside = endpoint.contains((host, *endpoint.ports.start()).into());
        assert!(inside || endpoint.doubt().is_some());
        if let Some(beyond) = endpoint.ports.end().checked_add(1) {
            assert!(!endpoint.contains((host, beyond).into()));
        }
    }
}
