//! Parsers that the daemon's flags and the plugin's `config` share. Each error says what to write.

use std::time::Duration;

use clap::builder::{BoolishValueParser, TypedValueParser};

fn accept(text: &str, is_valid: bool, hint: &'static str) -> Result<String, &'static str> {
    if is_valid { Ok(text.to_owned()) } else { Err(hint) }
}

fn is_name(text: &str, longest: usize, punctuation: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= longest
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || punctuation.contains(c))
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    accept(
        text,
        is_name(text, 63, "-"),
        "use at most 63 lower-case letters and digits, with dashes between them",
    )
}

pub fn name(text: &str) -> Result<String, &'static str> {
    accept(
        text,
        is_name(text, 253, "-."),
        "use at most 253 lower-case letters and digits, with dashes or dots between them",
    )
}

/// At most 63 characters, since the name is also used as a label value.
pub fn vcluster_name(text: &str) -> Result<String, &'static str> {
    accept(text, is_name(text, 63, "-."), "use the name of the vcluster's Helm release")
}

pub fn selector(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./=!,() ".contains(c);
    let is_valid = !text.trim().is_empty() && text.chars().all(allowed);
    accept(text, is_valid, "write a label selector such as app=vcluster,release=demo")
}

pub fn workers(text: &str) -> Result<u16, &'static str> {
    text.parse().ok().filter(|count| (1..=1024).contains(count)).ok_or("write a number from 1 to 1024")
}

/// A rate or a burst of API requests.
pub fn request_count(text: &str) -> Result<u32, &'static str> {
    let count = text.parse().ok().filter(|count| (1..=1_000_000).contains(count));
    count.ok_or("write a number from 1 to 1000000")
}

pub fn switch(text: &str) -> Result<bool, &'static str> {
    let parsed = BoolishValueParser::new().parse_ref(&clap::Command::default(), None, text.as_ref());
    parsed.map_err(|_| "write true or false")
}

/// A list with commas. Each item is trimmed, and empty ones are skipped.
pub fn list<T, E>(text: &str, item: fn(&str) -> Result<T, E>) -> Result<Vec<T>, E> {
    text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(item).collect()
}

/// Keeps deadlines from overflowing. It also rejects the typo `1M`, which humantime reads as a month.
const LONGEST: Duration = Duration::from_secs(7 * 24 * 3600);
const SHORTEST: Duration = Duration::from_millis(10);

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text)
        .ok()
        .filter(|duration| (SHORTEST..=LONGEST).contains(duration))
        .ok_or("write a duration from 10ms to 168h with its unit, such as 90s or 1m30s")
}

/// As Kubernetes writes it, such as `500m` or `2Gi`.
pub fn quantity(text: &str) -> Option<f64> {
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..);
    let binary = binary.map(|(unit, power)| (unit, 1024_f64.powi(power)));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter().zip(-3..);
    let mut units = binary.chain(decimal.map(|(unit, power)| (unit, 1000_f64.powi(power))));
    units
        .find_map(|(unit, factor)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * factor))
        .filter(|value| value.is_finite())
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

    #[test]
    fn durations_are_read_as_kubernetes_spells_them() {
        for (text, millis) in [("90s", 90_000), ("1m30s", 90_000), ("1.5h", 5_400_000), ("250ms", 250)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn unusable_durations_are_refused() {
        for text in ["", "5", "0", "0s", "-1s", "soon", "1M", "99999999999999999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn every_kind_of_suffix_is_read() {
        for (text, value) in [
            ("2", Some(2.0)),
            ("500m", Some(0.5)),
            ("1.5Ki", Some(1536.0)),
            ("2M", Some(2e6)),
            ("1e3", Some(1e3)),
            ("1GB", None),
            ("inf", None),
        ] {
            assert_eq!(quantity(text), value, "{text}");
        }
    }
}
