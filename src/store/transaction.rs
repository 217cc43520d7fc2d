//! The caller's reads and buffered writes, and the preconditions that they add up to.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Entity, Expect, Key, Link, Stored, Write};
use crate::{Error, Result};

/// Datastore takes requests of 10 MiB; the rest is left for base64, the lock's record and the framing.
const MAX_BYTES: usize = 7 << 20;

/// Reads entities and buffers changes, which land together in one commit or not at all.
///
/// Reads see the transaction's own writes, and repeat their first answer. The commit fails with
/// [`Error::Conflict`] if any entity that was read has changed since. An entity that is put or
/// deleted without having been read is overwritten, whatever it holds.
pub struct Transaction {
    link: Arc<Link>,
    /// Shared with nested transactions: whatever became of those, the caller saw these.
    reads: Arc<Mutex<BTreeMap<Key, Option<Stored>>>>,
    /// What the enclosing transactions had buffered when this one began.
    inherited: BTreeMap<Key, Buffered>,
    changes: Arc<Mutex<Changes>>,
}

#[derive(Default)]
struct Changes {
    buffered: BTreeMap<Key, Buffered>,
    /// The first mistake; it fails the commit.
    error: Option<Error>,
}

#[derive(Clone)]
struct Buffered {
    entity: Option<Arc<Entity>>,
    must_be_new: bool,
}

impl Transaction {
    pub(crate) fn new(link: Arc<Link>) -> Self {
        Self { link, reads: Arc::default(), inherited: BTreeMap::new(), changes: Arc::default() }
    }

    /// Reads one entity.
    pub async fn get(&self, key: &Key) -> Result<Option<Entity>> {
        Ok(self.get_many(std::slice::from_ref(key)).await?.pop().flatten())
    }

    /// Reads several entities in one request, and returns them in the order of `keys`.
    pub async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Entity>>> {
        keys.iter().try_for_each(Key::check)?;
        let keys: Vec<_> = keys.iter().map(|key| key.seen_from(&self.link.namespace)).collect();
        let unknown: Vec<_> = keys.iter().filter(|key| self.known(key).is_none()).cloned().collect();
        let readings = self.link.lookup(&unknown).await?;
        for (key, reading) in unknown.into_iter().zip(readings) {
            self.reads.lock().entry(key).or_insert(reading.stored);
        }
        Ok(keys.iter().map(|key| self.known(key).flatten().map(Arc::unwrap_or_clone)).collect())
    }

    /// Creates or replaces an entity. One that breaks Datastore's limits fails the commit.
    pub fn put(&self, entity: Entity) {
        self.store(entity, false);
    }

    /// Creates an entity. If it exists, the commit fails with [`Error::Conflict`].
    pub fn insert(&self, entity: Entity) {
        self.store(entity, true);
    }

    /// Deletes an entity, if it exists.
    pub fn delete(&self, key: &Key) {
        self.note(key.check().and_then(|()| self.buffer(key.seen_from(&self.link.namespace), None, false)));
    }

    fn store(&self, mut entity: Entity, insert: bool) {
        let Some(key) = entity.key().map(|key| key.seen_from(&self.link.namespace)) else {
            return self
                .note(Err(Error::Invalid("an entity without a key can only be embedded in another".into())));
        };
        entity.key = Some(key.clone());
        self.note(
            key.check().and_then(|()| entity.check()).and_then(|()| self.buffer(key, Some(entity), insert)),
        );
    }

    fn buffer(&self, key: Key, entity: Option<Entity>, insert: bool) -> Result<()> {
        let known = self.known(&key);
        if insert && known.as_ref().is_some_and(Option::is_some) {
            return Err(Error::Conflict(key));
        }
        let must_be_new =
            self.buffered(&key).map_or(insert && known.is_none(), |earlier| earlier.must_be_new);
        self.changes.lock().buffered.insert(key, Buffered { entity: entity.map(Arc::new), must_be_new });
        Ok(())
    }

    fn note(&self, result: Result<()>) {
        if let Err(error) = result {
            self.changes.lock().error.get_or_insert(error);
        }
    }

    fn buffered(&self, key: &Key) -> Option<Buffered> {
        self.changes.lock().buffered.get(key).or_else(|| self.inherited.get(key)).cloned()
    }

    /// What this transaction takes `key` to hold, if it has read or written it.
    fn known(&self, key: &Key) -> Option<Option<Arc<Entity>>> {
        let read =
            || self.reads.lock().get(key).map(|stored| stored.as_ref().map(|stored| stored.entity.clone()));
        self.buffered(key).map(|buffered| buffered.entity).or_else(read)
    }

    /// Another handle on this same transaction.
    pub(crate) fn share(&self) -> Self {
        Self {
            link: self.link.clone(),
            reads: self.reads.clone(),
            inherited: self.inherited.clone(),
            changes: self.changes.clone(),
        }
    }

    /// A transaction whose writes count only once this one has [absorbed](Self::absorb) it.
    pub(crate) fn nested(&self) -> Self {
        let mut inherited = self.inherited.clone();
        inherited.extend(self.changes.lock().buffered.clone());
        Self { link: self.link.clone(), reads: self.reads.clone(), inherited, changes: Arc::default() }
    }

    pub(crate) fn absorb(&self, nested: &Self) -> Result<()> {
        let Changes { buffered, error } = std::mem::take(&mut *nested.changes.lock());
        error.map_or(Ok(()), Err)?;
        self.changes.lock().buffered.extend(buffered);
        Ok(())
    }

    /// The writes that apply the changes and check the reads.
    pub(crate) fn take_writes(&self) -> Result<Vec<Write>> {
        let Changes { buffered, error } = std::mem::take(&mut *self.changes.lock());
        error.map_or(Ok(()), Err)?;
        let mut writes = BTreeMap::new();
        for (key, stored) in std::mem::take(&mut *self.reads.lock()) {
            let expect = Expect::unchanged(stored.as_ref().map(|stored| stored.version));
            writes.insert(key.clone(), Write { key, expect, entity: stored.map(|stored| stored.entity) });
        }
        for (key, Buffered { entity, must_be_new }) in buffered {
            let expect = if must_be_new {
                Expect::Absent
            } else {
                writes.get(&key).map_or(Expect::Any, |read| read.expect)
            };
            writes.insert(key.clone(), Write { key, expect, entity });
        }
        match writes.values().map(Write::size).sum::<usize>() {
            bytes if bytes > MAX_BYTES => Err(Error::Invalid(format!(
                "the transaction reads and writes {bytes} bytes; the limit is {MAX_BYTES}"
            ))),
            _ => Ok(writes.into_values().collect()),
        }
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
