//! Which daemon writes, and when.

pub mod failover;
pub mod guard;
pub mod lifecycle;
