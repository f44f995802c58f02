//! Keeps pod status true between a virtual Kubernetes cluster and its host.
//!
//! The interface is the command line; see the README. Each module imports only from those above it:
//!
//! ```text
//! pod      the slim pod that the caches hold; pairing
//! plan     ownership, the wanted statuses, the patches
//! cluster  clients, credentials, watches, retries, the Lease
//! report   summary, conditions, metrics, events, PodStatusSync
//! sync     store, queues, writer, refresher, the one-writer guard
//! plugin   the vcluster hand-over
//! cli      flags, and one file a command
//! ```

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr))]

mod cli;
mod cluster;
mod duration;
mod plan;
mod plugin;
mod pod;
mod report;
mod serve;
mod sync;
mod text;

pub use cli::main;
