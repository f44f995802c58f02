//! Names and selectors that go into requests. Each error is the cure.

/// The environment variable for a flag.
pub fn variable(flag: &str) -> String {
    format!("POD_STATUS_SYNCER_{}", flag.to_uppercase().replace('-', "_"))
}

fn is_name(text: &str, longest: usize, punctuation: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= longest
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || punctuation.contains(c))
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    is_name(text, 63, "-")
        .then(|| text.to_owned())
        .ok_or("use at most 63 lower-case letters, digits and dashes")
}

pub fn name(text: &str) -> Result<String, &'static str> {
    is_name(text, 253, "-.").then(|| text.to_owned()).ok_or("use lower-case letters, digits, dashes and dots")
}

/// It is also a label value.
pub fn vcluster_name(text: &str) -> Result<String, &'static str> {
    is_name(text, 63, "-.").then(|| text.to_owned()).ok_or("use the name of the vcluster's Helm release")
}

pub fn selector(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./=!,() ".contains(c);
    let valid = !text.trim().is_empty() && text.chars().all(allowed);
    valid.then(|| text.to_owned()).ok_or("write a label selector such as app=vcluster,release=demo")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_could_change_a_path_is_a_name() {
        for text in ["", "A", "a/b", "../a", "a?b", "a,b", "a b", "-a", "a."] {
            assert!(
                name(text).is_err() && namespace(text).is_err() && vcluster_name(text).is_err(),
                "{text}"
            );
        }
        assert_eq!(name("a.b-1").as_deref(), Ok("a.b-1"));
    }
}
