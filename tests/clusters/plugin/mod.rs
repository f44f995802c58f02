//! The vcluster plugin.

pub mod fallback;
pub mod in_step;
pub mod nodes;
pub mod process;
pub mod real_vcluster;
