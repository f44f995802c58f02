//! What one check has found.

use serde::Serialize;
use strum::IntoStaticStr;

use crate::cli::Result;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Ok,
    Attention,
    Unchecked,
}

/// The JSON is a public interface.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub result: Outcome,
    pub message: String,
    #[serde(rename = "cure")]
    pub hint: Option<String>,
    /// The virtual pods that the finding is about, where those matter.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
    /// The report then ends with the command that gives vcluster the plugin's values.
    #[serde(skip)]
    pub calls_for_new_values: bool,
}

impl Finding {
    fn new(result: Outcome, message: String, hint: Option<String>) -> Self {
        Self { result, message, hint, pods: Vec::new(), calls_for_new_values: false }
    }

    pub fn ok(message: impl Into<String>) -> Self {
        Self::new(Outcome::Ok, message.into(), None)
    }

    pub fn attention(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Outcome::Attention, message.into(), Some(hint.into()))
    }

    /// A finding that new values for the plugin would settle.
    pub fn outdated_values(message: impl Into<String>) -> Self {
        let hint = "upgrade vcluster with the output of `plugin values`, as below";
        Self { calls_for_new_values: true, ..Self::attention(message, hint) }
    }

    pub fn unchecked(cause: impl ToString) -> Self {
        let hint = "check this by hand, or run check again as a user who can read that".to_owned();
        Self::new(Outcome::Unchecked, cause.to_string(), Some(hint))
    }

    pub fn extend_hint(mut self, more: &str) -> Self {
        if let Some(hint) = &mut self.hint {
            *hint += &format!("; {more}");
        }
        self
    }
}

/// What a check found, or why it could not look.
pub type Checked = Result<Vec<Finding>>;
