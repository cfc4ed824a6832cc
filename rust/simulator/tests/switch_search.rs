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
    let [(first, seen), (second, more)] =
        [[a, b], [b, a]].map(|programs| search(Case { programs, mishap, resumes: false }));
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

#[test]
#[ignore = "a soak test"]
fn every_ending_with_every_mishap() {
    let programs: [&[Call]; 4] = [
        &[Write, Shutdown, ReadAll],
        &[Shutdown, ReadAll, Close],
        &[Write, Close],
        &[Write, Reset],
    ];
    for mishap in [GiveUp, RemoveDevice, RemoveUnheard, CutLink] {
        for (index, a) in programs.into_iter().enumerate() {
            programs[index..].iter().for_each(|b| both_ways(a, b, Some(mishap), &[SendSwitch]));
        }
    }
}
