//! Works out what became of a commit that got no answer, from a later read of its records. Pure.
//!
//! Each record lists the ids of its latest writes. The commit has landed if its id is there. It has
//! missed if the list reaches back to the write that the commit was based on, and lacks its id.

use super::{Cell, Expect, Record};
use crate::Error;
use crate::host::{Moment, Uid};

/// The error of an operation that `cause` has ended while one of its commits is pending.
pub(super) fn may_have_landed(cause: &Error) -> Error {
    Error::OutcomeUnknown(
        cause.cause().retold(format!("a commit got no answer and may have landed: {cause}")),
    )
}

/// A commit that may have landed, or may still.
pub(super) struct PendingCommit<T> {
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

/// What is known of a pending commit, from the least conclusive to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fate {
    /// Nothing has changed, so it can still land.
    Open,
    /// A record has changed, but its list of writes does not reach back far enough to tell by whom.
    Untraceable,
    /// Another write took its place.
    Missed,
    Landed,
}

impl<T> PendingCommit<T> {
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
        // The commit is atomic, so the most conclusive finding for any one record holds for all.
        self.fate = fates.fold(self.fate, Fate::max);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::fixtures::{at, key};
    use crate::store::{Reading, Receipt, Stored};

    const OURS: u64 = 99;

    /// The record after writes with these ids, each of which is also its version.
    fn after(ids: impl IntoIterator<Item = u64>) -> Cell<Receipt> {
        ids.into_iter().fold(Cell::new(key()), |cell, id| {
            let entity = cell.next_entity(&Receipt, Uid(id), at(0), at(0)).into();
            let stored = Some(Stored { entity, version: id, updated: at(0) });
            Cell::from_reading(key(), &Reading { stored, time: at(0) }).unwrap()
        })
    }

    fn commit(based_on: &[Cell<Receipt>]) -> PendingCommit<()> {
        let bases = based_on.iter().enumerate().map(|(cell, seen)| Base {
            cell,
            expect: seen.expect(),
            last_write: seen.writes().last().copied(),
        });
        let bases = bases.collect();
        PendingCommit {
            id: Uid(OURS),
            sent: Moment::ZERO,
            value: (),
            bases,
            has_data: false,
            fate: Fate::Open,
        }
    }

    fn fate(based_on: &Cell<Receipt>, found: Cell<Receipt>) -> Fate {
        let mut commit = commit(std::slice::from_ref(based_on));
        commit.judge(&[found]);
        commit.fate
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
            let mut commit = commit(&[after([1]), after([1])]);
            commit.judge(&[after([]), second]);
            assert_eq!(commit.fate, expected);
            commit.judge(&[after([]), after([])]);
            assert_eq!(commit.fate, expected);
        }
    }
}
