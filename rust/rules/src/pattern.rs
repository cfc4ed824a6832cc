//! Patterns for the names of programs.

use std::ffi::{CStr, CString};
use std::fmt;

/// A shell pattern, as `fnmatch(3)` takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern(CString);

impl Pattern {
    /// The longest pattern, in bytes. It bounds the stack and the time that matching takes.
    pub const LIMIT: usize = 255;

    pub(crate) fn new(text: &str) -> Result<Self, String> {
        if text.len() > Self::LIMIT {
            return Err(format!("the program's name is longer than {} bytes", Self::LIMIT));
        }
        CString::new(text).map(Self).map_err(|error| error.to_string())
    }

    /// Whether a program's name, without its directory, fits.
    #[allow(unsafe_code)]
    pub fn matches(&self, name: &CStr) -> bool {
        // SAFETY: Both are C strings, which outlive the call.
        unsafe { libc::fnmatch(self.0.as_ptr(), name.as_ptr(), 0) == 0 }
    }

    /// Why this is unlikely to match what its author meant.
    pub(crate) fn doubt(&self) -> Option<String> {
        let text = self.0.to_string_lossy();
        if text.contains('/') {
            Some(format!("`{text}` matches no program: give the name without its directory"))
        } else if text.starts_with(['"', '\'', '“', '‘']) {
            Some(format!("the quotes in {text} are part of the name: leave them out"))
        } else {
            None
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // It was made from a `str`.
        f.write_str(self.0.to_str().unwrap_or_default())
    }
}
