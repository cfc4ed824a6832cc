//! The other parts of sdp on this machine, and what to say when one is missing.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{anyhow, bail, Context, Result};

pub const NO_MODULE: &str = "the sdp module is not loaded";
pub const MODULE_CURE: &str =
    "run `modprobe sdp` as root; if that finds none, install the package sdp-dkms, or run \
     `make && sudo make install` in sdp's source";

const LIBRARY: &str = "libsdp.so";
const LIBRARY_VARIABLE: &str = "LIBSDP_LIBRARY";

/// One of the module's files in `/proc/net`.
pub fn proc_net(name: &str) -> Result<String> {
    let path = format!("/proc/net/{name}");
    fs::read_to_string(&path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => anyhow!("{NO_MODULE}: {MODULE_CURE}"),
        _ => anyhow!("{path}: {error}"),
    })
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
