//! What SDP is meant to reach, as a ratio of two costs from one run.

use std::fmt;

use crate::programs::Program;
use crate::transport::Transport;

#[derive(Clone, Copy)]
pub enum Limit {
    Below,
    AtMost(f64),
}

pub struct Target {
    /// The transports that it is for.
    pub ours: &'static [Transport],
    pub limit: Limit,
    /// What they are set against.
    pub name: &'static str,
    /// The best of these is the yardstick. With none, it is the same transport.
    pub peers: Option<&'static [Transport]>,
    /// Our program and the yardstick's, for each case in which the target must hold.
    pub pairs: Vec<[Program; 2]>,
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.limit {
            Limit::Below => write!(out, "below {}", self.name),
            Limit::AtMost(1.0) => write!(out, "never above {}", self.name),
            Limit::AtMost(most) => write!(out, "at most {most:.2} of {}", self.name),
        }
    }
}
