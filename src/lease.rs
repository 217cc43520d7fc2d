//! A holder's own view of a lease: until when it is safe, when to renew, and why it ended.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::select_all;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::host::{Host, Moment, less_drift};
use crate::store::{Haste, Update};
use crate::{Error, Result, telemetry};

/// A failed renewal is tried again after a tenth of the time that is left, within these bounds.
const MIN_RETRY: Duration = Duration::from_millis(10);
const MAX_RETRY: Duration = Duration::from_secs(1);

/// Why a lock is no longer held.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossReason {
    /// The lease ran out: it was fixed, or the process was paused or starved.
    Expired,
    /// The lease ran out while renewals were failing, with this error.
    RenewalFailed(String),
    /// The store no longer lists this holder: it was force-released, taken over or already released.
    Revoked,
    /// The holder let go. Only a guard that re-entered the lock can outlive that.
    Released,
    /// It has been held for as long as [`hold_at_most`](crate::Lock::hold_at_most) allows.
    HeldTooLong,
}

impl LossReason {
    fn label(&self) -> &'static str {
        match self {
            Self::Expired => "expired",
            Self::RenewalFailed(_) => "renewal_failed",
            Self::Revoked => "revoked",
            Self::Released => "released",
            Self::HeldTooLong => "held_too_long",
        }
    }
}

impl fmt::Display for LossReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Expired => f.write_str("its lease ran out"),
            Self::RenewalFailed(cause) => write!(f, "its lease could not be renewed in time: {cause}"),
            Self::Revoked => f.write_str("it was released or taken over"),
            Self::Released => f.write_str("its holder released it"),
            Self::HeldTooLong => f.write_str("it was held for longer than its limit"),
        }
    }
}

/// Tells whether a guard's lock is still held, wherever the guard itself cannot go. It does not keep
/// the lock, and once the guard is gone it reports [`LossReason::Released`].
#[derive(Clone)]
pub struct LossSignal(pub(crate) Arc<[Arc<Lease>]>);

impl LossSignal {
    /// As [`Guard::is_held`](crate::Guard::is_held).
    pub fn is_held(&self) -> bool {
        self.check().is_ok()
    }

    /// As [`Guard::valid_for`](crate::Guard::valid_for).
    pub fn valid_for(&self) -> Duration {
        self.0.iter().map(|lease| lease.time_left()).min().unwrap_or_default()
    }

    /// As [`Guard::lost`](crate::Guard::lost).
    pub async fn lost(&self) -> LossReason {
        self.first_lost().await.1
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|lease| lease.check())
    }

    /// The output of `work`, which is polled only while every lease lasts.
    pub(crate) async fn supervise<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            (lease, reason) = self.first_lost() => Err(lease.error(reason)),
            output = work => Ok(output),
        }
    }

    async fn first_lost(&self) -> (&Lease, LossReason) {
        let (reason, index, _) = select_all(self.0.iter().map(|lease| Box::pin(lease.lost()))).await;
        (&self.0[index], reason)
    }
}

impl fmt::Debug for LossSignal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LossSignal").field("held", &self.is_held()).finish()
    }
}

pub(crate) struct Lease {
    name: String,
    host: Arc<Host>,
    state: Mutex<State>,
    shortened: Notify,
}

struct State {
    /// What the next renewal asks for.
    length: Duration,
    /// What the deadline goes by. It grows only when a renewal lands.
    safe_length: Duration,
    /// When the latest write known to have landed was sent. The store cannot have started the
    /// lease before that, however late it got the request or we got the reply.
    sent: Moment,
    deadline: Moment,
    /// No renewal moves the deadline past this.
    limit: Moment,
    trouble: Option<String>,
    /// After a renewal has given up, the next waits until then.
    retry_at: Moment,
    /// Final: a lease that was once seen as over never comes back.
    ended: Option<LossReason>,
    reports_loss: bool,
}

