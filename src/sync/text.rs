//! Untrusted text, made safe for logs, Events and terminals.

const MAX_CHARS: usize = 400;

/// Escapes whatever could start a line, move a cursor or reorder text, and bounds the length.
pub fn printable(text: &str) -> String {
    let mut safe = String::new();
    let mut characters = text.chars();
    for character in characters.by_ref().take(MAX_CHARS) {
        match character {
            ' '..='~' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    if characters.next().is_some() { safe + "..." } else { safe }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_escaped_and_words_are_kept() {
        for (text, expected) in [
            (r#"it's "fine" \ größe 就绪"#, r#"it's "fine" \ größe 就绪"#),
            ("a\nINFO forged\r\t", r"a\nINFO forged\r\t"),
            ("\x1b[2J\u{9b}\x7f", r"\u{1b}[2J\u{9b}\u{7f}"),
            ("\u{202e}\u{2028}", r"\u{202e}\u{2028}"),
        ] {
            assert_eq!(printable(text), expected);
        }
        assert_eq!(printable(&"é".repeat(9000)), "é".repeat(MAX_CHARS) + "...");
    }
}
