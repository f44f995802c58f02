//! The log lines about pods that the daemon and the plugin share. Tenant text passes through `printable` on its way in.
//!
//! Nothing here limits how often a line is logged. `report::limits` does that for all lines.

use std::{cell::LazyCell, time::Duration};

use tracing::warn;

use crate::sync::{
    ApiError, Owner, Pair, PodId, Rules, Side,
    plan::{MAX_CONDITIONS, Update, ownership, refusals::Refusal},
    pod::Status,
    printable,
};

/// One write can remove thousands of conditions that a tenant forged.
pub const LINES_PER_WRITE: usize = 2 * MAX_CONDITIONS;

/// Logs a line with the three fields by which a pod's lines are found. `$host_pod` is an `Option<&PodId>`.
macro_rules! about_pod {
    ($level:ident, $pod:expr, $host_pod:expr, $($rest:tt)+) => {
        tracing::$level!(pod = %$pod, uid = %$pod.uid, host_pod = %$crate::sync::log::or_none($host_pod), $($rest)+)
    };
}

macro_rules! about_pair {
    ($level:ident, $pair:expr, $($rest:tt)+) => {
        $crate::sync::log::about_pod!($level, $pair.virtual_pod.id, Some(&$pair.host_pod.id), $($rest)+)
    };
}
pub(crate) use {about_pair, about_pod};

pub fn or_none(pod: Option<&PodId>) -> String {
    pod.map_or_else(|| "<none>".to_owned(), PodId::to_string)
}

fn status_of(status: &Status, type_: &str) -> String {
    printable(status.condition(type_).map_or("<none>", |condition| &condition.status))
}

/// One outage is one problem, however many requests it stops.
pub fn failed(error: &ApiError, message: &str) {
    warn!(cluster = error.side.name(), error = error.to_string(), problem = error.kind(), "{message}");
}

pub fn write_failed(side: Side, pod: &PodId, host_pod: Option<&PodId>, error: &ApiError) {
    let concerns_one_pod = error.is_refusal() && !error.is_denied();
    let problem = if concerns_one_pod { format!("{} {pod}", error.kind()) } else { error.kind() };
    let error = error.to_string();
    let cluster = side.name();
    about_pod!(warn, pod, host_pod, cluster, error, problem, "cannot write pod status; retrying");
}

pub fn wrote(side: Side, pair: &Pair, update: &Update, rules: Option<&Rules>, lag: Option<Duration>) {
    let types = update.conditions().take(LINES_PER_WRITE);
    if side == Side::Host {
        return types.for_each(|type_| went_down(pair, update, type_, lag));
    }
    about_pair!(debug, pair, fields = update.describe(), "copied status up");
    let owners = LazyCell::new(|| ownership::of(pair, rules));
    for type_ in types {
        if update.wanted.condition(type_).is_none() && owners.get(type_) == Some(&Owner::Leaked) {
            condition(side, pair, update, type_, "removed a leaked host condition");
        }
    }
}

pub fn condition(side: Side, pair: &Pair, update: &Update, type_: &str, message: &str) {
    let old = status_of(&pair.pod(side).status, type_);
    let new = status_of(&update.wanted, type_);
    about_pair!(info, pair, cluster = side.name(), "type" = printable(type_), old, new, "{message}");
}

fn went_down(pair: &Pair, update: &Update, type_: &str, lag: Option<Duration>) {
    let (v, h) = (&pair.virtual_pod, &pair.host_pod);
    let (event, message, condition) = match update.wanted.condition(type_) {
        Some(pushed) => ("condition_pushed", "pushed a condition", Some(pushed)),
        None => ("condition_removed", "removed a condition", h.status.condition(type_)),
    };
    about_pair!(
        info,
        pair,
        event,
        cluster = Side::Host.name(),
        "type" = printable(type_),
        old = status_of(&h.status, type_),
        new = status_of(&update.wanted, type_),
        reason = condition.map(|condition| printable(&condition.reason)),
        // managedFields keep no record of who removed something.
        writer = printable(v.authors.condition_editor(type_).unwrap_or("<unknown>")),
        lag_ms = lag.map(|lag| u64::try_from(lag.as_millis()).unwrap_or(u64::MAX)),
        "{message}"
    );
}

pub fn refused(pair: &Pair, refusals: &[Refusal]) {
    for refusal in refusals {
        about_pair!(
            info,
            pair,
            event = "condition_refused",
            "type" = printable(&refusal.type_),
            writer = printable(refusal.writer.as_deref().unwrap_or("<unknown>")),
            rule = <&str>::from(refusal.owner),
            "refused a tenant's condition: the type is the host's"
        );
    }
}

pub fn ended_stranded_pod(pod: &PodId) {
    about_pod!(warn, pod, None, "ended a stranded pod: it is being deleted, and its host pod is gone");
}

/// The tests fail on this line, since a refresh would otherwise hide a fault in the handling of events.
pub fn found_by_refresh(pod: &PodId) {
    tracing::info!(%pod, "catching up on a change that no event had brought");
}
