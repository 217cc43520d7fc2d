//! The database of a run. It shows every commit that lands to the checks, as the ground truth.

use std::sync::Arc;

use datastore_lock::Key;
use datastore_lock::testing::{
    Committed, Expect, Failure, MemoryStore, Page, Range, Reading, Store, StoreError, Write,
};
use futures_util::future::BoxFuture;

use crate::plan::Sabotage;
use crate::world::{World, note};
use crate::{data, locks};

pub const RECEIPTS: &str = "dslock_receipts";
const ENTITY_GROUPS: usize = 25;

/// The database, as one client's requests reach it.
#[derive(Clone)]
pub struct Ledger {
    pub world: Arc<World>,
    pub memory: MemoryStore,
    pub client: usize,
}

impl Ledger {
    async fn apply(&self, mut writes: Vec<Write>) -> Result<Committed, StoreError> {
        let Self { world, memory, client } = self;
        if world.plan.entity_groups && writes.len() > ENTITY_GROUPS {
            world.saw("path: commit over 25 keys refused");
            return Err(StoreError::new(Failure::TooManyKeys, "too many entity groups"));
        }
        match world.plan.sabotage {
            Some(Sabotage::IgnorePreconditions) => {
                writes.iter_mut().for_each(|write| write.expect = Expect::Any)
            }
            Some(Sabotage::ReverseQueue) => writes.iter_mut().for_each(reverse_queue),
            _ => {}
        }
        let shared = writes.iter().filter(|write| locks::is_in_burst(&write.key)).count() > 1;
        let committed = memory.commit(writes.clone()).await.inspect_err(|error| {
            note!(world, *client, "  refused: {error}");
            world.saw_if(shared, "path: shared commit refused");
        })?;
        world.saw("commits");
        world.saw_if(shared, "path: shared commit");
        let landed = || writes.iter().zip(committed.results.iter().map(|(version, _)| *version));
        // Data is judged by the lock records as they were before its commit.
        data::landed(world, *client, landed().filter(|(write, _)| write.key.kind() == data::KIND));
        let taken = writes
            .iter()
            .filter(|write| write.entity.is_none() && matches!(write.expect, Expect::Version(_)));
        let notes_taken: Vec<_> = taken.filter_map(|write| note_line(&write.key)).collect();
        for (write, version) in landed() {
            match write.key.kind() {
                locks::KIND => locks::landed(world, *client, write, version, &notes_taken),
                RECEIPTS if write.key.name().is_some_and(|name| name.starts_with("door-")) => {
                    note!(world, *client, "  v{version} {}", Written(write));
                    let is_note = note_line(&write.key).is_some();
                    world.saw_if(write.entity.is_some() && !is_note, "path: starved writer knocks");
                }
                data::KIND | RECEIPTS => {}
                _ => {
                    note!(world, *client, "  v{version} {}", Written(write));
                    world.health.written(world.now());
                }
            }
        }
        Ok(committed)
    }
}

/// The line whose request to be enrolled has this key.
fn note_line(key: &Key) -> Option<u64> {
    let (_, line) = key.name()?.strip_prefix("door-")?.split_once('-')?;
    u64::from_str_radix(line, 16).ok()
}

fn reverse_queue(write: &mut Write) {
    let Some(entity) = write.entity.as_mut().filter(|_| write.key.kind() == locks::KIND) else { return };
    let mut state: serde_json::Value = entity.get::<String>("state").unwrap().unwrap().parse().unwrap();
    state["waiters"].as_array_mut().unwrap().reverse();
    Arc::make_mut(entity).set_unindexed("state", state.to_string());
}

struct Written<'a>(&'a Write);

impl std::fmt::Display for Written<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Write { key, entity, .. } = self.0;
        match entity {
            Some(entity) => write!(f, "{key} {}", entity.get::<String>("state").unwrap().unwrap_or_default()),
            None => write!(f, "{key} deleted"),
        }
    }
}

impl Store for Ledger {
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Reading>, StoreError>> {
        note!(self.world, self.client, "  read {} of {} keys", keys[0], keys.len());
        self.memory.lookup(keys)
    }

    fn scan(&self, range: Range) -> BoxFuture<'_, Result<Page, StoreError>> {
        self.memory.scan(range)
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Result<Committed, StoreError>> {
        Box::pin(self.apply(writes))
    }
}
