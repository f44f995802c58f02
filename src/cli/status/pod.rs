//! What `status` says of one pod. The JSON and YAML shapes here are a public interface.

use k8s_openapi::api::core::v1::Event;
use serde::{Deserialize, Serialize};

use crate::{
    cli::{Error, output::table, snapshot::Found},
    client::{Cluster, Collection},
    controller::task::Clusters,
    leadership::HandoverFault,
    sync::{
        Owner, Pair, Pod, PodId, Rules, Side,
        engine::cache::EntryState,
        health::explain,
        plan::{Difference, Storable, generation, ownership},
        pod::RawObject,
        printable,
    },
};

/// The reasons of the Events in which vcluster says why it could not make a host pod.
const VCLUSTERS_REASONS: [&str; 2] = ["SyncError", "SyncWarning"];

const ANOTHER_CONTROLLERS: &str = "another controller syncs this pod (vcluster.loft.sh/controlled-by)";
const SKIPPED: &str = "this pod is skipped: it is too large, or cannot be decoded";
const ORPHANED: &str = "the virtual pod that this host pod runs is gone";

/// Without an Event's times, which a tenant can make undecodable.
#[derive(Default, Deserialize)]
#[serde(default)]
struct PodEvent {
    reason: String,
    message: String,
}

async fn why_no_host_pod(virtual_cluster: &Cluster, pod: &PodId) -> String {
    let events =
        Collection::inside::<Event>(&pod.namespace).fields(format!("involvedObject.uid={}", pod.uid));
    let decode = |raw: &RawObject| {
        let event: PodEvent = serde_json::from_slice(raw.json).ok()?;
        VCLUSTERS_REASONS.contains(&event.reason.as_str()).then(|| (raw.version(), event))
    };
    let events = events.collect(virtual_cluster, decode).await;
    let said = match events.map(|all| all.into_iter().max_by_key(|(version, _)| *version)) {
        Ok(Some((_, event))) => {
            format!("its last Event from vcluster: {}: {}", event.reason, printable(&event.message))
        }
        Ok(None) => "it has no Event from vcluster, so see vcluster's log".to_owned(),
        Err(error) => format!("its Events cannot be read: {error}"),
    };
    format!("no host pod belongs to this pod; {said}")
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodView {
    pub pod: String,
    host_pod: Option<String>,
    ready: bool,
    /// Why the pod is not Ready.
    pub reason: Option<String>,
    pub in_sync: bool,
    pub plugin_dead: bool,
    /// Why the latest edit of the pod has not taken effect.
    unobserved_edit: Option<String>,
    drifted_fields: Vec<String>,
    conditions: Vec<ConditionView>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ConditionView {
    r#type: String,
    owner: Owner,
    r#virtual: Option<String>,
    host: Option<String>,
    readiness_gate: bool,
    in_sync: bool,
}

impl PodView {
    /// `mismatch` says why the two clusters may have nothing to do with each other.
    pub async fn of(found: &Found, clusters: &Clusters, mismatch: Option<Error>) -> Self {
        let (in_sync, mut reason) = match &found.state {
            EntryState::Pair(pair) => return Self::of_pair(pair, &clusters.config.rules),
            EntryState::VirtualOnly(pod) => match explain::why_unscheduled(pod, found.virtual_scheduler) {
                Some(reason) => (true, reason),
                None => (false, why_no_host_pod(&clusters.api[Side::Virtual], &found.key).await),
            },
            EntryState::AnotherControllers => (true, ANOTHER_CONTROLLERS.to_owned()),
            EntryState::Skipped => (false, SKIPPED.to_owned()),
            EntryState::HostOnly { .. } | EntryState::FinalStatusOnly => (false, ORPHANED.to_owned()),
        };
        if !in_sync && let Some(hint) = mismatch {
            reason += &format!("; {hint}");
        }
        let host_pod = found.pods[Side::Host].as_ref().map(|host_pod| host_pod.id.to_string());
        let pod = printable(&found.key.to_string());
        Self { pod, host_pod, reason: Some(reason), in_sync, ..Self::default() }
    }

    fn of_pair(pair: &Pair, rules: &Rules) -> Self {
        let updates = Side::BOTH.map(|side| pair.plan(side, Some(rules), &Storable::default()));
        let differing: Vec<_> = updates.into_iter().flatten().flat_map(|update| update.differences).collect();
        let (v, h) = (&pair.virtual_pod, &pair.host_pod);
        let condition = |(type_, owner): (&str, Owner)| {
            let status =
                |pod: &Pod| pod.status.condition(type_).map(|condition| printable(&condition.status));
            ConditionView {
                r#type: printable(type_),
                owner: ownership::shown(pair, type_, owner),
                r#virtual: status(v),
                host: status(h),
                readiness_gate: v.has_gate(type_) || h.has_gate(type_),
                in_sync: !differing.contains(&Difference::Condition(type_.to_owned())),
            }
        };
        let ready = explain::is_ready(pair);
        Self {
            pod: v.id.to_string(),
            host_pod: Some(h.id.to_string()),
            ready,
            reason: (!ready).then(|| explain::why_not_ready(pair, rules)),
            in_sync: differing.is_empty(),
            plugin_dead: false,
            unobserved_edit: generation::why_edit_is_unobserved(pair)
                .map(|why| format!("generation {} {why}", v.generation)),
            drifted_fields: differing.iter().map(Difference::to_string).collect(),
            conditions: ownership::of(pair, Some(rules)).into_iter().map(condition).collect(),
        }
    }

    pub fn tables(&self) -> String {
        let cell = |text: &Option<String>| text.clone().unwrap_or_else(|| "<none>".to_owned());
        let yes = |yes: bool| if yes { "yes" } else { "no" }.to_owned();
        let head = [self.pod.clone(), cell(&self.host_pod), yes(self.ready), yes(self.in_sync)];
        let mut text = table(["POD", "HOST-POD", "READY", "IN-SYNC"], [head]);
        if !self.conditions.is_empty() {
            let rows = self.conditions.iter().map(|c| {
                let owner = <&str>::from(c.owner).to_owned();
                let gate = yes(c.readiness_gate);
                [c.r#type.clone(), owner, cell(&c.r#virtual), cell(&c.host), gate, yes(c.in_sync)]
            });
            text +=
                &format!("\n{}", table(["CONDITION", "OWNER", "VIRTUAL", "HOST", "GATE", "IN-SYNC"], rows));
        }
        if let Some(reason) = &self.reason {
            text += &format!("\nNot Ready: {reason}\n");
        }
        if self.plugin_dead {
            text += &format!("\nPlugin: {}\n", HandoverFault::PluginDead);
        }
        if let Some(edit) = &self.unobserved_edit {
            text += &format!("\nEdit: {edit}\n");
        }
        if !self.drifted_fields.is_empty() {
            text += &format!("\nDrifted: {}\n", self.drifted_fields.join(", "));
        }
        text
    }
}
