// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Arbitrary bytes as the headers of datagrams, and as events in a table of destinations.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| sdp_simulator::fuzz::datagram(bytes));
