//! What only the unit tests use.

mod differential;
pub mod fixture;
mod layers;
mod simulation;
