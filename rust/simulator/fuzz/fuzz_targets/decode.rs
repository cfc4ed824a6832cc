// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Arbitrary bytes as a message, a Hello and a HelloAck.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| sdp_simulator::fuzz::decode(bytes));
