//! The binary, run against real API servers with the least rights. See docs/contributing/testing.md.

#[path = "../support/mod.rs"]
mod support;

mod alerts;
mod chaos;
mod chart;
mod check;
mod concurrency;
mod configuration;
mod credentials;
mod discovery;
mod events;
mod failover;
mod fallback;
mod faults;
mod fetching;
mod fields;
mod generations;
mod guard;
mod health;
mod in_step;
mod kubeconfigs;
mod lifecycle;
mod list;
mod manual;
mod metrics;
mod model;
mod nodes;
mod ownership;
mod plugin;
mod plugin_values;
mod pressure;
mod protection;
mod real_vcluster;
mod refresher;
mod resource;
mod scene;
mod secret;
mod skew;
mod slow;
mod status;
mod story;
mod unpaired;
mod wait;
mod whole_stack;
