//! A store in the memory of one process.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::ops::Bound;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Committed, Failure, Id, Key, Page, Query, Range, Reading, Scope, Store, StoreError, Stored, Write, later,
};
use crate::entity::Position;

/// Allocated ids start here, far above those that people choose, as Datastore's do.
const FIRST_ID: i64 = 1 << 52;

/// A store for tests and simulations. Its clock is tokio's, so it follows paused time.
/// Clones share their entities.
#[derive(Clone)]
pub struct MemoryStore {
    started: (Instant, Timestamp),
    contents: Arc<Mutex<Contents>>,
}

#[derive(Default)]
struct Contents {
    entities: BTreeMap<Key, Stored>,
    version: u64,
    allocated: i64,
}

impl MemoryStore {
    /// An empty store whose clock starts at the present.
    pub fn new() -> Self {
        Self::starting_at(Timestamp::now())
    }

    /// An empty store whose clock starts at `time`.
    pub fn starting_at(time: Timestamp) -> Self {
        Self { started: (Instant::now(), time), contents: Arc::default() }
    }

    /// The time on the store's clock.
    pub fn now(&self) -> Timestamp {
        later(self.started.1, self.started.0.elapsed())
    }

    fn read(&self, keys: &[Key]) -> Vec<Reading> {
        let contents = self.contents.lock();
        let time = self.now();
        keys.iter().map(|key| Reading { stored: contents.entities.get(key).cloned(), time }).collect()
    }

    fn page(&self, range: &Range) -> Page {
        let (kind, contents) = (&range.kind, self.contents.lock());
        let start = match (&range.cursor, &range.scope) {
            (Some(cursor), _) => Key::from_text(cursor).map_or(Bound::Unbounded, Bound::Excluded),
            (None, Scope::Roots) => Bound::Included(Key::new(kind, &range.prefix)),
            (None, Scope::KeysUnder { parent, from }) => Bound::Included(parent.child(kind, from)),
            (None, Scope::Children | Scope::Query { .. }) => Bound::Unbounded,
        };
        let is_before_end = |key: &Key| match (&range.scope, &key.path[0]) {
            (Scope::Roots, (root, Id::Name(name))) => root == kind && name.starts_with(&range.prefix),
            (Scope::Roots, _) => false,
            (Scope::KeysUnder { parent, .. }, _) => key.path.starts_with(&parent.path),
            (Scope::Children | Scope::Query { .. }, _) => true,
        };
        let found: Vec<_> = (contents.entities.range((start, Bound::Unbounded)))
            .take_while(|(key, _)| is_before_end(key))
            .filter(|(key, _)| range.covers(key))
            .take(range.limit)
            .collect();
        let next = found.last().filter(|_| found.len() == range.limit).map(|(key, _)| key.to_text());
        self.page_of(range, found, Vec::new(), next)
    }

    /// There are no indexes: each page looks at every entity.
    fn query(&self, range: &Range, query: &Query) -> Result<Page, StoreError> {
        let identity = format!("{:?}", (&query.kind, query.columns()));
        let position_at = |cursor: &String| {
            let json = URL_SAFE_NO_PAD.decode(cursor).unwrap_or_default();
            match serde_json::from_slice::<(String, Position)>(&json) {
                Ok((made_for, position)) if made_for == identity => Ok(position),
                _ => Err(StoreError::new(Failure::Refused, "the cursor is not one of this query")),
            }
        };
        let start = range.cursor.as_ref().map(position_at).transpose()?;
        let contents = self.contents.lock();
        let mut found: Vec<_> = (contents.entities.iter())
            .filter_map(|entry| Some((query.position(&entry.1.entity, "")?, entry)))
            .filter(|(position, _)| Some(position) > start.as_ref())
            .collect();
        found.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        let has_more = found.len() > range.limit;
        let cursor = |position| URL_SAFE_NO_PAD.encode(serde_json::json!((&identity, position)).to_string());
        let (cursors, found): (Vec<_>, _) =
            found.into_iter().take(range.limit).map(|(position, entry)| (cursor(position), entry)).unzip();
        let next = cursors.last().filter(|_| has_more).cloned();
        Ok(self.page_of(range, found, cursors, next))
    }

    fn page_of(
        &self,
        range: &Range,
        found: Vec<(&Key, &Stored)>,
        cursors: Vec<String>,
        next: Option<String>,
    ) -> Page {
        let mut page = Page { entities: Vec::new(), keys: Vec::new(), cursors, next, time: self.now() };
        match range.is_keys_only() {
            true => page.keys.extend(found.into_iter().map(|(key, _)| key.clone())),
            false => page.entities.extend(found.into_iter().map(|(_, stored)| stored.clone())),
        }
        page
    }

    fn allocate(&self, keys: &[Key]) -> Vec<Key> {
        let allocated = &mut self.contents.lock().allocated;
        let first = FIRST_ID + *allocated;
        *allocated += keys.len() as i64;
        keys.iter().zip(first..).map(|(key, id)| key.with_id(id)).collect()
    }

    fn apply(&self, writes: Vec<Write>) -> Result<Committed, StoreError> {
        let Contents { entities, version, .. } = &mut *self.contents.lock();
        if let Some(stale) = writes.iter().find(|write| !write.expect.is_met_by(entities.get(&write.key))) {
            return Err(stale.precondition_error());
        }
        *version += 1;
        let (version, updated) = (*version, self.now());
        let apply = |Write { key, entity, .. }| {
            match (entity, entities.entry(key)) {
                (Some(entity), Entry::Occupied(old)) if entity == old.get().entity => {
                    return (old.get().version, old.get().updated);
                }
                (Some(entity), entry) => drop(entry.insert_entry(Stored { entity, version, updated })),
                (None, Entry::Occupied(old)) => drop(old.remove()),
                (None, Entry::Vacant(_)) => {}
            }
            (version, updated)
        };
        Ok(Committed { results: writes.into_iter().map(apply).collect() })
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("entities", &self.contents.lock().entities.len()).finish()
    }
}

impl Store for MemoryStore {
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Reading>, StoreError>> {
        Box::pin(async move { Ok(self.read(&keys)) })
    }

    fn scan(&self, range: Range) -> BoxFuture<'_, Result<Page, StoreError>> {
        Box::pin(async move {
            match &range.scope {
                Scope::Query { query, .. } => self.query(&range, query),
                _ => Ok(self.page(&range)),
            }
        })
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Result<Committed, StoreError>> {
        Box::pin(async move { self.apply(writes) })
    }

    fn allocate_ids(&self, keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Key>, StoreError>> {
        Box::pin(async move { Ok(self.allocate(&keys)) })
    }
}
