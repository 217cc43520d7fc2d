//! One commit of the update loop: building it, sending it, and sorting out what came of it.

use std::time::Duration;

use super::{CellChanges, CommitResult, Refusal, UpdateLoop, Updated};
use crate::Result;
use crate::host::Uid;
use crate::store::batch::Route;
use crate::store::pending::{Base, Fate, PendingCommit};
use crate::store::{
    Cell, Change, Committed, Expect, Failure, Reading, Receipt, Record, StoreError, Stored, Urgency, Write,
};

const MAX_CONFLICT_PAUSE: Duration = Duration::from_secs(1);

impl<R: Record, T> UpdateLoop<'_, R, T> {
    /// Sends one commit. `value` is what the update returns if it lands; a barrier has none.
    pub(super) async fn commit(
        &mut self,
        changes: CellChanges<R>,
        value: Option<T>,
    ) -> Result<CommitResult<T>> {
        let host = &self.link.host;
        let asked = host.now();
        if let Err(error) = self.link.admit_commit(self.how.urgency).await {
            return self.failed(error, asked).await.map(|()| CommitResult::NotTaken);
        }
        let (id, sent) = (host.uid(), host.now());
        let has_data = value.is_some() && !self.how.data.is_empty();
        let (bases, mut writes) = self.record_writes(changes, id);
        let own = writes.clone();
        if let Some((key, version)) = self.receipt.as_mut().filter(|_| has_data) {
            *version = None;
            let entity = Some(self.link.entity(&Cell::new(key.clone()), &Receipt, id));
            writes.push(Write { key: key.clone(), expect: Expect::Any, entity });
            writes.extend(self.how.data.iter().cloned());
        }
        let route = match self.how.urgency {
            _ if has_data => Route::Data,
            Urgency::Renewal(_) => Route::Renewal,
            _ if self.how.contended || self.conflicts > 1 => Route::Alone,
            _ => Route::Shared,
        };
        let error = match self.send(writes, route).await {
            Ok(committed) => {
                if let Some((_, version)) = self.receipt.as_mut().filter(|_| has_data) {
                    *version = Some(committed.results[bases.len()].0);
                }
                for ((base, write), (version, time)) in bases.iter().zip(own).zip(committed.results) {
                    let stored = write.entity.map(|entity| Stored { entity, version, updated: time });
                    self.cells[base.cell] = Cell::from_reading(write.key, &Reading { stored, time })?;
                }
                self.pending
                    .iter_mut()
                    .filter(|commit| commit.fate == Fate::Open)
                    .for_each(|commit| commit.judge(self.cells));
                let landed = |value| CommitResult::Landed(self.updated(value, Some(sent), false));
                return Ok(value.map_or(CommitResult::BarrierLanded, landed));
            }
            Err(error) => error,
        };
        if error.kind.is_refusal() {
            self.back_off().await;
            return Ok(CommitResult::Refused(Refusal { error, bases, has_data }));
        }
        let is_pending = error.kind.is_ambiguous();
        if is_pending {
            // A key that is absent now may have been created and deleted since, so it cannot show what
            // became of the data.
            let bases = bases.into_iter().filter(|base| !has_data || base.expect != Expect::Absent).collect();
            self.pending.push(PendingCommit { id, sent, value, bases, has_data, fate: Fate::Open });
        }
        if is_pending && has_data {
            self.retry.allow(self.link.timeouts.persisting());
        }
        if let Err(cause) = self.failed(error, sent).await {
            return match is_pending {
                true => self.resolve_last_commit(has_data).await?.map(CommitResult::Landed).ok_or(cause),
                false => Err(cause),
            };
        }
        Ok(if is_pending { CommitResult::Unanswered } else { CommitResult::NotTaken })
    }

    /// Sends a commit and waits for its answer. If that is overdue, the cells are read meanwhile, and the
    /// commit counts as unanswered once that read returns. It is not given up sooner, because on a slow
    /// link its own answer is still the quickest way to learn what happened.
    async fn send(&mut self, writes: Vec<Write>, route: Route) -> Result<Committed, StoreError> {
        let (link, urgency, sent) = (self.link, self.how.urgency, self.link.host.now());
        let silence = || {
            let waited = link.host.now().saturating_sub(sent);
            StoreError::new(Failure::Unanswered, format!("the store has not answered for {waited:.1?}"))
        };
        let (keys, observer) = (self.keys(), &self.how.observer);
        let read = async {
            loop {
                link.overdue(urgency).await;
                if urgency.is_renewal() {
                    observer.iter().for_each(|observer| observer.troubled(&silence().message));
                }
                if let Ok(readings) = Box::pin(link.lookup_once(keys.clone(), urgency)).await {
                    return readings;
                }
            }
        };
        let readings = tokio::select! {
            biased;
            answer = link.send_commit(writes, route) => return answer,
            readings = read => readings,
        };
        self.read_ahead = Some(readings);
        Err(silence())
    }

    /// The retries are used up, but the last commit may have landed, so this reads once more. For
    /// callers' data it also tries a barrier, which makes certain that the commit never will.
    async fn resolve_last_commit(&mut self, has_data: bool) -> Result<Option<Updated<T>>> {
        let landed = self.read().await?;
        let Some(barrier) = self.barrier().filter(|_| has_data && landed.is_none()) else {
            return Ok(landed);
        };
        match Box::pin(self.commit(barrier, None)).await? {
            CommitResult::Landed(updated) => Ok(Some(updated)),
            CommitResult::BarrierLanded => Ok(None),
            CommitResult::Refused(_) | CommitResult::Unanswered | CommitResult::NotTaken => self.read().await,
        }
    }

    fn record_writes(&self, changes: CellChanges<R>, id: Uid) -> (Vec<Base>, Vec<Write>) {
        let write = |(index, change): (usize, Change<R>)| {
            let cell = &self.cells[index];
            let entity = match change {
                Change::Put(record) => Some(self.link.entity(cell, &record, id)),
                Change::Delete => None,
            };
            let base = Base { cell: index, expect: cell.expect(), last_write: cell.writes().last().copied() };
            (base, Write { key: cell.key().clone(), expect: cell.expect(), entity })
        };
        changes.into_iter().map(write).unzip()
    }

    /// Randomised exponential backoff after a lost race, in round trips. The first refusal costs no
    /// pause, as it is usually only a wrong guess of the record. The pause comes before the read, so that
    /// the next commit builds on a record that is as recent as possible.
    async fn back_off(&self) {
        let round_trips = match (self.how.skips_backoff, self.conflicts) {
            (_, 0) | (true, 1..=3) => 0,
            (true, _) => 2,
            (false, conflicts) => 1 << conflicts.min(10),
        };
        let host = &self.link.host;
        host.sleep(host.jitter((self.link.round_trip() * round_trips).min(MAX_CONFLICT_PAUSE))).await;
    }
}
