//! Running other programs, and the files that they work on.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

/// A command from its words, with nothing to read.
pub fn command(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut words = words.into_iter();
    let mut command = Command::new(words.next().expect("a command has a name"));
    command.args(words).stdin(Stdio::null());
    command
}

/// The standard output of a command, or if it fails all that it printed.
pub fn output(command: &mut Command) -> Result<String, String> {
    let result = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    let stdout = String::from_utf8_lossy(&result.stdout).into_owned();
    if result.status.success() {
        return Ok(stdout);
    }
    let stderr = String::from_utf8_lossy(&result.stderr);
    Err(format!("{stdout}{stderr}{command:?}: {}", result.status))
}

/// Runs a command that must fail, and print `explanation`.
pub fn fails_saying(command: &mut Command, explanation: &str) -> Result<(), String> {
    match output(command) {
        Err(said) if said.contains(explanation) => Ok(()),
        Ok(said) | Err(said) => Err(format!("{said}\nexpected a failure with: {explanation}")),
    }
}

/// Runs a command, and hands over each line of its standard output as it comes.
pub fn follow(command: &mut Command, mut line: impl FnMut(&str)) -> Result<ExitStatus, String> {
    let mut child = command.stdout(Stdio::piped()).spawn().map_err(|error| error.to_string())?;
    let stdout = BufReader::new(child.stdout.take().expect("it is piped"));
    for bytes in stdout.split(b'\n').map_while(Result::ok) {
        line(&String::from_utf8_lossy(&bytes));
    }
    child.wait().map_err(|error| error.to_string())
}

/// Every file under a directory.
pub fn files(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files(path) } else { vec![path] }).collect()
}

/// A new directory. The tree's `/tmp` is ours alone, and vanishes with us.
pub fn scratch(name: &str) -> Result<String, String> {
    let path = format!("/tmp/{name}");
    fs::create_dir(&path).map_err(|error| format!("{path}: {error}"))?;
    Ok(path)
}
