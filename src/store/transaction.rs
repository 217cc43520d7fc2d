//! Optimistic transactions on a caller's entities. Reads are remembered and writes are buffered; at the
//! end they become one commit, which is conditional on everything that was read.

mod query;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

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
    /// Shared with nested transactions. The caller may have acted on what one of those read, even if it
    /// failed, so the commit checks that too.
    reads: Arc<Mutex<BTreeMap<Key, Option<Stored>>>>,
    /// The transaction that this one has joined.
    outer: Option<Arc<Transaction>>,
    changes: Mutex<Changes>,
}

#[derive(Default)]
struct Changes {
    buffered: BTreeMap<Key, Arc<Buffered>>,
    /// Each key as this transaction last read or wrote it. A write is refused if a nested transaction has
    /// changed the key since, as it would undo that change unseen.
    seen: BTreeMap<Key, Revision>,
    /// Each key as this transaction first found it in the outer one, where it must stay so.
    inherited: BTreeMap<Key, Revision>,
    /// The crate's own records, which land with the caller's.
    records: Vec<Write>,
    /// The first mistake; it fails the commit.
    error: Option<Error>,
    closed: bool,
}

struct Buffered {
    entity: Option<Arc<Entity>>,
    must_be_new: bool,
}

/// One buffered write, or with `None` the entity in the store.
#[derive(Clone)]
struct Revision(Option<Arc<Buffered>>);

impl PartialEq for Revision {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

impl Transaction {
    pub(crate) fn new(link: Arc<Link>) -> Self {
        Self { link, reads: Arc::default(), outer: None, changes: Mutex::default() }
    }

    /// Reads one entity.
    pub async fn get(&self, key: &Key) -> Result<Option<Entity>> {
        Ok(self.get_many(std::slice::from_ref(key)).await?.pop().flatten())
    }

    /// Reads several entities in one request, and returns them in the order of `keys`.
    pub async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Entity>>> {
        let keys = self.load(keys).await?;
        let read = |key| {
            let revision = self.observe(&mut self.changes.lock(), key);
            self.entity(key, &revision).flatten().map(Arc::unwrap_or_clone)
        };
        Ok(keys.iter().map(read).collect())
    }

    /// Reads one entity, and [decodes](Entity::decode) it.
    pub async fn get_as<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        self.get(key).await?.as_ref().map(Entity::decode).transpose()
    }

    /// [Merges](Entity::merge) `value` into the entity at `key`, or creates it. Properties that a `T`
    /// lacks stay as they are. This reads the entity, unless the transaction has done so.
    pub async fn save<T: Serialize + DeserializeOwned>(&self, key: &Key, value: &T) -> Result<()> {
        let key = self.load(std::slice::from_ref(key)).await?.remove(0);
        let revision = {
            let changes = &mut *self.changes.lock();
            // `value` is based on the caller's last read. Reading again would hide a nested transaction's
            // change since then.
            changes.seen.get(&key).cloned().unwrap_or_else(|| self.observe(changes, &key))
        };
        let old = self.entity(&key, &revision).flatten();
        let mut entity = old.map_or_else(|| Entity::new(key), Arc::unwrap_or_clone);
        entity.merge(value)?;
        self.put(entity);
        Ok(())
    }

    /// Looks up those of `keys` that are not known yet. Returns the keys in canonical form.
    async fn load(&self, keys: &[Key]) -> Result<Vec<Key>> {
        keys.iter().try_for_each(Key::check)?;
        let keys: Vec<_> = keys.iter().map(|key| key.seen_from(&self.link.namespace)).collect();
        let unknown: Vec<_> =
            keys.iter().filter(|key| self.entity(key, &self.revision(key)).is_none()).cloned().collect();
        let readings = self.link.lookup(&unknown).await?;
        for (key, reading) in unknown.into_iter().zip(readings) {
            self.reads.lock().entry(key).or_insert(reading.stored);
        }
        Ok(keys)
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
        let changes = &mut *self.changes.lock();
        let current = self.revision_in(changes, &key);
        if changes.seen.get(&key).is_some_and(|seen| *seen != current) {
            return Err(overtaken(&key));
        }
        let known = insert.then(|| self.entity(&key, &self.observe(changes, &key))).flatten();
        if known.as_ref().is_some_and(Option::is_some) {
            return Err(Error::Conflict(key));
        }
        let must_be_new = current.0.map_or(insert && known.is_none(), |earlier| earlier.must_be_new);
        let buffered = Arc::new(Buffered { entity: entity.map(Arc::new), must_be_new });
        changes.seen.insert(key.clone(), Revision(Some(buffered.clone())));
        changes.buffered.insert(key, buffered);
        Ok(())
    }

