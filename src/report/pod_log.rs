//! The log lines about single pods, other than their stories. Tenant text passes through `printable` on its way in.

use std::time::Duration;

use tracing::{info, warn};

use super::{
    Reporter, about_pod,
    repeats::Repeats,
    story_log::{StoryLog, condition_status},
};
use crate::sync::{
    ApiError,
    engine::{PodReport, Write, cache::Skip},
    plan::{MAX_CONDITIONS, MAX_TEXT_BYTES, Owner, Pair, Refusal, Rules, Subject, Update},
    pod::{PodId, Side},
    text::printable,
};

/// One write can remove thousands of conditions that a tenant forged.
const LINES_PER_WRITE: usize = 2 * MAX_CONDITIONS;

impl Reporter<'_> {
    pub(super) fn log_pod(&self, report: &PodReport) {
        let log @ PodLog { repeats, stories } = &self.pod_log;
        match report {
            PodReport::Wrote { write, lag, recovered } => {
                if let Some(error) = recovered {
                    repeats.recovered(error);
                }
                if let Some(pair) = write.work.pair() {
                    log.wrote(write.side, pair, &write.update, Some(&self.rules_in_force.borrow()), *lag);
                }
            }
            // A standby sees the same, and each line of a story is to stand once.
            PodReport::Reached { .. } if !self.leads.get() => {}
            PodReport::Reached { key, host_pod, milestone } => {
                stories.reached(key, host_pod.as_ref(), milestone)
            }
            PodReport::WouldWrite(write) => would_write(write, stories),
            PodReport::WriteRejected { side, key, host_pod, error, lasting: true } => {
                log.write_failed(*side, key, host_pod.as_ref(), error);
            }
            PodReport::WriteRejected { .. } => {}
            PodReport::FieldRefused { key, host_pod, error } => {
                if repeats.is_first(format!("refused field of {key}")) {
                    let message = "leaving a refused field out of a container's status";
                    about_pod!(warn, key, host_pod.as_ref(), error = error.to_string(), "{message}");
                }
            }
            PodReport::Rewritten { side, key, host_pod, leftover } => {
                if repeats.is_first(format!("{side} rewrites {key}")) {
                    let (fields, message) =
                        (leftover.describe(), "the server stored something else than it was sent");
                    about_pod!(warn, key, host_pod.as_ref(), cluster = side.name(), fields, "{message}");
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
            PodReport::StrandedPodEnded(pod) => log.ended_stranded_pod(pod),
            PodReport::OverLimits { key, host_pod, withheld } => about_pod!(
                warn,
                key,
                Some(host_pod),
                left_out = withheld.over_limit,
                text_cut = withheld.text_cut,
                "this pod is over the limit of {MAX_CONDITIONS} conditions, \
             or of {MAX_TEXT_BYTES} bytes for a reason or message"
            ),
            PodReport::ConditionsRefused { key, host_pod, refusals } => log.refused(key, host_pod, refusals),
            PodReport::Skipped { side, pod, why } => {
                if repeats.is_first(format!("skipped {side} pod {pod}")) {
                    skipped(*side, pod, *why);
                }
            }
            PodReport::DuplicateHost { key, host_pod, followed } => {
                let followed = followed.as_ref().map(PodId::to_string);
                about_pod!(warn, key, Some(host_pod), followed, "more than one host pod claims this pod");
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
}

/// The lines that both the daemon and the plugin log, and the limits on them.
#[derive(Default)]
pub struct PodLog {
    pub repeats: Repeats,
    pub stories: StoryLog,
}

impl PodLog {
    pub fn wrote(
        &self,
        side: Side,
        pair: &Pair,
        update: &Update,
        rules: Option<&Rules>,
        lag: Option<Duration>,
    ) {
        if side == Side::Host {
            return conditions(update).for_each(|type_| self.stories.went_down(pair, update, type_, lag));
        }
        about_pod!(
            debug,
            pair.virtual_pod.id,
            Some(&pair.host_pod.id),
            fields = update.describe(),
            "copied status up"
        );
        let owners = std::cell::LazyCell::new(|| pair.owners(rules));
        let removed = conditions(update).filter(|type_| update.wanted.condition(type_).is_none());
        for type_ in removed.filter(|type_| owners.get(type_) == Some(&Owner::Leaked)) {
            condition_line(&self.stories, side, pair, update, type_, "removed a leaked host condition");
        }
    }

    pub fn refused(&self, pod: &PodId, host_pod: &PodId, refusals: &[Refusal]) {
        for refusal in refusals.iter().filter(|_| self.stories.admits(pod, Some(host_pod), true)) {
            about_pod!(
                info,
                pod,
                Some(host_pod),
                event = "condition_refused",
                "type" = printable(&refusal.type_),
                writer = printable(refusal.writer.as_deref().unwrap_or("<unknown>")),
                rule = <&str>::from(refusal.owner),
                "refused a tenant's condition: the type is the host's"
            );
        }
    }

    pub fn write_failed(&self, side: Side, pod: &PodId, host_pod: Option<&PodId>, error: &ApiError) {
        // Any error but a refusal of this one pod is a single problem, however many pods it stops.
        let pod_specific = error.is_refusal() && !error.is_denied();
        if self.repeats.is_first(if pod_specific { format!("{} {pod}", error.kind()) } else { error.kind() })
        {
            let message = "cannot write pod status; retrying";
            about_pod!(warn, pod, host_pod, cluster = side.name(), error = error.to_string(), "{message}");
        }
    }

    pub fn ended_stranded_pod(&self, pod: &PodId) {
        about_pod!(warn, pod, None, "ended a stranded pod: it is being deleted, and its host pod is gone");
    }
}

pub fn skipped(side: Side, pod: &PodId, why: Skip) {
    let message = match why {
        Skip::Undecodable => "skipping a pod that cannot be decoded",
        Skip::NoRoom(_) => "skipping a pod with a huge status: the memory for such pods is used up",
    };
    about_pod!(warn, pod, (side == Side::Host).then_some(pod), cluster = side.name(), "{message}");
}

fn conditions(update: &Update) -> impl Iterator<Item = &str> {
    update.conditions().take(LINES_PER_WRITE)
}

fn condition_line(stories: &StoryLog, side: Side, pair: &Pair, update: &Update, type_: &str, message: &str) {
    if !stories.admits(&pair.virtual_pod.id, Some(&pair.host_pod.id), false) {
        return;
    }
    about_pod!(
        info,
        pair.virtual_pod.id,
        Some(&pair.host_pod.id),
        cluster = side.name(),
        "type" = printable(type_),
        old = condition_status(&pair.pod(side).status, type_),
        new = condition_status(&update.wanted, type_),
        "{message}"
    );
}

fn would_write(write: &Write, stories: &StoryLog) {
    let Write { side, key, work, update, .. } = write;
    if *side == Side::Host
        && let Some(pair) = work.pair()
    {
        for type_ in conditions(update) {
            condition_line(stories, *side, pair, update, type_, "would write a condition");
        }
    } else if !update.subjects.is_empty() && stories.admits(key, write.host_pod(), false) {
        about_pod!(
            info,
            key,
            write.host_pod(),
            cluster = side.name(),
            fields = update.describe(),
            "would write status"
        );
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
    about_pod!(
        warn,
        key,
        write.host_pod(),
        cluster = side.name(),
        // managedFields keep no record of who removed something.
        rival = printable(rival.unwrap_or("<unknown>")),
        fields = update.describe(),
        "another writer keeps undoing our writes; backing off on this pod"
    );
}
