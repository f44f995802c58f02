//! What operators and tenants are told.

pub mod alerts;
pub mod events;
pub mod health;
pub mod metrics;
pub mod resource;
pub mod story;
