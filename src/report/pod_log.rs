//! The log lines about single pods. Tenant text passes through `printable` on its way in.

use tracing::{debug, info, warn};

use super::repeats::Repeats;
use crate::sync::{
    ApiError,
    engine::{PodReport, Write, cache::Skip},
    plan::{MAX_CONDITIONS, MAX_TEXT_BYTES, Owner, Pair, Refusal, Rules, Subject, Update},
    pod::{PodId, Side, Status},
    text::printable,
};

/// One write can remove thousands of conditions that a tenant forged.
const LINES_PER_WRITE: usize = 2 * MAX_CONDITIONS;

pub fn write(report: &PodReport, rules: Option<&Rules>, repeats: &Repeats) {
    match report {
        PodReport::Wrote { write, recovered, .. } => {
            if let Some(error) = recovered {
                repeats.recovered(error);
            }
            if let Some(pair) = write.work.pair() {
                wrote(write.side, pair, &write.update, rules);
            }
        }
        PodReport::WouldWrite(write) => would_write(write),
        PodReport::WriteRejected { side, key, error, lasting: true } => {
            write_failed(*side, key, error, repeats)
        }
        PodReport::WriteRejected { .. } => {}
        PodReport::FieldRefused { key, error } => {
            if repeats.is_first(format!("refused field of {key}")) {
                warn!(pod = %key, error = error.to_string(), "leaving a refused field out of a container's status");
            }
        }
        PodReport::Rewritten { side, key, leftover } => {
            if repeats.is_first(format!("{side} rewrites {key}")) {
                let fields = leftover.describe();
                warn!(cluster = side.name(), pod = %key, fields, "the server stored something else than it was sent");
            }
        }
        PodReport::Unstorable { side, path } => {
            info!(
                cluster = side.name(),
                field = printable(path),
                "this server does not store a status field; ignoring it"
            );
        }
        PodReport::Rival(write) => rival(write, repeats),
        PodReport::StrandedPodEnded(pod) => {
            warn!(%pod, "ended a stranded pod: it is being deleted, and its host pod is gone")
        }
        PodReport::OverLimits { key, withheld } => warn!(
            pod = %key,
            left_out = withheld.over_limit,
            text_cut = withheld.text_cut,
            "this pod is over the limit of {MAX_CONDITIONS} conditions, \
             or of {MAX_TEXT_BYTES} bytes for a reason or message"
        ),
        PodReport::ConditionsRefused { key, host_pod, refusals } => {
            for refusal in refusals {
                refused(key, host_pod, refusal);
            }
        }
        PodReport::Untraced { key, host_pod, type_ } => {
            if repeats.is_first(format!("untraced {}", printable(type_))) {
                warn!(
                    pod = %key,
                    %host_pod,
                    "type" = printable(type_),
                    "the host pod's managedFields no longer say who wrote a condition, so it keeps its value; \
                     name the type in --tenant-condition or in --reserved-condition"
                );
            }
        }
        PodReport::Skipped { side, pod, why } => {
            if repeats.is_first(format!("skipped {side} pod {pod}")) {
                skipped(*side, pod, *why);
            }
        }
        PodReport::DuplicateHost { key, host_pod, followed } => {
            let followed = followed.as_ref().map(PodId::to_string);
            warn!(pod = %key, %host_pod, followed, "more than one host pod claims this pod");
        }
        PodReport::WentBackInTime(side) => {
            warn!(cluster = side.name(), "a pod went back in time, as after a restore; relisting")
        }
        PodReport::ReadFailed(error) => repeats.warn(error, "cannot read a pod again"),
        PodReport::ClaimReadFailed(error) => {
            repeats.warn(error, "cannot read a resource claim; its name stays off the virtual pod");
        }
    }
}

pub fn skipped(side: Side, pod: &PodId, why: Skip) {
    let message = match why {
        Skip::Undecodable => "skipping a pod that cannot be decoded",
        Skip::NoRoom(_) => "skipping a pod with a huge status: the memory for such pods is used up",
    };
    warn!(cluster = side.name(), %pod, "{message}");
}

