//! The tests' own means: how they get their servers, and the simulation's model of a server.

pub mod fetching;
pub mod model;
