//! One table of cases, run on the simulation's model and on a real API server. Both must give its answers.

#[path = "../../model/mod.rs"]
mod modelled;

use futures::StreamExt;
use http::Method;
use k8s_openapi::api::coordination::v1::Lease;

use crate::{scene::*, support::lab::Server};

#[derive(Clone, Copy, Debug)]
enum Step {
    Create(&'static str),
    CreateWithFinalizer(&'static str),
    /// A manager replaces the conditions of `a` with these types and reasons.
    Write(&'static str, &'static [(&'static str, &'static str)]),
    /// Ten managers annotate `a`.
    Merge,
    Wipe,
    Phase(&'static str, &'static str),
    /// Writes `a` with the version, or the UID, that it had at the mark.
    WriteMarkedVersion,
    WriteMarkedUid,
    Delete(&'static str),
    /// Deletes `a` with a grace period of so many seconds.
    Terminate(u32),
    RemoveFinalizer(&'static str),
    Mark,
    WatchFromMark,
    WatchFromTheFuture,
    /// Two pods, continuing the last page if there was one.
    Page,
    Compact,
    CreateLease,
    /// With the version that it had when it was created.
    UpdateLease,
    DeleteLease,
}
use Step::*;

#[rustfmt::skip]
const CASES: &[&[(Step, &str)]] = &[
    // Who owns what, and that a write which changes nothing stores nothing.
    &[(Create("a"), ""), (Write("one", &[("x", "1")]), "stored Pending x=1 by one,one"),
      (Write("two", &[("x", "1")]), "same Pending x=1 by one,one"),
      (Write("two", &[("x", "2"), ("y", "1")]), "stored Pending x=2 by one,two y=1 by two,two"),
      (Write("one", &[("y", "1")]), "stored Pending y=1 by two,two"),
      (Write("two", &[("x", "3")]), "stored Pending x=3 by two,two"),
      (Phase("one", "Succeeded"), "stored Succeeded by one x=3 by two,two"),
      (Phase("two", "Running"), "stored Running by two x=3 by two,two")],
    &[(Create("a"), ""), (Mark, ""), (WriteMarkedVersion, "stored Running by marked"), (WriteMarkedVersion, "409"),
      (Delete("a"), ""), (WriteMarkedVersion, "404"), (Create("a"), ""), (WriteMarkedUid, "422"), (WriteMarkedVersion, "409")],
    // Of records from one second a server merges by name, so `zzz` stays.
    &[(Create("a"), ""), (Write("one", &[("x", "1")]), "stored Pending x=1 by one,one"), (Merge, ""),
      (Write("zzz", &[("x", "2")]), "stored Pending x=2 by ancient-changes,zzz")],
    // No update starts wiped records again.
    &[(Create("a"), ""), (Write("one", &[("x", "1")]), "stored Pending x=1 by one,one"), (Wipe, ""),
      (Write("one", &[("x", "2")]), "stored Pending x=2 by ,")],
    // A deletion carries the last status, under a version of its own.
    &[(Create("a"), ""), (Mark, ""), (Phase("one", "Failed"), "stored Failed by one"), (Delete("a"), ""), (Delete("a"), "404"),
      (WatchFromMark, "a Failed; a Failed terminating; a Failed terminating gone")],
    &[(CreateWithFinalizer("a"), ""), (Mark, ""), (Delete("a"), ""), (Delete("a"), ""), (Phase("one", "Failed"), "stored Failed by one"),
      (RemoveFinalizer("a"), ""), (WatchFromMark, "a Pending terminating; a Failed terminating; a Failed terminating gone")],
    // A pod that runs gets its grace period, which can only be shortened. A finished one gets none.
    &[(Create("a"), ""), (Mark, ""), (Terminate(30), ""), (Terminate(40), ""), (Phase("one", "Succeeded"), "stored Succeeded by one"), (Delete("a"), ""),
      (WatchFromMark, "a Pending terminating in 30; a Succeeded terminating in 30; a Succeeded terminating; a Succeeded terminating gone")],
    &[(Create("a"), ""), (Phase("one", "Succeeded"), "stored Succeeded by one"), (Mark, ""), (Terminate(30), ""),
      (WatchFromMark, "a Succeeded terminating; a Succeeded terminating gone")],
    &[(Create("a"), ""), (Create("b"), ""), (Create("c"), ""), (Page, "a b more"), (Delete("c"), ""), (Create("d"), ""),
      (Page, "c"), (Page, "a b more"), (Create("e"), ""), (Compact, ""), (Page, "410")],
    &[(Create("a"), ""), (Mark, ""), (Create("b"), ""), (Compact, ""), (WatchFromMark, "b Pending"), (Create("c"), ""),
      (Compact, ""), (WatchFromMark, "410"), (WatchFromTheFuture, "")],
    &[(CreateLease, ""), (CreateLease, "409"), (UpdateLease, ""), (UpdateLease, "409"), (DeleteLease, ""), (UpdateLease, "409")],
];

/// Answers in JSON, or with a status code.
trait Subject {
    async fn create(&mut self, name: &str, finalizer: bool);
    async fn get(&mut self, name: &str) -> Option<Value>;
    async fn patch(&mut self, manager: &'static str, patch: Value) -> Result<Value, u16>;
    async fn merge_records(&mut self);
    async fn wipe_records(&mut self);
    async fn delete(&mut self, name: &str, grace: u32) -> Result<(), u16>;
    async fn remove_finalizer(&mut self, name: &str);
    /// Each pod, with whether it is gone.
    async fn watch(&mut self, from: u64) -> Result<Vec<(Value, bool)>, u16>;
    async fn page(&mut self, token: &str) -> Result<(Vec<Value>, String), u16>;
    async fn compact(&mut self);
    async fn put_lease(&mut self, lease: Value, create: bool) -> Result<Value, u16>;
    async fn delete_lease(&mut self);
}

fn json_of(stored: &modelled::Stored) -> Value {
    serde_json::from_slice(&stored.json).unwrap()
}

impl Subject for modelled::Server {
    async fn create(&mut self, name: &str, finalizer: bool) {
        let status = modelled::Status { phase: Some("Pending".into()), ..Default::default() };
        let uid = self.revision.to_string();
        self.store(
            modelled::Pod { name: name.into(), uid, finalizer, bound: true, status, ..Default::default() },
            false,
        );
    }

    async fn get(&mut self, name: &str) -> Option<Value> {
        Self::get(self, name).map(|stored| json_of(stored))
    }

    async fn patch(&mut self, manager: &'static str, patch: Value) -> Result<Value, u16> {
        self.patch_status("a", manager, &patch.to_string())
            .map(|stored| json_of(&stored))
            .map_err(modelled::Refusal::code)
    }

    async fn merge_records(&mut self) {
        self.change_records("a", modelled::Records::merge).unwrap();
    }

    async fn wipe_records(&mut self) {
        self.change_records("a", modelled::Records::wipe).unwrap();
    }

    async fn delete(&mut self, name: &str, grace: u32) -> Result<(), u16> {
        self.delete_with_grace(name, 0, grace.into()).map_err(modelled::Refusal::code)
    }

    async fn remove_finalizer(&mut self, name: &str) {
        Self::remove_finalizer(self, name);
    }

    async fn watch(&mut self, from: u64) -> Result<Vec<(Value, bool)>, u16> {
        let changes = self.changes_after(from).map_err(modelled::Refusal::code)?;
        Ok(changes.iter().map(|stored| (json_of(stored), stored.deleted)).collect())
    }

    async fn page(&mut self, token: &str) -> Result<(Vec<Value>, String), u16> {
        let page = self.list(|_| true, 2, token).map_err(modelled::Refusal::code)?;
        Ok((page.items.iter().map(|stored| json_of(stored)).collect(), page.token))
    }

    async fn compact(&mut self) {
        Self::compact(self);
    }

    async fn put_lease(&mut self, lease: Value, create: bool) -> Result<Value, u16> {
        let lease: Lease = serde_json::from_value(lease).unwrap();
        let stored = if create { self.create_lease(lease) } else { self.update_lease(lease) };
        stored.map(|lease| json!(*lease)).map_err(modelled::Refusal::code)
    }

    async fn delete_lease(&mut self) {
        Self::delete_lease(self);
    }
}

struct Real<'a> {
    server: &'a Server,
    api: Api,
    pods: String,
    leases: String,
}

impl Subject for Real<'_> {
    async fn create(&mut self, name: &str, finalizer: bool) {
        let metadata = json!({"name": name, "finalizers": finalizer.then_some(["example.com/hold"])});
        self.api
            .create(
                &self.pods,
                json!({"metadata": metadata, "spec": {"nodeName": "n1", "containers": [{"name": "c", "image": "x"}]}}),
            )
            .await;
    }

    async fn get(&mut self, name: &str) -> Option<Value> {
        self.api.try_get(&format!("{}/{name}", self.pods)).await.ok()
    }

    async fn patch(&mut self, manager: &'static str, patch: Value) -> Result<Value, u16> {
        let path = format!("{}/a/status?fieldManager={manager}", self.pods);
        self.api
            .call(Method::PATCH, &path, "application/json-patch+json", &patch)
            .await
            .map_err(|(code, _)| code)
    }

    async fn merge_records(&mut self) {
        PodRef::of(&self.api.clone(), &self.get("a").await.unwrap()).merge_records().await;
    }

    async fn wipe_records(&mut self) {
        PodRef::of(&self.api.clone(), &self.get("a").await.unwrap()).wipe_records().await;
    }

    async fn delete(&mut self, name: &str, grace: u32) -> Result<(), u16> {
        self.api.try_delete(&format!("{}/{name}", self.pods), grace).await.map(drop).map_err(|(code, _)| code)
    }

    async fn remove_finalizer(&mut self, name: &str) {
        self.api.merge(&format!("{}/{name}", self.pods), json!({"metadata": {"finalizers": null}})).await;
    }

    async fn watch(&mut self, from: u64) -> Result<Vec<(Value, bool)>, u16> {
        let lines =
            self.api.watch(&format!("{}?timeoutSeconds=1&", self.pods), &from.to_string()).await.unwrap();
        let events =
            lines.map(|line| serde_json::from_str::<Value>(&line).unwrap()).collect::<Vec<_>>().await;
        let pod = |mut event: Value| match text(&event["type"]) {
            "ERROR" => Err(event["object"]["code"].as_u64().unwrap() as u16),
            _ => Ok((event["object"].take(), event["type"] == "DELETED")),
        };
        events.into_iter().map(pod).collect()
    }

    async fn page(&mut self, token: &str) -> Result<(Vec<Value>, String), u16> {
        let page = self
            .api
            .try_get(&format!("{}?limit=2&continue={token}", self.pods))
            .await
            .map_err(|(code, _)| code)?;
        Ok((page["items"].as_array().unwrap().clone(), text(&page["metadata"]["continue"]).to_owned()))
    }

    /// Up to the newest pod, since the server writes other objects of its own in between.
    async fn compact(&mut self) {
        self.server
            .compact(&self.api.items(&self.pods).await.iter().map(version).max().unwrap().to_string())
            .await;
    }

    async fn put_lease(&mut self, lease: Value, create: bool) -> Result<Value, u16> {
        let (method, path) = if create {
            (Method::POST, self.leases.clone())
        } else {
            (Method::PUT, format!("{}/l", self.leases))
        };
        self.api.call(method, &path, "application/json", &lease).await.map_err(|(code, _)| code)
    }

    async fn delete_lease(&mut self) {
        self.api.delete(&format!("{}/l", self.leases)).await;
    }
}

fn version(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap()
}

/// The phase and each condition, with the owners of the phase, and of each type and reason.
fn describe(pod: &Value) -> String {
    let owner = |pointer: String| {
        let entries = pod["metadata"]["managedFields"].as_array().into_iter().flatten();
        let holding = entries.filter(|entry| entry["fieldsV1"]["f:status"].pointer(&pointer).is_some());
        let mut managers: Vec<_> = holding.map(|entry| text(&entry["manager"])).collect();
        managers.sort_unstable();
        managers.join("+")
    };
    let mut words = vec![text(&pod["status"]["phase"]).to_owned()];
    words.extend(
        Some(owner("/f:phase".into())).filter(|owner| !owner.is_empty()).map(|owner| format!("by {owner}")),
    );
    for condition in pod["status"]["conditions"].as_array().into_iter().flatten() {
        let kind = text(&condition["type"]);
        let owners = ["type", "reason"]
            .map(|field| owner(format!(r#"/f:conditions/k:{{"type":"{kind}"}}/f:{field}"#)));
        words.push(format!("{kind}={} by {}", text(&condition["reason"]), owners.join(",")));
    }
    words.join(" ")
}

async fn write(
    subject: &mut impl Subject,
    manager: &'static str,
    fields: &[(&str, Value)],
) -> Result<String, u16> {
    let before = subject.get("a").await.as_ref().map(version);
    let patch =
        fields.iter().map(|(path, value)| json!({"op": "add", "path": path, "value": value})).collect();
    Ok(outcome(before, &subject.patch(manager, patch).await?))
}

fn outcome(before: Option<u64>, stored: &Value) -> String {
    format!("{} {}", if Some(version(stored)) == before { "same" } else { "stored" }, describe(stored))
}

async fn watch(subject: &mut impl Subject, from: u64) -> Result<String, u16> {
    let events = subject.watch(from).await?;
    assert!(events.is_sorted_by(|a, b| version(&a.0) < version(&b.0)));
    let events = events.iter().map(|(pod, gone)| {
        let terminating = match pod["metadata"]["deletionGracePeriodSeconds"].as_u64() {
            None => String::new(),
            Some(0) => " terminating".to_owned(),
            Some(grace) => format!(" terminating in {grace}"),
        };
        let [name, phase] = [&pod["metadata"]["name"], &pod["status"]["phase"]].map(text);
        format!("{name} {phase}{terminating}{}", if *gone { " gone" } else { "" })
    });
    Ok(events.collect::<Vec<_>>().join("; "))
}

async fn play(subject: &mut impl Subject, case: &[(Step, &str)], who: &str) {
    let (mut marked, mut token, mut lease) = (Value::Null, String::new(), json!({"metadata": {"name": "l"}}));
    let running = ("/status/phase", json!("Running"));
    for (index, (step, expected)) in case.iter().enumerate() {
        let metadata = &marked["metadata"];
        let mut answer = Ok(String::new());
        match *step {
            Create(name) => subject.create(name, false).await,
            CreateWithFinalizer(name) => subject.create(name, true).await,
            Write(manager, conditions) => {
                let list = conditions
                    .iter()
                    .map(|(kind, reason)| json!({"type": kind, "status": "True", "reason": reason}));
                answer = write(subject, manager, &[("/status/conditions", list.collect())]).await;
            }
            Merge => subject.merge_records().await,
            Wipe => subject.wipe_records().await,
            Phase(manager, phase) => {
                answer = write(subject, manager, &[("/status/phase", json!(phase))]).await
            }
            WriteMarkedVersion => {
                let guards = ["uid", "resourceVersion"].map(|key| metadata[key].clone());
                let [uid, version] = guards;
                let fields =
                    [("/metadata/uid", uid), ("/metadata/resourceVersion", version), running.clone()];
                answer = write(subject, "marked", &fields).await;
            }
            WriteMarkedUid => {
                answer =
                    write(subject, "marked", &[("/metadata/uid", metadata["uid"].clone()), running.clone()])
                        .await
            }
            Delete(name) => answer = subject.delete(name, 0).await.and(answer),
            Terminate(grace) => answer = subject.delete("a", grace).await.and(answer),
            RemoveFinalizer(name) => subject.remove_finalizer(name).await,
            Mark => marked = subject.get("a").await.unwrap(),
            WatchFromMark => answer = watch(subject, version(&marked)).await,
            WatchFromTheFuture => answer = watch(subject, version(&marked) + 10_000).await,
            Page => {
                answer = subject.page(&token).await.map(|(items, next)| {
                    token = next;
                    let names = items.iter().map(|pod| text(&pod["metadata"]["name"]));
                    names.chain((!token.is_empty()).then_some("more")).collect::<Vec<_>>().join(" ")
                });
            }
            Compact => subject.compact().await,
            CreateLease => match subject.put_lease(json!({"metadata": {"name": "l"}}), true).await {
                Ok(stored) => lease = stored,
                Err(code) => answer = Err(code),
            },
            UpdateLease => {
                lease["spec"] = json!({"leaseTransitions": index});
                answer = subject.put_lease(lease.clone(), false).await.and(answer);
            }
            DeleteLease => subject.delete_lease().await,
        }
        assert_eq!(
            answer.unwrap_or_else(|code| code.to_string()),
            *expected,
            "{who}, step {index} of {case:?}"
        );
    }
}

#[tokio::test]
async fn the_model_answers_as_a_real_server_does() {
    // Without the watch cache, so that etcd's compaction decides what has expired.
    let server = Server::start(Flavor { minor: None, flags: &["--watch-cache=false"] }).await.unwrap();
    for (number, case) in CASES.iter().enumerate() {
        play(&mut modelled::Server::default(), case, "the model").await;
        let (api, namespace) = (server.admin(), format!("case{number}"));
        api.create_namespace(&namespace).await;
        let pods = format!("/api/v1/namespaces/{namespace}/pods");
        let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
        play(&mut Real { server: &server, api, pods, leases }, case, "the real server").await;
    }
}
