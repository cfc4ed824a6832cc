// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One choice, and its line of text.
//!
//! ```text
//! enable SCOPE [ports LIST] [except-ports LIST]
//! disable SCOPE
//! forget SCOPE
//! SCOPE: host | all-namespaces | namespace INODE | unit NAME | cgroup PATH
//! ```

use super::{Ports, Scope, HOST_NAMESPACE};
use core::fmt;

/// What becomes of a scope's sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// They are put in auto mode.
    Enable,
    /// They are left alone, whatever a wider choice says.
    Disable,
    /// The scope is to have no choice of its own.
    Forget,
}

impl Verb {
    const ALL: [Self; 3] = [Self::Enable, Self::Disable, Self::Forget];

    /// Its word.
    pub fn name(self) -> &'static str {
        match self {
            Self::Enable => "enable",
            Self::Disable => "disable",
            Self::Forget => "forget",
        }
    }
}

/// An administrator's word on some sockets.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub verb: Verb,
    pub scope: Scope,
    /// The servers' ports that are covered. Without a list, all are.
    pub ports: Ports,
    pub except_ports: Ports,
}

/// What is wrong with a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mistake<'a> {
    /// The word at which it goes wrong, which is empty at its end.
    pub word: &'a str,
    /// What should be there.
    pub advice: &'static str,
}

/// Whether a word is a keyword, in either case, and with or without an option's dashes.
fn is(word: &str, keyword: &str) -> bool {
    word.strip_prefix("--").unwrap_or(word).eq_ignore_ascii_case(keyword)
}

fn parse_scope<'a>(words: &mut impl Iterator<Item = &'a str>) -> Result<Scope, Mistake<'a>> {
    let parse: fn(&str) -> Result<Scope, &'static str> = match words.next().unwrap_or_default() {
        word if is(word, "host") => return Ok(Scope::Namespace(HOST_NAMESPACE)),
        word if is(word, "all-namespaces") => return Ok(Scope::AllNamespaces),
        word if is(word, "unit") => Scope::unit,
        word if is(word, "cgroup") => Scope::cgroup,
        word if is(word, "namespace") => {
            |inode| inode.parse().map(Scope::Namespace).or(Err("write an inode's number"))
        }
        word => {
            let advice = "write host, all-namespaces, unit NAME or cgroup PATH";
            return Err(Mistake { word, advice });
        }
    };
    let word = words.next().unwrap_or_default();
    parse(word).map_err(|advice| Mistake { word, advice })
}

impl Choice {
    /// One that names no ports.
    pub fn new(verb: Verb, scope: Scope) -> Self {
        Self { verb, scope, ports: Ports::default(), except_ports: Ports::default() }
    }

    /// Reads a line. One that is empty, or only a comment from `#` on, has no choice.
    pub fn parse(line: &str) -> Result<Option<Self>, Mistake<'_>> {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(word) = words.next() else { return Ok(None) };
        let verb = Verb::ALL.into_iter().find(|verb| is(word, verb.name()));
        let verb = verb.ok_or(Mistake { word, advice: "begin with enable or disable" })?;
        let mut choice = Self::new(verb, parse_scope(&mut words)?);
        while let Some(word) = words.next() {
            let list = match verb {
                Verb::Enable if is(word, "ports") => &mut choice.ports,
                Verb::Enable if is(word, "except-ports") => &mut choice.except_ports,
                Verb::Enable => {
                    return Err(Mistake { word, advice: "write ports or except-ports" })
                }
                _ => return Err(Mistake { word, advice: "end the line: only enable takes ports" }),
            };
            loop {
                let word = words.next().unwrap_or_default();
                list.extend(word).map_err(|advice| Mistake { word, advice })?;
                if !word.ends_with(',') {
                    break;
                }
            }
        }
        Ok(Some(choice))
    }

    /// Whether it puts a socket of its scope in auto mode.
    pub(super) fn admits(&self, port: u16) -> bool {
        self.verb == Verb::Enable
            && (self.ports.is_empty() || self.ports.contains(port))
            && !self.except_ports.contains(port)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.verb.name(), self.scope)?;
        let lists = [("ports", &self.ports), ("except-ports", &self.except_ports)];
        let mut lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
        lists.try_for_each(|(keyword, list)| write!(out, " {keyword} {list}"))
    }
}
