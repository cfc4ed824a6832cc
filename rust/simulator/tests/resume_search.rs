// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Searches every interleaving of moves to RDMA and back with two short programs and one mishap.

use sdp_protocol::upgrade::Action::{self, *};
use sdp_simulator::switch::search::Call::{self, *};
use sdp_simulator::switch::search::Mishap::{self, *};
use sdp_simulator::switch::search::{search, Case};

/// That means little unless, in some order, one side carries out each action so many times.
#[track_caller]
fn covers(programs: [&'static [Call]; 2], mishap: Option<Mishap>, actions: &[(Action, usize)]) {
    let (states, seen) = search(Case { programs, mishap, resumes: true });
    println!("{states} states: {programs:?}, {mishap:?}");
    let missing: Vec<_> = actions.iter().filter(|(it, times)| seen.get(it) < Some(times)).collect();
    assert!(missing.is_empty(), "no interleaving has {missing:?}");
}

const RESUMES: &[(Action, usize)] = &[(Replay, 1), (ReadResume, 1), (Rejoin, 1)];
const TWICE: &[(Action, usize)] = &[(SendSwitch, 2), (Replay, 2)];

#[test]
fn bytes_that_are_acknowledged_and_lost() {
    covers([&[ReadAll], &[Write, Close]], Some(Swallow), RESUMES);
}

/// The receiver may or may not have had the Switch and the payload, and the sender cannot tell.
#[test]
fn a_replay_with_and_without_a_record() {
    covers([&[AwaitLink, Write, Leave, Shutdown], &[ReadAll]], None, RESUMES);
}

#[test]
fn a_switch_that_comes_after_the_replay() {
    covers([&[AwaitLink, Write, Leave], &[ReadOne]], Some(Delay), &[(DiscardUnread, 1)]);
}

#[test]
fn two_moves_each_way_and_a_close() {
    covers([&[AwaitLink, Leave, Ask, AwaitLink, Write, Close], &[ReadAll]], None, TWICE);
}

#[test]
#[ignore = "a soak test"]
fn two_moves_and_a_loss_race_a_shutdown() {
    let client = &[AwaitLink, Write, Leave, Ask, AwaitLink, Write, Leave, Shutdown];
    covers([client, &[ReadAll]], Some(Swallow), TWICE);
}

#[test]
#[ignore = "a soak test"]
fn two_moves_and_a_loss_race_a_close() {
    let client = &[AwaitLink, Leave, Ask, AwaitLink, Write, Close];
    covers([client, &[ReadAll, Close]], Some(Swallow), TWICE);
}

#[test]
#[ignore = "a soak test"]
fn two_moves_and_a_loss_race_a_reset() {
    let client = &[AwaitLink, Leave, Ask, AwaitLink, Leave, ReadAll];
    covers([client, &[Write, Reset]], Some(Swallow), TWICE);
}

#[test]
#[ignore = "a soak test"]
fn a_request_and_its_reply() {
    let programs: [&[Call]; 2] = [&[AwaitLink, Write, Shutdown, ReadAll], &[ReadAll, Write, Close]];
    covers(programs, Some(RemoveDevice), RESUMES);
    covers([&[AwaitLink, Write, Write, Close], &[ReadAll]], Some(RemoveUnheard), RESUMES);
}
