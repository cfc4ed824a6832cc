//! Programs that we did not write work with the module as Debian ships them, and so does the demo.

mod java;
mod tshark;

use std::process::Command;
use std::time::Duration;

use crate::fixture::qperf::Qperf;
use crate::fixture::{kernel, module, output, Side};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    tests.add("programs::demo", demo).exclusive().rxe_only().timeout(240);
    for test in ["sdp_lat", "sdp_bw"] {
        for (name, size) in [("1_byte", 1), ("64_kib", 64 << 10), ("1_mib", 1 << 20)] {
            let name = format!("programs::qperf_{test}_{name}");
            tests.add(name, move || qperf(test, size)).exclusive();
        }
    }
    tests.add("programs::java", java::client_and_server).exclusive().timeout(240);
    tests.add("programs::tshark", tshark::decodes_a_connection).exclusive().rxe_only().timeout(240);
}

/// The demo checks its own checksums and counters, and fails if they are wrong.
fn demo() {
    module::unload();
    let said = output(&mut Command::new("sdp-demo"));
    print!("{said}");
    module::set_up();
    let native = ["$ insmod sdp.ko", "MiB/s", "All three are equal.", "sdp_lat:", "sdp_bw:"];
    for part in native.into_iter().chain(["redis-cli[", " upgraded ", "went by RDMA"]) {
        assert!(said.contains(part), "the demo did not say {part:?}");
    }
}

fn qperf(test: &str, size: usize) {
    Side::BOTH.into_iter().for_each(Side::clear_stats);
    // qperf stops by the clock, and a whole message must have time to go there and back.
    let time = kernel().stretch(Duration::from_secs(if size > 64 << 10 { 4 } else { 1 }));
    let figure = Qperf::start().measure_for(test, size, time);
    let [a, b] = Side::BOTH.map(Side::stats);
    println!("{figure}\na: {a:?}\nb: {b:?}");

    assert!(figure > 0.0);
    assert_eq!((a["connects"], b["accepts"]), (1, 1));
    assert_eq!(a["protocol_errors"] + b["protocol_errors"], 0);
    assert!(b["rx_bytes"] >= size as u64);
    if test == "sdp_lat" {
        assert!(a["rx_bytes"] >= size as u64);
    }
    // qperf's 64 KiB is exactly the threshold, which only a longer write exceeds.
    assert_eq!(a["post_send SDP_MID_SRCAVAIL"] > 0, size > 64 << 10);
}
