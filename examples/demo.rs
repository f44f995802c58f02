//! `cargo run --example demo [-- --keep]`: the daemon between two real API servers.

#[path = "../tests/support/mod.rs"]
mod support;

use std::{collections::BTreeSet, env, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use support::{
    daemon,
    lab::{Flavor, Lab},
    pods::{GATE, Pair, Site, status_of, text},
    process::Process,
};

/// Set when this program is started again to be the daemon, which the library holds whole.
const AS_DAEMON: &str = "DEMO_AS_DAEMON";
const HOST_ONLY: &str = "host.example.com/audited";

/// Shows pod-status-syncer at work between two real API servers on loopback.
#[derive(Parser)]
struct Flags {
    /// Leave everything running until Ctrl-C, and print kubectl commands to try
    #[arg(long)]
    keep: bool,
}

fn main() -> Result<ExitCode> {
    if env::var_os(AS_DAEMON).is_some() {
        return Ok(pod_status_syncer::main());
    }
    let flags = Flags::parse();
    tokio::runtime::Runtime::new()?.block_on(async {
        // Its own task, so that Ctrl-C is heard during a download too.
        let mut demo =
            tokio::task::spawn_blocking(move || tokio::runtime::Handle::current().block_on(play(flags)));
        tokio::select! {
            result = &mut demo => result?.map(|()| ExitCode::SUCCESS),
            _ = tokio::signal::ctrl_c() => {
                println!("\nStopping the servers and removing their files.");
                // support::process does both as soon as this process is gone.
                std::process::exit(0)
            }
        }
    })
}

async fn play(flags: Flags) -> Result<()> {
    println!("Starting etcd and two kube-apiservers on loopback.");
    let lab = Lab::start(Flavor::default(), Flavor::default()).await?;
    let site = Site::prepare(lab.virt.admin(), lab.host.admin(), "shop", "team").await;
    let (virt, host) =
        (lab.virt.write_kubeconfig("syncer", "shop"), lab.host.write_kubeconfig("syncer", "team"));
    let mut run = daemon::command(env::current_exe()?, "run", &virt, &host);
    run.args(["--sole-writer", "--admin-address=127.0.0.1:0"]).env(AS_DAEMON, "1");
    let log = lab.host.file("daemon.log");
    let daemon = Process::start(&mut run, &log)?;
    println!(
        "The real daemon is running. There is no node: this demo plays the kubelet, and vcluster's part, itself."
    );

    let pair = site.pair("web").await;
    pair.v.shows("Ready", "False").await;
    show("1. The pod runs on the host. Its status has come up, and it waits for its readiness gate.", &pair)
        .await;

    pair.v.set("tenant", GATE, "True").await;
    pair.h.shows(GATE, "True").await;
    show("2. A controller in the virtual cluster sets the gate. It goes down.", &pair).await;

    pair.h.set("auditor", HOST_ONLY, "True").await;
    pair.h.set("kubelet", "Ready", "True").await;
    pair.v.shows("Ready", "True").await;
    let step = "3. A host controller adds its own condition, and the kubelet sets Ready.\n   \
                Ready comes up. The host's condition stays hidden.";
    show(step, &pair).await;
    println!("\nThe daemon's log:\n{}", daemon.log().trim_end());

    if flags.keep {
        let (virt, host) =
            (lab.virt.write_kubeconfig("admin", "shop"), lab.host.write_kubeconfig("admin", "team"));
        let patch = r#"'{"status":{"conditions":[{"type":"example.com/mine","status":"True"}]}}'"#;
        let conditions = r#"-o jsonpath='{range .status.conditions[*]}{.type}={.status}{"\n"}{end}'"#;
        println!("\nTry these in another terminal. Ctrl-C stops everything.");
        println!("  kubectl --kubeconfig {} patch pod web --subresource status -p {patch}", virt.display());
        println!("  kubectl --kubeconfig {} get pod {} {conditions}", host.display(), pair.h.name);
        println!("  kubectl --kubeconfig {} get pod web {conditions}", virt.display());
        println!("  tail {}", log.display());
        std::future::pending::<()>().await;
    }
    Ok(())
}

async fn show(step: &str, pair: &Pair) {
    let (v, h) = (pair.v.get().await, pair.h.get().await);
    let row = |name: &str, v: &str, h: &str| println!("   {name:<28}{v:<24}{h}");
    println!("\n{step}\n");
    row("", &format!("VIRTUAL {}", pair.v.id()), &format!("HOST {}", pair.h.id()));
    for field in ["phase", "podIP"] {
        row(field, text(&v["status"][field]), text(&h["status"][field]));
    }
    let conditions = [&v, &h].into_iter().filter_map(|pod| pod["status"]["conditions"].as_array()).flatten();
    for kind in conditions.map(|condition| text(&condition["type"])).collect::<BTreeSet<_>>() {
        row(kind, status_of(&v, kind).unwrap_or("-"), status_of(&h, kind).unwrap_or("-"));
    }
}
