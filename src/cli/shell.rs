//! Command lines for a person to paste. Each reaches the same host as the command that prints it.

use super::flags::HostFlags;

fn quoted(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@,+=".contains(c)) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

impl HostFlags {
    /// `words` start with the program: this one, kubectl or helm.
    pub fn command_line(&self, words: &[&str]) -> String {
        let mut line: Vec<_> = words.iter().map(|word| quoted(word)).collect();
        if let Some(context) = &self.host_context {
            let flag = if words.first() == Some(&"helm") { "--kube-context" } else { "--context" };
            line.extend([flag.to_owned(), quoted(context)]);
        }
        // Only the variable takes a list of files.
        if let Some(files) = &self.host_kubeconfig {
            line.insert(0, format!("KUBECONFIG={}", quoted(&files.to_string_lossy())));
        }
        line.join(" ")
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_word_reaches_the_program_unchanged() {
        for (word, expected) in
            [("a/b:1", "a/b:1"), ("", "''"), ("a.io/*", "'a.io/*'"), ("it's $x", r"'it'\''s $x'")]
        {
            assert_eq!(super::quoted(word), expected);
        }
    }
}
