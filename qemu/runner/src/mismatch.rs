//! `make` must explain a kernel, compiler or source that does not fit, before it builds anything.

use std::fs;
use std::path::Path;

use crate::report::Verdict;
use crate::shell::{command, fails_saying, output, scratch};

/// Mends an imitation of a kernel's headers step by step, and expects each next complaint.
pub fn explains_an_unfit_kernel() -> Verdict {
    let top = scratch("unfit-kernel")?;
    let put = |name: &str, text: &str| {
        let path = Path::new(&top).join(name);
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        made.and_then(|()| fs::write(&path, text)).map_err(|error| error.to_string())
    };
    let refuses = |extra: &[&str], explanation| {
        let places = ["KDIR", "KSRC", "BUILD"].map(|name| format!("{name}={top}/{name}"));
        fails_saying(command(["make", "modules"]).args(places).args(extra), explanation)
    };
    let release = |name| format!("#define UTS_RELEASE \"{name}\"\n");
    let source = |sublevel| format!("VERSION = 7\nPATCHLEVEL = 3\nSUBLEVEL = {sublevel}\n");
    let version = |tool| output(&mut command([tool, "--version"])).map(|v| v.trim().to_owned());

    refuses(&[], "is not a kernel build directory")?;
    put("KDIR/.config", "# CONFIG_RUST is not set\n")?;
    refuses(&[], "has no Rust support")?;
    put("KDIR/.config", "CONFIG_RUST=y\n")?;
    refuses(&[], "has no RDMA support")?;
    let mut config = "CONFIG_RUST=y\nCONFIG_INFINIBAND_ADDR_TRANS=y\n".to_owned();
    put("KDIR/.config", &format!("{config}CONFIG_RUSTC_VERSION_TEXT=\"rustc 1.0.0\"\n"))?;
    refuses(&[], "has not been built")?;
    put("KDIR/Module.symvers", "\n")?;
    put("KDIR/include/generated/utsrelease.h", &release("6.19.1"))?;
    refuses(&[], "Linux 6.19.1 is too old")?;
    put("KDIR/include/generated/utsrelease.h", &release("7.3.1"))?;
    refuses(&["KERNELRELEASE=7.3.2"], "has the headers of Linux 7.3.1, and not of 7.3.2")?;
    refuses(&[], "was built with: rustc 1.0.0")?;

    config += &format!("CONFIG_RUSTC_VERSION_TEXT=\"{}\"\n", version("rustc")?);
    put("KDIR/.config", &format!("{config}CONFIG_BINDGEN_VERSION_TEXT=\"bindgen 0.1.0\"\n"))?;
    refuses(&[], "Rust metadata (rust/*.rmeta) is missing")?;
    put("KSRC/Makefile", &source(2))?;
    refuses(&[], "was built with: bindgen 0.1.0")?;

    config += &format!("CONFIG_BINDGEN_VERSION_TEXT=\"{}\"\n", version("bindgen")?);
    put("KDIR/.config", &config)?;
    let numbers = ["MAJOR 7", "PATCHLEVEL 3", "SUBLEVEL 1"];
    let numbers = numbers.map(|number| format!("#define LINUX_VERSION_{number}\n"));
    put("KDIR/include/generated/uapi/linux/version.h", &numbers.concat())?;
    refuses(&[], "it is of 7.3.2, and not of 7.3.1")?;
    let configures = "rustavailable olddefconfig:\n\techo CONFIG_OTHER=y >>$(O)/.config\n";
    put("KSRC/Makefile", &(source(1) + configures))?;
    put("KSRC/include/linux/net.h", "patched")?;
    put("KDIR/include/linux/net.h", "")?;
    refuses(&[], "KDIR/include/linux/net.h")?;
    put("KSRC/include/linux/net.h", "")?;
    refuses(&[], "> CONFIG_OTHER=y")
}
