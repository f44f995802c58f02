//! `status --watch`: a line for each change of one pod, on either side.

use std::{collections::BTreeMap, io, ops::ControlFlow};

use futures::future::select_all;
use k8s_openapi::{api::core::v1 as core, jiff::Timestamp};
use serde::Serialize;

use crate::{
    cli::{Result, output::OutputFlag},
    client::Collection,
    controller::{WatchId, task::Clusters},
    sync::{
        PerSide, Pod, PodId, Scope, Side,
        health::explain::describe_state,
        log,
        pod::{ContainerStatus, RECEIPT},
        printable,
        watch::{Event, Mirror, PodWatch},
    },
};

/// The JSON and YAML shape is a public interface.
#[derive(Debug, PartialEq, Serialize)]
struct Change {
    time: Timestamp,
    cluster: &'static str,
    subject: String,
    old: Option<String>,
    new: Option<String>,
    /// The field manager, where the subject is a condition and someone other than a syncer has written it.
    writer: Option<String>,
}

impl Change {
    fn line(&self) -> String {
        let [old, new] = [&self.old, &self.new].map(|value| value.as_deref().unwrap_or("<none>"));
        let writer = self.writer.as_ref().map(|writer| format!(", by {writer}")).unwrap_or_default();
        format!("{:.3}   {:7}   {}: {old} -> {new}{writer}\n", self.time, self.cluster, self.subject)
    }
}

fn condition_subject(type_: &str) -> String {
    format!("condition {}", printable(type_))
}

/// What is watched of a pod, by subject.
fn facts(pod: &Pod) -> BTreeMap<String, String> {
    let mut facts = BTreeMap::new();
    facts.insert("pod".to_owned(), if pod.is_terminating() { "terminating" } else { "exists" }.to_owned());
    facts.insert("generation".to_owned(), pod.generation.to_string());
    for (name, json) in &pod.status.fields {
        match json.parse::<Vec<ContainerStatus>>() {
            Some(containers) if name.ends_with("ontainerStatuses") => {
                for container in containers {
                    let restarts = container.restart_count;
                    let state = format!("{}, {restarts} restarts", describe_state(&container));
                    facts.insert(format!("container {}", printable(&container.name)), printable(&state));
                }
            }
            _ => drop(facts.insert(printable(name), printable(json.text().trim_matches('"')))),
        }
    }
    for condition in pod.status.conditions.iter().filter(|condition| condition.type_ != RECEIPT) {
        let value = format!("{}{}", condition.status, condition.why());
        facts.entry(condition_subject(&condition.type_)).or_insert_with(|| printable(&value));
    }
    facts
}

fn changes(side: Side, before: Option<&Pod>, after: Option<&Pod>, time: Timestamp) -> Vec<Change> {
    let [mut old, new] = [before, after].map(|pod| pod.map(facts).unwrap_or_default());
    // A deletion is one change, and not one for each fact.
    if after.is_none() {
        old.retain(|subject, _| subject == "pod");
    }
    let mut writers = BTreeMap::new();
    if let Some(pod) = after {
        for type_ in pod.status.conditions.iter().map(|condition| &condition.type_) {
            if !pod.authors.syncer_set_status(type_) {
                writers.insert(condition_subject(type_), pod.authors.condition_editor(type_).map(printable));
            }
        }
    }
    let removed = old.keys().filter(|subject| !new.contains_key(*subject));
    let subjects = new.keys().chain(removed).filter(|subject| old.get(*subject) != new.get(*subject));
    let change = |subject: &String| Change {
        time,
        cluster: side.name(),
        subject: subject.clone(),
        old: old.get(subject).cloned(),
        new: new.get(subject).cloned(),
        writer: writers.remove(subject).flatten(),
    };
    subjects.map(change).collect()
}

/// Whether `pod` is the named virtual pod, or runs it. Each pod of that name counts, so one that is made anew is followed.
fn is_followed(pod: &Pod, side: Side, named: &PodId) -> bool {
    let id = if side == Side::Host { pod.belongs_to.as_ref() } else { Some(&pod.id) };
    id.is_some_and(|id| id.namespace == named.namespace && id.name == named.name)
}

/// `pods` has `None` for a pod that is not followed.
fn apply(pods: &mut Mirror<Option<Pod>>, event: &Event, side: Side, named: &PodId) -> Vec<Change> {
    let before = pods.items.clone();
    pods.apply(event, |raw| raw.to_pod().ok().filter(|pod| is_followed(pod, side, named)));
    pods.items.retain(|_, pod| pod.is_some());
    let gone = before.keys().filter(|id| !pods.items.contains_key(id));
    let changes_of = |id| {
        let [old, new] = [&before, &pods.items].map(|pods| pods.get(id)?.as_ref());
        if old == new { Vec::new() } else { changes(side, old, new, Timestamp::now()) }
    };
    gone.chain(pods.items.keys()).flat_map(changes_of).collect()
}

/// `shown` are the pods as they were printed. Returns when the output is closed, or a server denies the watch.
pub async fn follow(
    clusters: &Clusters,
    virtual_pod: &PodId,
    shown: &PerSide<Option<Pod>>,
    output: &OutputFlag,
) -> Result<()> {
    let follow_one = async |side: Side, scope: &Scope, collection: Collection| {
        let is_in_scope =
            |pod: &&Pod| scope.namespace().is_none_or(|namespace| namespace == pod.id.namespace);
        let mut pods = Mirror::default();
        pods.items
            .extend(shown[side].iter().filter(is_in_scope).map(|pod| (pod.id.clone(), Some(pod.clone()))));
        let sink = |event: Event| -> ControlFlow<Result<()>> {
            if let Event::Interrupted(Some(error)) = event {
                if error.is_denied() {
                    return ControlFlow::Break(Err(error.clone().into()));
                }
                log::failed(error, "cannot watch; retrying");
            }
            let changes = apply(&mut pods, &event, side, virtual_pod);
            match changes.iter().try_for_each(|change| output.stream(change, change.line())) {
                Ok(()) => ControlFlow::Continue(()),
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => ControlFlow::Break(Ok(())),
                Err(error) => ControlFlow::Break(Err(error.into())),
            }
        };
        collection.follow(&clusters.api[side], sink).await
    };
    let by_name = Collection::inside::<core::Pod>(&virtual_pod.namespace).named(&virtual_pod.name);
    let mut watches = vec![Box::pin(follow_one(Side::Virtual, &Scope::All, by_name))];
    for (index, scope) in clusters.config.host_scopes.iter().enumerate() {
        let pods = clusters.collection(WatchId::Pods(PodWatch::Host(index)));
        watches.push(Box::pin(follow_one(Side::Host, scope, pods)));
    }
    select_all(watches).await.0
}
