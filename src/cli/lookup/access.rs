//! Asks the host's authorizer who may do what. A review stores nothing.

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    LocalSubjectAccessReview, ResourceAttributes, SelfSubjectAccessReview, SubjectAccessReview,
    SubjectAccessReviewSpec, SubjectAccessReviewStatus,
};

use super::installation::Installation;
use crate::{
    client::{Cluster, Collection},
    leadership::lease_name,
    sync::Scope,
};

const GROUP: &str = "coordination.k8s.io";

pub fn to_sync(installation: &Installation, upward_only: bool) -> Vec<ResourceAttributes> {
    let mut needed = Vec::new();
    for scope in installation.host_scopes() {
        needed.extend(needs(&scope, "", "pods", None, &["get", "list", "watch"]));
        if !upward_only {
            needed.extend(needs(&scope, "", "pods/status", None, &["patch"]));
        }
    }
    needed
}

/// `verbs` are those on our Lease, which either writer may also have to create.
fn on_lease(installation: &Installation, verbs: &[&str]) -> Vec<ResourceAttributes> {
    let home = Scope::Namespace(installation.namespace.clone());
    let mut needed = needs(&home, GROUP, "leases", Some(&lease_name(&installation.vcluster)), verbs);
    needed.extend(needs(&home, GROUP, "leases", None, &["create"]));
    needed
}

pub fn to_lead(installation: &Installation) -> Vec<ResourceAttributes> {
    on_lease(installation, &["get", "update"])
}

pub fn to_share_rules(installation: &Installation) -> Vec<ResourceAttributes> {
    on_lease(installation, &["list", "watch", "update"])
}

fn needs(
    scope: &Scope,
    group: &str,
    resource: &str,
    name: Option<&str>,
    verbs: &[&str],
) -> Vec<ResourceAttributes> {
    let (resource, subresource) =
        resource.split_once('/').map_or((resource, None), |(resource, sub)| (resource, Some(sub)));
    let attributes = |verb: &&str| ResourceAttributes {
        namespace: scope.namespace().map(str::to_owned),
        group: Some(group.to_owned()),
        resource: Some(resource.to_owned()),
        subresource: subresource.map(str::to_owned),
        name: name.map(str::to_owned),
        verb: Some((*verb).to_owned()),
        ..ResourceAttributes::default()
    };
    verbs.iter().map(attributes).collect()
}

/// The rights that `user` lacks, as text. `None` for the user stands for whoever runs this command.
pub async fn lacking(
    host: &Cluster,
    user: Option<&str>,
    needed: Vec<ResourceAttributes>,
) -> Result<Option<String>, String> {
    let review = async |attributes: ResourceAttributes| {
        let reviews = match (user, &attributes.namespace) {
            (None, _) => Collection::of::<SelfSubjectAccessReview>(&Scope::All),
            (_, None) => Collection::of::<SubjectAccessReview>(&Scope::All),
            (_, Some(namespace)) => Collection::inside::<LocalSubjectAccessReview>(namespace),
        };
        let own_group =
            |user: &str| format!("system:serviceaccounts:{}", user.split(':').nth(2).unwrap_or_default());
        let groups = user.map(|user| {
            vec!["system:authenticated".to_owned(), "system:serviceaccounts".to_owned(), own_group(user)]
        });
        let resource_attributes = Some(attributes.clone());
        let spec = SubjectAccessReviewSpec {
            user: user.map(str::to_owned),
            groups,
            resource_attributes,
            ..Default::default()
        };
        // The three kinds have the same fields, and the path says which kind this is.
        let call = reviews.create(&serde_json::json!({"spec": spec}));
        let answer: Answer = host.fetch(&call).await.map_err(|error| error.to_string())?;
        let ResourceAttributes { verb, resource, subresource, namespace, .. } = attributes;
        let resource = resource.into_iter().chain(subresource).collect::<Vec<_>>().join("/");
        let place = namespace.unwrap_or_else(|| "all namespaces".to_owned());
        Ok::<_, String>(
            (!answer.status.allowed).then(|| format!("{} {resource} in {place}", verb.unwrap_or_default())),
        )
    };
    let lacking: Vec<_> = try_join_all(needed.into_iter().map(review)).await?.into_iter().flatten().collect();
    Ok((!lacking.is_empty()).then(|| lacking.join(", ")))
}

#[derive(serde::Deserialize)]
struct Answer {
    status: SubjectAccessReviewStatus,
}
