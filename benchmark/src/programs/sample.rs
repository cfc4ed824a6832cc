//! What a program reports.

use anyhow::{Context, Result};
use serde::Serialize;

use crate::counters::Counters;

/// One run of a program.
#[derive(Clone, Debug, Serialize)]
pub struct Sample {
    /// Nanoseconds for each message, request or connection.
    pub cost: f64,
    pub messages: u64,
    /// The least that a stream must have delivered.
    #[serde(skip)]
    pub stream_bytes: u64,
    /// How far the counters rose for those messages, if set-up could be left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counters: Option<Counters>,
}

/// The number that a program printed just before some words.
pub fn number_before(said: &str, words: &str) -> Result<f64> {
    let word = said.split_once(words).and_then(|(before, _)| before.split_whitespace().next_back());
    let number = word.and_then(|word| word.parse().ok()).filter(|&number: &f64| number > 0.0);
    number.with_context(|| format!("no figure comes before {words:?} in {said:?}"))
}
