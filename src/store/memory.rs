//! A store in the memory of one process.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Bound;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Committed, Failure, Id, Key, Page, Range, Reading, Scope, Store, StoreError, Stored, Write, later,
};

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
            (Some(cursor), _) => Bound::Excluded(key_at(cursor)),
            (None, Scope::Roots) => Bound::Included(Key::new(kind, &range.prefix)),
            (None, Scope::KeysUnder { parent, from }) => Bound::Included(parent.child(kind, from)),
            (None, Scope::Children) => Bound::Unbounded,
        };
        let is_before_end = |key: &Key| match (&range.scope, &key.path[0]) {
            (Scope::Roots, (root, Id::Name(name))) => root == kind && name.starts_with(&range.prefix),
            (Scope::Roots, _) => false,
            (Scope::KeysUnder { parent, .. }, _) => key.path.starts_with(&parent.path),
            (Scope::Children, _) => true,
        };
        let found: Vec<_> = (contents.entities.range((start, Bound::Unbounded)))
            .take_while(|(key, _)| is_before_end(key))
            .filter(|(key, _)| range.covers(key))
            .take(range.limit)
            .collect();
        let next = found.last().filter(|_| found.len() == range.limit).map(|(key, _)| cursor_at(key));
        let mut page = Page { entities: Vec::new(), keys: Vec::new(), next, time: self.now() };
        match range.scope {
            Scope::KeysUnder { .. } => page.keys.extend(found.into_iter().map(|(key, _)| key.clone())),
            _ => page.entities.extend(found.into_iter().map(|(_, stored)| stored.clone())),
        }
        page
    }

    fn apply(&self, writes: Vec<Write>) -> Result<Committed, StoreError> {
        let Contents { entities, version } = &mut *self.contents.lock();
        if let Some(stale) = writes.iter().find(|write| !write.expect.is_met_by(entities.get(&write.key))) {
            // As on Datastore, only a failed insert says outright that it was a conflict.
            let kind =
                if stale.expect == super::Expect::Absent { Failure::Conflict } else { Failure::Refused };
            return Err(StoreError::new(kind, format!("the precondition on {} failed", stale.key)));
        }
        *version += 1;
        let (version, updated) = (*version, self.now());
        let apply = |Write { key, entity, .. }| match (entity, entities.get(&key)) {
            (Some(entity), Some(old)) if entity == old.entity => (old.version, old.updated),
            (Some(entity), _) => {
                entities.insert(key, Stored { entity, version, updated });
                (version, updated)
            }
            (None, _) => {
                entities.remove(&key);
                (version, updated)
            }
        };
        Ok(Committed { results: writes.into_iter().map(apply).collect() })
    }
}

/// A path's kinds, each with a name or else a number.
type Cursor = Vec<(String, Option<String>, i64)>;

fn cursor_at(key: &Key) -> String {
    let step = |(kind, id): &(String, Id)| match id {
        Id::Name(name) => (kind.clone(), Some(name.clone()), 0),
        Id::Number(number) => (kind.clone(), None, *number),
        Id::Incomplete => (kind.clone(), None, 0),
    };
    serde_json::json!(key.path.iter().map(step).collect::<Cursor>()).to_string()
}

fn key_at(cursor: &str) -> Key {
    let steps = serde_json::from_str::<Cursor>(cursor).unwrap_or_default().into_iter();
    let path = steps.map(|(kind, name, number)| (kind, name.map_or(Id::Number(number), Id::Name))).collect();
    Key { elsewhere: None, namespace: None, path }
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
        Box::pin(async move { Ok(self.page(&range)) })
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Result<Committed, StoreError>> {
        Box::pin(async move { self.apply(writes) })
    }
}
