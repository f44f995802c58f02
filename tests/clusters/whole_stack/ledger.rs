//! Jobs that record on the node what they really did, whatever their status says.

use std::{fs, path::PathBuf};

use super::scenario::pod;
use crate::{scene::*, support::process::scratch};

/// `$0` is the Job's name, and `$1` how long its work takes. SIGTERM ends it with 0 only in a pause, for
/// stock vcluster, like Kubernetes, may or may not complete a Job whose evicted pod exits 0.
/// No work ends in a pause, so that some is under way when the pods are deleted.
const WORK: &str = r#"trap '[ -e /ledger/pause ] || exit 143; echo "$0" >>/ledger/quitters; exit 0' TERM
echo "started $HOSTNAME" >>"/ledger/$0"
sleep "$1" & wait
while [ -e /ledger/pause ] || [ -e "/ledger/$0.held" ]; do sleep 0.2 & wait; done
echo "done $HOSTNAME" >>"/ledger/$0""#;

pub struct Ledger(tempfile::TempDir);

/// What the pods of one Job wrote, in order.
#[derive(Debug)]
pub struct Record(Vec<String>);

impl Record {
    pub fn starts(&self) -> usize {
        self.0.iter().filter(|line| line.starts_with("started ")).count()
    }

    /// The first pod that did the work.
    pub fn done_by(&self) -> Option<&str> {
        self.0.iter().find_map(|line| line.strip_prefix("done "))
    }

    /// Whether another pod ran once the work was done.
    pub fn ran_again(&self) -> bool {
        self.0.iter().skip_while(|line| !line.starts_with("done ")).count() > 1
    }
}

/// `Complete` or `Failed`, once the Job has ended.
pub fn ending(job: &Value) -> Option<&'static str> {
    ["Complete", "Failed"].into_iter().find(|kind| status_of(job, kind) == Some("True"))
}

impl Ledger {
    pub fn new() -> Self {
        Self(scratch())
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A Job whose work takes `seconds`, with the fields of `spec`. Its pods have its name as their `app`.
    pub fn job(&self, name: &str, seconds: u32, mut spec: Value) -> Value {
        let mut pod = pod(name)["spec"].take();
        pod["restartPolicy"] = "Never".into();
        pod["terminationGracePeriodSeconds"] = 10.into();
        pod["volumes"] = json!([{"name": "ledger", "hostPath": {"path": self.0.path()}}]);
        pod["containers"][0]["volumeMounts"] = json!([{"name": "ledger", "mountPath": "/ledger"}]);
        pod["containers"][0]["command"] = json!(["sh", "-c", WORK, name, seconds.to_string()]);
        spec["template"] = json!({"metadata": {"labels": {"app": name}}, "spec": pod});
        json!({"metadata": {"name": name}, "spec": spec})
    }

    /// The Job's work does not end until `release`.
    pub fn hold(&self, job: &str) {
        fs::write(self.file(&format!("{job}.held")), "").unwrap();
    }

    pub fn release(&self, job: &str) {
        fs::remove_file(self.file(&format!("{job}.held"))).unwrap();
    }

    /// While `pause` runs, pods exit 0 on SIGTERM.
    pub async fn during<T>(&self, pause: impl Future<Output = T>) -> T {
        fs::write(self.file("pause"), "").unwrap();
        let result = pause.await;
        fs::remove_file(self.file("pause")).unwrap();
        result
    }

    /// How many pods have exited 0 in a pause.
    pub fn quitters(&self) -> usize {
        fs::read_to_string(self.file("quitters")).unwrap_or_default().lines().count()
    }

    pub fn record(&self, job: &str) -> Record {
        Record(fs::read_to_string(self.file(job)).unwrap_or_default().lines().map(str::to_owned).collect())
    }
}
