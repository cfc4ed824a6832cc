//! The other parts of sdp on this machine, and what to say when one is missing.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{anyhow, bail, Context, Result};

use crate::say;

pub const NO_MODULE: &str = "the sdp module is not loaded";
pub const MODULE_CURE: &str =
    "run `modprobe sdp` as root; if that finds none, install the package sdp-dkms, or run \
     `make && sudo make install` in sdp's source";

const LIBRARY: &str = "libsdp.so";
const LIBRARY_VARIABLE: &str = "LIBSDP_LIBRARY";

/// One of the module's files in `/proc/net`, for the calling thread's namespace.
pub fn proc_net(name: &str) -> Result<String> {
    fs::read_to_string(format!("/proc/thread-self/net/{name}"))
        .map_err(|error| explain(name, &error))
}

/// Writes an order to such a file.
pub fn order(name: &str, line: &str) -> Result<()> {
    let file = OpenOptions::new().write(true).open(format!("/proc/thread-self/net/{name}"));
    match file.and_then(|mut file| file.write_all(line.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            say("note: a listener was passed over, since its program keeps it locked; repeat this to reach it");
            Ok(())
        }
        result => result.map_err(|error| explain(name, &error)),
    }
}

fn explain(name: &str, error: &io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::NotFound if is_loaded() => {
            anyhow!("the sdp module that is loaded is older than this command: load the new one")
        }
        ErrorKind::NotFound => anyhow!("{NO_MODULE}: {MODULE_CURE}"),
        ErrorKind::PermissionDenied => anyhow!("this needs CAP_NET_ADMIN over the host: run it as root"),
        ErrorKind::StorageFull => anyhow!("/proc/net/{name} is full: take another entry back first"),
        ErrorKind::Unsupported => anyhow!(
            "this kernel lacks CONFIG_TRACEPOINTS or, for units and cgroups, CONFIG_SOCK_CGROUP_DATA"
        ),
        _ => anyhow!("/proc/net/{name}: {error}"),
    }
}

pub fn is_loaded() -> bool {
    Path::new("/proc/thread-self/net/sdpstats").exists()
}

/// Tries to load the module, if need be. Whatever uses it next reports a failure.
pub fn load() {
    if !is_loaded() {
        let _ = Command::new("modprobe").arg("sdp").status();
    }
}

/// One of the module's parameters.
pub fn parameter(name: &str) -> Option<String> {
    let value = fs::read_to_string(format!("/sys/module/sdp/parameters/{name}")).ok()?;
    Some(value.trim().into())
}

/// The absolute path of `libsdp.so`, preferring the one that was installed with this command.
pub fn library() -> Result<PathBuf> {
    if let Some(named) = env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty()) {
        return fs::canonicalize(&named).with_context(|| format!("{LIBRARY_VARIABLE}={named:?}"));
    }
    let executable = env::current_exe().unwrap_or_default();
    let (beside, prefix) = (executable.parent(), executable.ancestors().nth(2));
    let prefixes = prefix.into_iter().chain(["/usr/local", "/usr"].map(Path::new));
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let below = prefixes.flat_map(|prefix| [&*multiarch, "lib64", "lib"].map(|d| prefix.join(d)));
    let mut paths = beside.map(Path::to_owned).into_iter().chain(below).map(|d| d.join(LIBRARY));
    match paths.find(|path| path.is_file()) {
        Some(path) => Ok(path),
        None => bail!(
            "{LIBRARY} is not installed: install the package sdp-tools, or run `make tools && \
             sudo make install` in sdp's source, or name the file in {LIBRARY_VARIABLE}"
        ),
    }
}
