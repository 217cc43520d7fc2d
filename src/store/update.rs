//! The compare-and-swap loop through which every record changes.
//!
//! 1. Show the records, as last seen, to a pure decision.
//! 2. Commit what it decides, on condition that those records have not changed.
//! 3. If the commit is refused or gets no answer, read the records and start again.
//!
//! A commit without an answer is *pending*: it may have landed, or may still. Each write leaves its id in
//! the record, so the next read can recognise it. Before the loop ends without a pending commit's effect,
//! it writes a *barrier*: the same record again, whose new version makes that commit fail if it arrives
//! late.

mod commit;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::pending::{Base, Fate, PendingCommit, may_have_landed};
use super::receipt::{self, Receipt, ReceiptAt};
use super::retry::{Retry, Urgency};
use super::{
    Cell, Change, Decision, Edit, Expect, Failure, Key, Link, Observer, Reading, Reads, Record, StoreError,
    View, Write,
};
use crate::host::{Moment, Uid};
use crate::{Error, Result};

/// The changes of one commit, by the index of their cells.
type CellChanges<R> = BTreeMap<usize, Change<R>>;

/// The result of an update that succeeded.
pub(crate) struct Updated<T> {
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
    pub(crate) observer: Option<Arc<dyn Observer>>,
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

    /// After any error but [`Error::OutcomeUnknown`], no commit has landed or ever will. There are two
    /// exceptions, and neither concerns callers' data. An unanswered insert can land late, as there is no
    /// record to write a barrier on. And a decision that was shown [`View::untraceable`] must itself
    /// allow for the commit that may have landed.
    ///
    /// Dropping the future abandons a commit under way, so callers run it to its end.
    pub(crate) async fn update<R: Record, T>(
        &self,
        cells: &mut Vec<Cell<R>>,
        how: Update,
        decide: impl FnMut(&View<'_, R>) -> Result<Decision<R, T>>,
    ) -> Result<Updated<T>> {
        let mut update_loop = UpdateLoop {
            link: self,
            cells,
            receipt: (!how.data.is_empty()).then(|| self.receipts.take_any(&self.host)),
            retry: Retry::new(&self.host, self.timeouts.retrying),
            how,
            read_ahead: None,
            started: self.host.now(),
            conflicts: 0,
            stalls: 0,
            pending: Vec::new(),
            decided: false,
        };
        let result = update_loop.until_done(decide).await;
        let unresolved =
            update_loop.pending.iter().any(|commit| commit.value.is_some() && commit.fate != Fate::Missed);
        match result {
            Err(cause) if unresolved && (update_loop.receipt.is_some() || !update_loop.decided) => {
                Err(may_have_landed(&cause))
            }
            result => {
                update_loop.receipt.into_iter().for_each(|receipt| self.receipts.give_back(receipt));
                result
            }
        }
    }
}

/// The state of one call of [`Link::update`].
struct UpdateLoop<'a, R, T> {
    link: &'a Link,
    cells: &'a mut Vec<Cell<R>>,
    how: Update,
    /// Written along with the caller's data, if there is any, as proof that it landed.
    receipt: Option<ReceiptAt>,
    /// The cells, as they were read while a commit was overdue.
    read_ahead: Option<Vec<Reading>>,
    retry: Retry<'a>,
    started: Moment,
    conflicts: u32,
    stalls: u32,
    /// Those without a value are barriers.
    pending: Vec<PendingCommit<Option<T>>>,
    /// Whether the update ended on the decision's own error, and not the store's.
    decided: bool,
}

