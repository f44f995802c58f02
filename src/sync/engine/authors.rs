//! What the engine does about the authors of conditions: it recalls them, and reports those that it cannot follow.

use super::{Action, Context, Engine, Permit, PodReport, cache::Key};
use crate::sync::{
    plan::{History, Pair, recall_authors},
    pod::{Pod, Side},
};

impl Engine {
    /// For a version of a pod that is about to replace the cached one.
    pub(super) fn with_recalled_authors(&self, side: Side, mut pod: Pod) -> Pod {
        if let Some(key) = self.cache.key_of(side, &pod.id)
            && let Some(cached) = self.cache.get(side, &pod.id)
        {
            let sent = self.writers[side].state(key).map(|state| &state.sent);
            recall_authors(&mut pod, side, sent, || cached.pod());
        }
        pod
    }
}

pub fn report_untraced(key: &Key, pair: &Pair, context: &Context, actions: &mut Vec<Action>) {
    for kind in pair.untraced_on_host(context.rules) {
        let (key, host_pod) = (key.clone(), pair.host_pod.id.clone());
        actions.push(Action::Report(PodReport::Untraced { key, host_pod, kind: kind.to_owned() }));
    }
}

/// Only the leader reports, so that the tenant gets one Event however many replicas run.
pub fn report_refusals(
    key: &Key,
    pair: &Pair,
    history: &mut History,
    context: &Context,
    actions: &mut Vec<Action>,
) {
    if !matches!(context.permit, Permit::Granted { .. }) {
        return;
    }
    let mut refusals = Vec::new();
    for refusal in pair.refusals(context.rules) {
        if history.is_refusal_news(&refusal.kind) {
            history.refusal_reported(&refusal.kind);
            refusals.push(refusal);
        }
    }
    if !refusals.is_empty() {
        let (key, host_pod) = (key.clone(), pair.host_pod.id.clone());
        actions.push(Action::Report(PodReport::ConditionsRefused { key, host_pod, refusals }));
    }
}
