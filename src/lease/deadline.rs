//! A holder's own view of a lease: until when it is safe, when to renew, and why it ended.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::host::{Host, Moment, less_drift};
use crate::store::{Observer, Update, Urgency};
use crate::{Cause, Error, LossReason, Result, telemetry};

/// A failed renewal is tried again after a tenth of the time that is left, within these bounds.
const MIN_RETRY: Duration = Duration::from_millis(10);
const MAX_RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Lease {
    name: String,
    host: Arc<Host>,
    validity: Mutex<Validity>,
    shortened: Notify,
}

struct Validity {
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
    /// Since when a guard has had it. A lock can be granted long before, as `lock_all` waits for others.
    used_since: Option<Moment>,
    is_reported: bool,
}

impl Lease {
    /// The lease of `length` that a write sent at `sent` started.
    pub(crate) fn new(host: Arc<Host>, name: String, sent: Moment, length: Duration) -> Arc<Self> {
        let deadline = sent + less_drift(length);
        let validity = Mutex::new(Validity {
            length,
            safe_length: length,
            sent,
            deadline,
            limit: Moment::MAX,
            trouble: None,
            retry_at: sent,
            ended: None,
            used_since: None,
            is_reported: true,
        });
        Arc::new(Self { name, host, validity, shortened: Notify::new() })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn length(&self) -> Duration {
        self.validity.lock().length
    }

    /// The moment until which the lease is safe, or why it is over.
    pub(crate) fn deadline(&self) -> Result<Moment, LossReason> {
        let validity = self.current();
        validity.ended.clone().map_or(Ok(validity.deadline), Err)
    }

    /// Whether its time is up, however it has ended.
    pub(crate) fn is_past_deadline(&self) -> bool {
        self.validity.lock().deadline <= self.host.now()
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
        let validity = self.validity.lock();
        let (due, grid) = (validity.sent + validity.safe_length / 3, validity.safe_length / 6);
        due - Duration::from_nanos_u128(due.as_nanos() % grid.as_nanos())
    }

    /// When to start a renewal: once it is due, and not straight after one has failed.
    pub(crate) fn renew_at(&self) -> Moment {
        let due = self.due_at();
        due.max(self.validity.lock().retry_at)
    }

    /// The options for an update that renews this lease alone.
    pub(crate) fn renewal(self: &Arc<Self>) -> Update {
        Update {
            observer: Some(self.clone()),
            urgency: self.deadline().map_or(Urgency::None, Urgency::Renewal),
            skips_backoff: true,
            ..Update::default()
        }
    }

    /// Waits until a renewal is due, and returns its options, unless the lease is over.
    pub(crate) async fn next_renewal(self: &Arc<Self>) -> Option<Update> {
        self.host.sleep_until(self.renew_at()).await;
        self.check().is_ok().then(|| self.renewal())
    }

    /// Takes in the `result` of such a renewal: when the write that landed was sent.
    pub(crate) fn end_renewal(&self, result: Result<Moment>) {
        match result {
            Ok(sent) => self.renewed(sent, self.length()),
            Err(Error::Lost { reason, .. }) => self.end(reason),
            Err(error) => self.renewal_failed(&error),
        }
    }

    /// Takes note that a renewal for `length`, sent at `sent`, has landed.
    pub(crate) fn renewed(&self, sent: Moment, length: Duration) {
        let mut validity = self.current();
        // A later renewal has replaced it in the store, perhaps by a shorter one.
        if sent < validity.sent {
            return;
        }
        (validity.sent, validity.safe_length) = (sent, length.min(validity.length));
        validity.deadline =
            validity.deadline.max(sent + less_drift(validity.safe_length)).min(validity.limit);
        validity.trouble = None;
    }

    pub(crate) fn renewal_failed(&self, cause: &impl fmt::Display) {
        tracing::warn!(name = self.name, %cause, "renewal failed; trying again");
        // A request that times out across a pause of the process is not why the lease has ended.
        let (now, mut validity) = (self.host.now(), self.current());
        validity.trouble = Some(cause.to_string());
        validity.retry_at = now + (validity.deadline.saturating_sub(now) / 10).clamp(MIN_RETRY, MAX_RETRY);
    }

    /// Sets the length of later renewals. A shorter one counts at once, as its reply may be lost.
    pub(crate) fn set_length(&self, length: Duration) {
        let mut validity = self.validity.lock();
        (validity.length, validity.safe_length) = (length, validity.safe_length.min(length));
        validity.deadline = validity.deadline.min(self.host.after(less_drift(length)));
        self.shortened.notify_waiters();
    }

    pub(crate) fn limit_to(&self, limit: Moment) {
        let mut validity = self.validity.lock();
        (validity.limit, validity.deadline) = (limit, validity.deadline.min(limit));
        self.shortened.notify_waiters();
    }

    pub(crate) fn begin_use(&self) {
        self.validity.lock().used_since = Some(self.host.now());
    }

    pub(crate) fn is_used(&self) -> bool {
        self.validity.lock().used_since.is_some()
    }

    /// Whether its end is logged and measured, as it is by default.
    pub(crate) fn set_reported(&self, is_reported: bool) {
        self.validity.lock().is_reported = is_reported;
    }

    /// Ends the lease, unless it is over already.
    pub(crate) fn end(&self, reason: LossReason) {
        self.end_in(&mut self.current(), reason);
    }

    fn current(&self) -> parking_lot::MutexGuard<'_, Validity> {
        let mut validity = self.validity.lock();
        if self.host.now() >= validity.deadline {
            let reason = validity.trouble.take().map_or(LossReason::Expired, LossReason::RenewalFailed);
            let reason = if validity.deadline == validity.limit { LossReason::HeldTooLong } else { reason };
            self.end_in(&mut validity, reason);
        }
        validity
    }

    fn end_in(&self, validity: &mut Validity, reason: LossReason) {
        if validity.ended.is_some() {
            return;
        }
        if let Some(since) = validity.used_since.filter(|_| validity.is_reported) {
            telemetry::held(self.host.now().saturating_sub(since));
        }
        if reason != LossReason::Released && validity.is_reported {
            tracing::warn!(name = self.name, %reason, "lost");
            telemetry::loss(reason.label());
        }
        validity.ended = Some(reason);
        self.shortened.notify_waiters();
    }
}

/// The error for a caller whose grants are over by the time that they arrive. It never held, so it lost nothing.
pub(crate) fn lease_too_short(name: &str, lease: Duration) -> Error {
    Error::Unavailable(
        format!("the store takes longer to grant {name:?} than its lease of {lease:?}; use a longer lease")
            .into(),
    )
}

impl Observer for Lease {
    fn troubled(&self, cause: &Cause) {
        self.renewal_failed(cause);
    }
}
