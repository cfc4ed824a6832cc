//! Turns the `#define`s of the user header into Rust constants.

use std::{env, fs, path::Path};

const HEADER: &str = "../../include/rdma/sdp_socket.h";

fn main() {
    println!("cargo::rerun-if-changed={HEADER}");
    let header = fs::read_to_string(HEADER).expect(HEADER);
    let mut constants = String::new();
    for line in header.lines() {
        if let ["#define", name, value, ..] = line.split_whitespace().collect::<Vec<_>>()[..] {
            constants += &format!("pub const {name}: core::ffi::c_int = {value};\n");
        }
    }
    let out = env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&out).join("abi.rs"), constants).expect("writing abi.rs");
}
