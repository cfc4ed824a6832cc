//! Where a path leads, from the module in which it is written.

use super::tree::Tree;

/// The path from the crate's root, or `None` for what is not the crate's.
///
/// It follows the re-exports of `importer` and its ancestors, which would hide a sibling. It stops
/// at any other module's: to use those is to import that module.
pub fn resolve(tree: &Tree, importer: &[String], path: &[String]) -> Option<Vec<String>> {
    Resolver { tree, importer, pending: Vec::new() }.path(importer, path)
}

struct Resolver<'a> {
    tree: &'a Tree,
    importer: &'a [String],
    /// The names that are being looked up, since globs may lead in a circle.
    pending: Vec<Vec<String>>,
}

impl Resolver<'_> {
    fn path(&mut self, module: &[String], path: &[String]) -> Option<Vec<String>> {
        let mut place = module.to_vec();
        for (index, segment) in path.iter().enumerate() {
            match segment.as_str() {
                "crate" => place.clear(),
                "self" => {}
                "super" => drop(place.pop()?),
                _ if index == 0 => place = self.name(&place, segment)?,
                _ => {
                    let is_ancestor = self.importer.starts_with(&place);
                    let found = is_ancestor.then(|| self.name(&place, segment)).flatten();
                    place.push(segment.clone());
                    place = found.unwrap_or(place);
                }
            }
        }
        Some(place)
    }

    /// What a name means in a module.
    fn name(&mut self, module: &[String], name: &str) -> Option<Vec<String>> {
        let scope = &self.tree.0.get(module)?.scope;
        let own = [module, &[name.into()]].concat();
        if self.tree.0.contains_key(&own) || scope.items.contains(name) {
            return Some(own);
        }
        if self.pending.contains(&own) {
            return None;
        }
        self.pending.push(own);
        let found = match scope.aliases.get(name) {
            Some(path) => self.path(module, path),
            None => scope.globs.iter().find_map(|glob| self.through_glob(module, glob, name)),
        };
        self.pending.pop();
        found
    }

    fn through_glob(
        &mut self,
        module: &[String],
        glob: &[String],
        name: &str,
    ) -> Option<Vec<String>> {
        let source = self.path(module, glob)?;
        let found = self.name(&source, name)?;
        Some(if self.importer.starts_with(&source) {
            found
        } else {
            [source, vec![name.into()]].concat()
        })
    }
}
