//! `sdp enable`, `disable`, `forget` and `restore`: the choices that the module goes by.

mod file;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{ensure, Context, Result};
use sdp_protocol::coverage::{Choice, Ports, Scope, Verb, HOST_NAMESPACE};

use crate::arguments::Target;
use crate::{installation, namespace, report, say};
pub use file::{ChoiceFile, PATH};

const CONTROL: &str = "sdp_choices";

/// The choices that are in force.
pub fn current() -> Result<Vec<Choice>> {
    Ok(installation::proc_net(CONTROL)?.lines().filter_map(|it| Choice::parse(it).ok()?).collect())
}

fn make(choice: &Choice) -> Result<()> {
    installation::order(CONTROL, &choice.to_string())
}

/// `ports` are those to cover, and those to leave out.
pub fn choose(verb: Verb, target: &Target, ports: [Option<Ports>; 2]) -> Result<()> {
    let scope = match target.unit.or(target.cgroup) {
        Some(scope) => scope,
        None if target.all_namespaces => Scope::AllNamespaces,
        None => Scope::Namespace(namespace::own()?),
    };
    let [ports, except_ports] = ports.map(Option::unwrap_or_default);
    let choice = Choice { verb, scope, ports, except_ports };
    ensure!(
        !target.permanent || is_lasting(&scope),
        "this network namespace will not outlast a boot: give --unit, --cgroup or --all-namespaces"
    );
    let edit =
        target.permanent.then(|| file::Edit::prepare(Path::new(PATH), &choice)).transpose()?;
    if verb == Verb::Enable || verb == Verb::Disable && !target.permanent {
        installation::load();
    }
    // Without the module nothing is enabled, so the file can be put right by itself.
    if verb == Verb::Enable || !target.permanent || installation::is_loaded() {
        make(&choice)?;
    }
    edit.map(file::Edit::commit).transpose()?;
    if verb != Verb::Forget && !exists(&scope) {
        say(format_args!("note: there is no {scope} now; this applies once there is"));
    }
    if installation::is_loaded() {
        writeln!(io::stdout(), "{}", table(&current()?))?;
    }
    Ok(())
}

fn is_lasting(scope: &Scope) -> bool {
    !matches!(scope, Scope::Namespace(inode) if *inode != HOST_NAMESPACE)
}

/// Whether it names something that is there, and so is no slip of the pen.
fn exists(scope: &Scope) -> bool {
    struct Cgroup(Vec<Vec<u8>>);
    impl sdp_protocol::coverage::Origin for Cgroup {
        fn namespace(&self) -> u32 {
            0
        }

        fn cgroups(&self) -> impl Iterator<Item = &[u8]> {
            self.0.iter().map(Vec::as_slice)
        }
    }
    fn search(scope: &Scope, directory: &Path, path: &mut Cgroup) -> bool {
        let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
        let mut children = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
        scope.narrowness(path).is_some()
            || children.any(|child| {
                path.0.push(child.file_name().into_encoded_bytes());
                let is_found = search(scope, &child.path(), path);
                path.0.pop();
                is_found
            })
    }
    matches!(scope, Scope::Namespace(_))
        || search(scope, Path::new("/sys/fs/cgroup"), &mut Cgroup(Vec::new()))
}

/// Makes the choices those of a file. Those for other namespaces, which no file can name, stay.
pub fn restore(path: Option<PathBuf>, is_dry_run: bool) -> Result<()> {
    let file = match &path {
        Some(path) => ChoiceFile::read(path),
        None => ChoiceFile::read_or_empty(Path::new(PATH)),
    };
    let mut wanted: Vec<_> = file?.choices().collect();
    if is_dry_run {
        return wanted.iter().try_for_each(|it| Ok(writeln!(io::stdout(), "{it}")?));
    }
    installation::load();
    let is_surplus =
        |old: &Choice| is_lasting(&old.scope) && wanted.iter().all(|it| it.scope != old.scope);
    let (enabling, disabling): (Vec<_>, Vec<_>) =
        current()?.into_iter().filter(is_surplus).partition(|old| old.verb == Verb::Enable);
    let forget = |old: Choice| Choice::new(Verb::Forget, old.scope);
    // Exceptions come before what they are exceptions to, and go after it.
    wanted.sort_by_key(|it| (it.verb == Verb::Enable, std::cmp::Reverse(width_rank(&it.scope))));
    let steps =
        enabling.into_iter().map(forget).chain(wanted).chain(disabling.into_iter().map(forget));
    for step in steps {
        make(&step).with_context(|| format!("cannot {step}"))?;
    }
    Ok(writeln!(io::stdout(), "{}", table(&current()?))?)
}

/// The kinds of scope, from the widest.
fn width_rank(scope: &Scope) -> usize {
    match scope {
        Scope::AllNamespaces => 0,
        Scope::Namespace(_) => 1,
        Scope::Unit(_) => 2,
        Scope::Cgroup(path) => 2 + path.as_str().len(),
    }
}

/// Whether `/etc/sdp.conf` has each choice, if it can be read.
pub fn permanence(choices: &[Choice]) -> Vec<Option<bool>> {
    let file = ChoiceFile::read_or_empty(Path::new(PATH)).ok();
    choices.iter().map(|choice| Some(file.as_ref()?.choices().any(|it| it == *choice))).collect()
}

/// A scope as people know it.
pub fn describe(scope: &Scope, names: &namespace::Names) -> String {
    match *scope {
        Scope::Namespace(inode) if inode != HOST_NAMESPACE => {
            format!("namespace {}", names.of(inode))
        }
        _ => scope.to_string(),
    }
}

pub fn table(choices: &[Choice]) -> String {
    if choices.is_empty() {
        return "Nothing is enabled.".into();
    }
    let (mut choices, names) = (choices.to_vec(), namespace::Names::read());
    choices.sort_by_key(|choice| width_rank(&choice.scope));
    let mut rows = vec![["FOR", "CHOICE", "PORTS", "PERMANENT"].map(String::from).to_vec()];
    for (choice, is_permanent) in choices.iter().zip(permanence(&choices)) {
        let ports = if choice.ports.is_empty() { "all".into() } else { choice.ports.to_string() };
        let ports = match choice.verb {
            Verb::Enable if choice.except_ports.is_empty() => ports,
            Verb::Enable => format!("{ports} but {}", choice.except_ports),
            _ => "-".into(),
        };
        let is_permanent = is_permanent.map_or("?", |it| if it { "yes" } else { "no" });
        let verb = format!("{}d", choice.verb.name());
        rows.push(vec![describe(&choice.scope, &names), verb, ports, is_permanent.into()]);
    }
    report::table(&rows, 4)
}
