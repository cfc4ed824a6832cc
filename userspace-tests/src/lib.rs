//! What runs inside a guest: the test harness, its fixtures and the suites.

pub mod fixture;
pub mod harness;
pub mod suites;
pub mod testbed;

pub use harness::Registry;

/// The constants of `rdma/sdp_socket.h`.
pub mod abi {
    include!(concat!(env!("OUT_DIR"), "/abi.rs"));
}
