// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Searches every interleaving of the upgrade with two short programs and one mishap, between peers
//! that do not resume.

use sdp_protocol::upgrade::Action::{self, *};
use sdp_simulator::switch::search::Call::{self, Close, ReadAll, Reset, Shutdown, Write};
use sdp_simulator::switch::search::Mishap::{self, *};
use sdp_simulator::switch::search::{search, Case};

/// Searches with each program as the client. That means little unless some order has `actions`.
#[track_caller]
fn both_ways(a: &'static [Call], b: &'static [Call], mishap: Option<Mishap>, actions: &[Action]) {
    let one_way = |programs| search(Case { programs, mishap, resumes: false });
    let (first, seen) = one_way([a, b]);
    let (second, more) = if a == b { Default::default() } else { one_way([b, a]) };
    println!("{first} and {second} states: {a:?}, {b:?}, {mishap:?}");
    let missing: Vec<_> =
        actions.iter().filter(|it| !seen.contains_key(it) && !more.contains_key(it)).collect();
    assert!(missing.is_empty(), "no interleaving has {missing:?}");
}

#[test]
fn a_request_and_its_reply() {
    both_ways(&[Write, Shutdown, ReadAll], &[ReadAll, Write, Close], None, &[SendSwitch, Conclude]);
}

#[test]
fn a_close_with_bytes_on_their_way() {
    both_ways(&[Write, Write, Close], &[ReadAll], None, &[SendSwitch, Conclude]);
    both_ways(&[Close], &[Write, ReadAll], None, &[ResetTcp]);
}

#[test]
fn a_reset() {
    both_ways(&[Write, Reset], &[ReadAll], None, &[ResetTcp, FallBack]);
}

/// The one who leaves has sent DisConn, so to the other it has closed in good order.
#[test]
fn a_peer_that_goes_back_after_its_end() {
    both_ways(&[Shutdown, ReadAll], &[ReadAll, Shutdown], Some(RemoveDevice), &[SendFin]);
}

#[test]
fn a_side_that_gives_up() {
    both_ways(&[Write, Shutdown], &[ReadAll], Some(GiveUp), &[FallBack]);
}

#[test]
fn a_disconnect_that_is_lost() {
    both_ways(&[Write, Shutdown], &[ReadAll], Some(RemoveUnheard), &[CheckLink, ResetTcp]);
}

#[test]
fn last_bytes_that_are_lost() {
    both_ways(&[Write, Close], &[ReadAll], Some(CutLink), &[ResetTcp]);
}

/// The side that ends last takes the link's failure for the end, while its peer waits for DisConn.
#[test]
fn a_last_disconn_that_is_lost() {
    both_ways(
        &[Write, Shutdown, ReadAll],
        &[ReadAll, Shutdown],
        Some(CutLink),
        &[SendFin, CheckLink],
    );
}

fn every_ending(mishap: Mishap) {
    let programs: [&[Call]; 4] = [
        &[Write, Shutdown, ReadAll],
        &[Shutdown, ReadAll, Close],
        &[Write, Close],
        &[Write, Reset],
    ];
    for (index, a) in programs.into_iter().enumerate() {
        programs[index..].iter().for_each(|b| both_ways(a, b, Some(mishap), &[SendSwitch]));
    }
}

#[test]
#[ignore = "a soak test"]
fn every_ending_with_a_side_that_gives_up() {
    every_ending(GiveUp);
}

#[test]
#[ignore = "a soak test"]
fn every_ending_with_a_device_removed() {
    every_ending(RemoveDevice);
}

#[test]
#[ignore = "a soak test"]
fn every_ending_with_a_device_removed_unheard() {
    every_ending(RemoveUnheard);
}

#[test]
#[ignore = "a soak test"]
fn every_ending_with_a_link_cut() {
    every_ending(CutLink);
}
