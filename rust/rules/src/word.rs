//! One word of a rule file: reading it, and repeating it in a message.

use std::fmt::Display;
use std::str::FromStr;

/// How many characters of a wrong word a message repeats.
const QUOTE_LIMIT: usize = 60;

/// The meaning of a word that must be one of `choices`, in either case.
pub(crate) fn keyword<T: Clone>(word: Option<&str>, choices: &[(&str, T)]) -> Result<T, String> {
    let is_word = |name: &str| word.is_some_and(|word| word.eq_ignore_ascii_case(name));
    if let Some((_, meaning)) = choices.iter().find(|(name, _)| is_word(name)) {
        return Ok(meaning.clone());
    }
    let mut names: Vec<_> = choices.iter().map(|(name, _)| quoted(name)).collect();
    let last = names.pop().unwrap_or_default();
    let found = word.map_or("the end of the line".into(), quoted);
    Err(format!("expected {} or {last}, found {found}", names.join(", ")))
}

/// A decimal number of at most `most`.
pub(crate) fn number<T>(text: &str, what: &str, most: T) -> Result<T, String>
where
    T: FromStr + PartialOrd + Display,
{
    match text.parse() {
        Ok(value) if value <= most && !text.starts_with('+') => Ok(value),
        _ => Err(format!("{} is not a {what}: write a number from 0 to {most}", quoted(text))),
    }
}

/// A word of the file, fit for a message. What is not plain ASCII is spelt out, since it may be
/// invisible or look like something else.
pub fn quoted(word: &str) -> String {
    let mut text = String::from("`");
    for (count, c) in word.chars().enumerate() {
        match c {
            _ if count == QUOTE_LIMIT => return text + "...`",
            ' '..='~' => text.push(c),
            _ => text.extend(c.escape_unicode()),
        }
    }
    text + "`"
}
