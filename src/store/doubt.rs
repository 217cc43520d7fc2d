//! Finding out what became of a commit that got no answer.

use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::{Cell, Entity, Expect, Key, Link, Patience, Record, Written, later};
use crate::host::{Moment, Uid};
use crate::{Error, Result};

/// The kind of the entities that prove a commit of callers' data.
pub(crate) const RECEIPT_KIND: &str = "dslock_receipts";
const RECEIPT_LIFE: Duration = Duration::from_secs(24 * 3600);
/// After this long a missing receipt proves nothing, as it may have been cleaned up.
const RECEIPT_TRUSTED: Duration = Duration::from_secs(12 * 3600);
const PERSISTENCE: u32 = 6;

impl Patience {
    /// The longer budget for losing races, and for learning what became of callers' data.
    pub(super) fn persisting(self) -> Duration {
        self.retrying.saturating_mul(PERSISTENCE)
    }
}

/// The error of an operation that `cause` has ended while one of its commits is in doubt.
pub(super) fn may_have_landed(cause: &Error) -> Error {
    Error::OutcomeUnknown(
        cause.cause().retold(format!("a commit got no answer and may have landed: {cause}")),
    )
}

/// A commit that may have landed, or may still.
pub(super) struct Doubt<T> {
    pub(super) id: Uid,
    pub(super) sent: Moment,
    /// What the decision yields if it did land.
    pub(super) value: T,
    pub(super) bases: Vec<Base>,
    pub(super) has_data: bool,
    pub(super) fate: Fate,
}

/// One record that the commit changes, as the commit expects to find it.
pub(super) struct Base {
    pub(super) cell: usize,
    pub(super) expect: Expect,
    pub(super) last_write: Option<Uid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fate {
    /// Nothing has changed, so it can still land.
    Open,
    /// A record has changed, and no longer tells how.
    Untraceable,
    /// Another write took its place.
    Missed,
    Landed,
}

impl<T> Doubt<T> {
    /// Draws what conclusion freshly read `cells` allow.
    pub(super) fn judge<R: Record>(&mut self, cells: &[Cell<R>]) {
        let fates = self.bases.iter().map(|base| {
            let cell = &cells[base.cell];
            let covers_it = match base.last_write {
                Some(last) => cell.writes().contains(&last),
                None => base.expect == Expect::Absent && cell.remembers_every_write(),
            };
            if cell.writes().contains(&self.id) {
                Fate::Landed
            } else if cell.expect() == base.expect {
                Fate::Open
            } else if covers_it {
                Fate::Missed
            } else {
                Fate::Untraceable
            }
        });
        // The commit is atomic, so the record that knows most speaks for all.
        self.fate = fates.fold(self.fate, Fate::max);
    }
}

/// Written along with callers' data. The commit may delete the lock's record, and so may a
/// force-release or a person in the console; only the receipt tells those apart. What counts is
/// the write id that every record has.
#[derive(Clone)]
pub(crate) struct Receipt;

impl Record for Receipt {
    fn encode(&self, _: &mut Entity) {}

    fn decode(_: &Entity, _: Written) -> Result<Self, String> {
        Ok(Self)
    }

    fn discard_at(&self, now: Timestamp) -> Option<Timestamp> {
        Some(later(now, RECEIPT_LIFE))
    }
}

/// A receipt's key, and its version if this client knows that it exists at one.
pub(super) type ReceiptAt = (Key, Option<u64>);

/// The receipts that this client is not using just now, with those of unknown version in front. They are
/// written over again and again, so a client stores only as many as it has had commits under way at once.
#[derive(Default)]
pub(super) struct Receipts(Mutex<VecDeque<ReceiptAt>>);

impl Link {
    pub(super) fn new_receipt_key(&self) -> Key {
        Key::new(RECEIPT_KIND, self.host.uid().to_string())
    }

    /// A receipt to write over whatever it holds.
    pub(super) fn take_any_receipt(&self) -> ReceiptAt {
        self.receipts.0.lock().pop_front().unwrap_or_else(|| (self.new_receipt_key(), None))
    }

    /// A receipt that a commit can be conditional on: one at a known version, or one that never existed.
    pub(super) fn take_known_receipt(&self) -> Cell<Receipt> {
        match self.receipts.0.lock().pop_back_if(|(_, version)| version.is_some()) {
            Some((key, Some(version))) => Cell::supposing(key, Receipt, version),
            _ => Cell::new(self.new_receipt_key()),
        }
    }

