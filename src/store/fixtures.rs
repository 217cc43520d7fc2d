//! Times and stored records for the tests of pure decisions. Times are in milliseconds.

use std::time::Duration;

use jiff::Timestamp;

use super::{Cell, Key, Reading, Record, Stamp, Stored, later};
use crate::claim::Claim;
use crate::host::Uid;

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn at(millis: u64) -> Timestamp {
    later(Timestamp::UNIX_EPOCH, ms(millis))
}

pub(crate) fn key() -> Key {
    Key::new("kind", "name")
}

/// A claim that is about to be written, with a lease of one second.
pub(crate) fn claim(id: u64) -> Claim {
    let (since, renewed) = (Stamp::THIS_WRITE, Stamp::THIS_WRITE);
    Claim { id: Uid(id), owner: "owner".into(), lease: ms(1000), since, renewed }
}

/// What a lookup finds at `read`, after `record` was written at `written`, which is also its version.
pub(crate) fn reading<R: Record>(record: &R, written: u64, read: u64) -> Reading {
    let entity = Cell::new(key()).next_entity(record, Uid(written), at(written), at(written)).into();
    Reading { stored: Some(Stored { entity, version: written, updated: at(written) }), time: at(read) }
}

/// `record` as a reader finds it, after it was written at `written`.
pub(crate) fn stored<R: Record>(record: &R, written: u64) -> R {
    Cell::<R>::from_reading(key(), &reading(record, written, written)).unwrap().record().unwrap().clone()
}
