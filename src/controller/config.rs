//! All that a controller is told. The daemon's flags fill it.

use std::time::Duration;

use clap::Args;

use crate::{
    client::{Workload, control_plane_selector},
    leadership::Identity,
    sync::{PerSide, Rules, Scope, parse},
};

pub const DEFAULT_HOST_QPS: u32 = 100;
pub const DEFAULT_HOST_BURST: u32 = 1000;

// The commands that run no controller leave the flags' fields at zero.
#[derive(Args, Clone, Debug, Default, PartialEq)]
pub struct Config {
    /// Write without the hand-over: you state that nothing else copies pod status
    #[arg(long)]
    pub sole_writer: bool,

    /// Log what would be written, and write nothing at all
    #[arg(long)]
    pub dry_run: bool,

    /// With --sole-writer, write only while holding the Lease, so that several replicas can run; other daemons always do
    #[arg(long)]
    pub leader_elect: bool,

    /// The time between two refreshes
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = parse::duration)]
    pub refresh_interval: Duration,

    /// How many writes may be under way at once, in each direction
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = parse::workers)]
    pub workers: u16,

    /// How many requests about single pods the host may get a second
    #[arg(long, value_name = "N", default_value_t = DEFAULT_HOST_QPS, value_parser = parse::request_count)]
    pub host_qps: u32,

    /// How many such requests the host may get at once, after a quiet spell
    #[arg(long, value_name = "N", default_value_t = DEFAULT_HOST_BURST, value_parser = parse::request_count)]
    pub host_burst: u32,

    /// A PodStatusSync on the host to report to
    #[arg(long, value_name = "NAME", value_parser = parse::name)]
    pub status_resource: Option<String>,

    #[arg(skip)]
    pub identity: Identity,
    #[arg(skip)]
    pub vcluster: String,
    /// Where vcluster runs on the host. The Lease and the PodStatusSync are there too.
    #[arg(skip)]
    pub namespace: String,
    /// For the log.
    #[arg(skip)]
    pub servers: PerSide<String>,
    #[arg(skip)]
    pub host_scopes: Vec<Scope>,
    #[arg(skip)]
    pub rules: Rules,
    /// The labels of vcluster's pods, if they are not those that its chart gives them.
    #[arg(skip)]
    pub custom_selector: Option<String>,
    #[arg(skip)]
    pub custom_workload: Option<Workload>,
}

impl Config {
    pub fn writes_alone(&self) -> bool {
        self.sole_writer && !self.dry_run
    }

    pub fn uses_lease(&self) -> bool {
        self.leader_elect || !self.sole_writer
    }

    pub fn control_plane_selector(&self) -> String {
        control_plane_selector(&self.vcluster, self.custom_selector.as_deref())
    }

    pub fn control_plane_workload(&self) -> Workload {
        self.custom_workload.clone().unwrap_or_else(|| Workload::Either(self.vcluster.clone()))
    }
}
