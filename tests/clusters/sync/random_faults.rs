//! Random writers on both sides, recreated pods and every fault, checked against the watch history.
//! `CHAOS_SEED` picks the run, and `CHAOS_MINUTES` makes it last.

use std::{
    cell::Cell,
    collections::HashMap,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures::{StreamExt, future::join_all};
use strum::VariantArray;
use tokio::sync::RwLock;

use crate::{
    scene::*,
    support::{
        api::{Refusal, STRATEGIC},
        lab::{kubeconfig, token},
    },
};

const PODS: usize = 6;
/// The tenant wins the gate, so that a host controller can be a rival for it.
const FLAGS: [&str; 4] =
    ["--refresh-interval=2s", "--reserved-condition=reserved", "--tenant-condition", GATE];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// Says who wrote it, for which virtual pod, and how recently.
fn signed(kind: &str, author: &str, pair: &Pair, serial: u64) -> Value {
    let reason = format!("{author} {}", pair.v.uid);
    json!({"conditions": [{"type": kind, "status": serial.to_string(), "reason": reason, "message": author}]})
}

/// What the writers and the checkers share with the loop that breaks things.
#[derive(Default)]
struct World {
    /// Held for writing while convergence is checked.
    quiet: RwLock<()>,
    hot: Cell<bool>,
    rival: Cell<bool>,
    /// Virtual, then host. A restore takes back writes that were acknowledged.
    restores: [Cell<u32>; 2],
    versions_checked: Cell<u64>,
}

async fn recreate(site: &Site, name: &str) -> Result<Pair, Refusal> {
    let host_name = format!("{name}-x-{}-x-{VCLUSTER}", site.namespace);
    site.virt.try_delete(&format!("{}/{name}", site.virtual_pods()), 0).await.ok();
    site.host.try_delete(&format!("{}/{host_name}", site.host_pods()), 0).await.ok();
    let mut pod = virtual_pod(name);
    pod["spec"]["nodeName"] = "n1".into();
    let (v, stored) = PodRef::try_create(&site.virt, &site.namespace, "tenant", &pod).await?;
    let (h, _) = PodRef::try_create(&site.host, &site.host_namespace, "vcluster", &host_pod(&stored)).await?;
    Ok(Pair { v, h })
}

async fn write_randomly(site: &Site, world: &World, slot: usize, mut rng: Rng) {
    let mut current = None::<Pair>;
    for serial in 1.. {
        let first = slot == 0;
        sleep(Duration::from_millis(if first && world.hot.get() { 10 } else { rng.u64(50..500) })).await;
        let _writing = world.quiet.read().await;
        let Some(pair) = current.as_ref().filter(|_| rng.u8(..40) > 0) else {
            current = recreate(site, &format!("pod-{slot}")).await.ok();
            continue;
        };
        let on_v = match rng.u8(..6) {
            _ if first && world.rival.get() => json!({}),
            0 => json!({"conditions": [{"type": "extra", "$patch": "delete"}]}),
            1 => signed(rng.choice(["extra", "Ready", "reserved"]).unwrap(), "tenant", pair, serial),
            _ => signed(GATE, "tenant", pair, serial),
        };
        let host_kind = if first && world.rival.get() {
            GATE
        } else {
            rng.choice(["Ready", "audit", "reserved"]).unwrap()
        };
        let on_h = signed(host_kind, "host", pair, serial);
        let results = tokio::join!(
            pair.v.try_patch("tenant", STRATEGIC, on_v),
            pair.h.try_patch("host", STRATEGIC, on_h)
        );
        if [results.0, results.1].iter().any(|result| matches!(result, Err((404 | 409 | 422, _)))) {
            current = None;
        }
    }
}

/// Checks one version of a pod. `newest` has the serial of each condition that this side's writer owns.
fn check_version(pod: &Value, on_host: bool, newest: &mut HashMap<&'static str, u64>) {
    let metadata = &pod["metadata"];
    let owner =
        if on_host { &metadata["annotations"]["vcluster.loft.sh/object-uid"] } else { &metadata["uid"] };
    for condition in pod["status"]["conditions"].as_array().into_iter().flatten() {
        let is_receipt = on_host && condition["type"] == "pod-status-syncer.dev/pushed";
        // A rival that came before the tenant owns the gate, and its status alone comes up.
        let is_hosts_gate = !on_host && condition["type"] == GATE && condition["reason"].is_null();
        if is_receipt || (is_hosts_gate && condition["message"].is_null()) {
            continue;
        }
        let (author, meant_for) = text(&condition["reason"]).split_once(' ').unwrap();
        assert_eq!(meant_for, owner, "a write landed on a recreated pod: {pod}");
        match (on_host, author) {
            (true, "tenant") => {
                assert!([GATE, "extra"].contains(&text(&condition["type"])), "forgery went down: {pod}")
            }
            (false, "host") => assert_eq!(condition["type"], "Ready", "a host condition leaked: {pod}"),
            _ => {}
        }
    }
    for kind in if on_host { &["Ready", "audit", "reserved"][..] } else { &[GATE, "reserved"] } {
        let serial = status_of(pod, kind).map_or(0, |status| status.parse().unwrap());
        assert!(serial >= newest.insert(kind, serial).unwrap_or(0), "a write to {kind} was lost: {pod}");
    }
}

async fn check_history(api: &Api, pods: String, on_host: bool, world: &World) {
    let (mut newest, mut restores) = (HashMap::<String, HashMap<_, _>>::new(), 0);
    loop {
        sleep(SECOND / 10).await;
        let Ok(list) = api.try_get(&pods).await else { continue };
        let now = world.restores[usize::from(on_host)].get();
        if std::mem::replace(&mut restores, now) != now {
            newest.clear();
        }
        let mut check = |pod: &Value| {
            check_version(pod, on_host, newest.entry(text(&pod["metadata"]["uid"]).to_owned()).or_default());
            world.versions_checked.set(world.versions_checked.get() + 1);
        };
        list["items"].as_array().unwrap().iter().for_each(&mut check);
        let Some(lines) = api.watch(&format!("{pods}?"), text(&list["metadata"]["resourceVersion"])).await
        else {
            continue;
        };
        let events = lines.filter_map(async |line| serde_json::from_str::<Value>(&line).ok());
        let mut events = std::pin::pin!(events);
        while let Some(event) = events.next().await.filter(|event| event["type"] != "ERROR") {
            check(&event["object"]);
        }
    }
}

#[derive(Clone, Copy, Debug, VariantArray)]
enum Trouble {
    KillServer,
    Restore,
    Silence,
    TooManyRequests,
    ServerErrors,
    LostReplies,
    RevokeRights,
    ReplaceToken,
    KillReplica,
    PauseReplica,
    Rival,
    HotPod,
}

/// The allocator takes pages for each size of block as it is first needed, which is no leak.
const WARM_UP: [Trouble; 6] = [
    Trouble::KillReplica,
    Trouble::HotPod,
    Trouble::ServerErrors,
    Trouble::LostReplies,
    Trouble::Silence,
    Trouble::HotPod,
];

async fn cause(
    trouble: Trouble,
    scene: &mut Scene,
    replicas: &mut [Daemon; 2],
    world: &World,
    rng: &mut Rng,
) {
    let on_host = rng.bool();
    let lasting = sleep(Duration::from_millis(rng.u64(500..2500)));
    let proxy = if on_host { &scene.host_proxy } else { &scene.virt_proxy };
    match trouble {
        Trouble::KillServer | Trouble::Restore => {
            let lab = scene.lab();
            let server = if on_host { &mut lab.host } else { &mut lab.virt };
            server.kill();
            if matches!(trouble, Trouble::Restore) {
                world.restores[usize::from(on_host)].update(|count| count + 1);
                return server.restore().await.unwrap();
            }
            return server.revive().await.unwrap();
        }
        Trouble::Silence => proxy.silence(),
        Trouble::TooManyRequests => proxy.inject(|_| Some(Fault::TooManyRequests { retry_after: 1 })),
        Trouble::ServerErrors => proxy.inject(|_| Some(Fault::Answer(500))),
        Trouble::LostReplies => proxy.on_pod_writes(Fault::LoseReply),
        Trouble::RevokeRights => {
            scene.host.grant("syncer", Some(&scene.host_namespace), &[]).await;
            lasting.await;
            return scene.grant_on_host(&[]).await;
        }
        Trouble::ReplaceToken => {
            let user = rng.choice(["syncer", "other", "unknown"]).unwrap();
            scene.write("virtual", kubeconfig(proxied(&scene.virt_proxy.url), token(user), "").to_string());
            lasting.await;
            return drop(scene.kubeconfig("virtual", &scene.virt_proxy));
        }
        // The first replica is never killed: it is the one whose memory must stay flat.
        Trouble::KillReplica => {
            replicas[1].process.signal(Signal::KILL);
            replicas[1] = scene.spawn(&FLAGS);
        }
        Trouble::PauseReplica => {
            let paused = &replicas[usize::from(on_host)].process;
            paused.signal(Signal::STOP);
            sleep(SECOND * rng.choice([1, 2, 17]).unwrap()).await;
            return paused.signal(Signal::CONT);
        }
        Trouble::Rival => world.rival.set(true),
        Trouble::HotPod => world.hot.set(true),
    }
    lasting.await;
    proxy.heal();
    world.rival.set(false);
    world.hot.set(false);
}

async fn converged(site: &Site) -> bool {
    let (on_v, on_h) =
        (site.virt.items(&site.virtual_pods()).await, site.host.items(&site.host_pods()).await);
    let host_of = |v: &Value| {
        on_h.iter()
            .find(|h| h["metadata"]["annotations"]["vcluster.loft.sh/object-uid"] == v["metadata"]["uid"])
    };
    let pairs: Vec<_> = on_v.iter().filter_map(|v| Some((v, host_of(v)?))).collect();
    assert!(!pairs.is_empty());
    let agree = |v, h, kind| match find(v, kind) {
        // What a rival created on the host is the host's, and comes up without its message, if at all.
        None if kind == GATE => true,
        Some(gate) if gate["message"].is_null() => status_of(v, kind) == status_of(h, kind),
        on_v => on_v == find(h, kind),
    };
    pairs.iter().all(|(v, h)| [GATE, "extra", "Ready"].into_iter().all(|kind| agree(v, h, kind)))
}

#[tokio::test]
async fn the_invariants_hold_through_every_fault() {
    let (seed, minutes) = (setting("CHAOS_SEED", 1), setting("CHAOS_MINUTES", 0));
    let (mut rng, world, mut scene) = (Rng::with_seed(seed), World::default(), Scene::new().await);
    scene.virt.grant("other", None, POD_RIGHTS).await;
    let lab = scene.spoil();
    tokio::try_join!(lab.virt.back_up(), lab.host.back_up()).unwrap();
    let mut replicas = [scene.spawn(&FLAGS), scene.spawn(&FLAGS)];
    let site = Site::clone(&scene);
    let writers =
        join_all((0..PODS).map(|slot| write_randomly(&site, &world, slot, rng.fork())).collect::<Vec<_>>());

    let rounds = async {
        // The first reload of credentials takes 1 MiB of new pages, and `ReplaceToken` can be over before a replica notices it.
        replicas[0].logs_once("connected").await;
        let other = kubeconfig(proxied(&scene.virt_proxy.url), token("other"), "");
        scene.write("virtual", other.to_string());
        replicas[0].logs_once("reloaded credentials").await;
        scene.kubeconfig("virtual", &scene.virt_proxy);
        for trouble in WARM_UP {
            cause(trouble, &mut scene, &mut replicas, &world, &mut rng.fork()).await;
            sleep(SECOND).await;
        }
        let (started, mut resident) = (Instant::now(), Vec::new());
        while resident.is_empty() || started.elapsed().as_secs() < minutes * 60 {
            let mut troubles = Trouble::VARIANTS.to_vec();
            rng.shuffle(&mut troubles);
            println!("seed {seed}, round {}: {troubles:?}", resident.len() / troubles.len());
            for trouble in troubles {
                cause(trouble, &mut scene, &mut replicas, &world, &mut rng).await;
                sleep(SECOND / 2).await;
                resident.push(heap_kib(&replicas[0]));
            }
            sleep(2 * SECOND).await;
            let _quiet = world.quiet.write().await;
            eventually("both sides to converge", async || converged(&site).await).await;
            scene.at_rest().await;
        }
        resident
    };
    let resident = tokio::select! {
        resident = rounds => resident,
        _ = writers => unreachable!(),
        () = check_history(&site.virt, site.virtual_pods(), false, &world) => unreachable!(),
        () = check_history(&site.host, site.host_pods(), true, &world) => unreachable!(),
    };

    let (versions, writes) = (world.versions_checked.get(), scene.writes());
    println!(
        "{versions} pod versions checked, {writes:?} writes up and down; heap KiB after each trouble: {resident:?}"
    );
    assert!(versions > 200 && writes.iter().all(|count| *count > 5));
    assert!(replicas.iter_mut().all(|replica| replica.process.exit_status().is_none()));
    assert!(!replicas[0].process.log().contains(SECRET));
    assert!(!has_grown(&resident), "memory grew");
}

/// Not the program's own pages, which come in as its code is first run.
fn heap_kib(daemon: &Daemon) -> u64 {
    if cfg!(target_os = "linux") {
        return crate::support::process::memory_kib(daemon.process.id(), "RssAnon");
    }
    let output = command("ps", &["-o", "rss=", "-p", &daemon.process.id().to_string()]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

/// Whether all of the last quarter lies well above all of the first, which no passing peak makes it do.
fn has_grown(samples_kib: &[u64]) -> bool {
    let quarter = samples_kib.len() / 4;
    samples_kib[samples_kib.len() - quarter..].iter().min().unwrap()
        > &(samples_kib[..quarter].iter().max().unwrap() + 1024)
}

#[test]
fn the_memory_check_finds_a_leak_within_one_round() {
    let round = |kib: fn(u64) -> u64| (0..Trouble::VARIANTS.len() as u64).map(kib).collect::<Vec<_>>();
    assert!(has_grown(&round(|trouble| 4000 + 200 * trouble)));
    assert!(!has_grown(&round(|trouble| if trouble == 11 { 9000 } else { 4000 })));
}
