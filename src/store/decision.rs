//! What the update loop shows to a decision, and what the decision can answer.
//!
//! A decision is a pure function from the records as last seen to the next write. The loop calls it again
//! after each lost race, so it does no I/O and reads no clock.

use super::{Cell, Key};

/// What a decision gets to see.
pub(crate) struct View<'a, R> {
    pub(crate) cells: &'a [Cell<R>],
    /// Whether the cells were just read. If not, they are a guess. A commit checks that guess, but an
    /// answer that writes nothing does not, so it needs [`Decision::Read`] first.
    pub(crate) fresh: bool,
    /// How many races this update has lost.
    pub(crate) conflicts: u32,
    /// How many of its commits got no answer, or were refused although none of the cells had changed.
    pub(crate) stalls: u32,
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

/// What to do next. `R` is the type of the records, and `T` what the update returns.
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
