//! `cargo bench`: the release binary between real API servers. docs/contributing/benchmarks.md has the method.

mod alone;
mod audit;
mod beside;
mod changes;
mod commands;
mod densities;
mod figures;
mod fill;
mod lists;
mod logging;
mod new_pods;
mod not_ready;
mod relay;
mod relist;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::{sync::LazyLock, time::Duration};

use clap::{Parser, ValueEnum};
use figures::Figures;
use serde_json::json;
use support::{api::Api, pods::POD_RIGHTS, within};

/// `SYNCER_UNDER_TEST` names another build, such as the image's.
static BINARY: LazyLock<String> = LazyLock::new(|| {
    std::env::var("SYNCER_UNDER_TEST").unwrap_or_else(|_| env!("CARGO_BIN_EXE_pod-status-syncer").to_owned())
});
const PATIENCE: Duration = Duration::from_secs(3600);
const STATUS_RESOURCE: &str = "/apis/pod-status-syncer.dev/v1alpha1/namespaces/team/podstatussyncs/bench";

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Alone,
    NotReady,
    Log,
    /// Needs kubectl
    Commands,
    /// Against the vcluster in VCLUSTER_BIN
    Vcluster,
}

#[derive(Parser)]
struct Flags {
    /// The numbers of pairs to measure the daemon alone at, rising
    #[arg(long, value_delimiter = ',', default_value = "10000")]
    pairs: Vec<usize>,
    /// How often to measure everything, each time on new servers
    #[arg(long, default_value = "3")]
    runs: usize,
    /// The parts to measure
    #[arg(long, value_delimiter = ',', default_value = "alone,not-ready,log,commands,vcluster")]
    parts: Vec<Part>,
    /// Beside vcluster, only lone changes and pods' lives
    #[arg(long)]
    brief: bool,
    /// Make vcluster sync the host's Nodes, in place of fake ones
    #[arg(long)]
    real_nodes: bool,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let flags = Flags::parse();
    if !flags.bench {
        return println!("The benchmark measures a release build: run `cargo bench`.");
    }
    let figures = Figures::default();
    for run in 1..=flags.runs {
        println!("\nRun {run} of {}", flags.runs);
        for part in &flags.parts {
            match part {
                Part::Alone => alone::measure(&flags.pairs, &figures).await,
                Part::NotReady => not_ready::measure(&figures).await,
                Part::Log => logging::measure(&figures).await,
                Part::Commands => commands::measure(&figures).await,
                Part::Vcluster if std::env::var_os("VCLUSTER_BIN").is_some() => {
                    beside::measure(&flags, &figures).await
                }
                Part::Vcluster => println!("\nVCLUSTER_BIN is not set, so vcluster is not measured."),
            }
        }
    }
    figures.print_medians();
}

/// The PodStatusSync, and the rights that the chart gives on the host.
async fn install(host: &Api) {
    let crd = serde_saphyr::from_str(include_str!("../../charts/podstatussyncs.crd.yaml")).unwrap();
    host.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd).await;
    let more = [
        ("pod-status-syncer.dev", "*", "list watch patch"),
        ("coordination.k8s.io", "leases", "create get update"),
    ];
    host.grant("syncer", Some("team"), &[POD_RIGHTS, &more].concat()).await;
    let (collection, name) = STATUS_RESOURCE.rsplit_once('/').unwrap();
    let object = json!({"apiVersion": "pod-status-syncer.dev/v1alpha1", "kind": "PodStatusSync",
        "metadata": {"name": name}, "spec": {}});
    within(PATIENCE, "the CRD", async || host.try_create(collection, &object).await.ok()).await;
}
