//! Kubeconfigs and credentials.

pub mod credentials;
pub mod kubeconfigs;
pub mod secret;
