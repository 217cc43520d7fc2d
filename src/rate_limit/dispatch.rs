//! The way in for each call of a limiter or counter. It is refused from the client's cache if that is
//! certain, and otherwise handed to the task that serves its key.

use std::sync::Arc;

use super::Decision;
use super::call::{Call, CallKind};
use super::driver::{Driver, QUESTION};
use super::engine::Engine;
use super::last_seen::QuotaKey;
use crate::error::runtime_gone;
use crate::host::Moment;
use crate::outage::Outage;
use crate::{Error, Result};

impl Engine {
    pub(super) async fn ask(
        self: &Arc<Self>,
        quota_key: QuotaKey,
        cost: u64,
        kind: CallKind,
    ) -> Result<Decision> {
        let seen = self.cache.get(&quota_key).filter(|_| kind != CallKind::Reset);
        match self.refusal(seen.as_deref(), cost, kind != CallKind::Check) {
            Some(refusal) if kind == CallKind::Check => Ok(refusal),
            // Boxed, so that a refusal from memory does not have to move a large future.
            refusal => Box::pin(self.ask_store(quota_key, cost, kind, refusal.is_some())).await,
        }
    }

    async fn ask_store(
        self: &Arc<Self>,
        quota_key: QuotaKey,
        cost: u64,
        kind: CallKind,
        must_wait: bool,
    ) -> Result<Decision> {
        let (link, host) = (&self.link, &self.link.host);
        let (call, answer) = Call::new(cost, kind, host.now());
        if !must_wait {
            link.fail_if_down().await?;
        }
        // Timeouts are normally the driver's job, so that no permit is taken for a caller that has left.
        // This later deadline only covers a request that hangs.
        let mut last_request = Outage::default();
        last_request.asked(call.deadline());
        if let Some(driver) = self.enqueue(quota_key, call) {
            host.spawn(driver.run());
        }
        match host.before(last_request.silent_at(link.round_trip()).unwrap_or(Moment::MAX), answer).await {
            Some(answer) => answer.unwrap_or_else(|_| Err(runtime_gone())),
            None => Err(Error::Unavailable(
                format!("cannot tell in time whether {QUESTION}: the store is not answering").into(),
            )),
        }
    }

    /// Puts `call` in its key's inbox. Returns a driver to be spawned, if the key has none yet.
    fn enqueue(self: &Arc<Self>, quota_key: QuotaKey, call: Call) -> Option<Driver> {
        let mut is_new = false;
        let start = || {
            is_new = true;
            Arc::default()
        };
        let (inbox, ()) = self.inboxes.enter(&quota_key, start, |inbox| inbox.calls.lock().push(call));
        if !is_new {
            inbox.wake.notify_one();
            return None;
        }
        Some(Driver::new(self.clone(), quota_key, inbox))
    }
}
