//! Why a command cannot do what it was asked. Each message names the cause, and what to do.

use std::io;

use crate::{client::ConfigError, sync::ApiError};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, derive_more::Display, derive_more::From)]
pub enum Error {
    #[from]
    Api(ApiError),
    #[from]
    Config(ConfigError),
    /// What the command needs is absent, and may come by itself.
    NotYet(String),
    /// The plugin would not start or not work in this vcluster.
    #[display("{cause}; {fix}")]
    Unfit { cause: String, fix: String },
    /// A flag, a file or an object is not as it must be.
    #[from(String, &str)]
    Invalid(String),
}

impl Error {
    pub fn unfit(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Unfit { cause: cause.into(), fix: fix.into() }
    }

    /// Whether waiting may end the error.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Api(error) => !error.is_denied() && error.code() != Some(400),
            Self::NotYet(_) => true,
            Self::Config(_) | Self::Unfit { .. } | Self::Invalid(_) => false,
        }
    }
}

impl From<&Self> for Error {
    fn from(error: &Self) -> Self {
        error.clone()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}
