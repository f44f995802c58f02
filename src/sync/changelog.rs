//! The log lines about single pods. Tenant text passes through `printable` on its way in.

use tracing::{debug, info, warn};

use super::{
    Syncer,
    store::{Key, Store},
};
use crate::{
    plan::{MAX_CONDITIONS, MAX_TEXT_BYTES, Owner, Pair, Rules, Subject, Update},
    pod::{Side, Status},
    report::Repeats,
    text::printable,
};

/// One write can remove thousands of conditions that a tenant forged.
const LINES_PER_WRITE: usize = 2 * MAX_CONDITIONS;

fn state(status: &Status, kind: &str) -> String {
    status.condition(kind).map_or_else(|| "<none>".to_owned(), |condition| printable(&condition.status))
}

fn conditions(update: &Update) -> impl Iterator<Item = &str> {
    let kinds = update.subjects.iter().filter_map(|subject| match subject {
        Subject::Condition(kind) => Some(kind.as_str()),
        Subject::Field(_) => None,
    });
    kinds.take(LINES_PER_WRITE)
}

fn condition_line(side: Side, pair: &Pair, update: &Update, kind: &str, message: &str) {
    info!(
        cluster = side.name(),
        pod = %pair.virtual_pod.id,
        host_pod = %pair.host_pod.id,
        "type" = printable(kind),
        old = state(&pair.pod(side).status, kind),
        new = state(&update.wanted, kind),
        "{message}"
    );
}

pub fn wrote(side: Side, pair: &Pair, update: &Update, rules: &Rules, repeats: &Repeats) {
    let (pod, host) = (&pair.virtual_pod.id, &pair.host_pod);
    if side == Side::Virtual {
        debug!(%pod, host_pod = %host.id, fields = update.describe(), "copied status up");
        let owners = std::cell::LazyCell::new(|| pair.owners(rules));
        let removed = conditions(update).filter(|kind| update.wanted.condition(kind).is_none());
        for kind in removed.filter(|kind| owners.get(kind) == Some(&Owner::Leaked)) {
            condition_line(side, pair, update, kind, "removed a leaked host condition");
        }
        return;
    }
    for kind in conditions(update) {
        let pushed = update.wanted.condition(kind).is_some();
        condition_line(
            side,
            pair,
            update,
            kind,
            if pushed { "pushed a condition" } else { "removed a condition" },
        );
        let overwritten = host.status.condition(kind).is_some() && !host.authors.syncer_created(kind);
        if overwritten && repeats.is_first(format!("overwrote {}", printable(kind))) {
            warn!(
                %pod,
                host_pod = %host.id,
                "type" = printable(kind),
                "a tenant overwrote a host controller's condition; if it guards something, \
                 name it in --reserved-condition"
            );
        }
    }
}

pub fn would_write(side: Side, pair: &Pair, update: &Update) {
    if side == Side::Host {
        conditions(update)
            .for_each(|kind| condition_line(side, pair, update, kind, "would write a condition"));
    } else if !update.subjects.is_empty() {
        let (pod, host_pod) = (&pair.virtual_pod.id, &pair.host_pod.id);
        info!(cluster = side.name(), %pod, %host_pod, fields = update.describe(), "would write status");
    }
}

pub fn unstorable(side: Side, path: &str) {
    info!(
        cluster = side.name(),
        field = printable(path),
        "this server does not store a status field; ignoring it"
    );
}

impl Syncer {
    pub(super) fn warn_of_limits(&self, store: &mut Store, key: &Key, pair: &Pair) {
        let Some(record) = store.record_mut(key).filter(|record| !record.warned_of_limits) else { return };
        let withheld = pair.withheld(&self.clusters.rules);
        record.warned_of_limits = withheld.hit_a_limit();
        if record.warned_of_limits {
            warn!(
                pod = %key,
                left_out = withheld.over_limit,
                text_cut = withheld.text_cut,
                "this pod is over the limit of {MAX_CONDITIONS} conditions, \
                 or of {MAX_TEXT_BYTES} bytes for a reason or message"
            );
        }
    }

    pub(super) fn warn_of_rival(&self, side: Side, pair: &Pair, update: &Update) {
        let pod = &pair.virtual_pod.id;
        if !self.repeats.is_first(format!("{side} rival on {pod}")) {
            return;
        }
        let authors = &pair.pod(side).authors;
        let rival = update.subjects.iter().find_map(|subject| match subject {
            Subject::Condition(kind) => authors.condition_editor(kind),
            Subject::Field(_) => authors.field_editor.as_deref(),
        });
        warn!(
            cluster = side.name(),
            %pod,
            host_pod = %pair.host_pod.id,
            // managedFields keep no record of who removed something.
            rival = printable(rival.unwrap_or("<unknown>")),
            fields = update.describe(),
            "another writer keeps undoing our writes; backing off on this pod"
        );
    }
}
