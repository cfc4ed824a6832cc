//! Imports that go against the order of a crate's layers.

use super::imports::Import;
use super::tree::Tree;

/// Groups of top-level modules, from the bottom.
pub type Order = &'static [&'static [&'static str]];

/// Each top-level module that has no layer, and each import that does not lead to a lower one.
pub fn faults(order: Order, tree: &Tree, imports: &[Import]) -> Vec<String> {
    let layer = |name: &str| order.iter().position(|group| group.contains(&name));
    let unlisted = tree.0.iter().filter_map(|(path, module)| match &path[..] {
        [name] if layer(name).is_none() => {
            Some(format!("{}: {name} is in no layer", module.declared))
        }
        _ => None,
    });
    let top_level = imports.iter().filter(|import| import.parent.is_empty());
    let misdirected = top_level.filter_map(|import| {
        let (from, to) = (layer(import.from)?, layer(&import.to)?);
        let place = if to == from { "the same" } else { "a higher" };
        (to >= from).then(|| format!("{import}, in {place} layer"))
    });
    unlisted.chain(misdirected).collect()
}
