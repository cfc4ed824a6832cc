//! The lint on small crates, whose files are in memory.

use std::io::ErrorKind;
use std::path::Path;

use super::order::Order;
use super::{faults, LAYERS};

/// The first file is the root.
fn try_lint(order: Option<Order>, files: &[(&str, &str)]) -> Result<Vec<String>, String> {
    let read = |path: &Path| {
        let file = files.iter().find(|(name, _)| Path::new(name) == path);
        file.map(|(_, text)| text.to_string()).ok_or(ErrorKind::NotFound.into())
    };
    faults(Path::new(files[0].0), order, &read)
}

fn lint(files: &[(&str, &str)]) -> Vec<String> {
    try_lint(None, files).unwrap()
}

/// Whether `code` in module `b` imports `a`, which imports `b`.
fn closes_a_circle(root: &str, code: &str) -> bool {
    let root = format!("mod a; mod b; {root}");
    let a = "use crate::b::B; pub struct A; pub fn f() {}";
    !lint(&[("lib.rs", &root), ("a.rs", a), ("b.rs", code)]).is_empty()
}

/// A kernel module whose layers are empty, but for some `code` in one.
fn lint_layer(layer: &str, code: &str) -> Vec<String> {
    let module =
        |name: &&str| format!("mod {name} {{ {} }}", if *name == layer { code } else { "" });
    let root: String = LAYERS.concat().iter().map(module).collect();
    try_lint(Some(LAYERS), &[("sdp.rs", &root)]).unwrap()
}

#[test]
fn a_circle_is_shown_with_its_files_and_lines() {
    let faults = lint(&[
        ("src/lib.rs", "mod a; mod b; mod c; mod above; mod below;"),
        ("src/a.rs", "use crate::{\n below::X,\n b::B,\n};"),
        ("src/b/mod.rs", "mod inner;"),
        ("src/b/inner.rs", "\nfn f() { super::super::c::g() }"),
        ("src/c.rs", "use crate::a::*;"),
        ("src/above.rs", "use crate::a::A;"),
        ("src/below.rs", ""),
    ]);
    let expected = "a circle in src: a, b, c
  src/a.rs:3: a imports b: crate::b::B
  src/b/inner.rs:2: b imports c: super::super::c::g
  src/c.rs:1: c imports a: crate::a";
    assert_eq!(faults, [expected]);
}

#[test]
fn every_way_to_write_a_path_is_an_import() {
    for code in [
        "use crate::a;",
        "use super::a::A as Other;",
        "use self::super::a::A;",
        "pub use crate::{a::{self}};",
        "use crate::r#a::*;",
        "use crate as root; type T = root::a::A;",
        "use super::*; type T = a::A;",
        "fn g() { use crate::a::A; }",
        "fn g(_: Vec<crate::a::A>) {}",
        "fn g() { <crate::a::A as Default>::default(); }",
        "impl crate::a::Trait for B {}",
        "fn g() { println!(\"{}\", [(crate::a::f())]); }",
        "fn g() { crate::a::shout!(); }",
        "wrap! { use crate::{b::B, a::A}; }",
        "wrap! { field: crate::a::A }",
        "macro_rules! m { () => { $crate::a::f() }; }",
        "#[derive(crate::a::Derive)] struct B;",
        "#[cfg(test)] mod tests { use super::super::a::A; }",
    ] {
        assert!(closes_a_circle("", code), "{code}");
    }
}

#[test]
fn what_only_looks_like_a_path_is_no_import() {
    for code in [
        "// crate::a::A\n/* use crate::a; */",
        "//! [`crate::a`]\n/// [`A`](crate::a::A)\nstruct B;",
        "const TEXT: &str = \"crate::a::A\";",
        "use other::a::A; use ::a::B; type T = a::A;",
        "mod a {} use self::a::A; type T = a::A;",
        "mod a {} mod inner { use super::a::A; }",
        "use super::*; fn g(a: u8) -> u8 { dbg!(a); a }",
        "pub(crate) struct B; pub(super) struct C; pub(in crate::b) struct D;",
    ] {
        assert!(!closes_a_circle("", code), "{code}");
    }
}