impl Lease {
    /// The lease of `length` that a write sent at `sent` started.
    pub(crate) fn new(host: Arc<Host>, name: String, sent: Moment, length: Duration) -> Arc<Self> {
        let deadline = sent + less_drift(length);
        let state = Mutex::new(State {
            length,
            safe_length: length,
            sent,
            deadline,
            limit: Moment::MAX,
            trouble: None,
            retry_at: sent,
            ended: None,
            reports_loss: true,
        });
        Arc::new(Self { name, host, state, shortened: Notify::new() })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn length(&self) -> Duration {
        self.state.lock().length
    }

    /// The moment until which the lease is safe, or why it is over.
    pub(crate) fn deadline(&self) -> Result<Moment, LossReason> {
        let state = self.current();
        state.ended.clone().map_or(Ok(state.deadline), Err)
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.deadline().unwrap_or_default().saturating_sub(self.host.now())
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.deadline().map(drop).map_err(|reason| self.error(reason))
    }

    pub(crate) fn error(&self, reason: LossReason) -> Error {
        Error::Lost { name: self.name.clone(), reason }
    }

    /// Completes when the lease is over. It runs on its own timer, whatever renewal is doing.
    pub(crate) async fn lost(&self) -> LossReason {
        let mut timer = pin!(async {
            loop {
                let shortened = self.shortened.notified();
                match self.deadline() {
                    Ok(deadline) => self.host.before(deadline, shortened).await,
                    Err(reason) => return reason,
                };
            }
        });
        // After a suspend the timer can be late, so every poll asks the clock.
        poll_fn(|context| self.deadline().map_or_else(Poll::Ready, |_| timer.as_mut().poll(context))).await
    }

    /// After a third of the lease at the latest. Rounding down to a grid makes leases of one
    /// length fall due together, so that they share a request.
    pub(crate) fn due_at(&self) -> Moment {
        let state = self.state.lock();
        let (due, grid) = (state.sent + state.safe_length / 3, state.safe_length / 6);
        due - Duration::from_nanos((due.as_nanos() % grid.as_nanos()) as u64)
    }

    /// When to start a renewal: once it is due, and not straight after one has failed.
    pub(crate) fn renew_at(&self) -> Moment {
        let due = self.due_at();
        due.max(self.state.lock().retry_at)
    }

    /// The options for an update that renews this lease alone.
    pub(crate) fn renewal(self: &Arc<Self>) -> Update {
        let lease = self.clone();
        Update {
            on_trouble: Some(Box::new(move |cause| lease.renewal_failed(&cause))),
            haste: self.deadline().map_or(Haste::None, Haste::Renewal),
            urgent: true,
            ..Update::default()
        }
    }

    /// Takes note that a renewal for `length`, sent at `sent`, has landed.
    pub(crate) fn renewed(&self, sent: Moment, length: Duration) {
        let mut state = self.current();
        // A later renewal has replaced it in the store, perhaps by a shorter one.
        if sent < state.sent {
            return;
        }
        (state.sent, state.safe_length) = (sent, length.min(state.length));
        state.deadline = state.deadline.max(sent + less_drift(state.safe_length)).min(state.limit);
        state.trouble = None;
    }

    pub(crate) fn renewal_failed(&self, cause: &impl fmt::Display) {
        tracing::warn!(name = self.name, %cause, "renewal failed; trying again");
        let (now, mut state) = (self.host.now(), self.state.lock());
        state.trouble = Some(cause.to_string());
        state.retry_at = now + (state.deadline.saturating_sub(now) / 10).clamp(MIN_RETRY, MAX_RETRY);
    }

    /// Sets the length of later renewals. A shorter one counts at once, as its reply may be lost.
    pub(crate) fn set_length(&self, length: Duration) {
        let mut state = self.state.lock();
        (state.length, state.safe_length) = (length, state.safe_length.min(length));
        state.deadline = state.deadline.min(self.host.after(less_drift(length)));
        self.shortened.notify_waiters();
    }

    pub(crate) fn limit_to(&self, limit: Moment) {
        let mut state = self.state.lock();
        (state.limit, state.deadline) = (limit, state.deadline.min(limit));
        self.shortened.notify_waiters();
    }

    /// Whether a loss is logged and counted, as it is by default.
    pub(crate) fn report_loss(&self, reports: bool) {
        self.state.lock().reports_loss = reports;
    }

    /// Ends the lease, unless it is over already.
    pub(crate) fn end(&self, reason: LossReason) {
        self.end_in(&mut self.current(), reason);
    }

    fn current(&self) -> parking_lot::MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if self.host.now() >= state.deadline {
            let reason = state.trouble.take().map_or(LossReason::Expired, LossReason::RenewalFailed);
            let reason = if state.deadline == state.limit { LossReason::HeldTooLong } else { reason };
            self.end_in(&mut state, reason);
        }
        state
    }

    fn end_in(&self, state: &mut State, reason: LossReason) {
        if state.ended.is_some() {
            return;
        }
        if reason != LossReason::Released && state.reports_loss {
            tracing::warn!(name = self.name, %reason, "lost");
            telemetry::loss(reason.label());
        }
        state.ended = Some(reason);
        self.shortened.notify_waiters();
    }
}
