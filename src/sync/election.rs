//! Feeds the leader's term to the gate.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::info;

use super::{Syncer, gate::State, store::Feed};
use crate::{cluster::lease::Elector, report::Mode};

/// Long enough for the leader to report the outage first.
const BLIND_LIMIT: Duration = Duration::from_secs(10);

fn sees(state: &State) -> bool {
    state.feeds.get(&Feed::Virtual).is_some_and(|link| link.error().is_none())
}

impl Syncer {
    /// Runs for ever.
    pub(super) async fn elect(&self, elector: &mut Elector<'_>) {
        let terms = async {
            loop {
                // A replica that cannot see the virtual cluster must leave the Lease to one that can.
                self.gate.wait_for(|state| state.mode(Instant::now()) != Mode::Starting && sees(state)).await;
                tokio::select! {
                    () = self.campaign(elector) => {}
                    () = self.long_blind() => {}
                }
                self.gate.update(Instant::now(), |state| state.term = None);
                // Failing that, it runs out by itself.
                elector.release().await.ok();
            }
        };
        tokio::join!(terms, self.notice_lapses());
    }

    async fn long_blind(&self) {
        loop {
            self.gate.wait_for(|state| !sees(state)).await;
            if timeout(BLIND_LIMIT, self.gate.wait_for(sees)).await.is_err() {
                return;
            }
        }
    }

    async fn campaign(&self, elector: &mut Elector<'_>) {
        loop {
            let result = elector.campaign().await;
            let now = Instant::now();
            match &result {
                Ok(Some(_)) if !self.gate.read().leads(now) => {
                    info!(identity = elector.identity, "took the Lease")
                }
                Ok(_) => {}
                Err(error) => self.repeats.warn(error, "cannot take or renew the Lease; retrying"),
            }
            let pause = result.as_ref().err().and_then(|error| error.retry_after()).unwrap_or_default();
            self.gate.update(now, |state| match result {
                Ok(term) => (state.term, state.lease_error) = (term, None),
                Err(error) => state.lease_error = (!state.leads(now)).then_some(error),
            });
            sleep(pause.max(elector.pause())).await;
        }
    }

    /// The gate closes by the clock alone. This only tells the logs and reports so.
    async fn notice_lapses(&self) {
        loop {
            self.gate.wait_for(|state| state.term.is_some()).await;
            let term = self.gate.read().term;
            sleep_until(term.unwrap_or_else(Instant::now)).await;
            let now = Instant::now();
            self.gate.update(now, |state| state.term = state.term.filter(|until| now < *until));
        }
    }
}
