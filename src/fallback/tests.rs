use serde_json::json;

use super::{
    admission::{Admission, Admissions},
    *,
};
use crate::{
    controller::Lookout,
    leadership::DaemonPod,
    sync::{ApiError, Failure, Verb, pod::RawObject, watch::Frame},
};

const SECOND: Duration = Duration::from_secs(1);

fn reserving(pattern: &str) -> Rules {
    Rules { reserved_conditions: vec![pattern.parse().unwrap()], ..Rules::default() }
}

fn lease(holder: Option<Identity>, rules: Option<LastRules>) -> Lease {
    let lease =
        json!({"metadata": {"name": "lease", "resourceVersion": "1"}, "spec": {"holderIdentity": holder}});
    let mut lease: Lease = serde_json::from_value(lease).unwrap();
    rules.inspect(|rules| lease.record(rules, true, None));
    lease
}

#[test]
fn the_daemons_rules_hold_for_as_long_as_a_release_exists() {
    let (daemons, config, unknown) = (Some(reserving("daemon")), Some(reserving("config")), None);
    let known = LastRules::Known(reserving("daemon"));
    for (release, last, configured, expected) in [
        (Release::Later, &known, &config, &daemons),
        (Release::Later, &known, &unknown, &daemons),
        (Release::Later, &LastRules::NoDaemon, &config, &config),
        (Release::Later, &LastRules::Unknown, &config, &unknown),
        (Release::First, &known, &config, &unknown),
        (Release::First, &LastRules::NoDaemon, &config, &unknown),
        (Release::Unreadable, &known, &config, &unknown),
        (Release::None, &known, &config, &config),
        (Release::None, &LastRules::Unknown, &config, &config),
        (Release::None, &known, &unknown, &unknown),
    ] {
        assert_eq!(&rules_in_force(release, last, configured).0, expected, "{release:?} {last:?}");
    }
}

#[test]
fn only_a_fallback_whose_pod_is_gone_is_not_waited_out() {
    let me = Identity::fallback("demo-0", 1);
    for (holder, pods, seconds) in [
        (Identity::daemon("gone", 2), &["demo-0"][..], Some(16)),
        (Identity::fallback("demo-1", 2), &["demo-0", "demo-1"], Some(16)),
        (Identity::fallback("demo-1", 2), &[], Some(16)),
        (Identity::fallback("demo-1", 2), &["demo-0"], Some(3)),
        (Identity::fallback("demo-0", 2), &["demo-0"], Some(3)),
        (me.clone(), &[], None),
    ] {
        let now = Instant::now();
        let mut lookouts = Lookouts::new(&mut Rng::with_seed(1), now);
        lookouts.poll(false, now, &mut Vec::new());
        let pods = pods.iter().map(|name| (Lookout::Pods, json!({"metadata": {"name": name}})));
        for (lookout, object) in pods.chain([(Lookout::Lease, json!(lease(Some(holder.clone()), None)))]) {
            lookouts.receive(lookout, &Frame::Object(object.to_string().into()), now);
        }
        for lookout in [Lookout::Lease, Lookout::Pods] {
            lookouts.receive(lookout, &Frame::PageEnd { version: 1, token: String::new() }, now);
        }
        assert_eq!(
            lookouts.rival(&me).map(|(_, runs_out)| (runs_out - now).as_secs()),
            seconds,
            "{holder:?}"
        );
    }
}