#[test]
fn a_re_export_at_the_root_hides_nothing() {
    for (root, code) in [
        ("pub use a::A;", "use crate::A;"),
        ("use self::a::A as Other;", "type T = super::Other;"),
        ("pub use crate::a::*;", "use crate::A;"),
        ("pub use b::*; pub use a::*;", "fn g() { crate::f() }"),
        ("use a as other;", "use crate::other::A;"),
        ("pub use a::A;", "use super::*; fn g(_: A) {}"),
    ] {
        assert!(closes_a_circle(root, code), "{root} {code}");
    }
    for (root, code) in [
        ("pub use a::A; pub struct Own;", "use crate::Own;"),
        ("pub use a::*; pub struct A;", "use crate::A;"),
        ("pub use a::*; pub use b::*;", "use super::*; use crate::Unknown;"),
        ("pub use a::A;", "use super::*; struct A; fn g(_: A) {}"),
    ] {
        assert!(!closes_a_circle(root, code), "{root} {code}");
    }
}

#[test]
fn below_the_root_only_folders_make_a_circle() {
    let lint = |a, b| {
        lint(&[
            ("lib.rs", "mod top;"),
            ("top.rs", "mod a; mod b; mod c; mod d; pub use a::A;"),
            ("top/a.rs", "mod inner;"),
            ("top/a/inner.rs", a),
            ("top/b/mod.rs", b),
            ("top/c.rs", "use super::{a, d};"),
            ("top/d.rs", "use super::c;"),
        ])
    };
    assert!(lint("", "use super::a;").is_empty());
    assert!(lint("use crate::top::c;", "use super::a;").is_empty());
    for b in ["use super::a;", "use super::A;", "use crate::top; type T = top::a::A;"] {
        assert!(lint("use crate::top::b;", b)[0].starts_with("a circle in top: a, b\n"), "{b}");
    }
    assert!(
        lint("use crate::top::b;", "use super::d;")[0].starts_with("a circle in top: a, b, c, d\n")
    );
}

#[test]
fn a_mounted_module_is_a_root_too() {
    let faults = lint(&[
        ("module/sdp.rs", "#[path = \"../protocol/src/mod.rs\"] mod protocol;"),
        ("protocol/src/mod.rs", "mod a; mod b; pub use a::A;"),
        ("protocol/src/a.rs", "use super::b::B;"),
        ("protocol/src/b.rs", "use super::A;"),
    ]);
    let expected = "a circle in protocol/src: a, b
  protocol/src/a.rs:1: a imports b: super::b::B
  protocol/src/b.rs:1: b imports a: super::A";
    assert_eq!(faults, [expected]);
}

#[test]
fn a_layer_imports_those_below_it() {
    assert!(lint_layer("sys", "use crate::protocol::P;").is_empty());
    assert!(lint_layer("ulp", "use crate::{datagram, native, protocol, ulp, upgrade};").is_empty());
}

#[test]
fn a_layer_imports_none_above_it() {
    let expected = "sdp.rs:1: rdma imports connection: crate::connection::C, in a higher layer";
    assert_eq!(lint_layer("rdma", "use crate::connection::C;"), [expected]);
}

#[test]
fn the_kinds_of_socket_never_import_each_other() {
    let kinds = ["native", "upgrade", "datagram"];
    for (from, to) in kinds.iter().flat_map(|from| kinds.map(|to| (*from, to))) {
        let faults = lint_layer(from, &format!("use crate::{to};"));
        let expected = format!("sdp.rs:1: {from} imports {to}: crate::{to}, in the same layer");
        assert_eq!(faults, Vec::from_iter((from != to).then_some(expected)));
    }
}

#[test]
fn every_top_level_module_needs_a_layer() {
    let faults = try_lint(Some(LAYERS), &[("sdp.rs", "mod sys {}\nmod extra;"), ("extra.rs", "")]);
    assert_eq!(faults.unwrap(), ["sdp.rs:2: extra is in no layer"]);
}

#[test]
fn source_that_cannot_be_read_is_no_pass() {
    assert_eq!(
        try_lint(None, &[("lib.rs", "mod a;")]).unwrap_err(),
        "lib.rs: module a has no file"
    );
    let broken = try_lint(None, &[("lib.rs", "mod a;"), ("a.rs", "\nuse 1;")]);
    assert!(broken.unwrap_err().starts_with("a.rs:2: "));
}
