//! What one check has found.

use serde::Serialize;
use strum::IntoStaticStr;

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
}

impl Finding {
    pub fn ok(message: impl Into<String>) -> Self {
        Self { result: Outcome::Ok, message: message.into(), hint: None, pods: Vec::new() }
    }

    pub fn attention(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self {
            result: Outcome::Attention,
            message: message.into(),
            hint: Some(hint.into()),
            pods: Vec::new(),
        }
    }

    pub fn unchecked(cause: impl ToString) -> Self {
        let hint = "check this by hand, or run check again as a user who can read that".to_owned();
        Self { result: Outcome::Unchecked, message: cause.to_string(), hint: Some(hint), pods: Vec::new() }
    }
}

/// What a check found, or why it could not look.
pub type Checked = Result<Vec<Finding>, String>;
