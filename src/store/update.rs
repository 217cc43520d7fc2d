//! The one loop through which every record changes:
//! last known record, pure decision, conditional commit; refused or unanswered? read, decide again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::batch::Route;
use super::pending::{Base, Fate, PendingCommit, may_have_landed};
use super::receipt::{self, Receipt, ReceiptAt};
use super::retry::{Retry, Urgency};
use super::{
    Cell, Committed, Expect, Failure, Key, Link, OnTrouble, Reading, Record, StoreError, Stored, Write,
};
use crate::host::{Moment, Uid};
use crate::{Error, Result};

const MAX_CONFLICT_PAUSE: Duration = Duration::from_secs(1);

/// What a decision gets to see.
pub(crate) struct View<'a, R> {
    pub(crate) cells: &'a [Cell<R>],
    /// Whether the cells were just read. If not, they are a guess that only a commit can confirm,
    /// so a verdict that writes nothing needs [`Decision::Read`] first.
    pub(crate) fresh: bool,
    /// How many races this update has lost.
    pub(crate) conflicts: u32,
    /// Whether an unanswered commit of this update may have landed and been written over since.
    /// A decision that must not be applied twice has to stop here. Never set for callers' data.
    pub(crate) untraceable: bool,
}

/// A change to one entity, if that is still as the cell has it.
pub(crate) type Edit<R> = (Cell<R>, Change<R>);

/// What becomes of one cell.
pub(crate) enum Change<R> {
    Put(R),
    Delete,
}

/// The changes of one commit, by the index of their cells.
type Changes<R> = BTreeMap<usize, Change<R>>;

pub(crate) enum Decision<R, T> {
    /// Write nothing, and end with this value.
    Keep(T),
    /// Read the cells, and ask again.
    Read,
    /// As `Read`, with these keys added to the cells.
    ReadAlso(Vec<Key>),
    /// Store this record in the first cell, if that has not changed, and end with this value.
    Put(R, T),
    /// As `Put`, for any changes at once. Their cells replace those of their keys, or are added.
    Edit(Vec<Edit<R>>, T),
}

impl<R, T> Decision<R, T> {
    pub(crate) fn map<U>(self, change: impl FnOnce(T) -> U) -> Decision<R, U> {
        match self {
            Self::Keep(value) => Decision::Keep(change(value)),
            Self::Read => Decision::Read,
            Self::ReadAlso(keys) => Decision::ReadAlso(keys),
            Self::Put(record, value) => Decision::Put(record, change(value)),
            Self::Edit(edits, value) => Decision::Edit(edits, change(value)),
        }
    }
}

pub(crate) struct Outcome<T> {
    pub(crate) value: T,
    /// When the commit that landed was sent; `None` after [`Decision::Keep`].
    pub(crate) sent: Option<Moment>,
    /// Whether a read found that commit, and so brought the other cells up to date too.
    pub(crate) was_read: bool,
    /// Whether an unanswered insert that is no longer wanted can still land.
    pub(crate) may_insert_late: bool,
}

/// How to go about an update.
#[derive(Default)]
pub(crate) struct Update {
    /// The caller's own writes. They land with the decision's commit, once, or not at all.
    /// At least one cell in that commit must exist.
    pub(crate) data: Vec<Write>,
    pub(crate) urgency: Urgency,
    /// After a lost race, try again at once instead of giving way.
    pub(crate) skips_backoff: bool,
    /// A refusal is likely, so do not share a request with others.
    pub(crate) contended: bool,
    pub(crate) on_trouble: Option<OnTrouble>,
}

impl Link {
    /// The write that replaces `cell` by `record`, for a commit of data to [include](super::Transaction::include).
    pub(crate) fn write_over<R: Record>(&self, cell: &Cell<R>, record: &R) -> Write {
        let entity = Some(self.entity(cell, record, self.host.uid()));
        Write { key: cell.key().clone(), expect: cell.expect(), entity }
    }

    fn entity<R: Record>(&self, cell: &Cell<R>, record: &R, id: Uid) -> Arc<super::Entity> {
        let wall = self.host.wall();
        Arc::new(cell.next_entity(record, id, wall, self.store_time().unwrap_or(wall)))
    }

