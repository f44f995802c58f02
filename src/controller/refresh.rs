//! What a controller reports of itself: its standing at each change, and the summary at each refresh.

use std::{
    mem::discriminant,
    time::{Duration, Instant},
};

use tracing::{error, info, warn};

use super::{
    Controller, Effect, Lifecycle,
    refresher::{Due, Headline},
};
use crate::{
    leadership::{Guard, HandoverFault},
    sync::{
        Json, Now,
        engine::scan::{Findings, IN_TRANSIT},
        health::{Mode, Reason, RefreshResult, Report, Standing, State, Summary, TenantEvent, Verdict},
        watch::Watcher,
    },
};

/// Drift is lasting after one refresh interval, within these bounds.
const SHORTEST_LASTING: Duration = Duration::from_secs(5);
const LONGEST_LASTING: Duration = Duration::from_secs(30);
const NAMESPACES_MISSING: &str = "vcluster's sync.toHost.namespaces puts pods in host namespaces that this daemon \
    does not watch; add them with --host-namespace or --all-host-namespaces (in the chart, extraHostNamespaces or \
    allHostNamespaces)";

impl Controller {
    pub(super) fn report_standing(&mut self, now: Instant, effects: &mut Vec<Effect>) {
        if matches!(self.lifecycle, Lifecycle::Releasing(_)) {
            return;
        }
        let situation = self.situation(now);
        let guard = self.leadership.guard.as_ref();
        let standing = Standing {
            mode: self.leadership.mode(&situation),
            state: self.leadership.state(&situation),
            misses_namespaces: guard.is_some_and(Guard::misses_namespaces),
        };
        let fault = guard.and_then(Guard::fault);
        let before = std::mem::replace(&mut self.standing, standing);
        if standing != before {
            effects.push(Effect::Report(Report::Standing(standing)));
        }
        if standing.mode != before.mode {
            info!(mode = <&str>::from(standing.mode), "{}", standing.mode);
        }
        if standing.misses_namespaces && !before.misses_namespaces {
            error!("{NAMESPACES_MISSING}");
        }
        self.log_rules();
        match &fault {
            _ if fault.as_ref().map(discriminant) == self.logged_fault.as_ref().map(discriminant) => {}
            Some(fault @ HandoverFault::PluginDead) => error!("{fault}"),
            // Each refresh logs a loss.
            Some(HandoverFault::Lost) | None => {}
            Some(fault) => warn!("{fault}"),
        }
        self.logged_fault = fault;
    }

    fn log_rules(&mut self) {
        match self.standing.mode {
            Mode::Writing | Mode::DryRun if !self.has_logged_rules => {
                let from = match self.rules == self.config.rules {
                    true => "this daemon's flags",
                    false => "this daemon's flags and the plugin's config",
                };
                info!(event = "rules", rules = %Json::of(&self.rules).text(), from, "these rules are in force");
                self.has_logged_rules = true;
            }
            Mode::Standby => self.has_logged_rules = false,
            _ => {}
        }
    }

    fn log_lasting_faults(&self, summary: &Summary) {
        if self.standing.state == State::Lost {
            error!("{}; run `pod-status-syncer check -n {}`", HandoverFault::Lost, self.config.namespace);
        }
        if self.standing.mode == Mode::Writing && summary.control_plane_pods == Some(0) {
            warn!(
                selector = self.config.control_plane_selector(),
                "no control-plane pod matches the selector, so a replica without the plugin would go unnoticed; \
                 check --control-plane-selector and --control-plane-namespace"
            );
        }
        let mut pods = self.leadership.guard.iter().flat_map(|guard| guard.control_plane.items.values());
        if let Some((problem, cure)) = pods.find_map(|pod| pod.version.as_ref()?.problem()) {
            warn!("{problem}; {cure}");
        }
    }

