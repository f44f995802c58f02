//! Feeds the leader's term to the gate.

use tokio::time::{Instant, sleep, sleep_until};
use tracing::info;

use super::Syncer;
use crate::{cluster::lease::Elector, report::Mode};

impl Syncer {
    /// Runs for ever.
    pub(super) async fn elect(&self, elector: &mut Elector<'_>) {
        // A replica that cannot see both clusters must not take the Lease from one that can.
        self.gate.wait_for(|state| state.mode(Instant::now()) != Mode::Starting).await;
        tokio::join!(self.campaign(elector), self.notice_lapses());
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
