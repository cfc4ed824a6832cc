//! `lint::layers`: no crate has an import circle, and the kernel module keeps its layers.
//!
//! The lint reads paths, so it does not see a method that is called without naming its type, nor a
//! macro that is in scope only by the order of the source.

mod circles;
mod imports;
mod order;
mod resolve;
mod scope;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::report::{ensure, Verdict};
use crate::shell::{command, output};
use order::Order;
use tree::{Reader, Tree};

/// The kernel module's layers, from the bottom. Each imports only those in earlier groups.
const LAYERS: Order = &[
    &["protocol"],
    &["sys"],
    &["base"],
    &["rdma"],
    &["connection"],
    &["stream"],
    &["native", "upgrade", "datagram"],
    &["ulp"],
    &["control"],
];

/// The roots of the crates that kbuild compiles, and their layers.
const KERNEL_CRATES: [(&str, Option<Order>); 2] =
    [("rust/module/sdp.rs", Some(LAYERS)), ("qemu/guest/retranslate/retranslate.rs", None)];
const WORKSPACES: [&str; 3] = [".", "rust/rules/fuzz", "rust/simulator/fuzz"];

pub fn check() -> Verdict {
    let read = |path: &Path| fs::read_to_string(path);
    // A set, since the protocol is part of two crates.
    let mut all = BTreeSet::new();
    for (root, order) in KERNEL_CRATES {
        all.extend(faults(Path::new(root), order, &read)?);
    }
    for workspace in WORKSPACES {
        for root in roots(workspace)? {
            all.extend(faults(&root, None, &read)?);
        }
    }
    ensure(all.is_empty(), Vec::from_iter(all).join("\n"))
}

/// What is wrong with one crate. It is an error if its source cannot be read.
fn faults(root: &Path, order: Option<Order>, read: Reader) -> Result<Vec<String>, String> {
    let tree = Tree::load(root, read)?;
    let imports = imports::between_siblings(&tree);
    let mut faults = circles::faults(&tree, &imports);
    faults.extend(order.into_iter().flat_map(|order| order::faults(order, &tree, &imports)));
    Ok(faults)
}

/// The root file of each library, program, test and example in a cargo workspace.
fn roots(workspace: &str) -> Result<Vec<PathBuf>, String> {
    let mut cargo = command(["cargo", "metadata", "--no-deps", "--format-version=1"]);
    let metadata = output(cargo.current_dir(workspace))?;
    let metadata: Value = serde_json::from_str(&metadata).map_err(|error| error.to_string())?;
    let checkout = fs::canonicalize(".").map_err(|error| error.to_string())?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let targets = packages.filter_map(|package| package["targets"].as_array()).flatten();
    let paths = targets.filter_map(|target| target["src_path"].as_str()).map(Path::new);
    let roots =
        Vec::from_iter(paths.map(|path| path.strip_prefix(&checkout).unwrap_or(path).into()));
    ensure(!roots.is_empty(), format!("cargo lists no crate in {workspace}"))?;
    Ok(roots)
}