    /// What keeps sync from working, whatever the pods look like.
    fn obstacle(&self) -> Option<Verdict> {
        let guard = self.leadership.guard.as_ref();
        if let Some((index, error)) = self.watchers.forbidden_namespace() {
            let namespace = self.config.host_scopes[index].name();
            let message = format!("pods in {namespace} are not synced: {error}");
            return Some(Verdict::new(Reason::AccessDenied, message));
        }
        let error = (self.watchers.iter().find_map(Watcher::error))
            .or_else(|| guard?.watcher.error())
            .or_else(|| guard?.probe_failure())
            .or(self.leadership.elector.error.as_ref());
        if let Some(error) = error {
            Some(Verdict::new(Reason::cannot_read(error), error.to_string()))
        } else if !self.watchers.have_synced() {
            Some(Verdict::new(Reason::Starting, "listing pods"))
        } else if let Some(fault) = guard?.fault() {
            let reason = match fault {
                HandoverFault::PluginDead => Reason::PluginDead,
                HandoverFault::RulesUnknown => Reason::RulesUnknown,
                _ => Reason::HandoverMissing,
            };
            Some(Verdict::new(reason, fault.to_string()))
        } else if guard?.misses_namespaces() {
            Some(Verdict::new(Reason::NamespacesMissing, NAMESPACES_MISSING))
        } else {
            None
        }
    }

    pub(super) fn advance_refresh(&mut self, now: Now, effects: &mut Vec<Effect>) {
        let Standing { mode, state, .. } = self.standing;
        let headline = (mode, self.obstacle().map(|obstacle| obstacle.reason), state);
        match self.refresher.poll(headline, &self.watchers, self.queues_are_empty(), now.instant) {
            Some(Due::Relist) => {
                info!("relisting and syncing all pods, as requested");
                for (_, watcher) in self.watchers.iter_mut() {
                    watcher.relist();
                }
                if let Some(guard) = &mut self.leadership.guard {
                    guard.watcher.relist();
                }
            }
            Some(Due::Scan) => self.refresher.scan = Some(self.engine.begin_scan()),
            None => {
                let Some(mut scan) = self.refresher.scan.take() else { return };
                let (engine, context) = self.engine(now);
                // Half a list would show pods as missing.
                let has_synced = context.watchers.have_synced();
                let findings = if has_synced {
                    engine.step_scan(&mut scan, &context)
                } else {
                    Some(Findings::default())
                };
                match findings {
                    Some(findings) => effects.push(self.conclude_refresh(findings, headline, now)),
                    None => self.refresher.scan = Some(scan),
                }
            }
        }
    }

    fn conclude_refresh(&mut self, mut findings: Findings, headline: Headline, now: Now) -> Effect {
        let (mode, _, state) = headline;
        let interval = self.refresher.interval();
        // Nothing will end the drift that a dry run finds.
        let lasting =
            if mode == Mode::DryRun { IN_TRANSIT } else { interval.clamp(SHORTEST_LASTING, LONGEST_LASTING) };
        let control_plane_pods = self.leadership.guard.as_ref().and_then(Guard::pod_count_once_answered);
        findings.summary.control_plane_pods = control_plane_pods.and_then(|pods| pods.try_into().ok());
        let verdict = self.obstacle().unwrap_or_else(|| findings.verdict(lasting));
        let (engine, context) = self.engine(now);
        engine.heal(&mut findings, mode != Mode::Standby, &context);

        let Findings { summary, mut tenant_events, .. } = findings;
        self.log_lasting_faults(&summary);
        // A pod that is missing from a cache that is behind or partial may well exist.
        if mode != Mode::Writing || !self.watchers.all_live() {
            tenant_events.clear();
        } else if self.leadership.may_miss_host_pods(&self.watchers) {
            tenant_events.retain(|(_, event)| *event != TenantEvent::HostPodMissing);
        }
        let id = self.refresher.finish(headline, now.instant);
        let result = RefreshResult { id, summary, verdict, mode, state, time: now.wall, interval };
        Effect::Report(Report::Refreshed(Box::new(result), tenant_events))
    }
}
