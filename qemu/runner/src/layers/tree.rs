//! A crate's modules, found by following `mod` from its root file.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};

use syn::ext::IdentExt;
use syn::{Expr, ExprLit, Item, ItemMod, Lit};

use super::scope::Scope;

/// Gives the text of a file.
pub type Reader<'a> = &'a dyn Fn(&Path) -> io::Result<String>;

pub struct Module {
    pub file: PathBuf,
    /// Where its children's files are.
    pub folder: PathBuf,
    /// The file and line of its `mod`.
    pub declared: String,
    /// Whether it is a crate's root, or is mounted by `#[path]` as the protocol's root is.
    pub is_root: bool,
    /// Whether it is a `mod.rs`, or has children in other files.
    pub is_folder: bool,
    pub scope: Scope,
}

/// Each module, by its path from the crate's root.
pub struct Tree(pub BTreeMap<Vec<String>, Module>);

impl Tree {
    pub fn load(root: &Path, read: Reader) -> Result<Self, String> {
        let mut tree = Self(BTreeMap::new());
        tree.add(Vec::new(), Module::root(root.into()), &parse(root, read)?, read)?;
        Ok(tree)
    }

    fn add(
        &mut self,
        path: Vec<String>,
        mut module: Module,
        items: &[Item],
        read: Reader,
    ) -> Result<(), String> {
        for item in items {
            let Item::Mod(item) = item else { continue };
            let name = item.ident.unraw().to_string();
            let mut child = module.child(item, &name, read)?;
            child.declared =
                format!("{}:{}", module.file.display(), item.ident.span().start().line);
            let path = [&path[..], &[name]].concat();
            if let Some((_, items)) = &item.content {
                self.add(path, child, items, read)?;
            } else {
                module.is_folder = true;
                let items = parse(&child.file, read)?;
                self.add(path, child, &items, read)?;
            }
        }
        module.scope = Scope::of(items);
        self.0.insert(path, module);
        Ok(())
    }
}

impl Module {
    fn new(file: PathBuf, folder: PathBuf) -> Self {
        let (declared, scope) = Default::default();
        Self { file, folder, declared, is_root: false, is_folder: false, scope }
    }

    fn root(file: PathBuf) -> Self {
        let folder = beside(&file, "");
        Self { is_root: true, ..Self::new(file, folder) }
    }

    fn child(&self, item: &ItemMod, name: &str, read: Reader) -> Result<Self, String> {
        let folder = self.folder.join(name);
        if item.content.is_some() {
            return Ok(Self::new(self.file.clone(), folder));
        }
        if let Some(path) = path_attribute(item) {
            return Ok(Self::root(beside(&self.file, &path)));
        }
        let (plain, nested) = (folder.with_extension("rs"), folder.join("mod.rs"));
        if read(&plain).is_ok() {
            Ok(Self::new(plain, folder))
        } else if read(&nested).is_ok() {
            Ok(Self { is_folder: true, ..Self::new(nested, folder) })
        } else {
            Err(format!("{}: module {name} has no file", self.file.display()))
        }
    }
}

fn parse(file: &Path, read: Reader) -> Result<Vec<Item>, String> {
    let text = read(file).map_err(|error| format!("{}: {error}", file.display()))?;
    let parsed = syn::parse_file(&text)
        .map_err(|error| format!("{}:{}: {error}", file.display(), error.span().start().line))?;
    Ok(parsed.items)
}

fn path_attribute(item: &ItemMod) -> Option<String> {
    let attribute = item.attrs.iter().find(|attribute| attribute.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) => Some(path.value()),
        _ => None,
    }
}

/// A path from a file's folder. It has no `..`, so that a file has one name in every crate.
fn beside(file: &Path, relative: &str) -> PathBuf {
    let mut path = file.parent().map(PathBuf::from).unwrap_or_default();
    for component in Path::new(relative).components() {
        if component != Component::ParentDir || !path.pop() {
            path.push(component);
        }
    }
    path
}
