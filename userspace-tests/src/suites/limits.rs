//! The module's limits hold, whatever programs and peers do.

mod bounds;
mod idle;
mod memory;
mod scale;

use crate::Registry;

pub fn register(tests: &mut Registry) {
    bounds::register(tests);
    memory::register(tests);
    idle::register(tests);
    scale::register(tests);
}
