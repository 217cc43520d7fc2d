//! Sitting out a store that does not answer.
//!
//! One operation tries for a few seconds and then fails. A caller that was already waiting, and a
//! client that still has something to clean up, go on from there.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::host::{Host, Moment};
use crate::store::{Cell, Decision, Link, Observer, Record, Update, Urgency, View};
use crate::{Cause, Error, Key, Result};

/// The pause is a tenth of how long the outage has lasted, within these bounds, and up to twice that.
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// A client that has just lost a request is back after the default timeout and the longest pause.
pub(crate) const COMEBACK: Duration = Duration::from_secs(9);
/// A store that has been silent for this long, beyond its usual time, no longer vouches for "busy".
const SILENCE: Duration = Duration::from_secs(2);

/// What one waiter knows of the store's health.
#[derive(Default)]
pub(crate) struct Outage {
    /// When the first of an unbroken run of operations failed.
    began: Option<Moment>,
    next_try: Moment,
    /// Why the latest request failed, if it did.
    cause: Option<Cause>,
    /// Since when a request has been waiting for an answer.
    asked: Option<Moment>,
}

impl Outage {
    /// Whether trying again can get past `error`.
    pub(crate) fn explains(error: &Error) -> bool {
        matches!(error, Error::Unavailable(_) | Error::OutcomeUnknown(_))
    }

    pub(crate) fn asked(&mut self, now: Moment) {
        self.asked.get_or_insert(now);
    }

    pub(crate) fn answered(&mut self) {
        *self = Self::default();
    }

    /// One request failed, and its operation goes on.
    pub(crate) fn troubled(&mut self, cause: &Cause) {
        self.cause = Some(cause.clone());
    }

    /// An operation gave up.
    pub(crate) fn failed(&mut self, host: &Host, error: &Error) {
        let lasted = host.now().saturating_sub(*self.began.get_or_insert(host.now()));
        let pause = (lasted / 10).clamp(MIN_PAUSE, MAX_PAUSE);
        self.next_try = host.after(pause + host.jitter(pause));
        self.troubled(&error.cause());
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.began.is_some()
    }

    /// Whether the latest request failed. One that is only slow has not.
    pub(crate) fn is_troubled(&self) -> bool {
        self.cause.is_some()
    }

    /// When the next operation may start.
    pub(crate) fn next_try(&self) -> Moment {
        self.next_try
    }

    /// For how long the store has not answered.
    pub(crate) fn lasted(&self, now: Moment) -> Duration {
        self.asked.map_or(Duration::ZERO, |asked| now.saturating_sub(asked))
    }

    /// When the request under way will have taken too long, for a store with this `round_trip`.
    pub(crate) fn silent_at(&self, round_trip: Duration) -> Option<Moment> {
        Some(self.asked?.saturating_add(SILENCE + round_trip * 4))
    }

    /// The error for a caller whose time is up, unless the store is answering. `unknown` is what
    /// cannot be told.
    pub(crate) fn error(&self, now: Moment, round_trip: Duration, unknown: &str) -> Option<Error> {
        let is_silent = self.silent_at(round_trip).is_some_and(|moment| moment <= now);
        let silence =
            is_silent.then(|| "the store has not answered; check the network and the endpoint".into());
        let cause = self.cause.clone().or(silence)?;
        Some(Error::Unavailable(cause.retold(format!("cannot tell whether {unknown}: {cause}"))))
    }

    /// Waits for the next try after `error`. It passes that on if no try can get past it, or if
    /// `deadline` comes first.
    pub(crate) async fn sit_out(&mut self, host: &Host, error: Error, deadline: Moment) -> Result<()> {
        if !Self::explains(&error) {
            return Err(error);
        }
        self.failed(host, &error);
        host.sleep_until(self.next_try.min(deadline)).await;
        if host.now() < deadline { Ok(()) } else { Err(error) }
    }
}

/// An [`Outage`] that an update keeps informed, so that a waiter can consult it in mid-request.
#[derive(Clone, Default)]
pub(crate) struct SharedOutage(Arc<Mutex<Outage>>);

impl SharedOutage {
    pub(crate) fn lock(&self) -> parking_lot::MutexGuard<'_, Outage> {
        self.0.lock()
    }

    /// The options for an update that starts now. Its result is for [`note`](Self::note).
    pub(crate) fn watch(&self, host: &Host, urgency: Urgency) -> Update {
        self.lock().asked(host.now());
        Update { urgency, observer: Some(self.0.clone()), ..Update::default() }
    }

    pub(crate) fn note<T>(&self, host: &Host, result: &Result<T>) {
        match result {
            Err(error) if Outage::explains(error) => self.lock().failed(host, error),
            _ => self.lock().answered(),
        }
    }
}

impl Observer for Mutex<Outage> {
    fn troubled(&self, cause: &Cause) {
        self.lock().troubled(cause);
    }
}

/// The urgency of a caller that waits until `deadline`. One that does not wait still needs its answer.
pub(crate) fn urgency_until(host: &Host, deadline: Moment) -> Urgency {
    if host.now() < deadline && deadline < Moment::MAX { Urgency::Until(deadline) } else { Urgency::None }
}

/// As [`Link::read`], with the urgency and the reports of trouble that `how` asks for.
pub(crate) async fn read<R: Record>(link: &Link, key: &Key, how: Update) -> Result<Cell<R>> {
    let mut cells = vec![Cell::new(key.clone())];
    let decide = |view: &View<'_, R>| Ok(if view.fresh { Decision::Keep(()) } else { Decision::Read });
    Box::pin(link.update(&mut cells, how, decide)).await?;
    Ok(cells.swap_remove(0))
}
