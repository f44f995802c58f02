//! The plugin's three watches of the host: the Lease, vcluster's own pods, and finished host pods.

use super::{
    actors::is_control_plane,
    checker::virtual_uid,
    model::Stored,
    network::{error, unreachable},
    plugin,
    world::{Step, Time, World},
};
use crate::{
    plugin::writer::Writer,
    sync::{Side, Verb, pod::RawObject, watch::Event},
};

/// The longest that a change takes to reach the plugin, while its watches are connected.
pub const WATCH_LAG: Time = 60;
const RECONNECTS_WITHIN: Time = 3000;

#[derive(Default)]
pub struct Watches {
    /// The host's revision up to which all has been delivered.
    position: Option<u64>,
    is_connected: bool,
    is_due: bool,
}

fn raw(json: &[u8]) -> RawObject<'_> {
    RawObject::new(json).unwrap()
}

impl World {
    pub fn inform_plugin(&mut self) {
        let delay = self.rng.u64(1..WATCH_LAG);
        self.watch_after(delay);
    }

    fn watch_after(&mut self, delay: Time) {
        if !std::mem::replace(&mut self.plugin.watches.is_due, true) {
            self.after(delay, Step::Plugin(plugin::Event::Watch));
        }
    }

    pub fn run_plugin_watches(&mut self) {
        self.plugin.watches.is_due = false;
        let Some(hooks) = self.plugin.hooks.clone() else { return };
        let writer = &hooks.writer;
        if !self.is_up(Side::Host) || self.plugin.links[Side::Host].is_partitioned(self.now) {
            self.plugin.watches.is_connected = false;
            self.tell_all(writer, &Event::Interrupted(Some(&error(Side::Host, Verb::Watch, unreachable()))));
            writer.apply_policy(self.clock());
            let pause = self.rng.u64(100..RECONNECTS_WITHIN);
            self.hinder_plugin(None, pause);
            return self.watch_after(pause);
        }
        let host = &self.servers[Side::Host];
        let (revision, position) = (host.revision, self.plugin.watches.position);
        let was_connected = std::mem::replace(&mut self.plugin.watches.is_connected, true);
        let changes = match position {
            Some(position) if was_connected => host.changes_since(position).to_vec(),
            Some(position) => host.changes_after(position).unwrap_or_default().to_vec(),
            None => Vec::new(),
        };
        let lease = host.lease().filter(|lease| {
            !was_connected || lease.metadata.resource_version.as_ref().unwrap().parse().ok() > position
        });
        let lease = lease.map(|lease| serde_json::to_vec(&lease).unwrap());
        let as_event = if was_connected { Event::Changed } else { Event::Listed };
        if !was_connected {
            self.tell_all(writer, &Event::ListStarted);
            for stored in self.servers[Side::Host].list(|_| true, 0, "").unwrap().items {
                self.pod_watched(writer, &stored, &Event::Listed(raw(&stored.json)));
            }
        }
        if let Some(lease) = &lease {
            writer.surroundings.lock().lease_watched(&as_event(raw(lease)), self.instant());
        }
        if !was_connected {
            self.tell_all(writer, &Event::ListDone);
            self.tell_all(writer, &Event::Connected(None));
        }
        for stored in changes {
            let as_event = match (stored.deleted, was_connected) {
                (true, _) => Event::Deleted,
                (false, true) => Event::Changed,
                (false, false) => Event::Replayed,
            };
            self.pod_watched(writer, &stored, &as_event(raw(&stored.json)));
        }
        self.plugin.watches.position = Some(revision);
        writer.apply_policy(self.clock());
    }

    fn tell_all(&self, writer: &Writer, event: &Event) {
        writer.surroundings.lock().lease_watched(event, self.instant());
        writer.surroundings.lock().control_plane_watched(event);
        writer.finished_pod_watched("ns", event, self.instant());
    }

    fn pod_watched(&mut self, writer: &Writer, Stored { pod, .. }: &Stored, event: &Event) {
        if is_control_plane(pod) {
            writer.surroundings.lock().control_plane_watched(event);
        } else if pod.status.is_finished() {
            writer.finished_pod_watched("ns", event, self.instant());
            if pod.deleted_at.is_none() {
                self.checker.watched_finished.insert(virtual_uid(pod).to_owned());
            }
        }
    }
}
