//! Asks the host's authorizer who may do what. A review stores nothing.

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    LocalSubjectAccessReview, ResourceAttributes, SelfSubjectAccessReview, SubjectAccessReview,
    SubjectAccessReviewSpec, SubjectAccessReviewStatus,
};
use serde::Deserialize;
use serde_json::json;

use super::Vcluster;
use crate::{
    cli::Result,
    client::{Cluster, Collection},
    leadership::lease_name,
    sync::{Scope, Verb},
};

#[derive(Clone, derive_more::Display)]
#[display("{verb} {resource} in {}", scope.namespace().unwrap_or("all namespaces"))]
pub struct Right {
    verb: Verb,
    resource: &'static str,
    name: Option<String>,
    scope: Scope,
}

pub fn to_sync(vcluster: &Vcluster, upward_only: bool) -> Vec<Right> {
    let mut needed = Vec::new();
    for scope in vcluster.host_scopes() {
        let right = |verb, resource| Right { verb, resource, name: None, scope: scope.clone() };
        needed.extend([Verb::Get, Verb::List, Verb::Watch].map(|verb| right(verb, "pods")));
        if !upward_only {
            needed.push(right(Verb::JsonPatch, "pods/status"));
        }
    }
    needed
}

pub fn to_lead(vcluster: &Vcluster) -> Vec<Right> {
    on_lease(vcluster, &[Verb::Get, Verb::Update, Verb::Create])
}

pub fn to_share_rules(vcluster: &Vcluster) -> Vec<Right> {
    on_lease(vcluster, &[Verb::List, Verb::Watch, Verb::Update, Verb::Create])
}

fn on_lease(vcluster: &Vcluster, verbs: &[Verb]) -> Vec<Right> {
    // RBAC cannot limit create to a name.
    let name = |verb| (verb != Verb::Create).then(|| lease_name(&vcluster.name));
    let scope = Scope::Namespace(vcluster.namespace.clone());
    verbs
        .iter()
        .map(|&verb| Right { verb, resource: "leases", name: name(verb), scope: scope.clone() })
        .collect()
}

/// The rights that a service account lacks, as text. `None` for the user stands for whoever runs this command.
pub async fn lacking(host: &Cluster, user: Option<&str>, needed: Vec<Right>) -> Result<Option<String>> {
    let answers = try_join_all(needed.iter().map(|right| is_granted(host, user, right))).await?;
    let denied = needed.iter().zip(answers).filter(|(_, is_granted)| !is_granted);
    let lacking: Vec<_> = denied.map(|(right, _)| right.to_string()).collect();
    Ok((!lacking.is_empty()).then(|| lacking.join(", ")))
}

async fn is_granted(host: &Cluster, user: Option<&str>, right: &Right) -> Result<bool> {
    #[derive(Deserialize)]
    struct Answer {
        status: SubjectAccessReviewStatus,
    }
    let mut parts = right.resource.split('/').map(str::to_owned);
    let attributes = ResourceAttributes {
        namespace: right.scope.namespace().map(str::to_owned),
        group: (right.resource == "leases").then(|| "coordination.k8s.io".to_owned()),
        resource: parts.next(),
        subresource: parts.next(),
        name: right.name.clone(),
        verb: Some(right.verb.to_string()),
        ..Default::default()
    };
    let groups = user.and_then(|user| user.split(':').nth(2)).map(|namespace| {
        let own_group = format!("system:serviceaccounts:{namespace}");
        vec!["system:authenticated".to_owned(), "system:serviceaccounts".to_owned(), own_group]
    });
    let spec = SubjectAccessReviewSpec {
        user: user.map(str::to_owned),
        groups,
        resource_attributes: Some(attributes),
        ..Default::default()
    };
    // The three kinds have the same fields, and the path says which kind this is.
    let reviews = match (user, &right.scope) {
        (None, _) => Collection::of::<SelfSubjectAccessReview>(&Scope::All),
        (_, Scope::All) => Collection::of::<SubjectAccessReview>(&Scope::All),
        (_, scope) => Collection::of::<LocalSubjectAccessReview>(scope),
    };
    Ok(host.fetch::<Answer>(&reviews.create(&json!({"spec": spec}))).await?.status.allowed)
}
