//! What the log adds to the daemon's CPU, for a change that has a line.

use std::time::Duration;

use crate::{
    BINARY, PATIENCE,
    changes::{Bench, Direction},
    figures::{Figure, Figures},
    fill::{Template, floor_pairs},
    support::{
        daemon::{self, Daemon},
        lab::{Flavor, Lab},
        pods::{Pair, Site},
        within,
    },
};

/// So many that no pod's lines are left out.
const PAIRS: usize = 300;
const CHANGES: usize = 1200;

struct Setting {
    site: Site,
    pairs: Vec<Pair>,
    floor: Vec<Pair>,
    daemon: Daemon,
    _lab: Lab,
}

impl Setting {
    async fn start(level: &str) -> Self {
        let lab = Lab::start(Flavor::default(), Flavor::default()).await.unwrap();
        let site = Site::prepare(lab.virt.admin(), lab.host.admin(), "shop", "team").await;
        let (virt, host) =
            (lab.virt.write_kubeconfig("syncer", "shop"), lab.host.write_kubeconfig("syncer", "team"));
        let start = || {
            Daemon::spawn(daemon::command(&*BINARY, "run", &virt, &host).args([
                "--sole-writer",
                "--log-level",
                level,
            ]))
        };
        let (floor, first) = (floor_pairs(&site).await, start());
        let template = Template::new(&lab, &site, "True").await;
        drop(first);
        let (pairs, daemon) = (template.copy(1..PAIRS + 1).await, start());
        pairs[0].h.set("kubelet", "Ready", "False").await;
        within(PATIENCE, "the daemon", async || {
            pairs[0].v.status_of("Ready").await.filter(|ready| ready == "False")
        })
        .await;
        Self { site, pairs, floor, daemon, _lab: lab }
    }

    fn bench<'a>(&'a self, figures: &'a Figures) -> Bench<'a> {
        let processes = vec![("the daemon", self.daemon.process.id())];
        Bench { site: &self.site, pairs: &self.pairs, floor: &self.floor, processes, daemon: None, figures }
    }
}

/// Two daemons get changes in turn, so that both meet the same noise.
pub async fn measure(figures: &Figures) {
    figures.begin("The log");
    let (info, warn) = (Setting::start("info").await, Setting::start("warn").await);
    let benches = [info.bench(figures), warn.bench(figures)];
    let mut changes = [benches[0].changes(Direction::Down).await, benches[1].changes(Direction::Down).await];
    for _ in 0..CHANGES {
        for changes in &mut changes {
            changes.sample().await;
        }
    }
    assert!(info.daemon.logged("pushed a condition").len() >= CHANGES - 1);
    let [with, without]: [Duration; 2] = changes.map(|changes| changes.cpu_a_change());
    figures.record(
        "the daemon's CPU for a change that is logged, at info ÷ at warn",
        Figure::Ratio(with, without),
    );
}
