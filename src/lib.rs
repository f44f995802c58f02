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

mod cli;
mod client;
mod controller;
mod fallback;
mod inspect;
mod leadership;
mod plugin;
mod report;
mod sync;
#[cfg(test)]
mod testing;

pub use cli::main;
