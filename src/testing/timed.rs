//! A store that takes as long as a production database, where a commit occupies its entities while
//! it replicates.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Mutex as FairMutex, OwnedMutexGuard};
use tokio::time::{Instant, sleep};

use super::answer::answer_of;
use super::timing::draw;
use super::{Committed, Expect, FaultyStore, Page, Range, Reading, Store, Timing, Write};
use crate::Key;
use crate::store::Answer;

/// A store with a production database's [`Timing`], which shows contention that an emulator hides.
///
/// Commits to one entity take turns, in order of arrival, and each shows only when its turn ends.
/// Reads wait for nobody. A commit that was sent lands whether or not its caller still waits.
///
/// Clones are the same database. All its delays follow tokio's paused time.
#[derive(Clone)]
pub struct TimedStore {
    store: Arc<dyn Store>,
    timing: Timing,
    database: Arc<Mutex<Database>>,
}

struct Database {
    random: fastrand::Rng,
    /// Only the entities that a commit occupies or waits for.
    busy: BTreeMap<Key, Arc<FairMutex<()>>>,
    /// Since when, and for how long.
    blocks: Vec<(Key, Instant, Duration)>,
}

impl TimedStore {
    /// Gives `store` this `timing`. With paused time on one thread, the same `seed` gives the same run.
    ///
    /// `store` should answer at once. It also gets a lookup before each conditional commit, which
    /// tells how long that commit is to take.
    pub fn new(store: impl Store, timing: Timing, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        let database = Database { random, busy: BTreeMap::new(), blocks: Vec::new() };
        Self { store: Arc::new(store), timing, database: Arc::new(Mutex::new(database)) }
    }

    /// The same database, for a client with another `timing`.
    #[must_use]
    pub fn with_timing(&self, timing: Timing) -> Self {
        Self { timing, ..self.clone() }
    }

    /// The same database, with requests carried out by `store`, which must have the same entities.
    /// A wrapper of your own then sees one client's commits at the moment they land.
    #[must_use]
    pub fn with_store(&self, store: impl Store) -> Self {
        Self { store: Arc::new(store), ..self.clone() }
    }

    /// A new process that uses this store, with a seed of its own. Its
    /// [`usage`](FaultyStore::usage) is its bill.
    pub fn process(&self) -> FaultyStore {
        let seed = self.database.lock().random.u64(..);
        FaultyStore::with_seed(self.clone(), seed)
    }

    /// Holds up every commit that touches `key` until `span` from now, as another program's open
    /// transaction does. Such a commit occupies nothing meanwhile.
    pub fn block(&self, key: Key, span: Duration) {
        self.database.lock().blocks.push((key, Instant::now(), span));
    }

    async fn spend(&self, figure: Duration) {
        let delay = draw(figure, &mut self.database.lock().random);
        sleep(delay).await;
    }

    /// Carries out `read` half-way through its round trip.
    async fn read<T>(&self, read: impl Future<Output = T>) -> T {
        let half = self.timing.one_way.saturating_add(self.timing.read / 2);
        self.spend(half).await;
        let answer = read.await;
        self.spend(half).await;
        answer
    }

    async fn land(self, writes: Vec<Write>) -> Answer<Committed> {
        self.spend(self.timing.one_way).await;
        let keys = writes.iter().map(|write| write.key.clone()).collect();
        while let Some(left) = self.blocked_for(&keys) {
            sleep(left).await;
        }
        let _turn = Turn::take(&self.database, keys).await;
        let applies = self.would_apply(&writes).await?;
        let is_slow = self.database.lock().random.f64() < self.timing.slow_share;
        let figure = match (applies, is_slow) {
            (false, _) => self.timing.read / 4,
            (true, false) => self.timing.commit,
            (true, true) => self.timing.slow_commit(),
        };
        self.spend(figure).await;
        self.store.commit(writes).await
    }

    fn blocked_for(&self, keys: &BTreeSet<Key>) -> Option<Duration> {
        let (now, blocks) = (Instant::now(), &mut self.database.lock().blocks);
        blocks.retain(|(_, since, span)| now - *since < *span);
        let touched = blocks.iter().filter(|(key, ..)| keys.contains(key));
        touched.map(|(_, since, span)| *span - (now - *since)).max()
    }

    async fn would_apply(&self, writes: &[Write]) -> Answer<bool> {
        let conditional: Vec<_> = writes.iter().filter(|write| write.expect != Expect::Any).collect();
        if conditional.is_empty() {
            return Ok(true);
        }
        let readings = self.store.lookup(conditional.iter().map(|write| write.key.clone()).collect()).await?;
        Ok(conditional.iter().zip(readings).all(|(write, now)| !write.is_stale(&now)))
    }
}

/// One commit's occupation of its entities.
struct Turn<'a> {
    database: &'a Mutex<Database>,
    keys: BTreeSet<Key>,
    held: Vec<OwnedMutexGuard<()>>,
}

impl<'a> Turn<'a> {
    /// Takes the keys in order, so that two commits never wait for each other.
    async fn take(database: &'a Mutex<Database>, keys: BTreeSet<Key>) -> Self {
        let mut turn = Self { database, keys, held: Vec::new() };
        for key in &turn.keys {
            let entity = database.lock().busy.entry(key.clone()).or_default().clone();
            turn.held.push(entity.lock_owned().await);
        }
        turn
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.held.clear();
        let busy = &mut self.database.lock().busy;
        for key in &self.keys {
            if busy.get(key).is_some_and(|entity| Arc::strong_count(entity) == 1) {
                busy.remove(key);
            }
        }
    }
}

impl Store for TimedStore {
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Answer<Vec<Reading>>> {
        Box::pin(self.read(async move { self.store.lookup(keys).await }))
    }

    fn scan(&self, range: Range) -> BoxFuture<'_, Answer<Page>> {
        Box::pin(self.read(async move { self.store.scan(range).await }))
    }

    fn allocate_ids(&self, keys: Vec<Key>) -> BoxFuture<'_, Answer<Vec<Key>>> {
        Box::pin(self.read(async move { self.store.allocate_ids(keys).await }))
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Answer<Committed>> {
        Box::pin(async move {
            let answer = answer_of(tokio::spawn(self.clone().land(writes))).await;
            self.spend(self.timing.one_way).await;
            answer
        })
    }
}

impl fmt::Debug for TimedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TimedStore").field("timing", &self.timing).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