fn refused(pod: &PodId, host_pod: &PodId, refusal: &Refusal) {
    info!(
        event = "condition_refused",
        %pod,
        uid = pod.uid,
        %host_pod,
        "type" = printable(&refusal.type_),
        writer = printable(refusal.writer.as_deref().unwrap_or("<unknown>")),
        rule = <&str>::from(refusal.owner),
        "refused a tenant's condition: the type is the host's"
    );
}

fn write_failed(side: Side, pod: &PodId, error: &ApiError, repeats: &Repeats) {
    // Any error but a refusal of this one pod is a single problem, however many pods it stops.
    let pod_specific = error.is_refusal() && !error.is_denied();
    if repeats.is_first(if pod_specific { format!("{} {pod}", error.kind()) } else { error.kind() }) {
        warn!(cluster = side.name(), %pod, error = error.to_string(), "cannot write pod status; retrying");
    }
}

fn condition_status(status: &Status, type_: &str) -> String {
    status.condition(type_).map_or_else(|| "<none>".to_owned(), |condition| printable(&condition.status))
}

fn conditions(update: &Update) -> impl Iterator<Item = &str> {
    update.conditions().take(LINES_PER_WRITE)
}

fn condition_line(side: Side, pair: &Pair, update: &Update, type_: &str, message: &str) {
    info!(
        cluster = side.name(),
        pod = %pair.virtual_pod.id,
        host_pod = %pair.host_pod.id,
        "type" = printable(type_),
        old = condition_status(&pair.pod(side).status, type_),
        new = condition_status(&update.wanted, type_),
        "{message}"
    );
}

fn wrote(side: Side, pair: &Pair, update: &Update, rules: Option<&Rules>) {
    let (pod, host) = (&pair.virtual_pod.id, &pair.host_pod);
    if side == Side::Virtual {
        debug!(%pod, host_pod = %host.id, fields = update.describe(), "copied status up");
        let owners = std::cell::LazyCell::new(|| pair.owners(rules));
        let removed = conditions(update).filter(|type_| update.wanted.condition(type_).is_none());
        for type_ in removed.filter(|type_| owners.get(type_) == Some(&Owner::Leaked)) {
            condition_line(side, pair, update, type_, "removed a leaked host condition");
        }
        return;
    }
    for type_ in conditions(update) {
        let pushed = update.wanted.condition(type_).is_some();
        let message = if pushed { "pushed a condition" } else { "removed a condition" };
        condition_line(side, pair, update, type_, message);
    }
}

fn would_write(Write { side, key, work, update, .. }: &Write) {
    if *side == Side::Host
        && let Some(pair) = work.pair()
    {
        for type_ in conditions(update) {
            condition_line(*side, pair, update, type_, "would write a condition");
        }
    } else if !update.subjects.is_empty() {
        let host_pod = work.pair().map(|pair| pair.host_pod.id.to_string());
        info!(cluster = side.name(), pod = %key, host_pod, fields = update.describe(), "would write status");
    }
}

fn rival(write: &Write, repeats: &Repeats) {
    let Write { side, key, update, .. } = write;
    if !repeats.is_first(format!("{side} rival on {key}")) {
        return;
    }
    let authors = &write.target().authors;
    let rival = update.subjects.iter().find_map(|subject| match subject {
        Subject::Condition(type_) => authors.condition_editor(type_),
        Subject::Field(_) => authors.field_editor.as_deref(),
    });
    warn!(
        cluster = side.name(),
        pod = %key,
        host_pod = write.work.pair().map(|pair| pair.host_pod.id.to_string()),
        // managedFields keep no record of who removed something.
        rival = printable(rival.unwrap_or("<unknown>")),
        fields = update.describe(),
        "another writer keeps undoing our writes; backing off on this pod"
    );
}
