//! The constants of `rdma/sdp_socket.h`, generated from it.

#![no_std]
#![forbid(unsafe_code)]

include!(concat!(env!("OUT_DIR"), "/abi.rs"));

/// The name that `TCP_ULP` knows the upgrade by.
pub const ULP_NAME: &str = "sdp";
