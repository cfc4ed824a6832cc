//! Gives the library the name under which it is installed, which is OFED's.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsdp.so.1");
}
