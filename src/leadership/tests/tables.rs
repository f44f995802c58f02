use crate::{
    leadership::{
        Evidence::*,
        Goal, Handover,
        WrittenBy::*,
        tables::{self, Link},
    },
    sync::health::{Mode, State},
};

#[test]
fn only_a_synced_leader_with_a_confirmed_hand_over_writes() {
    let rows = [
        // Has synced, dry run, leads, evidence. `None` stands for any value.
        (false, None, None, None, Mode::Starting),
        (true, Some(true), None, None, Mode::DryRun),
        (true, Some(false), Some(false), None, Mode::Standby),
        (true, Some(false), Some(true), Some(Refuted), Mode::Observing),
        (true, Some(false), Some(true), Some(Unconfirmed), Mode::Paused),
        (true, Some(false), Some(true), Some(Confirmed), Mode::Writing),
    ];
    let mut cases = 0;
    for (has_synced, dry_run, leads, evidence, expected) in rows {
        for dry_run in any(dry_run, &[false, true]) {
            for leads in any(leads, &[false, true]) {
                for evidence in any(evidence, &[Confirmed, Unconfirmed, Refuted]) {
                    let case = (has_synced, dry_run, leads, evidence);
                    assert_eq!(tables::mode(has_synced, dry_run, leads, evidence), expected, "{case:?}");
                    cases += 1;
                }
            }
        }
    }
    assert_eq!(cases, 2 * 2 * 2 * 3);
}

#[test]
fn status_is_frozen_only_after_a_hand_over_and_with_no_writer() {
    let handed_over = [Handover::Plugin, Handover::WithFallback];
    let all = [Handover::None, Handover::Partial, Handover::Plugin, Handover::WithFallback];
    let writers = [Nobody, Daemon, Fallback, Rival];
    let rows = [
        (true, &all[..], None, State::ScaledToZero),
        (false, &[Handover::None], None, State::NotAdopted),
        (false, &[Handover::Partial], None, State::RollingOut),
        (false, &handed_over, Some(Daemon), State::Syncing),
        (false, &handed_over, Some(Fallback), State::Fallback),
        (false, &handed_over, Some(Rival), State::Standby),
        (false, &handed_over, Some(Nobody), State::Frozen),
    ];
    let mut cases = 0;
    for (is_scaled_to_zero, handovers, writer, expected) in rows {
        for handover in handovers {
            for writer in any(writer, &writers) {
                let state = |had_plugin| tables::state(is_scaled_to_zero, *handover, had_plugin, writer);
                let after_a_plugin = if expected == State::NotAdopted { State::Lost } else { expected };
                assert_eq!(
                    [state(false), state(true)],
                    [expected, after_a_plugin],
                    "{handover:?} {writer:?}"
                );
                cases += 1;
            }
        }
    }
    assert_eq!(cases, 2 * 4 * 4);
}

#[test]
fn the_lease_says_that_status_flows_only_while_its_holder_can_write_all_pods() {
    let links = [Link::Up, Link::JustLost, Link::Lost, Link::ScaledToZero];
    let rows = [
        // Is a candidate, the link, can write all pods.
        (false, None, None, Goal::Follow),
        (true, Some(Link::Lost), None, Goal::Follow),
        (true, Some(Link::JustLost), None, Goal::LeadImpaired),
        (true, Some(Link::ScaledToZero), None, Goal::LeadImpaired),
        (true, Some(Link::Up), Some(false), Goal::LeadImpaired),
        (true, Some(Link::Up), Some(true), Goal::Lead),
    ];
    let mut cases = 0;
    for (is_candidate, link, can_write_all, expected) in rows {
        for link in any(link, &links) {
            for can_write_all in any(can_write_all, &[false, true]) {
                let case = (is_candidate, link, can_write_all);
                assert_eq!(tables::goal(is_candidate, link, can_write_all), expected, "{case:?}");
                cases += 1;
            }
        }
    }
    assert_eq!(cases, 2 * 4 * 2);
}

fn any<T: Copy>(one: Option<T>, all: &[T]) -> Vec<T> {
    one.map_or_else(|| all.to_vec(), |one| vec![one])
}
