//! Siblings that import each other, directly or through others.

use std::collections::BTreeSet;

use super::imports::Import;
use super::tree::Tree;

/// The circles among a root's children, and at any depth those that join two folders. The files of
/// one folder may import each other.
pub fn faults(tree: &Tree, imports: &[Import]) -> Vec<String> {
    let mut faults = Vec::new();
    for (path, parent) in &tree.0 {
        let imports = Vec::from_iter(imports.iter().filter(|import| import.parent == path));
        let is_folder = |name: &str| tree.0[&[&path[..], &[name.into()]].concat()].is_folder;
        for circle in circles(&imports) {
            if parent.is_root || circle.iter().filter(|name| is_folder(name)).count() > 1 {
                let names = Vec::from_iter(circle.iter().copied()).join(", ");
                let mut lines = vec![format!("a circle in {}: {names}", parent.folder.display())];
                let within =
                    imports.iter().filter(|i| circle.contains(i.from) && circle.contains(&*i.to));
                // The first import of each pair stands for the rest.
                let mut shown = BTreeSet::new();
                lines.extend(
                    within.filter(|i| shown.insert((i.from, &i.to))).map(|i| format!("  {i}")),
                );
                faults.push(lines.join("\n"));
            }
        }
    }
    faults
}

/// The largest sets of siblings in which each leads to every other.
fn circles<'a>(imports: &[&'a Import]) -> BTreeSet<BTreeSet<&'a str>> {
    let importers = BTreeSet::from_iter(imports.iter().map(|import| import.from));
    let circle_of = |name| {
        let mut circle = reached(imports, name);
        circle.retain(|other| reached(imports, other).contains(name));
        circle
    };
    importers.into_iter().map(circle_of).filter(|circle| !circle.is_empty()).collect()
}

/// Where one import or more lead from `start`.
fn reached<'a>(imports: &[&'a Import], start: &'a str) -> BTreeSet<&'a str> {
    let (mut reached, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(name) = pending.pop() {
        let targets = imports.iter().filter(|import| import.from == name).map(|import| &*import.to);
        pending.extend(targets.filter(|target| reached.insert(*target)));
    }
    reached
}
