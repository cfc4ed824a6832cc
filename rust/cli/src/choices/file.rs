//! `/etc/sdp.conf`: reading it, and changing one choice in it while its other lines stay.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure, Context, Result};
use nix::fcntl::{Flock, FlockArg};
use sdp_protocol::coverage::{Choice, Mistake, Verb, MAX_CHOICES};
use sdp_rules::{quoted, DIAGNOSTIC_LIMIT, SIZE_LIMIT};

use super::is_lasting;

pub const PATH: &str = "/etc/sdp.conf";

const HEADING: &str = "\
# Which TCP sockets use RDMA. Each boot applies this, and so does `sdp restore`. See sdp.conf(5).";

/// A file without mistakes: each line, and the choice on it.
pub struct ChoiceFile {
    lines: Vec<(String, Option<Choice>)>,
    /// Whether a comment has bytes that are not text, which `lines` has lost.
    is_lossy: bool,
}

impl ChoiceFile {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|it| it.take(SIZE_LIMIT as u64 + 1).read_to_end(&mut bytes));
        read.with_context(|| path.display().to_string())?;
        ensure!(bytes.len() <= SIZE_LIMIT, "{}: larger than 1 MiB", path.display());
        Self::parse(&bytes, path)
    }

    pub fn read_or_empty(path: &Path) -> Result<Self> {
        match path.try_exists() {
            Ok(false) => Self::parse(HEADING.as_bytes(), path),
            _ => Self::read(path),
        }
    }

    /// Reads UTF-8, or whatever a byte-order mark announces.
    fn parse(bytes: &[u8], path: &Path) -> Result<Self> {
        let (text, _, is_lossy) = encoding_rs::UTF_8.decode(bytes);
        let (mut file, mut mistakes) = (Self { lines: Vec::new(), is_lossy }, Vec::new());
        let mut made = Vec::new();
        for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            match parse_line(line, &made) {
                Ok(choice) => {
                    made.extend(choice.map(|choice| (number, choice)));
                    file.lines.push((line.into(), choice));
                }
                Err(cause) => mistakes.push(format!("{}:{number}: error: {cause}", path.display())),
            }
            if mistakes.len() == DIAGNOSTIC_LIMIT {
                break;
            }
        }
        ensure!(
            mistakes.is_empty(),
            "nothing is changed, for these mistakes:\n{}",
            mistakes.join("\n")
        );
        Ok(file)
    }

    pub fn choices(&self) -> impl Iterator<Item = Choice> + '_ {
        self.lines.iter().filter_map(|&(_, choice)| choice)
    }

    /// The text with this choice in the place of its scope's. A comment on that line stays.
    fn with(&self, choice: &Choice) -> String {
        let mut new = (choice.verb != Verb::Forget).then(|| choice.to_string());
        let mut text = String::new();
        for (line, old) in &self.lines {
            if old.is_none_or(|old| old.scope != choice.scope) {
                text += &format!("{line}\n");
                continue;
            }
            let parts: Vec<_> =
                new.take().into_iter().chain(line.find('#').map(|at| line[at..].into())).collect();
            text.extend((!parts.is_empty()).then(|| parts.join("  ") + "\n"));
        }
        text + &new.map_or(String::new(), |line| line + "\n")
    }
}

/// `earlier` has the choices of the lines before, with their numbers.
fn parse_line(line: &str, earlier: &[(usize, Choice)]) -> Result<Option<Choice>> {
    let choice = match Choice::parse(line) {
        Ok(Some(choice)) => choice,
        Ok(None) => return Ok(None),
        Err(Mistake { word: "", advice }) => bail!("the line ends too soon: {advice}"),
        Err(Mistake { word, .. }) if word.contains('\0') => {
            bail!("it has NUL bytes: save the file as UTF-8")
        }
        Err(Mistake { word, advice }) => bail!("at {}: {advice}", quoted(word)),
    };
    ensure!(choice.verb != Verb::Forget, "begin with enable or disable, or delete the line");
    ensure!(is_lasting(&choice.scope), "a namespace's number does not outlast a boot");
    ensure!(earlier.len() < MAX_CHOICES, "a file has at most {MAX_CHOICES} choices");
    match earlier.iter().find(|(_, other)| other.scope == choice.scope) {
        Some((number, _)) => bail!("line {number} has made a choice for {} already", choice.scope),
        None => Ok(Some(choice)),
    }
}

/// A new text that is written beside the file, and has yet to take its place.
pub struct Edit {
    path: PathBuf,
    draft: PathBuf,
    directory: Flock<File>,
}

impl Edit {
    /// Other edits wait until this is dropped.
    pub fn prepare(path: &Path, choice: &Choice) -> Result<Self> {
        // A link stays a link.
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let directory = File::open(path.parent().context("the file has no directory")?)?;
        let directory =
            Flock::lock(directory, FlockArg::LockExclusive).map_err(|(_, error)| error)?;
        let file = ChoiceFile::read_or_empty(&path)?;
        ensure!(
            !file.is_lossy,
            "{}: it is not UTF-8: convert it, or edit it by hand",
            path.display()
        );
        let text = file.with(choice);
        ChoiceFile::parse(text.as_bytes(), &path)?;
        let edit = Self { draft: path.with_extension("sdp-draft"), path, directory };
        edit.write(&text).with_context(|| format!("cannot write {}", edit.path.display()))?;
        Ok(edit)
    }

    fn write(&self, text: &str) -> io::Result<()> {
        let mut draft = File::create(&self.draft)?;
        let old = fs::metadata(&self.path).map(|old| old.permissions());
        draft.set_permissions(old.unwrap_or(Permissions::from_mode(0o644)))?;
        draft.write_all(text.as_bytes())?;
        draft.sync_all()
    }

    pub fn commit(self) -> Result<()> {
        let done = fs::rename(&self.draft, &self.path).and_then(|()| self.directory.sync_all());
        done.with_context(|| format!("cannot replace {}", self.path.display()))
    }
}

impl Drop for Edit {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
    }
}

#[test]
fn an_edit_keeps_all_other_words() {
    let text = "# Ours\n\nENABLE host # since May\ndisable unit ssh\n";
    let file = ChoiceFile::parse(text.as_bytes(), Path::new("f")).unwrap();
    let with = |line| file.with(&Choice::parse(line).unwrap().unwrap());
    assert_eq!(with("disable host"), "# Ours\n\ndisable host  # since May\ndisable unit ssh\n");
    assert_eq!(with("forget host"), "# Ours\n\n# since May\ndisable unit ssh\n");
    assert_eq!(with("forget unit ssh.service"), "# Ours\n\nENABLE host # since May\n");
    assert_eq!(with("enable unit web"), format!("{text}enable unit web.service\n"));
}
