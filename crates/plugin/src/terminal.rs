//! Writes output to a terminal, a file or a pipe.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal, Write},
    sync::Mutex,
};

use serde::Serialize;

use crate::{cli::Format, error::Error};

/// Whether `c` is a control character, or a character that reorders or breaks a line.
fn needs_escaping(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Converts untrusted text to one line in which control characters are escaped.
pub(crate) fn sanitize(text: &str) -> String {
    escape(&text.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Escapes the control characters in untrusted text, except for line breaks and tabs.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        if needs_escaping(c) && !matches!(c, '\n' | '\t') {
            escaped.extend(c.escape_unicode())
        } else {
            escaped.push(c)
        }
    }
    escaped
}

/// Writes to standard output. Colours are dropped unless that is a terminal.
pub(crate) fn print(text: &str) -> Result<(), Error> {
    let mut stdout = anstream::stdout().lock();
    stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
        .map_err(Error::Output)
}

/// Writes untrusted lines, such as those of a log, to standard output.
pub(crate) fn print_lines<'a>(lines: impl Iterator<Item = &'a str>) -> Result<(), Error> {
    print(&lines.map(|line| escape(line) + "\n").collect::<String>())
}

/// Writes `value` to standard output as JSON or YAML.
pub(crate) fn print_as(format: Format, value: &impl Serialize) -> Result<(), Error> {
    print(&serialize(format, value)?)
}

/// Returns `value` as JSON or YAML that is safe to print.
pub(crate) fn serialize(format: Format, value: &impl Serialize) -> Result<String, Error> {
    if format == Format::Yaml {
        let yaml = serde_saphyr::to_string(value).map_err(io::Error::other);
        let yaml = yaml.map_err(Error::Output)?;
        // Outside double quotes, YAML cannot escape a character. JSON can, and is valid YAML too.
        if !yaml.chars().any(|c| needs_escaping(c) && c != '\n') {
            return Ok(yaml);
        }
    }
    let json = serde_json::to_string_pretty(value).map_err(|error| Error::Output(error.into()))?;
    // JSON escapes only the characters up to U+001F, but terminals also interpret some above that.
    let mut text = String::new();
    for c in json.chars().chain(['\n']) {
        if needs_escaping(c) && c != '\n' {
            text += &format!("\\u{:04x}", u32::from(c))
        } else {
            text.push(c)
        }
    }
    Ok(text)
}

/// Clears the screen, and returns whether standard output is a terminal.
pub(crate) fn clear_screen() -> bool {
    io::stdout().is_terminal() && write!(io::stdout(), "\x1b[H\x1b[2J").is_ok()
}

/// Writes a line to standard error. An error is ignored, because there is nowhere to report it.
pub(crate) fn note(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", sanitize(line));
}

pub(crate) fn warn(line: &str) {
    note(&format!("warning: {line}"));
}

/// Like [`warn`], for a problem that can recur while a command runs.
pub(crate) fn warn_once(line: &str) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if PRINTED
        .lock()
        .is_ok_and(|mut printed| printed.insert(line.into()))
    {
        warn(line);
    }
}
