//! The database of a run. It shows every commit that lands to the checks, as the ground truth.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use datastore_lock::Key;
use datastore_lock::testing::{
    Committed, Expect, Failure, FaultyStore, MemoryStore, Page, Range, Reading, Store, StoreError,
    TimedStore, Write,
};
use futures_util::future::BoxFuture;

use crate::plan::{Plan, Sabotage};
use crate::world::{EPOCH, World, trace};
use crate::{data, locks};

pub const RECEIPTS: &str = "dslock_receipts";
const ENTITY_GROUPS: usize = 25;

pub struct Database {
    pub memory: MemoryStore,
    timed: Option<TimedStore>,
}

impl Database {
    pub fn new(plan: &Plan) -> Self {
        let memory = MemoryStore::starting_at(EPOCH);
        let timed =
            plan.timing_of(0).map(|timing| TimedStore::new(memory.clone(), timing, plan.seed.reverse_bits()));
        Self { memory, timed }
    }

    /// One process's way here. Every delay lies outside the ledger, which so sees a commit as it lands.
    pub fn connect(&self, world: &Arc<World>, client: usize) -> FaultyStore {
        let ledger = Ledger { world: world.clone(), memory: self.memory.clone(), client };
        let seed = world.dice.seed();
        if let Some((timed, timing)) = self.timed.as_ref().zip(world.plan.timing_of(client)) {
            return FaultyStore::with_seed(timed.with_store(ledger).with_timing(timing), seed);
        }
        let store = FaultyStore::with_seed(ledger, seed);
        store.set_latency(world.plan.latency / 4..=world.plan.latency);
        store
    }
}

/// The database, as one client's requests reach it.
struct Ledger {
    world: Arc<World>,
    memory: MemoryStore,
    client: usize,
}

impl Ledger {
    async fn apply(&self, mut writes: Vec<Write>) -> Result<Committed, StoreError> {
        let Self { world, memory, client } = self;
        let groups: BTreeSet<_> =
            writes.iter().map(|write| write.key.parent().unwrap_or(write.key.clone())).collect();
        if world.plan.entity_groups && groups.len() > ENTITY_GROUPS {
            world.saw("path: commit over 25 keys refused");
            return Err(StoreError::new(Failure::TooManyKeys, "too many entity groups"));
        }
        if world.plan.sabotage == Some(Sabotage::IgnorePreconditions) {
            writes.iter_mut().for_each(|write| write.expect = Expect::Any);
        }
        let shared = writes.iter().filter(|write| locks::is_in_burst(&write.key)).count() > 1;
        let committed = memory.commit(writes.clone()).await.inspect_err(|error| {
            trace!(world, *client, "  refused: {error}");
            world.saw_if(shared, "path: shared commit refused");
        })?;
        world.saw("commits");
        world.saw_if(shared, "path: shared commit");
        let landed = || writes.iter().zip(committed.results.iter().map(|(version, _)| *version));
        // Data is judged by the lock records as they were before its commit.
        data::landed(world, *client, landed().filter(|(write, _)| write.key.kind() == data::KIND));
        let mut of_locks = BTreeMap::<_, Vec<_>>::new();
        for (write, version) in landed() {
            match locks::name_of(&write.key) {
                Some(name) => of_locks.entry(name).or_default().push((write, version)),
                None if [data::KIND, RECEIPTS].contains(&write.key.kind()) => {}
                None => {
                    trace!(world, *client, "  v{version} {}", Written(write));
                    world.health.written(world.now());
                }
            }
        }
        of_locks.into_iter().for_each(|(name, writes)| locks::landed(world, *client, name, &writes));
        Ok(committed)
    }

    async fn list(&self, range: Range) -> Result<Page, StoreError> {
        let mut page = self.memory.scan(range).await?;
        trace!(self.world, self.client, "  lists {} keys", page.keys.len());
        if self.world.plan.sabotage == Some(Sabotage::HideFirstTicket) && !page.keys.is_empty() {
            page.keys.remove(0);
        }
        Ok(page)
    }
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
        // With timings, a commit also shows here as it starts to occupy its entities.
        trace!(self.world, self.client, "  read {} of {} keys", keys[0], keys.len());
        self.memory.lookup(keys)
    }

    fn scan(&self, range: Range) -> BoxFuture<'_, Result<Page, StoreError>> {
        Box::pin(self.list(range))
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Result<Committed, StoreError>> {
        Box::pin(self.apply(writes))
    }
}
