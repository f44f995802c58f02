//! Counts our requests in an API server's audit log.

use serde_json::Value;

use crate::support::{
    lab::{Flavor, Server},
    pods::text,
};

pub const AUDITED: Flavor = Flavor {
    minor: None,
    flags: &[
        concat!("--audit-policy-file=", env!("CARGO_MANIFEST_DIR"), "/benches/sync/audit.yaml"),
        "--audit-log-path=audit.log",
    ],
};

/// The user of each request that this program has sent, in order.
pub fn our_users(server: &Server) -> Vec<String> {
    let log = std::fs::read_to_string(server.file("audit.log")).unwrap();
    let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let ours = entries.filter(|entry| text(&entry["userAgent"]).starts_with("pod-status-syncer/"));
    ours.map(|entry| text(&entry["user"]["username"]).to_owned()).collect()
}
