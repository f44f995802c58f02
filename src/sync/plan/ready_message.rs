//! Takes the gates that a tenant may not see out of the message of `Ready`.

use crate::sync::pod::Condition;

pub(super) const GATES_NOT_READY: &str = "ReadinessGatesNotReady";
/// The kubelet begins its clause about each unmet gate with one of these, and then quotes the gate's type.
const OPENINGS: [&str; 2] =
    ["corresponding condition of pod readiness gate \"", "the status of pod readiness gate \""];
const SEPARATOR: &str = ", ";
const HOST_GATE_UNMET: &str = "a readiness gate of the host is not met";

/// Keeps only the clauses that name a visible gate. A tenant's text is part of the message, so a search for the hidden
/// names would let the tenant test guesses at those names.
pub(super) fn redact(ready: &mut Condition, is_visible: impl Fn(&str) -> bool) {
    if ready.reason != GATES_NOT_READY || ready.message.is_empty() {
        return;
    }
    let mut kept = Vec::new();
    let mut is_clause_visible = false;
    let mut has_hidden = false;
    for piece in ready.message.split(SEPARATOR) {
        // A clause has commas of its own, so a piece with no opening continues the one before it.
        if let Some(rest) = OPENINGS.iter().find_map(|opening| piece.strip_prefix(opening)) {
            is_clause_visible = rest.split_once('"').is_some_and(|(gate, _)| is_visible(gate));
        }
        if is_clause_visible {
            kept.push(piece);
        } else {
            has_hidden = true;
        }
    }
    if has_hidden {
        kept.push(HOST_GATE_UNMET);
        ready.message = kept.join(SEPARATOR);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_visible_gates_are_named() {
        let unset =
            |gate| format!(r#"corresponding condition of pod readiness gate "{gate}" does not exist."#);
        let unmet =
            |gate| format!(r#"the status of pod readiness gate "{gate}" is not "True", but No, not yet"#);
        let host = || HOST_GATE_UNMET.to_owned();
        for (clauses, expected) in [
            (vec![unset("mine"), unmet("mine")], vec![unset("mine"), unmet("mine")]),
            (vec![unmet("lb")], vec![host()]),
            (vec![unmet("lb"), unmet("mine"), unset("mesh")], vec![unmet("mine"), host()]),
            (vec![unset("mine2"), unset("mine")], vec![unset("mine"), host()]),
            (vec!["waiting for lb and mine".to_owned()], vec![host()]),
            (vec![], vec![]),
        ] {
            let mut ready = Condition {
                reason: GATES_NOT_READY.into(),
                message: clauses.join(", "),
                ..Condition::default()
            };
            redact(&mut ready, |gate| gate == "mine");
            assert_eq!(ready.message, expected.join(", "));
        }
    }
}
