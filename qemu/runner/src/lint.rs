//! The linters, and the checks of the build itself.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::mismatch::explains_an_unfit_kernel;
use crate::report::{ensure, Report, Verdict};
use crate::shell::{command, files, output, scratch};
use crate::{layers, options, Plan};

const STOCK: &str = "/kernels/stock";
/// The lab's own kernel module.
const RETRANSLATE: &str = "/src/qemu/guest/retranslate";

pub fn run(plan: &Plan, report: &Report) {
    let check = |name, check: fn() -> Verdict| {
        if plan.wants(name) {
            report.test(name, check);
        }
    };
    check("lint::rustfmt", rustfmt);
    check("lint::shellcheck", shellcheck);
    check("lint::layers", layers::check);
    check("lint::options", options::check);
    check("lint::clippy", clippy);
    check("build::explains_an_unfit_kernel", explains_an_unfit_kernel);
    check("build::man_page_covers_the_command", man_page_covers_the_command);
    check("build::alert_rules", alert_rules);
    if plan.has_kernel("stock") {
        check("lint::clippy_on_the_module", clippy_on_the_module);
        check("lint::clippy_on_retranslate", clippy_on_retranslate);
        check("build::imports_only_stock_symbols", imports_only_stock_symbols);
        check("build::installs_and_uninstalls", installs_and_uninstalls);
    }
}

fn read(path: &str) -> Result<String, String> {
    fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))
}

fn rustfmt() -> Verdict {
    output(&mut command(["cargo", "fmt", "--all", "--check"]))?;
    output(&mut command([
        "rustfmt",
        "--check",
        "rust/module/sdp.rs",
        &format!("{RETRANSLATE}/retranslate.rs"),
    ]))
    .map(drop)
}

fn shellcheck() -> Verdict {
    let mut scripts = [files("qemu"), files("packaging"), files(".ci")].concat();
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
    let mut make = command([
        "make",
        "-s",
        "modules",
        "BUILD=/out/clippy",
        "CLIPPY=1",
        "KRUSTFLAGS=-Dwarnings",
    ]);
    make.arg(format!("KDIR={STOCK}"));
    output(&mut make).map(drop)
}

fn clippy_on_retranslate() -> Verdict {
    let release = format!("KERNELRELEASE={}", read(&format!("{STOCK}/release"))?.trim());
    let mut make = command(["make", "-s", "-C", STOCK, &format!("M={RETRANSLATE}"), &release]);
    make.args(["MO=/out/clippy-retranslate", "CLIPPY=1", "KRUSTFLAGS=-Dwarnings", "modules"]);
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

/// Every subcommand and option that `sdp` has help for is in its manual page.
fn man_page_covers_the_command() -> Verdict {
    let page = read("man/sdp.1")?.replace("\\-", "-");
    let help = |words: &[&str]| output(command(["/out/target/guest/sdp"]).args(words).arg("-h"));
    let overview = help(&[])?;
    let rows = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = rows.map_while(|row| row.split_whitespace().next()).collect();
    ensure(names.contains(&"run"), format!("no subcommands are in:\n{overview}"))?;
    for name in names.into_iter().filter(|name| *name != "help") {
        ensure(page.contains(&format!(".SS sdp {name}")), format!("sdp(1) lacks {name}"))?;
        let text = help(&[name])?;
        let mut options = text.split_whitespace().filter(|w| w.starts_with("--") && *w != "--help");
        let missing = options.find(|option| !page.contains(option));
        ensure(missing.is_none(), format!("sdp(1) lacks {missing:?}"))?;
    }
    Ok(())
}

fn alert_rules() -> Verdict {
    output(&mut command(["promtool", "test", "rules", "packaging/prometheus/alerts-test.yml"]))
        .map(drop)
}

/// Stages an installation of the guests' own build, and takes it away again.
fn installs_and_uninstalls() -> Verdict {
    let (stage, target, build) = (scratch("stage")?, scratch("target")?, scratch("build")?);
    let link = |from: &str, to: String| symlink(from, to).map_err(|error| error.to_string());
    link("/out/target/guest", format!("{target}/release"))?;
    link("/out/stock/sdp.ko", format!("{build}/sdp.ko"))?;
    link("/kernels/stock/release", format!("{build}/release"))?;
    let make = |goal| {
        let mut make = command(["make", goal, "PREFIX=/opt/sdp", &format!("DESTDIR={stage}")]);
        output(make.env("BUILD", &build).env("CARGO_TARGET_DIR", &target))
    };

    make("install")?;
    let module =
        format!("{stage}/lib/modules/{}/updates/sdp.ko", read(&format!("{STOCK}/release"))?.trim());
    let outside: Vec<_> =
        files(&stage).into_iter().filter(|f| !f.starts_with(format!("{stage}/opt/sdp"))).collect();
    ensure(outside == [Path::new(&module)], format!("outside PREFIX: {outside:?}"))?;
    let search = format!("--with-path={stage}/opt/sdp/share/pkgconfig");
    let flags = output(&mut command(["pkgconf", &search, "--cflags", "sdp"]))?;
    ensure(flags.trim() == "-I/opt/sdp/include", flags)?;
    output(&mut command([
        &format!("{stage}/opt/sdp/bin/sdp"),
        "config",
        "check",
        &format!("{stage}/opt/sdp/share/doc/sdp/examples/libsdp.conf"),
    ]))?;

    make("uninstall")?;
    ensure(files(&stage).is_empty(), format!("left: {:?}", files(&stage)))
}
