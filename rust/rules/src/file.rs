//! A whole rule file: reading it, and what is wrong with it.

use std::fmt;
use std::io::{self, Read};
use std::path::Path;

use crate::statement::{self, Statement};
use crate::{DatagramRule, LogSettings, Rule};

/// The largest rule file, in bytes.
pub const SIZE_LIMIT: usize = 1 << 20;
/// How many mistakes are reported for one file, and how many warnings.
pub const DIAGNOSTIC_LIMIT: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// The line is valid, but can hardly mean what its author meant.
    Warning,
    /// The line is not valid.
    Mistake,
}

/// Something wrong with one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub line: usize,
    pub severity: Severity,
    pub cause: String,
}

impl Diagnostic {
    /// The message, in the form that editors and compilers use.
    pub fn message(&self, file: &Path) -> String {
        let severity = match self.severity {
            Severity::Warning => "warning",
            Severity::Mistake => "error",
        };
        format!("{}:{}: {severity}: {}", file.display(), self.line, self.cause)
    }
}

/// What a rule file says.
///
/// Only the statements before the first mistake count. To skip the one line would be to hand its
/// addresses to some later and broader rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuleFile {
    /// In the file's order. The first that matches wins.
    pub rules: Vec<Rule>,
    /// The same, for datagram sockets. Without a match they are left alone.
    pub datagram_rules: Vec<DatagramRule>,
    pub log: LogSettings,
    /// In the file's order, and for all of it.
    pub diagnostics: Vec<Diagnostic>,
}

impl RuleFile {
    /// Reads a file of at most [`SIZE_LIMIT`] bytes.
    pub fn read(source: impl Read) -> io::Result<Self> {
        let mut bytes = Vec::new();
        source.take(SIZE_LIMIT as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > SIZE_LIMIT {
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, "larger than 1 MiB"));
        }
        Ok(Self::parse(&bytes))
    }

    /// Reads UTF-8, or whatever a byte-order mark announces. Comments may hold anything.
    pub fn parse(bytes: &[u8]) -> Self {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let mut file = Self::default();
        let mut sound = true;
        for (line, text) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            match statement::parse(line, text, &file.log) {
                Ok(Some(Statement::Use(rule))) => {
                    for doubt in [rule.program.doubt(), rule.endpoint.doubt()].into_iter().flatten()
                    {
                        file.report(line, Severity::Warning, doubt);
                    }
                    file.rules.extend(sound.then_some(rule));
                }
                Ok(Some(Statement::UseForDatagrams(rule))) => {
                    if let Some(doubt) = rule.program.doubt() {
                        file.report(line, Severity::Warning, doubt);
                    }
                    file.datagram_rules.extend(sound.then_some(rule));
                }
                Ok(Some(Statement::Log(log))) if sound => file.log = log,
                Ok(_) => {}
                Err(cause) => {
                    sound = false;
                    if !file.report(line, Severity::Mistake, cause) {
                        break;
                    }
                }
            }
        }
        file
    }

    /// The mistake at which the rules end.
    pub fn first_mistake(&self) -> Option<&Diagnostic> {
        self.diagnostics.iter().find(|diagnostic| diagnostic.severity == Severity::Mistake)
    }

    /// Records a diagnostic, if there is room for it.
    fn report(&mut self, line: usize, severity: Severity, cause: String) -> bool {
        let alike = self.diagnostics.iter().filter(|other| other.severity == severity);
        let room = alike.count() < DIAGNOSTIC_LIMIT;
        self.diagnostics.extend(room.then_some(Diagnostic { line, severity, cause }));
        room
    }
}

/// The statements that count, as a clean file.
impl fmt::Display for RuleFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.log)?;
        self.rules.iter().try_for_each(|rule| writeln!(f, "{rule}"))?;
        self.datagram_rules.iter().try_for_each(|rule| writeln!(f, "{rule}"))
    }
}
