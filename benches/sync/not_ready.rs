//! The requests of a resting daemon whose pods are all not Ready, which the refresher reads again.

use std::time::Duration;

use tokio::time::sleep;

use crate::{
    BINARY, PATIENCE,
    audit::{AUDITED, our_users},
    figures::{Figure, Figures},
    fill::Template,
    support::{
        daemon::{self, Daemon},
        lab::Lab,
        pods::Site,
        within,
    },
};

const PAIRS: usize = 10_000;
/// One refresh. The first is left out, since it may use an allowance that has been saved up.
const REST: Duration = Duration::from_secs(60);

pub async fn measure(figures: &Figures) {
    figures.begin("The daemon alone, 10,000 pairs that are not Ready");
    let lab = Lab::start(AUDITED, AUDITED).await.unwrap();
    let site = Site::prepare(lab.virt.admin(), lab.host.admin(), "shop", "team").await;
    let (virt, host) =
        (lab.virt.write_kubeconfig("syncer", "shop"), lab.host.write_kubeconfig("syncer", "team"));
    let command = || daemon::command(&*BINARY, "run", &virt, &host);
    let first = Daemon::spawn(command().arg("--sole-writer"));
    let template = Template::new(&lab, &site, "False").await;
    drop(first);
    template.copy(1..PAIRS).await;

    let daemon = Daemon::spawn(command().args(["--sole-writer", "--leader-elect"]));
    let refreshed = async || daemon.logged("summary").pop().filter(|summary| summary["not_ready"] == PAIRS);
    within(PATIENCE, "the first whole refresh", refreshed).await;
    sleep(REST / 4).await;
    let requests = || our_users(&lab.virt).len() + our_users(&lab.host).len();
    let before = requests();
    sleep(REST).await;
    figures.record(
        "requests a second at rest",
        Figure::Number((requests() - before) as f64 / REST.as_secs_f64()),
    );
}
