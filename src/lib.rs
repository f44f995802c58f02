//! Keeps pod status true between a virtual Kubernetes cluster and its host.
//!
//! The interface is the command line; see the README. Each module imports only from those above it:
//!
//! ```text
//! sync        pure: pods, plans, watches, the engine, health
//! leadership  pure: the Lease, the elector, the hand-over guard
//! client      kubeconfigs, the connector, requests, the decoding of lists and watches
//! report      the log, metrics, the admin port, Events, PodStatusSync
//! controller  pure: inputs in and effects out. Its Config, and the task that does its I/O
//! plugin      the hooks in vcluster, their writes and the fallback, gRPC, the probe
//! cli         one file a command
//! testing     the simulation, differential tests, fixtures
//! ```
//!
//! The simulation proves nothing about code that looks at the real world behind its back. So clippy.toml forbids
//! I/O, locks, clocks and unseeded randomness, except in the modules that are allowed them here.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr))]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

#[allow(clippy::disallowed_methods, clippy::disallowed_types)]
mod cli;
#[allow(clippy::disallowed_methods, clippy::disallowed_types)]
mod client;
mod controller;
mod leadership;
#[allow(clippy::disallowed_methods, clippy::disallowed_types)]
mod plugin;
#[allow(clippy::disallowed_methods, clippy::disallowed_types)]
mod report;
mod sync;
#[cfg(test)]
mod testing;

pub use cli::main;
