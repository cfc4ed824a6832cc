//! Which modules import which of their siblings.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use super::resolve::resolve;
use super::scope::Mention;
use super::tree::Tree;

/// A path that leads from somewhere in one child of `parent` to somewhere in another.
pub struct Import<'a> {
    pub parent: &'a [String],
    pub from: &'a str,
    pub to: String,
    file: &'a Path,
    mention: &'a Mention,
}

impl fmt::Display for Import<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, to, file, mention: Mention { path, line, .. }, .. } = self;
        write!(out, "{}:{line}: {from} imports {to}: {}", file.display(), path.join("::"))
    }
}

pub fn between_siblings(tree: &Tree) -> Vec<Import<'_>> {
    let mut imports = Vec::new();
    for (importer, module) in &tree.0 {
        let mut imported = HashSet::new();
        let mentions = module.scope.mentions.iter();
        let (explicit, implied): (Vec<_>, Vec<_>) = mentions.partition(|m| is_explicit(m));
        for mention in explicit.into_iter().chain(implied) {
            let Some(target) = resolve(tree, importer, &mention.path) else { continue };
            let Some(depth) = importer.iter().zip(&target).position(|(a, b)| a != b) else {
                continue;
            };
            let sibling = &target[..=depth];
            // A word alone is never a module, but may be a variable that is named like one.
            let is_variable =
                !is_explicit(mention) && mention.path.len() == 1 && tree.0.contains_key(&target);
            if is_variable || !tree.0.contains_key(sibling) {
                continue;
            }
            // One `use` is enough to show, without every line that relies on it.
            if imported.insert(sibling.to_vec()) || is_explicit(mention) {
                let (parent, from, to) =
                    (&importer[..depth], &importer[depth], target[depth].clone());
                imports.push(Import { parent, from, to, file: &module.file, mention });
            }
        }
    }
    imports
}

/// Whether a path says where it leads, and does not rely on a name that a `use` brought in.
fn is_explicit(mention: &Mention) -> bool {
    mention.is_use || matches!(mention.path[0].as_str(), "crate" | "super")
}
