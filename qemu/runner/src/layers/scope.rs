//! The names that one module declares, and the paths that its code mentions.

use std::collections::{HashMap, HashSet};

use proc_macro2::{Delimiter, Ident, Spacing, TokenStream, TokenTree};
use syn::ext::IdentExt;
use syn::visit::{self, Visit};
use syn::{Item, ItemUse, UseTree};

/// A path as it is written.
pub struct Mention {
    pub path: Vec<String>,
    pub line: usize,
    pub is_use: bool,
}

#[derive(Default)]
pub struct Scope {
    /// The names of its own items, other than modules.
    pub items: HashSet<String>,
    /// The path for which each name in a `use` stands.
    pub aliases: HashMap<String, Vec<String>>,
    /// The paths before `::*`.
    pub globs: Vec<Vec<String>>,
    pub mentions: Vec<Mention>,
}

impl Scope {
    pub fn of(items: &[Item]) -> Self {
        let mut scope = Self::default();
        for item in items.iter().filter(|item| !matches!(item, Item::Mod(_))) {
            scope.items.extend(declared_by(item).map(name));
            scope.visit_item(item);
        }
        scope
    }

    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let (last, alias) = match tree {
            UseTree::Path(step) => return self.add_use(&extended(prefix, &step.ident), &step.tree),
            UseTree::Group(group) => {
                return group.items.iter().for_each(|t| self.add_use(prefix, t))
            }
            UseTree::Glob(glob) => {
                self.globs.push(prefix.into());
                let line = glob.star_token.spans[0].start().line;
                return self.mentions.push(Mention { path: prefix.into(), line, is_use: true });
            }
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(name(&leaf.rename))),
        };
        let path = if last == "self" { prefix.into() } else { extended(prefix, last) };
        if let Some(alias) = alias.or(path.last().cloned()) {
            self.aliases.entry(alias).or_insert(path.clone());
        }
        self.mentions.push(Mention { path, line: last.span().start().line, is_use: true });
    }

    fn mention(&mut self, path: Vec<String>, at: &Ident) {
        self.mentions.push(Mention { path, line: at.span().start().line, is_use: false });
    }

    /// Finds the paths among a macro's tokens, which have no grammar. `prefix` is what stood before
    /// them, if they are in the braces of `prefix::{...}`.
    fn scan(&mut self, prefix: &[String], tokens: TokenStream) {
        let tokens = Vec::from_iter(tokens);
        let mut rest = &tokens[..];
        while let [token, tail @ ..] = rest {
            rest = tail;
            match token {
                TokenTree::Group(group) => self.scan(&[], group.stream()),
                TokenTree::Ident(first) => {
                    let mut path = extended(prefix, first);
                    while let Some([TokenTree::Ident(next), tail @ ..]) = after_colons(rest) {
                        path.push(name(next));
                        rest = tail;
                    }
                    match after_colons(rest) {
                        Some([TokenTree::Group(group), tail @ ..])
                            if group.delimiter() == Delimiter::Brace =>
                        {
                            self.scan(&path, group.stream());
                            rest = tail;
                        }
                        // A word alone may be a field, a method or a variable.
                        _ if path.len() == 1 && !path[0].starts_with(char::is_uppercase) => {}
                        _ => self.mention(path, first),
                    }
                }
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
        }
    }
}

impl Visit<'_> for Scope {
    fn visit_item_use(&mut self, item: &ItemUse) {
        if item.leading_colon.is_none() {
            self.add_use(&[], &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if let (None, Some(first)) = (&path.leading_colon, path.segments.first()) {
            self.mention(path.segments.iter().map(|s| name(&s.ident)).collect(), &first.ident);
        }
        visit::visit_path(self, path);
    }

    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        self.scan(&[], tokens.clone());
    }
}

fn name(ident: &Ident) -> String {
    ident.unraw().to_string()
}

fn extended(prefix: &[String], last: &Ident) -> Vec<String> {
    [prefix, &[name(last)]].concat()
}

/// What follows `::`, if the tokens begin with it.
fn after_colons(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    let [TokenTree::Punct(a), TokenTree::Punct(b), rest @ ..] = tokens else { return None };
    (a.as_char() == ':' && a.spacing() == Spacing::Joint && b.as_char() == ':').then_some(rest)
}

fn declared_by(item: &Item) -> Option<&Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        Item::Union(item) => Some(&item.ident),
        _ => None,
    }
}
