//! The binary, run against real API servers with the least rights. See docs/contributing/testing.md.

#[path = "../support/scene/mod.rs"]
mod scene;
#[path = "../support/mod.rs"]
mod support;

mod chart;
mod cli;
mod client;
mod harness;
mod leadership;
mod manual;
mod plugin;
mod report;

mod sync;
mod whole_stack;
