//! What only the unit tests use.

mod differential;
pub mod fixture;
mod layers;
pub mod logged;
pub mod servers;
mod simulation;
