//! The engine's part in a refresh: it scans the cache, and heals what the scan found.

use super::{
    Action, Context, Engine,
    scan::{Findings, Scan, View},
};
use crate::sync::pod::{PerSide, Side};

impl Engine {
    pub fn begin_scan(&mut self) -> Scan {
        let dropped = PerSide::new(|side| self.outboxes[side].storable.dropped_paths().cloned().collect());
        if dropped != self.dropped_paths {
            self.dropped_paths = dropped;
            self.cache.unsettle_all();
        }
        Scan::new(&self.cache)
    }

    /// Takes one stride, and returns the findings after the last.
    pub fn step_scan(&mut self, scan: &mut Scan, context: &Context) -> Option<Findings> {
        let Context { rules, beside_vcluster, plugin, now, .. } = *context;
        let view = View {
            cache: &self.cache,
            outboxes: Some(&self.outboxes),
            rules,
            beside_vcluster,
            virtual_scheduler: plugin.virtual_scheduler,
            now,
        };
        let findings = scan.step(&view);
        scan.settled.iter().for_each(|(key, settled)| self.cache.settle(key, *settled));
        findings
    }

    /// After a change of the rules.
    pub fn review_all(&mut self, context: &Context) {
        let keys: Vec<_> = self.cache.entries_after(None).map(|(key, _)| key.clone()).collect();
        keys.iter().for_each(|key| self.review(key, None, context));
    }

    /// Acts on what a scan found.
    pub fn heal(&mut self, findings: &mut Findings, recheck: bool, context: &Context) {
        findings.overlooked.iter().for_each(|key| self.review(key, None, context));
        for key in &findings.undeliverable {
            let Some(entry) = self.cache.entry(key).filter(|entry| entry.cached(Side::Virtual).is_none())
            else {
                continue;
            };
            // A virtual pod that is missing from the cache may well exist, until the watch has caught up.
            if context.watchers.are_caught_up(Side::Virtual, entry.alone_from) {
                self.delivered_final_status(key, context);
            } else {
                self.actions.push(Action::CatchUp(Side::Virtual, context.now.instant));
            }
        }
        self.rechecks.replace(if recheck { std::mem::take(&mut findings.doubtful) } else { Vec::new() });
        Side::BOTH.into_iter().for_each(|side| self.outboxes[side].drop_idle_states(context.now.instant));
    }
}
