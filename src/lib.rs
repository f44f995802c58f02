//! Keeps pod status true between a virtual Kubernetes cluster and its host.
//!
//! The interface is the command line; see the README. Each module imports only from those above it:
//!
//! ```text
//! pod         the slim pod that the cache holds; pairing          ─┐
//! plan        ownership, the wanted statuses, the patches          │
//! api         time, errors, backoff and rate limits, as values     │
//! health      the summary, and the verdict on it                   │ no I/O,
//! watch       the list-and-watch state machine                     │ locks
//! engine      cache, queues, write state, decisions, the scan      │ or clock
//! permission  the hand-over guard and the elector: may we write?   │
//! replica     all of those, as inputs in and effects out           │
//! fallback    a replica that exists only while no daemon leads    ─┘
//! cluster     clients, credentials, requests, connections
//! report      log, metrics, Events, PodStatusSync
//! runtime     the one task that drives a replica
//! plugin      the hooks in vcluster, the spare, and the fallback's supervisor
//! inspect     what `status`, `check` and `list` find out
//! cli         flags, and one file a command
//! ```

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr))]

mod api;
mod cli;
mod cluster;
#[cfg(test)]
mod differential;
mod duration;
mod engine;
mod fallback;
mod health;
mod inspect;
mod names;
mod permission;
mod plan;
mod plugin;
mod pod;
mod quantity;
mod replica;
mod report;
mod runtime;
mod serve;
#[cfg(test)]
mod simulation;
mod text;
mod tuning;
mod watch;

pub use cli::main;
