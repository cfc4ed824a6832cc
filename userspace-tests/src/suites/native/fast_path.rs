//! How buffered data travels, as the counters show it.

use super::traffic::{both, counted, exchange, receive, send, transfer, KIB, MIB};
use crate::fixture::Transport::Sdp;
use crate::fixture::{eventually, int_option, parameter, Side, Stats};
use crate::Registry;

const ROUNDS: u64 = 100;

pub fn register(tests: &mut Registry) {
    let mut add = |name: &str, test: fn()| {
        tests.add(format!("native::{name}"), test).exclusive();
    };
    add("small_messages_are_inline", small_messages_are_inline);
    add("large_messages_are_not_inline", large_messages_are_not_inline);
    add("inlining_can_be_turned_off", inlining_can_be_turned_off);
    add("credits_ride_on_replies", credits_ride_on_replies);
    add("small_writes_are_gathered", small_writes_are_gathered);
    add("buffers_grow_and_shrink", buffers_grow_and_shrink);
    add("a_stalled_reader_stops_the_credits", a_stalled_reader_stops_the_credits);
}

fn ping_pong() -> [Stats; 2] {
    counted(|| {
        let (client, server) = Sdp.pair();
        (0..ROUNDS).for_each(|_| exchange(&client, &server));
    })
}

fn small_messages_are_inline() {
    for stats in ping_pong() {
        assert!(stats["inline sends"] >= ROUNDS);
    }
}

fn large_messages_are_not_inline() {
    let [a, _] = counted(|| {
        let (client, server) = Sdp.pair();
        for _ in 0..ROUNDS {
            send(&client, KIB, KIB);
            receive(&server, KIB, KIB);
        }
    });
    assert!(a["post_send SDP_MID_DATA"] >= ROUNDS);
    assert!(a["inline sends"] < ROUNDS / 4, "only messages without payload are small enough");
}

fn inlining_can_be_turned_off() {
    let _off = parameter("sdp_inline_thresh", 0);
    for stats in ping_pong() {
        assert_eq!((stats["inline sends"], stats["tx_bytes"]), (0, 64 * ROUNDS));
    }
}

fn credits_ride_on_replies() {
    for stats in ping_pong() {
        assert!((ROUNDS..=ROUNDS + ROUNDS / 10).contains(&stats["post_send SDP_MID_DATA"]));
    }
}

fn small_writes_are_gathered() {
    const WRITES: usize = 10_000;
    let [a, _] = counted(|| {
        let (client, server) = Sdp.pair();
        both(|| send(&client, 16 * WRITES, 16), || receive(&server, 16 * WRITES, 16 * KIB));
    });
    assert_eq!(a["sdp_sendmsg() calls"], WRITES as u64);
    assert!(a["post_send SDP_MID_DATA"] < WRITES as u64 / 2);
}

fn buffers_grow_and_shrink() {
    let [a, b] = counted(|| {
        let (client, server) = Sdp.pair();
        let payload = || int_option(&client, libc::IPPROTO_TCP, libc::TCP_MAXSEG).unwrap() as usize;
        let initial = payload();
        eventually("the buffers to grow", || {
            transfer(&client, &server, MIB, 32 * KIB);
            payload() > 4 * initial
        });
        eventually("the idle buffers to shrink", || payload() <= initial);
        transfer(&client, &server, 64 * KIB, 32 * KIB);
    });
    assert!(a["post_send SDP_MID_CHRCVBUF"] >= 2);
    assert!(b["post_send SDP_MID_CHRCVBUF_ACK"] >= 2);
}

fn a_stalled_reader_stops_the_credits() {
    const TOTAL: usize = 4 * MIB;
    let [_, b] = counted(|| {
        let (client, server) = Sdp.pair();
        let reader = || {
            eventually("the credits to run out", || Side::A.stats()["send_miss_no_credits"] > 0);
            assert!(Side::A.stats()["tx_bytes"] < TOTAL as u64);
            receive(&server, TOTAL, 32 * KIB);
        };
        both(|| send(&client, TOTAL, 32 * KIB), reader);
    });
    assert_eq!(b["rx_bcopy_bytes"], TOTAL as u64);
    assert!(b["post_send_credits"] > 0);
}
