//! Holds a client's requests back while the store says that it gets too many.
//!
//! Backing off call by call is not enough: each new call would start afresh, and the retries would
//! add to the usual traffic. So the whole client waits, and sends one request at a time to find out
//! whether it may go on.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::retry::Urgency;
use super::{Failure, StoreError};
use crate::host::{Host, Moment};

/// The pause is as long as the refusals have lasted, within these bounds, plus up to as much again.
const MIN_PAUSE: Duration = Duration::from_millis(200);
const MAX_PAUSE: Duration = Duration::from_secs(8);
/// A refusal this old says nothing of the present.
const REMEMBERED: Duration = Duration::from_mins(1);

#[derive(Default)]
pub(super) struct Throttle {
    refusals: Mutex<Option<Refusals>>,
    lifted: Notify,
}

/// An unbroken run of requests that the store has shed.
struct Refusals {
    first: Moment,
    last: Moment,
    /// When the last try was let through or refused.
    tried: Moment,
    next_try: Moment,
    error: StoreError,
}

impl Refusals {
    fn pause(&mut self, host: &Host) {
        let pause = (self.last - self.first).clamp(MIN_PAUSE, MAX_PAUSE);
        (self.tried, self.next_try) = (host.now(), host.after(pause + host.jitter(pause)));
    }

    /// When to send a renewal of a lease that ends at `end`: after two thirds of the time that was left
    /// at the try `before`. That comes to about two more tries, no more than its usual renewals. The last is near
    /// the lease's end, when the store is most likely to have recovered.
    fn renewal_at(&self, before: Moment, end: Moment) -> Moment {
        let left = end.saturating_sub(before);
        if left > (self.last - self.first) / 5 { before + left * 2 / 3 } else { self.next_try.max(end) }
    }
}

impl Throttle {
    /// Waits until a request may be sent, for `patience` at most.
    pub(super) async fn admit(
        &self,
        host: &Host,
        patience: Duration,
        urgency: Urgency,
    ) -> Result<(), StoreError> {
        let gives_up = host.after(patience);
        loop {
            let lifted = self.lifted.notified();
            let turn = {
                let (now, mut refusals) = (host.now(), self.refusals.lock());
                refusals.take_if(|refusals| now >= refusals.last + REMEMBERED);
                let Some(refusals) = &mut *refusals else { return Ok(()) };
                let turn = match urgency {
                    // Renewals share their requests. Other commits may not, so one goes for all.
                    Urgency::Renewal(end) => refusals.renewal_at(refusals.last, end),
                    Urgency::AheadOfRenewal { lease_end, .. } => {
                        refusals.renewal_at(refusals.tried, lease_end).min(refusals.next_try)
                    }
                    Urgency::Until(_) | Urgency::None => refusals.next_try,
                };
                if now >= turn {
                    refusals.pause(host);
                    return Ok(());
                } else if now >= gives_up {
                    return Err(refusals.error.clone());
                }
                turn
            };
            host.before(turn.min(gives_up), lifted).await;
        }
    }

    /// Takes note of how the store answered a request.
    pub(super) fn note(&self, host: &Host, error: Option<&StoreError>) {
        let mut refusals = self.refusals.lock();
        match error {
            Some(error) if error.kind == Failure::Transient => {
                let now = host.now();
                let first = refusals.as_ref().map_or(now, |refusals| refusals.first);
                refusals
                    .insert(Refusals { first, last: now, tried: now, next_try: now, error: error.clone() })
                    .pause(host);
            }
            Some(error) if !error.kind.is_refusal() => {}
            _ if refusals.take().is_some() => self.lifted.notify_waiters(),
            _ => {}
        }
    }
}
