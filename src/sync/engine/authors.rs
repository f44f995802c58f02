//! The authors of conditions: the engine recalls them across versions, and reports untraced and refused conditions.

use super::{Action, Context, Engine, Permit, PodReport, cache::Key};
use crate::sync::{
    plan::{History, Pair, recall_authors},
    pod::{Pod, Side},
};

impl Engine {
    /// Completes a new version of a pod with the authors that its cached version and our last write show.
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
    for type_ in pair.untraced_on_host(context.rules) {
        let (key, host_pod) = (key.clone(), pair.host_pod.id.clone());
        actions.push(Action::Report(PodReport::Untraced { key, host_pod, type_: type_.to_owned() }));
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
    let refusals = history.new_refusals(pair, context.rules);
    if !refusals.is_empty() {
        let (key, host_pod) = (key.clone(), pair.host_pod.id.clone());
        actions.push(Action::Report(PodReport::ConditionsRefused { key, host_pod, refusals }));
    }
}
