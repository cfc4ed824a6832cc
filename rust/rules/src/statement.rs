//! One line of a rule file. An error is the cause, in words for the file's author.

use crate::word::{keyword, number, quoted};
use crate::{DatagramRule, Destination, Endpoint, LogSettings, Pattern, Role, Rule, Transport};

/// The longest path of a log, in bytes.
const PATH_LIMIT: usize = 1024;

pub(crate) enum Statement {
    Use(Rule),
    UseForDatagrams(DatagramRule),
    Log(LogSettings),
}

/// Reads line number `line`, which may be blank. A `log` statement amends `log`.
pub(crate) fn parse(
    line: usize,
    text: &str,
    log: &LogSettings,
) -> Result<Option<Statement>, String> {
    // A byte-order mark is left in the middle of files that were joined.
    let is_blank = |c: char| c.is_whitespace() || c == '\u{feff}';
    let text = text.split('#').next().unwrap_or_default();
    if text.contains(|c: char| !is_blank(c) && c.is_control() || c == char::REPLACEMENT_CHARACTER) {
        return Err("this is not text: save the file as UTF-8".into());
    }
    let mut words = text.split(is_blank).filter(|word| !word.is_empty()).peekable();
    if words.peek().is_none() {
        return Ok(None);
    }
    Ok(Some(match keyword(words.next(), &[("use", true), ("log", false)])? {
        true if words.clone().nth(1).is_some_and(|word| word.eq_ignore_ascii_case("datagram")) => {
            Statement::UseForDatagrams(parse_datagram(line, words)?)
        }
        true => Statement::Use(parse_use(line, words)?),
        false => Statement::Log(parse_log(log.clone(), words)?),
    }))
}

fn parse_use<'a>(line: usize, mut words: impl Iterator<Item = &'a str>) -> Result<Rule, String> {
    use {Role::*, Transport::*};
    let transport = keyword(words.next(), &[("sdp", Sdp), ("tcp", Tcp), ("both", Both)])?;
    let roles = [("server", Server), ("listen", Server), ("client", Client), ("connect", Client)];
    let role = keyword(words.next(), &roles)?;
    let (Some(program), Some(endpoint)) = (words.next(), words.next()) else {
        return Err("expected a program and then ADDRESS:PORT, as in `* *:*`".into());
    };

    // There may be blanks around the punctuation, but two numbers must never be run together.
    const PUNCTUATION: [char; 3] = [':', '/', '-'];
    let mut endpoint = endpoint.to_owned();
    for word in words {
        if !endpoint.ends_with(PUNCTUATION) && !word.starts_with(PUNCTUATION) {
            return Err(format!(
                "unexpected {} after {}: a rule has one program and one ADDRESS:PORT",
                quoted(word),
                quoted(&endpoint)
            ));
        }
        endpoint += word;
    }
    let (program, endpoint) = (Pattern::new(program)?, Endpoint::parse(&endpoint)?);
    Ok(Rule { line, transport, role, program, endpoint })
}

fn parse_datagram<'a>(
    line: usize,
    mut words: impl Iterator<Item = &'a str>,
) -> Result<DatagramRule, String> {
    let uses_sdp = keyword(words.next(), &[("sdp", true), ("udp", false)])?;
    let program = words.nth(1).ok_or("expected a program after `datagram`")?;
    if let Some(word) = words.next() {
        return Err(format!(
            "unexpected {}: a datagram rule has one program, and covers all of its addresses",
            quoted(word)
        ));
    }
    Ok(DatagramRule { line, uses_sdp, program: Pattern::new(program)? })
}

fn parse_log<'a>(
    mut log: LogSettings,
    mut words: impl Iterator<Item = &'a str>,
) -> Result<LogSettings, String> {
    while let Some(option) = words.next() {
        if keyword(Some(option), &[("destination", false), ("min-level", true)])? {
            let level = words.next().ok_or("expected a number after `min-level`")?;
            log.min_level = number(level, "level", u32::MAX)?;
            continue;
        }
        let (stderr, syslog) = (Some(Destination::Stderr), Some(Destination::Syslog));
        let kinds = [("stderr", stderr), ("syslog", syslog), ("file", None)];
        log.destination = match keyword(words.next(), &kinds)? {
            Some(destination) => destination,
            None => match words.next().ok_or("expected a path after `file`")? {
                path if path.len() <= PATH_LIMIT => Destination::File(path.into()),
                _ => return Err(format!("the path is longer than {PATH_LIMIT} bytes")),
            },
        };
    }
    Ok(log)
}
