//! What a person names on the command line of `status`: a pod, or a workload of the virtual cluster.

use std::{collections::BTreeSet, str::FromStr};

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::Pod,
};
use kube::core::Selector;

use crate::{
    cli::{Result, lookup::WorkloadObject},
    client::{Cluster, Collection},
    sync::{PodId, Scope, parse},
};

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Kind {
    #[strum(to_string = "pod", serialize = "pods", serialize = "po")]
    Pod,
    #[strum(to_string = "deployment", serialize = "deployments", serialize = "deploy")]
    Deployment,
    #[strum(to_string = "statefulset", serialize = "statefulsets", serialize = "sts")]
    StatefulSet,
    #[strum(to_string = "job", serialize = "jobs")]
    Job,
}

/// kubectl prints a kind with its group, as in `deployment.apps`.
fn kind(text: &str) -> Option<Kind> {
    text.split('.').next()?.parse().ok()
}

#[derive(Clone, Debug, PartialEq)]
pub struct Subject {
    pub namespace: Option<String>,
    pub kind: Kind,
    pub name: String,
}

impl FromStr for Subject {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str =
            "write POD, NAMESPACE/POD, or NAMESPACE/KIND/NAME with the kind deployment, statefulset or job";
        let (namespace, kind, name) = match text.trim().split('/').collect::<Vec<_>>()[..] {
            [name] => (None, Kind::Pod, name),
            [first, name] if parse::namespace(first).is_ok() => (Some(first), Kind::Pod, name),
            [first, name] => (None, kind(first).ok_or(FORMS)?, name),
            [namespace, second, name] => (Some(namespace), kind(second).ok_or(FORMS)?, name),
            _ => return Err(FORMS),
        };
        Ok(Self { namespace: namespace.map(parse::namespace).transpose()?, kind, name: parse::name(name)? })
    }
}

impl Subject {
    pub fn is_pod(&self, pod: &PodId) -> bool {
        self.name == pod.name && self.namespace.as_ref().is_none_or(|namespace| *namespace == pod.namespace)
    }

    /// `job/x` is the pod x in the namespace job. If there is no such pod, it is the Job x.
    pub fn other_reading(&self) -> Option<Self> {
        Some(Self { namespace: None, kind: kind(self.namespace.as_ref()?)?, name: self.name.clone() })
    }

    /// The workload as NAMESPACE/KIND/NAME, and the UIDs of its pods.
    pub async fn pods(&self, virtual_cluster: &Cluster) -> Result<(String, BTreeSet<String>)> {
        let Self { kind, name, .. } = self;
        let scope = self.namespace.clone().map_or(Scope::All, Scope::Namespace);
        let collection = match kind {
            Kind::StatefulSet => Collection::of::<StatefulSet>(&scope),
            Kind::Job => Collection::of::<Job>(&scope),
            Kind::Deployment | Kind::Pod => Collection::of::<Deployment>(&scope),
        };
        let found: Vec<WorkloadObject> = collection.named(name).items(virtual_cluster).await?;
        let namespaces: Vec<_> = found.iter().map(WorkloadObject::namespace).collect();
        let ([workload], [namespace]) = (&found[..], &namespaces[..]) else {
            return Err(match (&self.namespace, namespaces.join(", ")) {
                (Some(namespace), _) => format!("the vcluster has no {kind} {name} in {namespace}"),
                (None, none) if none.is_empty() => format!("the vcluster has no {kind} {name}"),
                (None, several) => {
                    format!("there is a {kind} {name} in each of {several}; write NAMESPACE/{kind}/{name}")
                }
            }
            .into());
        };
        let selector =
            Selector::try_from(workload.spec.selector.clone()).map_err(|error| error.to_string())?;
        let pods = Collection::inside::<Pod>(namespace).labels(selector.to_string());
        let uids = pods.collect(virtual_cluster, |pod| Some(pod.id.uid.clone())).await?;
        Ok((format!("{namespace}/{kind}/{name}"), uids.into_iter().collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_what_kubectl_prints() {
        for (text, expected) in [
            ("web", Some((None, Kind::Pod))),
            (" shop/web\n", Some((Some("shop"), Kind::Pod))),
            ("job/web", Some((Some("job"), Kind::Pod))),
            ("deployment.apps/web", Some((None, Kind::Deployment))),
            ("Job/web", Some((None, Kind::Job))),
            ("shop/sts/web", Some((Some("shop"), Kind::StatefulSet))),
            ("shop/pod/web", Some((Some("shop"), Kind::Pod))),
            ("shop/service/web", None),
            ("a/b/c/web", None),
        ] {
            let expected = expected.map(|(namespace, kind)| Subject {
                namespace: namespace.map(Into::into),
                kind,
                name: "web".into(),
            });
            assert_eq!(text.parse().ok(), expected, "{text}");
        }
    }
}
