//! `sdp config check`.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sdp_policy::settings::{DEFAULT_FILE, FILE_VARIABLE};
use sdp_rules::RuleFile;

/// Prints what is wrong with a file and, unless that is a mistake, its statements in clean form.
pub fn check(path: Option<PathBuf>) -> Result<bool> {
    let named = || std::env::var_os(FILE_VARIABLE).filter(|path| !path.is_empty());
    let path = path.unwrap_or_else(|| named().unwrap_or(DEFAULT_FILE.into()).into());
    let file = match path.to_str() {
        Some("-") => RuleFile::read(io::stdin()),
        _ => File::open(&path).and_then(RuleFile::read),
    };
    let file = file.with_context(|| path.display().to_string())?;
    let sound = report(&file, &path);
    if sound {
        write!(io::stdout(), "{file}")?;
    }
    Ok(sound)
}

/// Prints a file's diagnostics, and returns whether it is free of mistakes.
pub fn report(file: &RuleFile, path: &Path) -> bool {
    for diagnostic in &file.diagnostics {
        let _ = writeln!(io::stderr(), "{}", diagnostic.message(path));
    }
    file.first_mistake().is_none()
}
