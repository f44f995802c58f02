//! The vcluster plugin. It keeps vcluster from copying pod status, and writes what must be in step with vcluster.
//!
//! ```text
//! read V    ─▶ remember it, change nothing ─┐  ┌─▶ a first or final status ─▶ written before the read returns
//! read H    ─▶ show V's status ─────────────┴──┴─▶ any other difference ────▶ written if no daemon has within 2 s
//! update    ─▶ put the true status back, and follow any status write made meanwhile
//! delete V  ─▶ first the final status of a host pod that has gone
//! read Node ─▶ end its reconcile at once, where that reconcile could change nothing
//! ```
//!
//! vcluster starts this binary, and speaks HashiCorp's go-plugin protocol to its child.

mod announce;
mod background;
mod backlog;
mod clients;
mod config;
pub mod hooks;
mod install;
mod memory;
mod nodes;
pub mod object;
pub mod process;
mod resources;
pub mod servers;
mod service;
pub mod surroundings;
pub mod times;
pub mod writer;

pub use config::{ADDED_PULL_SECRETS, IGNORED_KEYS, PluginKeys};
pub use install::install;
