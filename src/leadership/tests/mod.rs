mod elector;
mod guard;
mod lease;
mod tables;

use std::time::Duration;

use crate::sync::{ApiError, Failure, Side, Verb};

const SECOND: Duration = Duration::from_secs(1);

fn error(code: u16) -> ApiError {
    ApiError::new(Side::Host, "", Verb::Get, "", Failure::from_status(code, None, b""))
}