    fn note(&self, result: Result<()>) {
        if let Err(error) = result {
            self.changes.lock().error.get_or_insert(error);
        }
    }

    fn revision(&self, key: &Key) -> Revision {
        self.revision_in(&self.changes.lock(), key)
    }

    fn revision_in(&self, changes: &Changes, key: &Key) -> Revision {
        let inherited = || self.outer.as_ref()?.revision(key).0;
        Revision(changes.buffered.get(key).cloned().or_else(inherited))
    }

    /// The present revision of `key`, on which the caller may now build.
    fn observe(&self, changes: &mut Changes, key: &Key) -> Revision {
        let revision = self.revision_in(changes, key);
        if self.outer.is_some() && !changes.buffered.contains_key(key) {
            changes.inherited.entry(key.clone()).or_insert_with(|| revision.clone());
        }
        changes.seen.insert(key.clone(), revision.clone());
        revision
    }

    /// What `key` holds at `revision`, unless that takes a request.
    fn entity(&self, key: &Key, revision: &Revision) -> Option<Option<Arc<Entity>>> {
        let read = || Some(self.reads.lock().get(key)?.as_ref().map(|stored| stored.entity.clone()));
        revision.0.as_ref().map(|buffered| buffered.entity.clone()).or_else(read)
    }

    pub(crate) fn belongs_to(&self, link: &Arc<Link>) -> bool {
        Arc::ptr_eq(&self.link, link)
    }

    pub(crate) fn is_open(&self) -> bool {
        !self.changes.lock().closed
    }

    pub(crate) fn close(&self) {
        self.changes.lock().closed = true;
    }

    pub(crate) fn include(&self, record: Write) {
        self.changes.lock().records.push(record);
    }

    /// A transaction that sees what `outer` has written, and whose own writes go there in the end.
    pub(crate) fn nested(outer: &Arc<Self>) -> Self {
        Self { reads: outer.reads.clone(), outer: Some(outer.clone()), ..Self::new(outer.link.clone()) }
    }

    /// Ends the transaction. Returns the writes that apply its changes and check its reads; a nested
    /// one passes them to the outer one instead.
    pub(crate) fn finish(&self) -> Result<Vec<Write>> {
        let ended = Changes { closed: true, ..Changes::default() };
        let changes = std::mem::replace(&mut *self.changes.lock(), ended);
        match (changes.error.clone(), &self.outer) {
            (Some(error), _) => Err(error),
            (None, Some(outer)) => outer.absorb(changes).map(|()| Vec::new()),
            (None, None) => self.writes(changes),
        }
    }

    fn absorb(&self, nested: Changes) -> Result<()> {
        let changes = &mut *self.changes.lock();
        if changes.closed {
            return Err(Error::Invalid("the transaction that this one had joined has ended".to_owned()));
        }
        if let Some((key, _)) =
            nested.inherited.iter().find(|(key, old)| self.revision_in(changes, key) != **old)
        {
            return Err(overtaken(key));
        }
        // What the nested transaction read from further out must now stay unchanged until this one ends.
        let from_further_out = |(key, _): &(Key, Revision)| !changes.buffered.contains_key(key);
        for (key, revision) in nested.inherited.into_iter().filter(from_further_out) {
            changes.inherited.entry(key).or_insert(revision);
        }
        changes.buffered.extend(nested.buffered);
        Ok(())
    }

    fn writes(&self, Changes { buffered, records, .. }: Changes) -> Result<Vec<Write>> {
        let mut writes = BTreeMap::new();
        for (key, stored) in std::mem::take(&mut *self.reads.lock()) {
            let expect = Expect::unchanged(stored.as_ref().map(|stored| stored.version));
            writes.insert(key.clone(), Write { key, expect, entity: stored.map(|stored| stored.entity) });
        }
        for (key, buffered) in buffered {
            let expect = match buffered.must_be_new {
                true => Expect::Absent,
                false => writes.get(&key).map_or(Expect::Any, |read| read.expect),
            };
            writes.insert(key.clone(), Write { key, expect, entity: buffered.entity.clone() });
        }
        writes.extend(records.into_iter().map(|record| (record.key.clone(), record)));
        match writes.values().map(Write::size).sum::<usize>() {
            bytes if bytes > MAX_BYTES => Err(Error::Invalid(format!(
                "the transaction reads and writes {bytes} bytes; the limit is {MAX_BYTES}"
            ))),
            _ => Ok(writes.into_values().collect()),
        }
    }
}

fn overtaken(key: &Key) -> Error {
    Error::Invalid(format!(
        "nothing was written: {key} was changed by a transaction that is nested in this one or runs beside \
         it; await that first, and read the entity after it"
    ))
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
