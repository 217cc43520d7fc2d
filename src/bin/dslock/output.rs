//! Printing on stdout. Stored text is other people's, so none of it reaches a terminal unescaped.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};

use serde::Serialize;

/// Characters that steer a terminal, break a line or reorder the text around them.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn replace_unsafe<E: Display>(text: &str, escape: impl Fn(char) -> E) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            let _ = write!(safe, "{}", escape(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

pub fn escaped(text: impl Display) -> String {
    replace_unsafe(&text.to_string(), char::escape_default)
}

/// One line of JSON. It decodes to the exact text, and is safe to show as it is.
pub fn json(value: &impl Serialize) -> String {
    let text = serde_json::to_string(value).expect("reports have only string keys");
    replace_unsafe(&text, |character| format!("\\u{:04x}", u32::from(character)))
}

/// Writes to stdout, unchanged.
pub fn write(bytes: impl AsRef<[u8]>) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush());
    written.map_err(|error| io::Error::new(error.kind(), format!("cannot write to stdout: {error}")))
}

/// One line on stdout.
pub fn line(text: impl Display) -> io::Result<()> {
    write(escaped(text) + "\n")
}

/// One line of JSON on stdout.
pub fn json_line(value: &impl Serialize) -> io::Result<()> {
    write(json(value) + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRICKY: &str = "é\u{1b}[2J\n\u{9b}\u{7f}\u{202e}日本";

    #[test]
    fn only_what_could_steer_a_terminal_is_escaped() {
        assert_eq!(escaped(TRICKY), r"é\u{1b}[2J\n\u{9b}\u{7f}\u{202e}日本");
    }

    #[test]
    fn json_is_safe_to_show_and_decodes_to_the_same_text() {
        let text = json(&TRICKY);
        assert!(!text.contains(is_unsafe), "{text:?}");
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), TRICKY);
    }
}