#[test]
fn after_an_outage_of_the_host_a_running_daemon_has_time_for_its_list() {
    let error = ApiError::new(Side::Host, "", Verb::List, "leases", Failure::TimedOut);
    for (state, outage, seconds) in [("running", true, 10), ("waiting", true, 3), ("running", false, 1)] {
        let mut now = Instant::now();
        let mut lookouts = Lookouts::new(&mut Rng::with_seed(1), now);
        if outage {
            lookouts.receive(Lookout::Lease, &Frame::Failed(error.clone()), now);
            now += SECOND;
        }
        lookouts.poll(false, now, &mut Vec::new());
        let objects =
            [(Lookout::Lease, json!(lease(None, None))), (Lookout::Pods, chart_pod("0.2.0", &[], state))];
        for (lookout, object) in objects {
            lookouts.receive(lookout, &Frame::Object(object.to_string().into()), now);
            lookouts.receive(lookout, &Frame::PageEnd { version: 1, token: String::new() }, now);
            lookouts.poll(false, now, &mut Vec::new());
            lookouts.receive(lookout, &Frame::Opened, now);
        }
        assert_eq!(
            lookouts.due_at(&Identity::fallback("demo-0", 1)),
            Some(now + SECOND * seconds),
            "{state}"
        );
    }
}

fn daemon_pod(version: &str, variables: &[&str], state: &str) -> Option<DaemonPod> {
    DaemonPod::of(&RawObject::new(chart_pod(version, variables, state).to_string().as_bytes()).unwrap())
}

fn chart_pod(version: &str, variables: &[&str], state: &str) -> serde_json::Value {
    let labels = json!({"app.kubernetes.io/component": "daemon", "app.kubernetes.io/version": version});
    let env: Vec<_> = variables
        .iter()
        .map(|name| json!({"name": format!("POD_STATUS_SYNCER_{name}"), "value": "true"}))
        .collect();
    json!({"metadata": {"name": "s", "resourceVersion": "1", "labels": labels},
        "spec": {"containers": [{"name": "daemon", "env": env}]},
        "status": {"containerStatuses": [{"name": "daemon", "state": {state: {}}}]}})
}

#[test]
fn a_daemons_pod_shows_whether_it_writes_without_the_lease() {
    for (version, variables, state, expected) in [
        ("0.1.0", &[][..], "running", Some(true)),
        ("0.1.0", &["LEADER_ELECT"], "running", Some(false)),
        ("0.1.0", &["DRY_RUN"], "running", None),
        ("0.1.0", &[], "waiting", None),
        ("0.2.0", &[], "running", Some(false)),
        ("0.2.0", &["SOLE_WRITER"], "running", Some(true)),
    ] {
        let found = daemon_pod(version, variables, state).map(|daemon| daemon.ignores_lease);
        assert_eq!(found, expected, "{version} {variables:?} {state}");
    }
}

#[test]
fn a_probe_that_names_no_lease_passes_only_on_the_hosts_evidence() {
    use Admission::*;
    let [daemon, fallback] = [Identity::daemon("a", 1), Identity::fallback("a", 1)].map(Some);
    let (no_daemon, unknown) = (Some(LastRules::NoDaemon), Some(LastRules::Unknown));
    for (index, (version, lease, at_once, once_stale)) in [
        (None, None, Refused, Refused),
        (Some("0.2.0"), None, Refused, Refused),
        (Some("0.1.0"), None, Admitted, Admitted),
        (None, Some(lease(fallback.clone(), no_daemon.clone())), Refused, Refused),
        (None, Some(lease(fallback.clone(), unknown)), RefusedForNow, Refused),
        (Some("0.1.0"), Some(lease(fallback, no_daemon.clone())), RefusedForNow, Admitted),
        (None, Some(lease(daemon.clone(), None)), OnRenewal, Refused),
        (None, Some(lease(daemon, no_daemon)), Refused, Refused),
    ]
    .into_iter()
    .enumerate()
    {
        let (mut admissions, now) = (Admissions::default(), Instant::now());
        let daemons: Vec<_> =
            version.and_then(|version| daemon_pod(version, &[], "running")).into_iter().collect();
        let decisions =
            [0, 15].map(|after| admissions.decide(&daemons, lease.as_ref(), now + SECOND * after));
        assert_eq!(decisions, [at_once, once_stale], "case {index}");
    }
}
