//! The commands.

pub mod check;
pub mod configuration;
pub mod discovery;
pub mod list;
pub mod plugin_values;
pub mod protection;
pub mod status;
pub mod wait;