    /// Changes `cells` as `decide` says, and leaves them as they were last seen.
    ///
    /// After any error but [`Error::OutcomeUnknown`], no commit has landed or ever will, with two
    /// exceptions that never concern callers' data: an unanswered insert cannot be shut out, and
    /// a decision that was shown [`View::untraceable`] answers for its own verdict.
    /// Dropping the future abandons a commit under way, so callers run it to its end.
    pub(crate) async fn update<R: Record, T>(
        &self,
        cells: &mut Vec<Cell<R>>,
        how: Update,
        decide: impl FnMut(&View<'_, R>) -> Result<Decision<R, T>>,
    ) -> Result<Outcome<T>> {
        let mut run = Run {
            link: self,
            cells,
            receipt: (!how.data.is_empty()).then(|| self.receipts.take_any(&self.host)),
            retry: Retry::new(&self.host, self.timeouts.retrying, how.urgency),
            how,
            read_ahead: None,
            started: self.host.now(),
            conflicts: 0,
            pending: Vec::new(),
            decided: false,
        };
        let result = run.until_done(decide).await;
        let unresolved =
            run.pending.iter().any(|commit| commit.value.is_some() && commit.fate != Fate::Missed);
        match result {
            Err(cause) if unresolved && (run.receipt.is_some() || !run.decided) => {
                Err(may_have_landed(&cause))
            }
            result => {
                run.receipt.into_iter().for_each(|receipt| self.receipts.give_back(receipt));
                result
            }
        }
    }
}

struct Run<'a, R, T> {
    link: &'a Link,
    cells: &'a mut Vec<Cell<R>>,
    how: Update,
    receipt: Option<ReceiptAt>,
    /// The cells, as they were read while a commit was overdue.
    read_ahead: Option<Vec<Reading>>,
    retry: Retry<'a>,
    started: Moment,
    conflicts: u32,
    pending: Vec<PendingCommit<Option<T>>>,
    /// Whether the update ended on the decision's own error, and not the store's.
    decided: bool,
}

