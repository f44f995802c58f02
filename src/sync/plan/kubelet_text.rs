//! Takes the containers and volumes that the host has injected out of the kubelet's messages.

use crate::sync::pod::Declared;

/// No container or volume can have this name.
const HOSTS: &str = "(host's)";

/// `None` if the message names nothing that the virtual pod lacks.
pub(super) fn redacted(message: &str, declared: &Declared) -> Option<String> {
    let is_container = |name: &str| {
        let lists = [&declared.init_containers, &declared.containers, &declared.ephemeral_containers];
        lists.into_iter().flatten().any(|container| container == name)
    };
    let is_volume = |name: &str| declared.volumes.iter().any(|volume| volume == name);
    // In `Ready`, `ContainersReady` and `Initialized`: "containers with unready status: [app istio-proxy]".
    let mut text = replace_names(message, " status: [", &["]"], is_container);
    // In an eviction's message.
    text = replace_names(&text, "Container ", &[" was using ", " exceeded its "], is_container);
    text = replace_names(&text, "EmptyDir volume \"", &["\""], is_volume);
    (text != message).then_some(text)
}

/// Keeps the visible ones of the names between each `opening` and the nearest of `closings`.
fn replace_names(text: &str, opening: &str, closings: &[&str], is_visible: impl Fn(&str) -> bool) -> String {
    let mut pieces = text.split(opening);
    let mut replaced = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let end = closings.iter().filter_map(|closing| piece.find(closing)).min().unwrap_or(0);
        let (names, rest) = piece.split_at(end);
        let mut visible: Vec<_> = names.split(' ').filter(|name| is_visible(name)).collect();
        if visible.is_empty() && !names.is_empty() {
            visible.push(HOSTS);
        }
        replaced.extend([opening, &visible.join(" "), rest]);
    }
    replaced
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::fixture::Fixture;

    #[test]
    fn only_the_virtual_pods_containers_and_volumes_are_named() {
        let pod = Fixture::new()
            .spec("initContainers", json!([{"name": "init"}]))
            .spec("volumes", json!([{"name": "tmp"}]));
        for (message, expected) in [
            ("", None),
            ("containers with unready status: [init app]", None),
            (
                "containers with unready status: [app istio-proxy]",
                Some("containers with unready status: [app]"),
            ),
            (
                "containers with unknown status: [ap], containers with incomplete status: [mesh init]",
                Some("containers with unknown status: [(host's)], containers with incomplete status: [init]"),
            ),
            (
                "The node was low on resource: memory. Container mesh was using 1Gi. Container app was using 2Gi. ",
                Some(
                    "The node was low on resource: memory. Container (host's) was using 1Gi. Container app was using 2Gi. ",
                ),
            ),
            ("Container mesh exceeded its local limit", Some("Container (host's) exceeded its local limit")),
            (r#"Usage of EmptyDir volume "tmp" exceeds"#, None),
            (
                r#"Usage of EmptyDir volume "certs" exceeds"#,
                Some(r#"Usage of EmptyDir volume "(host's)" exceeds"#),
            ),
            ("Container runtime is down; status: [", None),
        ] {
            assert_eq!(redacted(message, &pod.pod().declared).as_deref(), expected, "{message}");
        }
    }
}
