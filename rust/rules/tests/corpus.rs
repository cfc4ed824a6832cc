//! Replays the fuzzer's corpus, without libFuzzer.

use std::fs;
use std::panic::catch_unwind;

#[test]
fn the_corpus_of_rule_files_replays() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/corpus/parse");
    let paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty());
    for path in paths {
        let input = fs::read(&path).unwrap();
        assert!(catch_unwind(|| sdp_rules::fuzz::check(&input)).is_ok(), "{path:?} fails");
    }
}
