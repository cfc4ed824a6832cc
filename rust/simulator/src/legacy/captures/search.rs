// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Searches for an order of steps in which the model does all that OFED did, and nothing else.

use super::replay::{DeadEnd, Replay, Step};
use super::transcript::Transcript;
use std::collections::{BTreeSet, HashSet};

/// The last is tried first. The order matters only for speed.
const STEPS: [Step; 7] = [
    Step::PollForCredits,
    Step::Advance,
    Step::Wait,
    Step::Receive,
    Step::Call,
    Step::CompleteRead,
    Step::Deliver,
];

/// If there is no such order, describes the first operation that none reproduces.
pub fn reproduce(transcript: &Transcript) -> Result<(), String> {
    let (mut paths, mut seen) = (vec![Vec::new()], HashSet::new());
    let (mut furthest, mut instead) = (0, BTreeSet::new());
    // An engine cannot be copied, so each path is played from the start.
    while let Some(path) = paths.pop() {
        let mut replay = Replay::new(transcript)?;
        let result = path.iter().try_for_each(|&step| replay.take(step));
        if replay.matched() > furthest {
            (furthest, instead) = (replay.matched(), BTreeSet::new());
        }
        match result {
            // The last step shows that the model has nothing more to send.
            Ok(()) if replay.is_at_end() && path.last() == Some(&Step::Advance) => return Ok(()),
            Ok(()) if seen.insert(replay.fingerprint()) => {
                paths.extend(STEPS.map(|step| [&path[..], &[step]].concat()));
            }
            Err(DeadEnd::Differs(what)) if replay.matched() == furthest => {
                instead.insert(what);
            }
            _ => {}
        }
    }
    let ofed = match transcript.outputs.get(furthest) {
        Some(output) => {
            format!("in frame {}, OFED posts {:?}", output.position.frame, output.operation)
        }
        None => "OFED posts nothing more".into(),
    };
    if instead.is_empty() {
        instead.insert("posts nothing in time".into());
    }
    Err(instead.iter().fold(ofed, |text, what| format!("{text}\n    the model {what}")))
}
