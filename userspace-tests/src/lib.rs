//! What runs inside a guest: the test harness, its fixtures and the suites.

pub mod fixture;
pub mod harness;
pub mod suites;
pub mod testbed;

pub use harness::Registry;
pub use sdp_abi as abi;
