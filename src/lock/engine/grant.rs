//! One caller's side of a line: its request, and then its seat.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::together::take_turns;
use super::{LineRef, stopped};
use crate::host::{Host, Moment};
use crate::lease::Lease;
use crate::lock::state::{Holder, Mode, Terms};
use crate::lock::status::{Fence, Status};
use crate::{Error, LossReason, Result, telemetry};

/// However short the wait, the store gets this long for its first answer: "busy" needs one.
pub(in crate::lock) const FIRST_ANSWER: Duration = Duration::from_secs(2);

pub(in crate::lock) type Watcher = Arc<dyn Fn(&Status) + Send + Sync>;

/// How long a caller waits.
#[derive(Clone, Copy)]
pub(in crate::lock) enum Wait {
    No,
    Until { deadline: Moment },
    Forever,
}

impl Wait {
    pub(in crate::lock) fn at_most(limit: Duration, host: &Host) -> Self {
        if limit.is_zero() {
            return Self::No;
        }
        Self::Until { deadline: host.after(limit) }
    }

    /// Completes when the caller's time is up.
    pub(in crate::lock) async fn end(self, host: &Host) {
        match self {
            Self::No => {}
            Self::Until { deadline } => host.sleep_until(deadline).await,
            Self::Forever => std::future::pending().await,
        }
    }

    pub(in crate::lock) fn is_over(self, host: &Host) -> bool {
        match self {
            Self::No => true,
            Self::Until { deadline } => host.now() >= deadline,
            Self::Forever => false,
        }
    }
}

/// A request. Dropping it undoes it, even if it has just been granted.
pub(super) struct Ticket {
    line: Option<LineRef>,
    number: u64,
    mode: Mode,
    answer: oneshot::Receiver<Result<(Fence, Arc<Lease>)>>,
}

impl Ticket {
    pub(super) fn new(line: LineRef, terms: Arc<Terms>, waits: bool, wait: Wait) -> Self {
        let deadline = match wait {
            Wait::Until { deadline } => Some(deadline.max(line.registry.link.host.after(FIRST_ANSWER))),
            _ => None,
        };
        let ((reply, answer), mode) = (oneshot::channel(), terms.mode);
        let number = line.update(|local| local.enqueue(terms, waits, deadline, reply));
        Self { line: Some(line), number, mode, answer }
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    /// The answer that needed no request. Only for a caller that holds the line's turn.
    pub(super) fn early_error(&mut self) -> Option<Error> {
        self.answer.try_recv().ok()?.err()
    }

    pub(super) async fn granted(mut self) -> Result<Grant> {
        let (fence, lease) = (&mut self.answer).await.unwrap_or_else(|_| Err(stopped()))?;
        let line = self.line.take().ok_or_else(stopped)?;
        Ok(Grant {
            seat: Seated {
                line,
                number: self.number,
                mode: self.mode,
                fence,
                lease,
                commits: Arc::default(),
            },
            used_since: None,
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(line) = &self.line {
            line.update(|local| local.withdraw(self.number));
        }
    }
}

/// Refers to a seat, without owning it.
#[derive(Clone)]
pub(in crate::lock) struct Seated {
    pub(in crate::lock) line: LineRef,
    pub(super) number: u64,
    pub(in crate::lock) mode: Mode,
    pub(in crate::lock) fence: Fence,
    pub(in crate::lock) lease: Arc<Lease>,
    pub(super) commits: Arc<Commits>,
}

/// Counts the commits of a caller's data that may have landed without the caller knowing.
#[derive(Default)]
pub(super) struct Commits(Arc<()>);

impl Commits {
    /// Counts one, until the result is dropped.
    pub(super) fn one_more(&self) -> Arc<()> {
        self.0.clone()
    }
}

/// Owns a seat. Dropping it releases the seat in the background.
pub(in crate::lock) struct Grant {
    pub(in crate::lock) seat: Seated,
    /// Until a caller has had it, there was no hold, and so no minimum hold.
    pub(in crate::lock) used_since: Option<Moment>,
}

impl Grant {
    pub(in crate::lock) async fn acquire(
        line: LineRef,
        terms: Arc<Terms>,
        wait: Wait,
        watcher: Option<&Watcher>,
    ) -> Result<Self> {
        let shared = Arc::clone(&line);
        let host = &shared.registry.link.host;
        let ticket = Ticket::new(line, terms, !matches!(wait, Wait::No), wait);
        let number = ticket.number;
        let time_out = async {
            let Wait::Until { deadline } = wait else { return std::future::pending().await };
            let for_answer = host.after(FIRST_ANSWER);
            host.sleep_until(deadline).await;
            shared.update(|local| local.stop_waiting(number));
            host.sleep_until(for_answer).await;
        };
        let report = async {
            let Some(watcher) = watcher else { return std::future::pending().await };
            loop {
                let seen = shared.seen.notified();
                let status = shared.local.lock().status_for(number);
                status.iter().for_each(|status| watcher(status));
                seen.await;
            }
        };
        let mut granted = std::pin::pin!(ticket.granted());
        tokio::select! {
            biased;
            result = &mut granted => return result,
            () = time_out => {}
            () = report => {}
        }
        futures_util::FutureExt::now_or_never(granted).unwrap_or_else(|| Err(shared.outage()))
    }

    /// Leaves the seat to whoever gets the handle. Returns its entry in the record, and the
    /// record's version if that entry is all there is.
    pub(in crate::lock) async fn detach(grants: &[&Self]) -> Result<Vec<(Holder, Option<u64>)>> {
        let lines: Vec<_> = grants.iter().map(|grant| Arc::clone(&grant.seat.line)).collect();
        let _turns = take_turns(&lines).await;
        let entry = |Self { seat, .. }: &&Self| {
            let mut local = seat.line.local.lock();
            seat.lease.check()?;
            let (stored, state) = (local.seat(seat.number).map(|seat| seat.stored), local.cell.state());
            let holder = stored
                .and_then(|stored| state.holder(local.id, stored))
                .ok_or_else(|| seat.lease.error(LossReason::Revoked))?;
            Ok(local.cell.entry(&Holder { fence: Some(seat.fence.get()), ..holder.clone() }))
        };
        let entries = grants.iter().map(entry).collect::<Result<_>>()?;
        for Self { seat, .. } in grants {
            seat.line.update(|local| local.detach(seat.number));
        }
        Ok(entries)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let Seated { line, number, .. } = &self.seat;
        let Some(since) = self.used_since else { return line.update(|local| local.withdraw(*number)) };
        line.update(|local| local.leave(*number, None));
        telemetry::held(line.registry.link.host.now().saturating_sub(since));
    }
}

impl Seated {
    /// Whether to stop the holder's work now would hide the outcome of a commit.
    pub(in crate::lock) fn has_unreported_commit(&self) -> bool {
        Arc::strong_count(&self.commits.0) > 1
    }

    /// Puts a seat that was renewed while its caller waited for others on the terms asked for.
    pub(in crate::lock) fn restart(&self, terms: &Arc<Terms>) -> impl Future<Output = Result<()>> {
        self.line
            .update(|local| local.seat(self.number).into_iter().for_each(|seat| seat.terms = terms.clone()));
        self.extend(terms.lease)
    }

    /// Asks at once; the future only waits for the answer.
    pub(in crate::lock) fn extend(&self, length: Duration) -> impl Future<Output = Result<()>> {
        let (reply, answer) = oneshot::channel();
        self.line.update(|local| local.extend(self.number, length, reply));
        async { answer.await.unwrap_or_else(|_| self.lease.check().and(Err(stopped()))) }
    }
}
