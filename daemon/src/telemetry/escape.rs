//! Makes users' text safe to show.

use std::fmt::Write as _;

/// Keeps `text` on one line, and out of the terminal's controls, with escapes that are JSON too.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len() + 1);
    for character in text.chars() {
        match character {
            '\n' | '\r' | '\t' => escaped.extend(character.escape_default()),
            // After the controls come Unicode's line breaks and its overrides of direction.
            '\0'..='\x1f'
            | '\x7f'..='\u{9f}'
            | '\u{2028}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}' => {
                _ = write!(escaped, "\\u{:04x}", u32::from(character));
            }
            _ => escaped.push(character),
        }
    }
    escaped
}

/// As much of a user's `text` as a record keeps.
pub fn excerpt(text: &str) -> String {
    const MOST_BYTES: usize = 1000;
    match text.floor_char_boundary(MOST_BYTES) {
        end if end == text.len() => text.into(),
        end => format!("{}…", &text[..end]),
    }
}
