//! What a guest runs whose devices imitate a card. `make test` has a short set, on `strict` alone.

use crate::harness::Choice::{self, All, One};

const ON_ALL: &[Choice] = &[
    All("native::ipv4_"),
    One("native::ipv6_is_carried_by_rdma"),
    One("native::buffers_grow_and_shrink"),
    One("native::a_stalled_reader_stops_the_credits"),
    All("streams::sdp::"),
    One("costs::busy_poll::native"),
    One("datagram::paths::by_size"),
    One("datagram::paths::restarted_peer"),
    One("datagram::paths::closed_peer"),
    One("faults::network::loss"),
    One("faults::churn::listener"),
    All("upgrade::failover::moves::"),
    One("upgrade::failover::last_bytes_after_close"),
    One("upgrade::failover::roce_dropped::zero_copy"),
    One("upgrade::failover::device_removed::detached"),
    One("tools::self_test::with_a_peer"),
];

const WITH_ZERO_COPY: &[Choice] = &[
    All("native::zero_copy_"),
    One("paths::carries::src_avail"),
    One("paths::carries::sendfile_to_src_avail"),
    One("paths::carries::msg_zerocopy_to_src_avail"),
    One("paths::notification::comes_after_a_reset"),
    One("paths::sendfile_outlives_its_socket"),
];

/// `strict` registers too little at a time for a reader to go on offering its pages, and makes no
/// mappings. The self-test proves its Writes.
const WITH_WRITES: &[Choice] = &[
    One("paths::carries::sink_avail"),
    One("paths::carries::nonblocking_to_sink_avail"),
    One("paths::carries::msg_zerocopy_to_sink_avail"),
    One("paths::carries::placement"),
    One("paths::placement::writes_are_ordered_with_the_stream"),
    One("paths::placement::a_mapping_spans_windows"),
    One("faults::paths::peer_death"),
    All("safety::remapping::"),
    One("safety::leases::follow_the_program"),
];

const SHORT_SET: &[Choice] = &[
    One("native::buffers_grow_and_shrink"),
    One("streams::sdp::around_the_zero_copy_threshold"),
    One("datagram::paths::by_size"),
    One("upgrade::failover::moves::zero_copy"),
    One("tools::self_test::with_a_peer"),
];

pub fn choices(card: &str) -> Vec<Choice> {
    match card {
        "hns" | "unknown" => ON_ALL.into(),
        "strict" => [ON_ALL, WITH_ZERO_COPY].concat(),
        _ => [ON_ALL, WITH_ZERO_COPY, WITH_WRITES].concat(),
    }
}

pub fn short_set(card: &str) -> &'static [Choice] {
    if card == "strict" {
        SHORT_SET
    } else {
        &[]
    }
}
