//! The linters, and the checks of the build itself.

use std::collections::HashSet;
use std::fs;

use crate::report::{ensure, Report, Verdict};
use crate::shell::{command, files, output, scratch};
use crate::Plan;

const STOCK: &str = "/kernels/stock";

pub fn run(plan: &Plan, report: &Report) {
    let check = |name, check: fn() -> Verdict| {
        if plan.wants(name) {
            report.test(name, check);
        }
    };
    check("lint::rustfmt", rustfmt);
    check("lint::shellcheck", shellcheck);
    check("lint::clippy", clippy);
    check("build::explains_an_unfit_kernel", explains_an_unfit_kernel);
    if plan.has_kernel("stock") {
        check("lint::clippy_on_the_module", clippy_on_the_module);
        check("build::imports_only_stock_symbols", imports_only_stock_symbols);
    }
}

fn read(path: &str) -> Result<String, String> {
    fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))
}

fn rustfmt() -> Verdict {
    output(&mut command(["cargo", "fmt", "--all", "--check"]))?;
    output(&mut command(["rustfmt", "--check", "rust/module/sdp.rs"])).map(drop)
}

fn shellcheck() -> Verdict {
    let mut scripts = [files("qemu"), files(".ci")].concat();
    scripts.retain(|path| {
        path.extension().is_some_and(|extension| extension == "sh")
            || fs::read(path).is_ok_and(|text| text.starts_with(b"#!/bin/"))
    });
    output(command(["shellcheck", "--external-sources"]).args(scripts)).map(drop)
}

fn clippy() -> Verdict {
    let mut clippy = command(["cargo", "clippy", "--quiet", "--locked", "--workspace"]);
    output(clippy.args(["--all-targets", "--", "-D", "warnings"])).map(drop)
}

/// Goes through the Makefile, and so also tests the ordinary out-of-tree build.
fn clippy_on_the_module() -> Verdict {
    let release = read(&format!("{STOCK}/release"))?;
    let mut make =
        command(["make", "-s", "BUILD=/out/clippy", "CLIPPY=1", "KRUSTFLAGS=-Dwarnings"]);
    make.arg(format!("KDIR={STOCK}")).arg(format!("KERNELRELEASE={}", release.trim()));
    output(&mut make).map(drop)
}

fn imports_only_stock_symbols() -> Verdict {
    let symvers = read(&format!("{STOCK}/Module.symvers"))?;
    let exported: HashSet<_> = symvers.lines().filter_map(|row| row.split('\t').nth(1)).collect();
    let imports = output(&mut command(["nm", "-u", "--format=just-symbols", "/out/stock/sdp.ko"]))?;
    ensure(imports.lines().any(|name| name == "sock_register"), "nm listed the wrong thing")?;
    let missing: Vec<_> = imports.lines().filter(|name| !exported.contains(name)).collect();
    ensure(missing.is_empty(), format!("Debian's kernel does not export {missing:?}"))
}

fn explains_an_unfit_kernel() -> Verdict {
    let kernel = scratch("unfit-kernel")?;
    for (config, explanation) in [
        (None, "is not a kernel build directory"),
        (Some("# CONFIG_RUST is not set\n"), "has no Rust support"),
        (Some("CONFIG_RUST=y\n"), "Rust metadata (rust/*.rmeta) is missing"),
    ] {
        if let Some(config) = config {
            fs::write(format!("{kernel}/.config"), config).map_err(|error| error.to_string())?;
        }
        let said = output(command(["make"]).arg(format!("KDIR={kernel}"))).err();
        ensure(said.as_ref().is_some_and(|said| said.contains(explanation)), format!("{said:?}"))?;
    }
    Ok(())
}