    /// Only for one whose commits can no longer land.
    pub(super) fn return_receipt(&self, receipt: ReceiptAt) {
        let idle = &mut *self.receipts.0.lock();
        if receipt.1.is_some() { idle.push_back(receipt) } else { idle.push_front(receipt) }
    }

    /// Fails if a missing receipt no longer shows that the commit which was `sent` then has missed.
    pub(super) fn trust_receipt(&self, sent: Moment) -> Result<()> {
        match self.host.now().saturating_sub(sent) < RECEIPT_TRUSTED {
            true => Ok(()),
            false => Err(Error::Unavailable("its receipt may have expired".into())),
        }
    }

    /// Deletes the receipts that are no longer needed. Any that stay expire.
    pub(crate) async fn discard_receipts(&self) {
        let idle = std::mem::take(&mut *self.receipts.0.lock());
        let deletes = idle.into_iter().map(|(key, _)| {
            let write = super::Write { key, expect: Expect::Any, entity: None };
            self.commit_once(vec![write], super::batch::Route::Shared)
        });
        futures_util::future::join_all(deletes).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::fixtures::{at, key};
    use crate::store::{Reading, Stored};

    const OURS: u64 = 99;

    /// The record after writes with these ids, each of which is also its version.
    fn after(ids: impl IntoIterator<Item = u64>) -> Cell<Receipt> {
        ids.into_iter().fold(Cell::new(key()), |cell, id| {
            let entity = cell.next_entity(&Receipt, Uid(id), at(0), at(0)).into();
            let stored = Some(Stored { entity, version: id, updated: at(0) });
            Cell::from_reading(key(), &Reading { stored, time: at(0) }).unwrap()
        })
    }

    fn doubt(based_on: &[Cell<Receipt>]) -> Doubt<()> {
        let bases = based_on.iter().enumerate().map(|(cell, seen)| Base {
            cell,
            expect: seen.expect(),
            last_write: seen.writes().last().copied(),
        });
        let bases = bases.collect();
        Doubt { id: Uid(OURS), sent: Moment::ZERO, value: (), bases, has_data: false, fate: Fate::Open }
    }

    fn fate(based_on: &Cell<Receipt>, found: Cell<Receipt>) -> Fate {
        let mut doubt = doubt(std::slice::from_ref(based_on));
        doubt.judge(&[found]);
        doubt.fate
    }

    #[test]
    fn an_update_has_missed_only_if_the_record_still_lists_the_write_before_it() {
        let base = after([1]);
        assert_eq!(fate(&base, after([1])), Fate::Open);
        assert_eq!(fate(&base, after([1, OURS, 100])), Fate::Landed);
        assert_eq!(fate(&base, after(1..=16)), Fate::Missed);
        assert_eq!(fate(&base, after(1..=17)), Fate::Untraceable);
        assert_eq!(fate(&base, after([])), Fate::Untraceable, "deleted");
        assert_eq!(fate(&base, after([2])), Fate::Untraceable, "deleted and made again");
    }

    #[test]
    fn an_insert_has_missed_only_if_the_record_lists_every_write() {
        let base = after([]);
        assert_eq!(fate(&base, after([])), Fate::Open);
        assert_eq!(fate(&base, after([OURS, 100])), Fate::Landed);
        assert_eq!(fate(&base, after(1..=15)), Fate::Missed);
        assert_eq!(fate(&base, after(1..=16)), Fate::Untraceable);
    }

    #[test]
    fn a_commit_on_a_record_that_was_only_supposed_is_never_known_to_have_missed() {
        let base = Cell::supposing(key(), Receipt, 1);
        assert_eq!(fate(&base, after([1])), Fate::Open);
        assert_eq!(fate(&base, after([1, OURS])), Fate::Landed);
        assert_eq!(fate(&base, after([1, 2])), Fate::Untraceable);
    }

    #[test]
    fn the_record_that_knows_most_decides_and_a_later_reading_takes_nothing_back() {
        for (second, expected) in [(after([1, 2]), Fate::Missed), (after([1, OURS]), Fate::Landed)] {
            let mut doubt = doubt(&[after([1]), after([1])]);
            doubt.judge(&[after([]), second]);
            assert_eq!(doubt.fate, expected);
            doubt.judge(&[after([]), after([])]);
            assert_eq!(doubt.fate, expected);
        }
    }

    #[test]
    fn a_receipt_is_trusted_for_hours_and_outlives_that_trust() {
        assert!(RECEIPT_TRUSTED > Duration::from_secs(2 * 3600));
        assert!(Receipt.discard_at(at(5)) > Some(later(at(5), RECEIPT_TRUSTED)));
    }
}
