//! The entry point of `sdp`.
//!
//! It is C's, because Rust's ignores SIGPIPE and reopens closed standard descriptors, and
//! `sdp run` must hand the program both as it found them.

#![no_main]

#[no_mangle]
extern "C" fn main() -> std::ffi::c_int {
    sdp_cli::main().into()
}
