// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A hostile peer and arbitrary calls against one endpoint.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| sdp_simulator::fuzz::endpoint(bytes));
