//! Quantities as Kubernetes writes them, such as `500m` or `2Gi`.

pub fn parse(text: &str) -> Option<f64> {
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
            assert_eq!(super::parse(text), value, "{text}");
        }
    }
}