impl<R: Record, T> Run<'_, R, T> {
    async fn until_done(
        &mut self,
        mut decide: impl FnMut(&View<'_, R>) -> Result<Decision<R, T>>,
    ) -> Result<Outcome<T>> {
        let mut fresh = false;
        // Set once the data is known to be unwritable; all that is left is to settle the pending commits.
        let mut doomed = None;
        loop {
            let untraceable =
                self.pending.iter().any(|commit| commit.fate == Fate::Untraceable && commit.value.is_some());
            let view = View { cells: self.cells, fresh, conflicts: self.conflicts, untraceable };
            let write = match doomed.clone().map_or_else(|| decide(&view), Err) {
                Ok(Decision::Put(record, value)) => Some(([(0, Change::Put(record))].into(), Some(value))),
                Ok(Decision::Edit(edits, value)) => Some((self.include(edits), Some(value))),
                Ok(Decision::Read) => None,
                Ok(Decision::ReadAlso(keys)) => {
                    let known: BTreeSet<_> = self.keys().into_iter().collect();
                    self.cells.extend(keys.into_iter().filter(|key| !known.contains(key)).map(Cell::new));
                    None
                }
                Ok(Decision::Keep(value)) => match self.seal() {
                    Some(changes) => Some((changes, None)),
                    None => return Ok(self.outcome(value, None, false)),
                },
                Err(error) => match self.seal() {
                    Some(changes) => Some((changes, None)),
                    None => {
                        self.decided = true;
                        return Err(error);
                    }
                },
            };
            let mut refusal = None;
            if let Some((changes, value)) = write
                && (value.is_none() || !self.needs_store_time(&changes))
            {
                match self.commit(changes, value).await? {
                    Commit::Landed(outcome) => return Ok(outcome),
                    Commit::Sealed => continue,
                    Commit::Refused(refused) => refusal = Some(refused),
                    Commit::Unanswered => {}
                    Commit::NotTaken => {
                        fresh = false;
                        continue;
                    }
                }
            }
            if let Some(outcome) = self.read().await? {
                return Ok(outcome);
            }
            fresh = true;
            if let Some(refusal) = refusal {
                doomed = self.explain(refusal).await?.or(doomed);
            }
        }
    }

    fn outcome(&self, value: T, sent: Option<Moment>, was_read: bool) -> Outcome<T> {
        // An insert that another write has got ahead of can land once that has been deleted.
        let inserts =
            |commit: &PendingCommit<_>| commit.bases.iter().all(|base| base.expect == Expect::Absent);
        let may_insert_late = self.pending.iter().any(|commit| commit.value.is_some() && inserts(commit));
        Outcome { value, sent, was_read, may_insert_late }
    }

    /// Takes the cells of `edits` in among the others.
    fn include(&mut self, edits: Vec<Edit<R>>) -> Changes<R> {
        let indices: BTreeMap<_, _> = self.keys().into_iter().zip(0..).collect();
        let place = |(cell, change): Edit<R>| match indices.get(cell.key()) {
            Some(&index) => {
                self.cells[index] = cell;
                (index, change)
            }
            None => {
                self.cells.push(cell);
                (self.cells.len() - 1, change)
            }
        };
        edits.into_iter().map(place).collect()
    }

    /// A TTL policy believes the time that it is given, so that must be the store's own.
    fn needs_store_time(&self, changes: &Changes<R>) -> bool {
        let expires = |change: &Change<R>| matches!(change, Change::Put(record) if record.discard_at(Timestamp::UNIX_EPOCH).is_some());
        !self.link.knows_store_time() && changes.values().any(expires)
    }

    /// If an unanswered commit can still land, a write that changes nothing but shuts it out.
    /// Without one, "not applied" would be a guess.
    fn seal(&self) -> Option<Changes<R>> {
        let open = self.pending.iter().filter(|commit| commit.fate == Fate::Open && commit.value.is_some());
        let ours = |base: &&Base| base.expect != Expect::Absent && !self.cells[base.cell].writes().is_empty();
        let index = open.flat_map(|commit| &commit.bases).find(ours)?.cell;
        Some([(index, Change::Put(self.cells[index].record()?.clone()))].into())
    }

    /// Sends one commit. Without a `value` it is a seal.
    async fn commit(&mut self, changes: Changes<R>, value: Option<T>) -> Result<Commit<T>> {
        let host = &self.link.host;
        let asked = host.now();
        if let Err(error) = self.link.admit_commit(self.how.urgency).await {
            return self.failed(error, asked).await.map(|()| Commit::NotTaken);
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
                let landed = |value| Commit::Landed(self.outcome(value, Some(sent), false));
                return Ok(value.map_or(Commit::Sealed, landed));
            }
            Err(error) => error,
        };
        if matches!(error.kind, Failure::Conflict | Failure::Refused) {
            self.give_way().await;
            return Ok(Commit::Refused(Refusal { error, bases, has_data }));
        }
        let is_pending = matches!(error.kind, Failure::Unanswered | Failure::Internal);
        if is_pending {
            // An absent key can come and go, so only the others can show what became of data.
            let bases = bases.into_iter().filter(|base| !has_data || base.expect != Expect::Absent).collect();
            self.pending.push(PendingCommit { id, sent, value, bases, has_data, fate: Fate::Open });
        }
        if is_pending && has_data {
            self.retry.allow(self.link.timeouts.persisting());
        }
        if let Err(cause) = self.failed(error, sent).await {
            return match is_pending {
                true => self.last_word(has_data).await?.map(Commit::Landed).ok_or(cause),
                false => Err(cause),
            };
        }
        Ok(if is_pending { Commit::Unanswered } else { Commit::NotTaken })
    }

    /// The answer to a commit. One that is overdue is given up as soon as the store has answered
    /// a later read, and not before: on a slow link, its own answer is the quickest way on.
    async fn send(&mut self, writes: Vec<Write>, route: Route) -> Result<Committed, StoreError> {
        let (link, urgency, sent) = (self.link, self.how.urgency, self.link.host.now());
        let silence = || {
            let waited = link.host.now().saturating_sub(sent);
            StoreError::new(Failure::Unanswered, format!("the store has not answered for {waited:.1?}"))
        };
        let (keys, on_trouble) = (self.keys(), &self.how.on_trouble);
        let read = async {
            loop {
                link.overdue(urgency).await;
                if urgency.lease_end().is_some() {
                    on_trouble.iter().for_each(|tell| tell(&silence().message));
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

    fn keys(&self) -> Vec<Key> {
        self.cells.iter().map(|cell| cell.key().clone()).collect()
    }

    /// Out of tries; but the commit may have landed, and a read could show that. For callers' data,
    /// a seal could show that it never will.
    async fn last_word(&mut self, has_data: bool) -> Result<Option<Outcome<T>>> {
        let landed = self.read().await?;
        let Some(seal) = self.seal().filter(|_| has_data && landed.is_none()) else { return Ok(landed) };
        match Box::pin(self.commit(seal, None)).await? {
            Commit::Landed(outcome) => Ok(Some(outcome)),
            Commit::Sealed => Ok(None),
            Commit::Refused(_) | Commit::Unanswered | Commit::NotTaken => self.read().await,
        }
    }

    fn record_writes(&self, changes: Changes<R>, id: Uid) -> (Vec<Base>, Vec<Write>) {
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

    /// Reads the cells. Returns the outcome if that shows that an unanswered commit landed.
    async fn read(&mut self) -> Result<Option<Outcome<T>>> {
        let keys = self.keys();
        let readings = match self.read_ahead.take() {
            Some(readings) => readings,
            None => self.lookup(&keys).await?,
        };
        for ((cell, key), reading) in self.cells.iter_mut().zip(keys).zip(&readings) {
            *cell = Cell::from_reading(key, reading)?;
        }
        self.pending.iter_mut().for_each(|commit| commit.judge(self.cells));
        self.consult_receipt().await?;
        let landed =
            self.pending.iter_mut().find(|commit| commit.fate == Fate::Landed && commit.value.is_some());
        let landed = landed.and_then(|commit| Some((commit.value.take()?, commit.sent)));
        Ok(landed.map(|(value, sent)| self.outcome(value, Some(sent), true)))
    }

    /// The receipt is read after the records were seen to have moved on, so its word is final.
    async fn consult_receipt(&mut self) -> Result<()> {
        let needs_it = |commit: &PendingCommit<_>| commit.has_data && commit.fate == Fate::Untraceable;
        let Some((key, _)) = self.receipt.clone().filter(|_| self.pending.iter().any(needs_it)) else {
            return Ok(());
        };
        let readings = self.lookup(std::slice::from_ref(&key)).await?;
        let receipt = Cell::<Receipt>::from_reading(key, &readings[0])?;
        for commit in self.pending.iter_mut().filter(|commit| needs_it(commit)) {
            if receipt.writes().contains(&commit.id) {
                commit.fate = Fate::Landed;
            } else {
                receipt::trust_absence(&self.link.host, commit.sent)?;
                commit.fate = Fate::Missed;
            }
        }
        Ok(())
    }

    /// Tells a lost race from a refusal that no retry will mend, and returns the latter.
    async fn explain(&mut self, Refusal { error, bases, has_data }: Refusal) -> Result<Option<Error>> {
        if bases.iter().all(|base| self.cells[base.cell].expect() == base.expect) {
            if has_data && let Some(key) = self.stale_data().await? {
                return Ok(Some(Error::Conflict(key)));
            }
            if error.kind == Failure::Refused {
                let invalid = || Error::Invalid(format!("nothing was written: {error}"));
                return if has_data { Ok(Some(invalid())) } else { Err(error.into()) };
            }
        }
        self.conflicts += 1;
        let elapsed = self.link.host.now().saturating_sub(self.started);
        if self.conflicts > 16 && elapsed > self.link.timeouts.persisting() {
            let (key, tries) = (self.cells[0].key(), self.conflicts);
            return Err(Error::Unavailable(
                format!("{key} is too contended: other writers won {tries} times in {elapsed:.1?} ({error})")
                    .into(),
            ));
        }
        Ok(None)
    }

    async fn stale_data(&mut self) -> Result<Option<Key>> {
        let checked: Vec<_> =
            self.how.data.iter().filter(|write| write.expect != Expect::Any).cloned().collect();
        let keys: Vec<_> = checked.iter().map(|write| write.key.clone()).collect();
        let readings = self.link.lookup(&keys).await?;
        let stale = checked
            .into_iter()
            .zip(readings)
            .find(|(write, now)| !write.expect.is_met_by(now.stored.as_ref()));
        Ok(stale.map(|(write, _)| write.key))
    }

    /// The pause comes before the read, so that the next commit builds on a young record.
    async fn give_way(&self) {
        let round_trips = match (self.how.skips_backoff, self.conflicts) {
            (_, 0) | (true, 1..=3) => 0,
            (true, _) => 2,
            (false, conflicts) => 1 << conflicts.min(10),
        };
        let host = &self.link.host;
        host.sleep(host.jitter((self.link.round_trip() * round_trips).min(MAX_CONFLICT_PAUSE))).await;
    }

    async fn lookup(&mut self, keys: &[Key]) -> Result<Vec<Reading>> {
        loop {
            let sent = self.link.host.now();
            match self.link.lookup_once(keys.to_vec(), self.how.urgency).await {
                Ok(readings) => return Ok(readings),
                Err(error) => self.failed(error, sent).await?,
            }
        }
    }

    async fn failed(&mut self, error: StoreError, sent: Moment) -> Result<()> {
        // A commit that was given up early for a deadline has not shown the store to be failing.
        self.how
            .on_trouble
            .iter()
            .filter(|_| self.read_ahead.is_none())
            .for_each(|tell| tell(&error.message));
        self.retry.after(error, sent).await
    }
}

enum Commit<T> {
    Landed(Outcome<T>),
    Sealed,
    Refused(Refusal),
    Unanswered,
    /// It was not sent, or was shed, so there is nothing new to read.
    NotTaken,
}

struct Refusal {
    error: StoreError,
    bases: Vec<Base>,
    has_data: bool,
}
