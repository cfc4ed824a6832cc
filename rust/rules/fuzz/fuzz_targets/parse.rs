//! Arbitrary bytes as a rule file.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| sdp_rules::fuzz::check(bytes));
