//! What a program reports.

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
