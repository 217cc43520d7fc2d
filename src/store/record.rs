//! How the crate's own records are stored as entities, and `Cell`, a record as the client last read it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Entity, Expect, Key, Reading, Stored};
use crate::host::Uid;
use crate::{Error, Result};

/// Marks an entity as ours, and gives the version of its format.
pub(crate) const FORMAT_PROPERTY: &str = "dslock_format";
/// The ids of the latest writes, oldest first.
const WRITES: &str = "dslock_writes";
const WRITES_KEPT: usize = 16;
/// The writer's wall clock, for people and for the emulator that sends no times.
pub(crate) const WRITTEN_AT: &str = "written_at";
/// The property for Datastore's TTL policy.
pub(crate) const EXPIRE_AT: &str = "expire_at";
const STATE: &str = "state";

/// Whether a later release wrote `entity`. Such a record is never changed or removed.
pub(crate) fn is_newer_format<R: Record>(entity: &Entity) -> bool {
    matches!(entity.get::<i64>(FORMAT_PROPERTY), Ok(Some(format)) if format > R::NEWEST_FORMAT)
}

/// `span` after `time`, or the end of time.
pub(crate) fn later(time: Timestamp, span: Duration) -> Timestamp {
    time.checked_add(span).unwrap_or(Timestamp::MAX)
}

/// How long after `earlier` it is at `time`; zero if it is not after.
pub(crate) fn since(earlier: Timestamp, time: Timestamp) -> Duration {
    time.duration_since(earlier).try_into().unwrap_or_default()
}

/// Stores a duration as whole milliseconds, rounded up: `#[serde(with = "millis")]`.
pub(crate) mod millis {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    pub(crate) fn serialize<S: Serializer>(span: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u64(span.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        u64::deserialize(from).map(Duration::from_millis)
    }
}

/// A time on the store's clock. A writer cannot know when its commit will land, so it stores
/// [`Stamp::THIS_WRITE`], and whoever reads the record makes that concrete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp(Option<Timestamp>);

impl Stamp {
    pub(crate) const THIS_WRITE: Self = Self(None);

    pub(crate) fn at(time: Timestamp) -> Self {
        Self(Some(time))
    }

    /// The time, taking `now` for a write that is still being decided.
    pub(crate) fn or(self, now: Timestamp) -> Timestamp {
        self.0.unwrap_or(now)
    }

    /// Replaces [`THIS_WRITE`](Self::THIS_WRITE) by the time of the write that stored it.
    pub(crate) fn settle(&mut self, written: Written) {
        self.0.get_or_insert(written.time);
    }
}

/// The write that produced a stored record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Written {
    pub(crate) version: u64,
    pub(crate) time: Timestamp,
}

/// A type that is stored as one entity, all of it unindexed.
pub(crate) trait Record: Clone + Send + Sync + 'static {
    /// This release reads every format up to this one.
    const NEWEST_FORMAT: i64 = 1;

    /// The lowest format that can read this record safely.
    fn format(&self) -> i64 {
        1
    }

    fn encode(&self, entity: &mut Entity);

    /// Must fix the time of every [`Stamp`] from `written`, or it would move with the next write.
    fn decode(entity: &Entity, written: Written) -> Result<Self, String>;

    /// What an entity means that this crate did not write. By default it is an error.
    fn foreign(_entity: &Entity) -> Option<Self> {
        None
    }

    /// From when a TTL policy may delete the record that is about to be written, if ever.
    /// `now` is at or before the write, on the store's clock.
    fn discard_at(&self, _now: Timestamp) -> Option<Timestamp> {
        None
    }
}

/// Stores `state` as JSON, which the Cloud console shows as it is.
pub(crate) fn encode_state(entity: &mut Entity, state: &impl Serialize) {
    let json = serde_json::to_string(state).expect("records have only string keys and plain fields");
    entity.set_unindexed(STATE, json);
}

pub(crate) fn decode_state<T: DeserializeOwned>(entity: &Entity) -> Result<T, String> {
    let json: String = entity.get(STATE).ok().flatten().ok_or("its `state` is missing or not text")?;
    // The parser's message can quote stored text.
    serde_json::from_str(&json)
        .map_err(|error| format!("its `state` is damaged: {}", error.to_string().escape_debug()))
}

/// One record as this client last saw it. A new cell supposes that there is none.
#[derive(Clone)]
pub(crate) struct Cell<R> {
    key: Key,
    found: Option<Arc<Existing<R>>>,
    time: Option<Timestamp>,
}

struct Existing<R> {
    record: R,
    version: u64,
    /// Empty for a foreign record.
    writes: Vec<Uid>,
}

