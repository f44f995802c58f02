//! Whether a pod that a quota has refused would fit once an old pod has gone. No I/O.

use k8s_openapi::api::core::v1::{Container, PodSpec};

use crate::sync::quantity;

/// The amount of a quota's resource, such as `limits.cpu`, that a pod takes.
fn taken_by(pod: &PodSpec, resource: &str) -> f64 {
    if matches!(resource, "pods" | "count/pods") {
        return 1.0;
    }
    let amount = |container: &Container| {
        let resources = container.resources.as_ref()?;
        let amount = match resource.strip_prefix("limits.") {
            Some(name) => resources.limits.as_ref()?.get(name),
            None => resources.requests.as_ref()?.get(resource.trim_start_matches("requests.")),
        };
        quantity::parse(&amount?.0)
    };
    let together: f64 = pod.containers.iter().filter_map(amount).sum();
    pod.init_containers.iter().flatten().filter_map(amount).fold(together, f64::max)
}

/// `refusal` reads: `exceeded quota: q, requested: a=1,b=2, used: a=3,b=4, limited: a=3,b=5`. False for any other.
pub fn fits_in_place_of(old: &PodSpec, refusal: &str) -> bool {
    let amounts = |label: &str| {
        let list = refusal.split_once("exceeded quota: ")?.1.split_once(label)?.1.split(' ').next()?;
        let entries = list.split_terminator(',').map(|entry| entry.split_once('='));
        entries.map(|entry| Some((entry?.0, quantity::parse(entry?.1)?))).collect::<Option<Vec<_>>>()
    };
    let [Some(requested), Some(used), Some(limited)] =
        [", requested: ", ", used: ", ", limited: "].map(amounts)
    else {
        return false;
    };
    requested.iter().zip(used).zip(limited).all(|(((resource, requested), (_, used)), (_, limit))| {
        used - taken_by(old, resource) + requested <= limit * (1.0 + 1e-9)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn the_old_pod_makes_only_as_much_room_as_it_takes() {
        let resources = |cpu| json!([{"name": "c", "resources": {"requests": {"cpu": cpu}}}]);
        let old = json!({"containers": resources("200m"), "initContainers": resources("300m")});
        for (amounts, fits) in [
            ("pods=1, used: pods=3, limited: pods=3", true),
            ("pods=1, used: pods=4, limited: pods=3", false),
            ("cpu=300m,pods=1, used: cpu=2,pods=3, limited: cpu=2,pods=3", true),
            ("requests.cpu=400m, used: requests.cpu=2, limited: requests.cpu=2", false),
            ("limits.cpu=1, used: limits.cpu=1500m, limited: limits.cpu=2", false),
            ("pods=1", false),
        ] {
            let refusal = format!("pods \"p\" is forbidden: exceeded quota: q, requested: {amounts}");
            assert_eq!(
                super::fits_in_place_of(&serde_json::from_value(old.clone()).unwrap(), &refusal),
                fits,
                "{amounts}"
            );
        }
    }
}
