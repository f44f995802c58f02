//! Failed requests, described without pod specs or credentials.

use std::{fmt, sync::Arc, time::Duration};

use serde::Deserialize;

use super::Verb;
use crate::sync::{Side, printable};

const LONGEST_RETRY_AFTER_SECONDS: u64 = 60;

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// The server's return ends this. One outage brings several such causes in turn.
    Unreachable(String),
    /// A certificate, a credential or the server's name is at fault.
    Misconfigured(String),
    TimedOut,
    Malformed,
    Status {
        code: u16,
        message: String,
        invalid_fields: Vec<String>,
        retry_after: Option<Duration>,
        /// A webhook or a policy refused. It chooses the code and the details, and may be a tenant's.
        from_admission: bool,
    },
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StatusBody {
    message: String,
    details: StatusDetails,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StatusDetails {
    causes: Vec<StatusCause>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StatusCause {
    field: String,
}

impl Failure {
    /// A webhook, a quota and Pod Security refuse with 403 too. RBAC says: `User "NAME" cannot VERB`.
    pub fn is_from_rbac(&self) -> bool {
        let Self::Status { code: 403, message, from_admission: false, .. } = self else { return false };
        message.is_empty() || message.contains(r#"" cannot "#)
    }

    pub fn from_status(code: u16, retry_after: Option<u64>, body: &[u8]) -> Self {
        let status: StatusBody = serde_json::from_slice(body).unwrap_or_default();
        let fields = status.details.causes.into_iter().map(|cause| cause.field);
        let invalid_fields: Vec<_> = fields.filter(|field| !field.is_empty()).collect();
        let from_admission =
            ["admission webhook", "AdmissionPolicy"].iter().any(|mark| status.message.contains(mark));
        // Servers quote what they reject, up to the whole pod.
        let message = if invalid_fields.is_empty() {
            status.message.split(['{', '\n']).next().unwrap_or_default().to_owned()
        } else {
            format!("invalid {}", invalid_fields.join(", "))
        };
        let retry_after =
            retry_after.map(|seconds| Duration::from_secs(seconds.min(LONGEST_RETRY_AFTER_SECONDS)));
        Self::Status { code, message: printable(&message), invalid_fields, retry_after, from_admission }
    }
}

/// Cheap to clone, since one outage is recorded on every pod that the outage stops.
#[derive(Clone, Debug, PartialEq, derive_more::Deref)]
#[deref(forward)]
pub struct ApiError(Arc<FailedRequest>);

#[derive(Debug, PartialEq)]
pub struct FailedRequest {
    pub side: Side,
    server: String,
    pub verb: Verb,
    pub resource: String,
    pub failure: Failure,
}

impl ApiError {
    pub fn new(side: Side, server: &str, verb: Verb, resource: &str, failure: Failure) -> Self {
        let request = FailedRequest { side, server: server.into(), verb, resource: resource.into(), failure };
        Self(Arc::new(request))
    }

    pub fn code(&self) -> Option<u16> {
        match self.failure {
            Failure::Status { code, .. } => Some(code),
            _ => None,
        }
    }

    pub fn is_denied(&self) -> bool {
        matches!(self.code(), Some(401 | 403))
    }

    /// The server turns the client away, whichever object the request names.
    pub fn lacks_rights(&self) -> bool {
        matches!(self.failure, Failure::Status { code: 401 | 403, from_admission: false, .. })
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    pub fn is_server_error(&self) -> bool {
        matches!(self.code(), Some(500..))
    }

    /// The server understood and said no, so waiting alone will not help.
    pub fn is_refusal(&self) -> bool {
        self.code().is_some_and(|code| (400..500).contains(&code) && code != 429)
    }

    /// The server as a whole is busy, and not just unwilling to take this one object.
    pub fn is_overload(&self) -> bool {
        matches!(&self.failure, Failure::Status { code: 429 | 503, from_admission: false, .. })
    }

    /// A busy server, or a proxy in front of it, may give this answer to a share of all requests.
    pub fn is_throttled(&self) -> bool {
        matches!(self.code(), Some(429 | 500..))
    }

    pub fn is_write(&self) -> bool {
        matches!(self.verb, Verb::JsonPatch | Verb::Apply)
    }

    /// The object changed, was recreated or went away since it was read.
    pub fn is_stale(&self) -> bool {
        matches!(self.code(), Some(404 | 409))
            || self.invalid_fields().iter().any(|field| field == "metadata.uid")
    }

    pub fn invalid_fields(&self) -> &[String] {
        match &self.failure {
            Failure::Status { invalid_fields, .. } if self.is_refusal() => invalid_fields,
            _ => &[],
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self.failure {
            Failure::Status { retry_after, .. } => retry_after,
            _ => None,
        }
    }

    /// Equal for errors that an operator would call the same problem.
    pub fn kind(&self) -> String {
        let FailedRequest { side, verb, resource, failure, .. } = &**self;
        match failure {
            Failure::Status { code, .. } => format!("{side} {code} {verb} {resource}"),
            Failure::TimedOut if self.is_write() => format!("{side} slow"),
            // The digits may be the time of day.
            Failure::Misconfigured(cause) => {
                format!("{side} unreachable: {}", cause.replace(char::is_numeric, ""))
            }
            _ => format!("{side} unreachable"),
        }
    }
}

impl std::error::Error for ApiError {}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let FailedRequest { side, server, verb, resource, failure } = &**self;
        write!(f, "the {side} cluster at {server} ")?;
        match failure {
            Failure::Unreachable(cause) | Failure::Misconfigured(cause) => {
                write!(f, "is unreachable: {cause}")
            }
            Failure::TimedOut if self.is_write() => {
                write!(f, "is slow: no answer in time to {verb} {resource}; check its admission webhooks")
            }
            Failure::TimedOut => write!(f, "is unreachable: no answer in time to {verb} {resource}"),
            Failure::Malformed => write!(f, "answered {verb} {resource} with something else than asked"),
            Failure::Status { code: 401, .. } => {
                write!(f, "rejects the credentials (401); renew those in --{side}-kubeconfig")
            }
            Failure::Status { code: 403, message, .. } if message.contains(r#"User "system:anonymous""#) => {
                write!(f, "got no credentials (403); give --{side}-kubeconfig a user, and an https server")
            }
            Failure::Status { message, .. } if failure.is_from_rbac() => {
                write!(f, "forbids {verb} {resource} (403); grant that verb on that resource")?;
                // RBAC's message names one object, which is dropped, and then the user and the namespace.
                message.split_once("forbidden: ").map_or(Ok(()), |(_, who)| write!(f, ": {who}"))
            }
            Failure::Status { code, message, .. } => {
                write!(f, "answered {verb} {resource} with {code}: {message}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_webhook_cannot_pass_for_an_overloaded_server() {
        let denied = r#"admission webhook "x" denied the request"#;
        for (message, field, overload) in
            [("Too many requests", "", true), (denied, "", false), (denied, "status", false)]
        {
            let body = json!({"message": message, "details": {"causes": [{"field": field}]}});
            let failure = Failure::from_status(429, Some(60), body.to_string().as_bytes());
            assert_eq!(
                ApiError::new(Side::Virtual, "", Verb::JsonPatch, "", failure).is_overload(),
                overload
            );
        }
    }

    #[test]
    fn what_a_server_quotes_stays_out_of_the_message() {
        let quoted = r#"Invalid value: "{\"spec\":{\"env\":\"hunter2\"}}""#;
        for body in [
            json!({"message": quoted}),
            json!({"message": "hunter2", "details": {"causes": [{"field": "patch", "message": quoted}]}}),
            json!("hunter2"),
        ] {
            let failure = Failure::from_status(422, None, body.to_string().as_bytes());
            let text =
                ApiError::new(Side::Host, "https://h", Verb::JsonPatch, "pods/status", failure).to_string();
            assert!(text.contains("patch pods/status with 422") && !text.contains("hunter2"), "{text}");
        }
    }
}
