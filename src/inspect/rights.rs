//! Checks of rights on the host, by asking its authorizer. A review stores nothing.

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReviewSpec, SubjectAccessReviewStatus,
};

use super::{Checked, Finding, Installation};
use crate::{
    client::{Call, Cluster, Scope},
    leadership::lease_name,
    sync::Verb,
};

const GROUP: &str = "/apis/authorization.k8s.io/v1";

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
        namespace: (*scope != Scope::All).then(|| scope.name().to_owned()),
        group: Some(group.to_owned()),
        resource: Some(resource.to_owned()),
        subresource: subresource.map(str::to_owned),
        name: name.map(str::to_owned),
        verb: Some((*verb).to_owned()),
        ..ResourceAttributes::default()
    };
    verbs.iter().map(attributes).collect()
}

/// What `user` lacks, or with `None` whoever runs this.
async fn lacking(
    host: &Cluster,
    user: Option<&str>,
    needed: Vec<ResourceAttributes>,
) -> Result<Option<String>, String> {
    let review = async |attributes: ResourceAttributes| {
        let (resource, path) = match (user, &attributes.namespace) {
            (None, _) => ("selfsubjectaccessreviews", GROUP.to_owned()),
            (_, None) => ("subjectaccessreviews", GROUP.to_owned()),
            (_, Some(namespace)) => ("localsubjectaccessreviews", format!("{GROUP}/namespaces/{namespace}")),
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
        // The three kinds have the same fields, and the path says which this is.
        let call = Call::write(
            Verb::Create,
            resource,
            &format!("{path}/{resource}"),
            &serde_json::json!({"spec": spec}),
        );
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

pub async fn check(host: &Cluster, installation: &Installation, upward_only: bool) -> Checked {
    let (workload, daemon) = (installation.workload.as_ref()?, installation.daemon.as_ref()?);
    let (home, lease) =
        (Scope::Namespace(installation.namespace.clone()), lease_name(&installation.vcluster));
    let leases = |name, verbs| needs(&home, "coordination.k8s.io", "leases", name, verbs);
    let to_sync = |elects: bool| {
        let (scopes, status) = (installation.host_scopes(), if upward_only { &[][..] } else { &["patch"] });
        let pods = scopes.iter().flat_map(|scope| {
            [
                needs(scope, "", "pods", None, &["get", "list", "watch"]),
                needs(scope, "", "pods/status", None, status),
            ]
        });
        let election = [leases(None, &["create"]), leases(Some(&lease), &["get", "update"])]
            .into_iter()
            .filter(|_| elects);
        pods.chain(election).flatten().collect::<Vec<_>>()
    };

    let mut subjects = Vec::new();
    if let Some(daemon) = daemon {
        let leader_elect = installation.daemon_flags.iter().flatten().any(|flags| flags.leader_elect);
        let needed = to_sync(leader_elect || workload.has_fallback());
        subjects.push((
            "the daemon",
            Some(daemon.service_account()),
            needed,
            "upgrade the release with rbac.create=true, or grant that",
        ));
    }
    if workload.has_fallback() {
        let needed = [
            to_sync(true),
            leases(None, &["list", "watch"]),
            needs(&home, "apps", "deployments", None, &["list", "watch"]),
        ];
        subjects.push((
            "the fallback",
            Some(workload.service_account()),
            needed.concat(),
            "copy the printed rbac lines into vcluster's values",
        ));
    }
    if subjects.is_empty() {
        let cure = "install as someone who has that, or with upwardOnly=true if only pods/status is lacking";
        subjects.push(("your user, which would install the chart,", None, to_sync(true), cure));
    }
    let mut findings = Vec::new();
    for (who, user, needed, cure) in subjects {
        findings.push(match lacking(host, user.as_deref(), needed).await {
            Ok(None) => Finding::ok(format!("{who} has the rights that sync needs on the host")),
            Ok(Some(lacking)) => Finding::attention(format!("{who} may not {lacking}"), cure),
            Err(cause) => Finding::unchecked(cause),
        });
    }
    Ok(findings)
}
