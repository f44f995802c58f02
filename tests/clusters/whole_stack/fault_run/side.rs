//! One of the two vclusters, with its tenant's controller and the host's cleaner.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use crate::{
    scene::*,
    support::api::STRATEGIC,
    whole_stack::{
        faults::{briefly, create_patiently, delete_gracefully, virtual_name},
        ledger::Ledger,
        scenario::pod,
        stack::Stack,
    },
};

pub const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
pub const REPLICAS: usize = 3;
/// The tenant deletes a bare pod this long after it began to run, so that the node does not fill up.
const LIFETIME: Duration = Duration::from_secs(30);
const CLEANED_AFTER: Duration = Duration::from_secs(3);

/// What the tenant has seen of a pod that is not a Job's.
pub struct Sighting {
    known_since: Instant,
    bound: bool,
    pub running_since: Option<Instant>,
    /// The tenant itself asked for the deletion.
    pub retired: bool,
    /// When the pod was first found terminating, or not found.
    pub deleted: Option<Instant>,
}

impl Sighting {
    fn new() -> Self {
        Self { known_since: Instant::now(), bound: false, running_since: None, retired: false, deleted: None }
    }
}

pub struct Side {
    pub stack: Stack,
    pub ledger: Ledger,
    pub pods: RefCell<BTreeMap<String, Sighting>>,
    /// The pods whose host pod a drain or a pause removed.
    pub disrupted: RefCell<BTreeSet<String>>,
    /// Whether a vcluster is down or its cache of the host is behind, so that it can miss a host pod's end.
    pub blind: Cell<bool>,
    /// The pods whose host pod the cleaner removed, and whether `blind` was set then.
    /// vcluster makes a second host pod where it never saw the first, and only the first is recorded.
    pub cleaned: RefCell<BTreeMap<String, bool>>,
    /// The faults after which no pod started until vcluster was restarted.
    pub stalls: RefCell<Vec<String>>,
}

impl Side {
    pub async fn new(stack: Stack) -> Self {
        let mut spec = pod("gated")["spec"].take();
        spec["readinessGates"] = json!([{"conditionType": GATE}]);
        let labels = json!({"app": "gated"});
        let spec = json!({"replicas": REPLICAS, "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec}});
        stack.virt.create(DEPLOYMENTS, json!({"metadata": {"name": "gated"}, "spec": spec})).await;
        Self {
            stack,
            ledger: Ledger::new(),
            pods: RefCell::default(),
            disrupted: RefCell::default(),
            blind: Cell::new(false),
            cleaned: RefCell::default(),
            stalls: RefCell::default(),
        }
    }

    pub async fn create_bare_pod(&self, name: &str) {
        let mut pod = pod("bare");
        pod["metadata"]["name"] = name.into();
        create_patiently(&self.stack, &self.stack.virtual_pods(), &pod).await;
        // The pod may be deleted before any list shows it.
        self.pods.borrow_mut().entry(name.to_owned()).or_insert_with(Sighting::new);
    }

    /// vcluster binds a pod only once its cache has the host pod.
    pub fn has_bound_a_pod_newer_than(&self, moment: Instant) -> bool {
        self.pods.borrow().values().any(|pod| pod.known_since > moment && pod.bound)
    }

    pub fn has_run_a_pod_newer_than(&self, moment: Instant) -> bool {
        self.pods.borrow().values().any(|pod| pod.known_since > moment && pod.running_since.is_some())
    }

    fn note(&self, listed: &[Value], asked: Instant) {
        let mut pods = self.pods.borrow_mut();
        let mut alive = BTreeSet::new();
        for pod in listed {
            let name = text(&pod["metadata"]["name"]);
            let sighting = pods.entry(name.to_owned()).or_insert_with(Sighting::new);
            sighting.bound = pod["spec"]["nodeName"].is_string();
            if pod["status"]["phase"] == "Running" {
                sighting.running_since.get_or_insert(asked);
            }
            if pod["metadata"]["deletionTimestamp"].is_null() {
                alive.insert(name);
            }
        }
        for (name, sighting) in pods.iter_mut() {
            if sighting.known_since < asked && !alive.contains(name.as_str()) {
                sighting.deleted.get_or_insert(asked);
            }
        }
    }

    /// Marks the bare pod as retired, if its time is up and nobody else has deleted it.
    fn retires(&self, name: &str) -> bool {
        let mut pods = self.pods.borrow_mut();
        let pod = pods.get_mut(name).unwrap();
        if pod.deleted.is_some() || pod.running_since.is_none_or(|since| since.elapsed() < LIFETIME) {
            return false;
        }
        pod.retired = true;
        true
    }

    /// Notes what becomes of the pods, sets the Deployment's gates, and retires old bare pods.
    /// A request that fails is sent again in the next round.
    pub async fn play_the_tenant(&self) {
        let path = format!("{}?labelSelector=!job-name", self.stack.virtual_pods());
        loop {
            sleep(SECOND).await;
            let asked = Instant::now();
            let Ok(list) = briefly(self.stack.virt.try_get(&path)).await else { continue };
            let listed = list["items"].as_array().unwrap();
            self.note(listed, asked);
            for pod in listed {
                let v = PodRef::of(&self.stack.virt, pod);
                if pod["metadata"]["labels"]["app"] == "bare" {
                    if self.retires(&v.name) {
                        briefly(delete_gracefully(&v)).await.ok();
                    }
                } else if pod["status"]["phase"] == "Running" && status_of(pod, GATE) != Some("True") {
                    let status = json!({"conditions": [condition(GATE, "True")]});
                    briefly(v.try_patch("tenant", STRATEGIC, status)).await.ok();
                }
            }
        }
    }

    /// Removes each host pod a little after it has succeeded.
    pub async fn play_the_cleaner(&self) {
        let path = format!("{}&fieldSelector=status.phase=Succeeded", self.stack.tenants_host_pods());
        let mut first_seen = BTreeMap::new();
        loop {
            sleep(SECOND / 2).await;
            let Ok(list) = briefly(self.stack.host.try_get(&path)).await else { continue };
            for pod in list["items"].as_array().unwrap() {
                let h = PodRef::of(&self.stack.host, pod);
                let since = *first_seen.entry(h.uid.clone()).or_insert_with(Instant::now);
                if since.elapsed() >= CLEANED_AFTER && pod["metadata"]["deletionTimestamp"].is_null() {
                    briefly(delete_gracefully(&h)).await.ok();
                    self.cleaned.borrow_mut().entry(virtual_name(pod)).or_insert(self.blind.get());
                }
            }
        }
    }
}
