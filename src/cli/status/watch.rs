//! `status --watch`: a line for each change of one pod, on either side.

use std::{collections::BTreeMap, io, ops::ControlFlow};

use futures::future::select_all;
use k8s_openapi::{api::core::v1 as core, jiff::Timestamp};
use serde::Serialize;
use tracing::warn;

use crate::{
    cli::{Result, output::OutputFlag},
    client::Collection,
    controller::{WatchId, task::Clusters},
    sync::{
        PerSide, Pod, PodId, Scope, Side,
        health::explain::describe_state,
        pod::{ContainerStatus, RECEIPT},
        printable,
        watch::{Event, PodWatch},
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

/// The pods of one watch that are the named virtual pod, or run it. Each pod of that name counts, so that a pod which is
/// made anew is followed.
struct Follower<'a> {
    side: Side,
    virtual_pod: &'a PodId,
    known: BTreeMap<PodId, Pod>,
    /// The known pods that the list under way has not shown yet.
    unlisted: Vec<PodId>,
}

impl Follower<'_> {
    fn take(&mut self, event: &Event) -> Vec<Change> {
        let side = self.side;
        let now = Timestamp::now();
        match event {
            Event::ListStarted => self.unlisted = self.known.keys().cloned().collect(),
            Event::Listed(raw) | Event::Changed(raw) => {
                self.unlisted.retain(|id| *id != raw.id);
                if let Some(pod) = raw.to_pod().ok().filter(|pod| self.is_wanted(pod)) {
                    let before = self.known.insert(pod.id.clone(), pod.clone());
                    return changes(side, before.as_ref(), Some(&pod), now);
                }
            }
            Event::Deleted(raw) => return changes(side, self.known.remove(&raw.id).as_ref(), None, now),
            Event::ListDone => {
                let gone = self.unlisted.drain(..).filter_map(|id| self.known.remove(&id));
                return gone.flat_map(|pod| changes(side, Some(&pod), None, now)).collect();
            }
            _ => {}
        }
        Vec::new()
    }

    fn is_wanted(&self, pod: &Pod) -> bool {
        let id = if self.side == Side::Host { pod.belongs_to.as_ref() } else { Some(&pod.id) };
        id.is_some_and(|id| {
            (&id.namespace, &id.name) == (&self.virtual_pod.namespace, &self.virtual_pod.name)
        })
    }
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
        let known = shown[side].iter().filter(is_in_scope).map(|pod| (pod.id.clone(), pod.clone())).collect();
        let mut follower = Follower { side, virtual_pod, known, unlisted: Vec::new() };
        let mut has_warned = false;
        let sink = |event: Event| -> ControlFlow<Result<()>> {
            match &event {
                Event::Interrupted(Some(error)) if error.is_denied() => {
                    return ControlFlow::Break(Err(error.to_string().into()));
                }
                Event::Interrupted(Some(error)) if !has_warned => {
                    has_warned = true;
                    warn!(error = error.to_string(), "cannot watch; retrying");
                }
                Event::Connected(_) => has_warned = false,
                _ => {}
            }
            match follower.take(&event).iter().try_for_each(|change| output.stream(change, change.line())) {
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
