//! What `make test` runs on the debug kernel, which is slow. Its other tests run in `make soak`.
//!
//! Debian's kernel already shows that results are right. A test earns its place here by freeing
//! memory or taking locks in a way of its own, or by depending on the kind of device. One that adds
//! or removes a device costs as much as thirty that do not.

use crate::fixture::Provider;
use crate::harness::Choice::{self, All, One, OneIn};

const ON_BOTH: &[Choice] = &[
    One("lab::two_cpus_are_in_use"),
    One("costs::busy_poll::upgraded"),
    All("paths::carries::"),
    One("paths::notification::comes_after_a_reset"),
    One("paths::placement::unmapping_races_writes"),
    One("paths::placement::munmap_fork_and_exit"),
    One("programs::qperf_sdp_bw_64_kib"),
    One("datagram::paths::refusals"),
    All("upgrade::boundary::"),
    All("upgrade::load::"),
    All("upgrade::failover::moves::"),
    All("upgrade::rejoining::"),
    All("upgrade::low_water::"),
    One("upgrade::modes::strict"),
    One("upgrade::reasons::forged_claim"),
    One("peer::malformed::during_zero_copy"),
    One("peer::keys::dead_after_the_call"),
    One("faults::allocation::send"),
    One("faults::allocation::close"),
    One("safety::protections::set_later"),
    One("safety::readers::mapping_receive"),
    All("safety::remapping::"),
    One("safety::shares::unloading_spares_orphans"),
];

const ON_SOFT_ROCE: &[Choice] = &[
    All("native::"),
    OneIn(4, "differential::sdp::"),
    All("differential::differences::"),
    One("streams::sdp::around_the_zero_copy_threshold"),
    One("streams::sdp::one_write_of_mib_2"),
    One("streams::sdp::both_ends_send_mib_2"),
    One("streams::sdp::signal_in_a_zero_copy_send"),
    One("streams::sdp::device_without_fast_registration"),
    One("streams::sdp::restarts_10"),
    One("streams::sdp::resets_before_accept_20"),
    One("streams::sdp::never_accepts"),
    One("datagram::paths::by_size"),
    One("datagram::paths::restarted_peer"),
    One("datagram::paths::closed_peer"),
    One("datagram::paths::better_match"),
    All("upgrade::unseen::"),
    All("upgrade::onlookers::"),
    One("upgrade::modes::auto_by_age"),
    One("upgrade::modes::strict_hides_a_plain_client"),
    All("upgrade::modes::both_"),
    One("upgrade::reasons::peer_refused"),
    One("upgrade::reasons::few_queue_pairs"),
    One("upgrade::reasons::closing"),
    One("upgrade::failover::device_removed::zero_copy"),
    One("upgrade::failover::last_bytes_after_close"),
    One("upgrade::failures::device_removed"),
    One("upgrade::giving_way::tls_with_a_blocked_reader"),
    One("upgrade::giving_way::tls_records_that_came_by_rdma"),
    One("inheritance::mode::ipv6"),
    One("upgrade::failures::packets_lost"),
    One("peer::handshake::bad_greetings"),
    One("peer::keys::late_repeat_of_a_read"),
    One("faults::pointers::calls"),
    One("faults::churn::listener"),
    One("faults::auto::churn::listener"),
    One("faults::network::loss"),
    One("faults::paths::peer_death"),
    One("safety::calls::poll_never_sleeps"),
    All("safety::leases::"),
    One("safety::memory::inherited_listener"),
    One("tunnels::changes::owner"),
    One("operating::enable::open_listener"),
    One("operating::enable::narrowest_wins"),
    One("operating::harmless::mptcp"),
    One("operating::harmless::other_protocols"),
    One("operating::containers::choice_ends_with_its_namespace"),
    One("operating::drain::lists_what_cannot_move"),
    One("operating::races::choices_change"),
    One("operating::races::module_goes"),
];

const ON_SOFT_IWARP: &[Choice] = &[
    All("native::ipv4_"),
    One("native::ipv6_is_carried_by_rdma"),
    One("native::dual_stack_listener"),
    One("native::no_listener_is_econnrefused"),
    One("native::a_silent_peer_is_etimedout"),
    One("native::avoids_the_ports_of_tcp"),
    One("native::keepalive_at_level_27"),
    One("native::rmmod_waits_for_the_last_socket"),
    All("native::small_"),
    One("native::buffers_grow_and_shrink"),
    One("native::a_stalled_reader_stops_the_credits"),
    All("native::zero_copy_"),
    One("datagram::paths::iwarp_stays_on_udp"),
    One("peer::keys::sink_is_dead_after_the_call"),
    One("peer::handshake::hang_ups"),
    One("peer::handshake::no_soft_iwarp_by_default"),
    One("peer::replay::claims_nothing"),
    One("operating::harmless::the_kernels_sockets"),
];

pub fn choices(provider: Provider) -> Vec<Choice> {
    match provider {
        Provider::Rxe => [ON_BOTH, ON_SOFT_ROCE].concat(),
        Provider::Siw => [ON_BOTH, ON_SOFT_IWARP].concat(),
    }
}
