//! The real module against a peer of our own, which breaks the rules or behaves as OFED does.

mod handshake;
mod iwarp;
mod keys;
pub mod link;
mod malformed;
pub mod message;
mod ofed;
mod replay;
pub mod rig;
pub mod roce;
pub mod session;
mod writing;

use crate::Registry;

pub fn register(tests: &mut Registry) {
    ofed::register(tests);
    handshake::register(tests);
    malformed::register(tests);
    keys::register(tests);
    replay::register(tests);
    writing::register(tests);
}