impl<R: Record> Cell<R> {
    pub(crate) fn new(key: Key) -> Self {
        Self { key, found: None, time: None }
    }

    /// A cell that supposes `record` at `version`. A wrong guess costs a refused commit.
    pub(crate) fn supposing(key: Key, record: R, version: u64) -> Self {
        Self { key, found: Some(Arc::new(Existing { record, version, writes: Vec::new() })), time: None }
    }

    pub(crate) fn from_reading(key: Key, reading: &Reading) -> Result<Self> {
        match reading.stored.as_ref().map(Self::open).transpose() {
            Ok(found) => Ok(Self { key, found: found.map(Arc::new), time: Some(reading.time) }),
            Err(problem) => Err(Error::BadRecord { key, problem }),
        }
    }

    fn open(stored: &Stored) -> Result<Existing<R>, String> {
        let Stored { entity, version, updated } = stored;
        if !entity.properties.contains_key(FORMAT_PROPERTY) {
            let record = R::foreign(entity).ok_or("datastore-lock did not write it")?;
            return Ok(Existing { record, version: *version, writes: Vec::new() });
        }
        match entity.get::<i64>(FORMAT_PROPERTY) {
            Ok(Some(format)) if (1..=R::NEWEST_FORMAT).contains(&format) => {}
            Ok(Some(newer)) if is_newer_format::<R>(entity) => {
                return Err(format!(
                    "it has format {newer} and this release knows {}; upgrade datastore-lock",
                    R::NEWEST_FORMAT
                ));
            }
            _ => return Err(format!("its `{FORMAT_PROPERTY}` is not a format version")),
        }
        let ids: String = entity.get(WRITES).ok().flatten().unwrap_or_default();
        Ok(Existing {
            record: R::decode(entity, Written { version: *version, time: *updated })?,
            version: *version,
            writes: ids.split(' ').filter_map(|id| id.parse().ok()).collect(),
        })
    }

    /// The record in `reading`, if it is sound and may be removed. Its `expire_at` alone does not
    /// show that: the record may have been edited.
    pub(crate) fn expired(key: Key, reading: &Reading) -> Option<R> {
        let Stored { entity, updated, .. } = reading.stored.as_ref()?;
        let marked = entity.get::<Timestamp>(EXPIRE_AT).ok()?.filter(|time| *time < reading.time);
        let record =
            marked.and_then(|_| Arc::into_inner(Self::from_reading(key, reading).ok()?.found?))?.record;
        (record.discard_at(*updated)? < reading.time).then_some(record)
    }

    pub(crate) fn key(&self) -> &Key {
        &self.key
    }

    pub(crate) fn record(&self) -> Option<&R> {
        self.found.as_ref().map(|found| &found.record)
    }

    pub(crate) fn version(&self) -> Option<u64> {
        self.found.as_ref().map(|found| found.version)
    }

    /// The store's time when it was last read or written; `None` while it is only supposed.
    pub(crate) fn time(&self) -> Option<Timestamp> {
        self.time
    }

    pub(super) fn expect(&self) -> Expect {
        Expect::unchanged(self.version())
    }

    pub(super) fn writes(&self) -> &[Uid] {
        self.found.as_ref().map_or(&[], |found| &found.writes)
    }

    /// Whether [`writes`](Self::writes) goes back to the record's creation.
    pub(super) fn remembers_every_write(&self) -> bool {
        (1..WRITES_KEPT).contains(&self.writes().len())
    }

    /// The entity that stores `record` as this cell's next write, `id`.
    pub(super) fn next_entity(&self, record: &R, id: Uid, wall: Timestamp, now: Timestamp) -> Entity {
        let earlier = self.writes();
        let kept = &earlier[earlier.len().saturating_sub(WRITES_KEPT - 1)..];
        let ids = fmt::from_fn(|f| kept.iter().try_for_each(|id| write!(f, "{id} ")));
        let mut entity = Entity::new(self.key.clone());
        record.encode(&mut entity);
        entity.set_unindexed(FORMAT_PROPERTY, record.format());
        entity.set_unindexed(WRITES, format!("{ids}{id}"));
        entity.set_unindexed(WRITTEN_AT, whole_micros(wall));
        if let Some(time) = record.discard_at(now) {
            entity.set_unindexed(EXPIRE_AT, whole_micros(time));
        }
        entity
    }
}

/// Rounds up to what Datastore keeps, so that the writer and later readers see the same time.
fn whole_micros(time: Timestamp) -> Timestamp {
    Timestamp::from_microsecond(time.as_microsecond() + i64::from(time.subsec_nanosecond() % 1000 > 0))
        .or_else(|_| Timestamp::from_microsecond(time.as_microsecond()))
        .unwrap_or(time)
}
