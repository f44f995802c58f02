//! Durations as Kubernetes users write them.

use std::time::Duration;

/// Keeps deadlines far from overflowing, and catches `1M`, which is a month.
const LONGEST: Duration = Duration::from_secs(7 * 24 * 3600);
const SHORTEST: Duration = Duration::from_millis(10);

pub fn parse(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .ok()
        .filter(|duration| (SHORTEST..=LONGEST).contains(duration))
        .ok_or_else(|| "write a duration from 10ms to 168h with its unit, such as 90s or 1m30s".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubernetes_spellings_parse() {
        for (text, millis) in [("90s", 90_000), ("1m30s", 90_000), ("1.5h", 5_400_000), ("250ms", 250)] {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn unusable_durations_are_refused() {
        for text in ["", "5", "0", "0s", "-1s", "soon", "1M", "99999999999999999999h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
