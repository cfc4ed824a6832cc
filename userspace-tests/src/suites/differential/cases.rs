//! The written cases, by subject.

mod addresses;
mod binding;
mod blocking;
mod closing;
mod connecting;
mod data;
mod lending;
mod options;
mod processes;
mod queues;
mod readiness;
mod silence;
mod splice;
mod urgent;
mod uring;

use super::Group;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    let mut add = |prefix, register: fn(&mut Group)| {
        register(&mut Group::new(tests, "differential", prefix));
    };
    add("addresses::", addresses::register);
    add("binding::", binding::register);
    add("blocking::", blocking::register);
    add("closing::", closing::register);
    add("connecting::", connecting::register);
    add("data::", data::register);
    add("lending::", lending::register);
    add("options::", options::register);
    add("processes::", processes::register);
    add("queues::", queues::register);
    add("readiness::", readiness::register);
    add("silence::", silence::register);
    add("splice::", splice::register);
    add("urgent::", urgent::register);
    add("uring::", uring::register);
}
