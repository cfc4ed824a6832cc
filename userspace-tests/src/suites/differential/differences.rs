//! The differences that remain.
use crate::Registry;
pub fn register(_tests: &mut Registry) {}
