//! What the environment asks for, and the rule file that it names.

use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use sdp_rules::{RuleFile, Severity};

use crate::log::FileId;
use crate::Level;

/// The rule file, unless [`FILE_VARIABLE`] names another.
pub const DEFAULT_FILE: &str = "/etc/libsdp.conf";
pub const FILE_VARIABLE: &str = "LIBSDP_CONFIG_FILE";
pub const MODE_VARIABLE: &str = "LIBSDP_MODE";
/// Either of these, set to anything, stands for [`FORCED_RULES`].
pub const FORCING_VARIABLES: [&str; 2] = ["SIMPLE_LIBSDP", "ALWAYS_USE_SDP"];

const FORCED_RULES: &[u8] = b"use sdp server * *:*\nuse sdp client * *:*";

/// How much a program insists on RDMA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// The rules decide, and TCP is always the way out.
    #[default]
    Auto,
    /// No payload crosses TCP: every socket is upgraded at once, or is native by rule.
    Strict,
    /// Every socket is native.
    Native,
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::Auto, Self::Strict, Self::Native];

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Strict => "strict",
            Self::Native => "native",
        }
    }

    /// Whether a call fails rather than use TCP.
    pub fn forbids_tcp(self) -> bool {
        self != Self::Auto
    }
}

/// Everything that decides about sockets, for any program.
pub struct Settings {
    pub mode: Mode,
    pub file: RuleFile,
    /// What went wrong on the way here, for whoever turns out to need the rules.
    pub complaints: Vec<(Level, String)>,
    pub(crate) stderr: Option<FileId>,
}

impl Settings {
    /// Follows the environment, which `variable` looks into.
    pub fn load(variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let mut settings = Self {
            mode: Mode::Auto,
            file: RuleFile::default(),
            complaints: Vec::new(),
            stderr: FileId::of(io::stderr()),
        };
        let given = |name| variable(name).filter(|value| !value.is_empty());
        if let Some(name) = given(MODE_VARIABLE) {
            match Mode::ALL.into_iter().find(|mode| name.eq_ignore_ascii_case(mode.name())) {
                Some(mode) => settings.mode = mode,
                None => settings.complain(format!(
                    "{MODE_VARIABLE} is {name:?}, not auto, strict or native; using auto"
                )),
            }
        }
        if FORCING_VARIABLES.into_iter().any(|name| variable(name).is_some()) {
            settings.file = RuleFile::parse(FORCED_RULES);
        } else {
            settings.read(given(FILE_VARIABLE).map(PathBuf::from));
        }
        settings
    }

    fn read(&mut self, named: Option<PathBuf>) {
        let path = named.as_deref().unwrap_or(Path::new(DEFAULT_FILE));
        match read_rules(path) {
            Ok(file) => self.file = file,
            Err(error) if error.kind() == io::ErrorKind::NotFound && named.is_none() => {}
            Err(error) => self.complain(format!("{}: {error}; using no rules", path.display())),
        }
        let warnings = self.file.diagnostics.iter().filter(|d| d.severity == Severity::Warning);
        self.complaints.extend(warnings.map(|warning| (Level::Warning, warning.message(path))));
        if let Some(mistake) = self.file.first_mistake() {
            self.complain(mistake.message(path) + "; ignoring the rest of the file");
        }
    }

    fn complain(&mut self, message: String) {
        self.complaints.push((Level::Error, message));
    }
}

/// Reads a rule file as programs do. Each of them reads it anew, and none may be kept waiting or
/// lose input to it, so it cannot be a pipe or a terminal.
pub fn read_rules(path: &Path) -> io::Result<RuleFile> {
    if !fs::metadata(path)?.is_file() && path != Path::new("/dev/null") {
        return Err(io::Error::other("not a regular file"));
    }
    RuleFile::read(OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?)
}
