//! The lab's other trees, which `qemu/trees` describes: working in one, and booting one.

use std::fs;
use std::process::Command;

use crate::guests::boot;
use crate::shell::{command, output};

/// How many seconds a guest of such a tree may take.
const GUEST_LIMIT: &str = "3000";

/// A command that will run in `tree`, with each of `binds` given as `DIRECTORY:MOUNT_POINT`.
pub fn within(tree: &str, binds: &[&str]) -> Command {
    let mut enter = command(["unshare", "--mount", "--propagation=unchanged", "--pid", "--fork"]);
    enter.args(["--kill-child", "qemu/enter", tree]).args(binds).arg("--");
    enter
}

/// Another command, moved to the workshop. That sees the checkout and the products as we do.
pub fn in_workshop(inner: &Command) -> Command {
    let binds = ["/src:/src", "/out:/out", "/cargo:/cargo", "/trees:/trees"];
    let mut outer = within("/trees/workshop", &binds);
    outer.arg(inner.get_program()).args(inner.get_args());
    outer
}

/// The release of a tree's one kernel.
pub fn release(tree: &str) -> Result<String, String> {
    let entry = fs::read_dir(format!("{tree}/usr/lib/modules")).ok().and_then(|mut d| d.next());
    let name = entry.and_then(|entry| entry.ok()?.file_name().into_string().ok());
    name.ok_or(format!("{tree} has no kernel"))
}

/// `qemu/boot` for a tree and its own kernel, with `files` on board. It is open to more options.
pub fn guest(name: &str, tree: &str, files: &[String]) -> Result<Command, String> {
    output(command(["qemu/trees/initramfs", name, tree]).args(files))?;
    let mut guest = boot(name, GUEST_LIMIT);
    guest.args(["--tree", tree]);
    Ok(guest)
}
