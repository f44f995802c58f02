//! What only the unit tests use.

mod differential;
pub mod fixture;
mod layers;
pub mod servers;
mod simulation;
