//! `/etc/sdp.conf`.

use std::fs;
use std::process::Command;

use super::{add, refusal};
use crate::fixture::{module, output, Side};
use crate::Registry;

const FILE: &str = "/etc/sdp.conf";

pub fn register(tests: &mut Registry) {
    add(tests, "permanent::outlasts_the_module", outlasts_the_module).stock_only();
    add(tests, "permanent::mistake_changes_nothing", mistake_changes_nothing).stock_only();
}

/// Runs `sdp` in the initial namespace.
fn sdp(line: &str) -> String {
    output(Command::new("sdp").args(line.split_whitespace()))
}

fn in_force() -> Vec<String> {
    let mut lines: Vec<_> =
        fs::read_to_string("/proc/net/sdp_choices").unwrap().lines().map(String::from).collect();
    lines.sort();
    lines
}

fn outlasts_the_module() {
    sdp("enable --permanent --except-ports 22");
    sdp("disable --permanent --unit ssh");
    sdp("enable --permanent --unit gone");
    sdp("forget --permanent --unit gone");
    sdp("enable --unit passing");
    assert!(refusal(Side::A, "sdp enable --permanent").contains("outlast a boot"));
    module::unload();
    module::load();
    assert!(in_force().is_empty() && sdp("status").contains("not in force"));
    sdp("enable --all-namespaces");
    sdp("restore");
    assert_eq!(in_force(), ["disable unit ssh.service", "enable host except-ports 22"]);
    assert_eq!(sdp("status").matches(" yes\n").count(), 2);
    fs::remove_file(FILE).unwrap();
    sdp("restore");
    assert!(in_force().is_empty());
}

fn mistake_changes_nothing() {
    let text = "enable all-namespaces\n\nenable unit web ports 80-\n";
    fs::write(FILE, text).unwrap();
    sdp("disable");
    for order in ["restore", "enable --permanent --unit db"] {
        let said = refusal(Side::A, &format!("sdp {order}"));
        assert!(said.contains("/etc/sdp.conf:3: error: at `80-`: write ports"), "{said}");
    }
    assert_eq!(
        (in_force(), &*fs::read_to_string(FILE).unwrap()),
        (vec!["disable host".into()], text)
    );
    fs::remove_file(FILE).unwrap();
}
