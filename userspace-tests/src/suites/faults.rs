//! Things going wrong around the module. Each ends with the right error or intact data, and with
//! nothing left behind.

mod allocation;
mod churn;
mod isolation;
mod network;
mod pointers;
mod removal;

use crate::Registry;

pub fn register(tests: &mut Registry) {
    pointers::register(tests);
    churn::register(tests);
    isolation::register(tests);
    network::register(tests);
    removal::register(tests);
    allocation::register(tests);
}
