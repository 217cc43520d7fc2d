//! Finding out what became of a commit that got no answer.

use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::{Cell, Entity, Expect, Key, Link, Record, Written, later};
use crate::host::{Moment, Uid};

/// The kind of the entities that prove a commit of callers' data.
pub(crate) const RECEIPT_KIND: &str = "dslock_receipts";
const RECEIPT_LIFE: Duration = Duration::from_secs(24 * 3600);
/// After this long a missing receipt proves nothing, as it may have been cleaned up.
pub(super) const RECEIPT_TRUSTED: Duration = Duration::from_secs(12 * 3600);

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

/// The receipt keys that this client is not using just now. They are written over again and
/// again, so a client stores only as many as it has had commits under way at once.
#[derive(Default)]
pub(super) struct Receipts(Mutex<Vec<Key>>);

impl Link {
    pub(super) fn take_receipt_key(&self) -> Key {
        self.receipts.0.lock().pop().unwrap_or_else(|| Key::new(RECEIPT_KIND, self.host.uid().to_string()))
    }

    /// Only for a key whose commits can no longer land.
    pub(super) fn return_receipt_key(&self, key: Key) {
        self.receipts.0.lock().push(key);
    }

    /// Deletes the receipts that are no longer needed. Any that stay expire.
    pub(crate) async fn discard_receipts(&self) {
        let keys = std::mem::take(&mut *self.receipts.0.lock());
        let deletes = keys.into_iter().map(|key| {
            let write = super::Write { key, expect: Expect::Any, entity: None };
            self.commit_once(vec![write], super::batch::Lane::Shared, self.patience.request)
        });
        futures_util::future::join_all(deletes).await;
    }
}