impl<R: Record, T> UpdateLoop<'_, R, T> {
    async fn until_done(
        &mut self,
        mut decide: impl FnMut(&View<'_, R>) -> Result<Decision<R, T>>,
    ) -> Result<Updated<T>> {
        let mut fresh = false;
        // Set once the caller's data cannot be written. The loop then goes on only to resolve pending
        // commits.
        let mut data_error = None;
        loop {
            let untraceable =
                self.pending.iter().any(|commit| commit.fate == Fate::Untraceable && commit.value.is_some());
            let view = View {
                cells: self.cells,
                fresh,
                conflicts: self.conflicts,
                stalls: self.stalls,
                untraceable,
            };
            let write = match data_error.clone().map_or_else(|| decide(&view), Err) {
                Ok(Decision::Put(record, value)) => Some(([(0, Change::Put(record))].into(), Some(value))),
                Ok(Decision::Edit(edits, value)) => {
                    let changes = self.include(edits);
                    (!self.has_overtaken_pending()).then_some((changes, Some(value)))
                }
                Ok(Decision::Read) => None,
                Ok(Decision::ReadAlso(keys)) => {
                    let known: BTreeSet<_> = self.keys().into_iter().collect();
                    self.cells.extend(keys.into_iter().filter(|key| !known.contains(key)).map(Cell::new));
                    None
                }
                Ok(Decision::Keep(value)) => match self.barrier() {
                    Some(changes) => Some((changes, None)),
                    None => return Ok(self.updated(value, None, false)),
                },
                Err(error) => match self.barrier() {
                    Some(changes) => Some((changes, None)),
                    None => {
                        self.decided = true;
                        return Err(error);
                    }
                },
            };
            if let Some(end) = self.how.observer.as_ref().and_then(|observer| observer.held_up_lease_end()) {
                self.how.urgency = self.how.urgency.ahead_of(end);
            }
            let mut refusal = None;
            if let Some((changes, value)) = write
                && (value.is_none() || !self.needs_store_time(&changes))
            {
                match self.commit(changes, value).await? {
                    CommitResult::Landed(updated) => return Ok(updated),
                    CommitResult::BarrierLanded => continue,
                    CommitResult::Refused(refused) => refusal = Some(refused),
                    CommitResult::Unanswered => self.stalls += 1,
                    CommitResult::NotTaken => {
                        fresh = false;
                        continue;
                    }
                }
            }
            if let Some(updated) = self.read().await? {
                return Ok(updated);
            }
            fresh = true;
            if let Some(refusal) = refusal {
                data_error = self.classify_refusal(refusal).await?.or(data_error);
            }
        }
    }

    fn updated(&self, value: T, sent: Option<Moment>, was_read: bool) -> Updated<T> {
        // An insert that lost to another write can still land, once that other record has been deleted.
        let inserts =
            |commit: &PendingCommit<_>| commit.bases.iter().all(|base| base.expect == Expect::Absent);
        let may_insert_late = self.pending.iter().any(|commit| commit.value.is_some() && inserts(commit));
        Updated { value, sent, was_read, may_insert_late }
    }

    /// Adds the cells of `edits` to the loop's, or replaces those with the same keys.
    fn include(&mut self, edits: Vec<Edit<R>>) -> CellChanges<R> {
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

    /// Whether the cells have moved on from those of a commit that is still open. A decision can bring cells that were
    /// read elsewhere, and that very commit may be what changed them. A write on top of those would repeat or undo it.
    fn has_overtaken_pending(&self) -> bool {
        self.open_bases().any(|base| self.cells[base.cell].expect() != base.expect)
    }

    /// What the commits that can still land, other than barriers, expect to find.
    fn open_bases(&self) -> impl Iterator<Item = &Base> {
        let open = self.pending.iter().filter(|commit| commit.fate == Fate::Open && commit.value.is_some());
        open.flat_map(|commit| &commit.bases)
    }

    /// Whether a read must come first, to learn the store's time. A TTL policy deletes at the time that
    /// it is given, so an expiry must not come from this host's clock.
    fn needs_store_time(&self, changes: &CellChanges<R>) -> bool {
        let expires = |change: &Change<R>| matches!(change, Change::Put(record) if record.discard_at(Timestamp::UNIX_EPOCH).is_some());
        !self.link.knows_store_time() && changes.values().any(expires)
    }

    /// The barrier against a pending commit that can still land, if there is one. Without it, "not
    /// applied" would be a guess.
    fn barrier(&self) -> Option<CellChanges<R>> {
        let ours = |base: &&Base| base.expect != Expect::Absent && !self.cells[base.cell].writes().is_empty();
        let index = self.open_bases().find(ours)?.cell;
        Some([(index, Change::Put(self.cells[index].record()?.clone()))].into())
    }

    fn keys(&self) -> Vec<Key> {
        self.cells.iter().map(|cell| cell.key().clone()).collect()
    }

    /// Reads the cells. Returns the outcome if that shows that an unanswered commit landed.
    async fn read(&mut self) -> Result<Option<Updated<T>>> {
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
        Ok(landed.map(|(value, sent)| self.updated(value, Some(sent), true)))
    }

    /// Resolves the pending commits of data that the records can no longer tell about. The records have
    /// already changed, so those commits cannot land any more, and what the receipt shows is final.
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

    /// Tells a lost race, which it counts, from a refusal that no retry will mend. `Ok(Some(_))` is an
    /// error in the caller's data, to be returned once the pending commits are resolved.
    async fn classify_refusal(
        &mut self,
        Refusal { error, bases, has_data }: Refusal,
    ) -> Result<Option<Error>> {
        if bases.iter().all(|base| self.cells[base.cell].expect() == base.expect) {
            if has_data && let Some(key) = self.stale_data().await? {
                return Ok(Some(Error::Conflict(key)));
            }
            if error.kind == Failure::Refused {
                let invalid = || Error::Invalid(format!("nothing was written: {error}"));
                return if has_data { Ok(Some(invalid())) } else { Err(error.into()) };
            }
            self.stalls += 1;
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

    /// The first of the caller's entities that has changed since the caller read it.
    async fn stale_data(&mut self) -> Result<Option<Key>> {
        let checked: Vec<_> =
            self.how.data.iter().filter(|write| write.expect != Expect::Any).cloned().collect();
        let keys: Vec<_> = checked.iter().map(|write| write.key.clone()).collect();
        let reads = Reads { urgency: self.how.urgency, observer: None };
        let readings = self.link.lookup_with(&keys, &reads).await?;
        let stale = checked.into_iter().zip(readings).find(|(write, now)| write.is_stale(now));
        Ok(stale.map(|(write, _)| write.key))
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
        if let Some(observer) = self.how.observer.as_ref().filter(|_| self.read_ahead.is_none()) {
            observer.troubled(&error.message);
        }
        self.retry.after_with(error, sent, self.how.urgency).await
    }
}

/// What came of sending one commit.
enum CommitResult<T> {
    Landed(Updated<T>),
    BarrierLanded,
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
