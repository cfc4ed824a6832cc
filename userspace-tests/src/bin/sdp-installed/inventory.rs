//! Which files a host has, before installing and after removing.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

/// Rust's own source has more directories than all the rest, and a guest reads them slowly.
const SKIPPED: &str = "usr/src/rustc-";

/// The paths in `/etc`, `/usr` and `/var` under `root`. A directory's ends in a slash.
pub fn take(root: &str) -> BTreeSet<String> {
    let mut paths = BTreeSet::new();
    let mut directories = vec!["etc/".to_owned(), "usr/".into(), "var/".into()];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(Path::new(root).join(&directory)).unwrap().map(Result::unwrap) {
            let mut path = directory.clone() + &entry.file_name().to_string_lossy();
            if entry.file_type().unwrap().is_dir() && !path.starts_with(SKIPPED) {
                path.push('/');
                directories.push(path.clone());
            }
            paths.insert(path);
        }
    }
    paths
}

/// Nothing that bears our name is new, and no file at all in `/usr`. Running a host adds others to
/// `/etc` and `/var`, and `make uninstall` leaves the prefix's shared directories.
pub fn assert_nothing_new() {
    let before = fs::read_to_string("/root/inventory").unwrap();
    let before: BTreeSet<_> = before.lines().map(String::from).collect();
    assert!(before.contains("usr/bin/redis-server"), "the inventory is not this host's");
    let now = take("/");
    let shared = |path: &str| path.starts_with("usr/local/") && path.ends_with('/');
    let ours = |path: &&String| path.contains("sdp") || (path.starts_with("usr/") && !shared(path));
    let left: Vec<_> = now.difference(&before).filter(ours).collect();
    assert!(left.is_empty(), "{left:#?}");
}
