//! A cache of bytes: its reads, loads and writes on the store and the in-process level. `Cache` adds the types.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{TryFutureExt, join_all, ready};
use futures_util::stream::{FuturesOrdered, StreamExt};
use parking_lot::Mutex;

use super::in_process::{InProcessLevel, RequestStart, ValueAt};
use super::record::{AnyValue, CacheRecord, KIND};
use crate::claim::{ClaimOptions, Claimant, Flight, Flights, Found, HeldClaim, scope_prefix, scoped_key};
use crate::error::runtime_gone;
use crate::limits::check_lease;
use crate::store::{Cell, Link, Reading, Update, View};
use crate::{Client, Error, Key, Result};

/// A batch goes in waves, so that no write spends its timeout queueing behind the others.
const WAVE_KEYS: usize = 500;
const WAVE_BYTES: usize = 2 << 20;
const WAVES_AT_ONCE: usize = 4;

/// What all handles of one client have in common.
#[derive(Default)]
pub(super) struct ClientCaches {
    flights: Flights<CacheRecord>,
    locals: Mutex<BTreeMap<CacheId, Arc<InProcessLevel>>>,
    /// One for each Redis server, so that a handle made for one call knows when that is down.
    #[cfg(feature = "redis")]
    pub(super) links: Mutex<BTreeMap<[u8; 32], Arc<crate::store::Link>>>,
}

/// The store's address, and the cache's name.
type CacheId = (Arc<str>, String);

#[derive(Clone)]
pub(super) struct RawCache {
    pub(super) client: Client,
    pub(super) shared: Arc<ClientCaches>,
    pub(super) link: Arc<Link>,
    /// Of Redis; empty for the client's own store.
    pub(super) address: Arc<str>,
    pub(super) name: String,
    pub(super) lease: Duration,
    /// The in-process level's size and staleness, if this handle reads from it.
    pub(super) in_process: Option<(u64, Duration)>,
    /// Whether a load goes ahead without the store.
    pub(super) fails_open: bool,
}

/// A cached value, or the exclusive right to load it.
pub(super) enum ValueOrClaim {
    Value(Arc<[u8]>),
    Claim(Box<HeldClaim<CacheRecord>>),
}

impl RawCache {
    pub(super) fn key(&self, key: &str) -> Result<Key> {
        scoped_key(KIND, "cache key", &scope_prefix("cache name", &self.name)?, key)
    }

    pub(super) fn keys(&self, keys: &[impl AsRef<str>]) -> Result<Vec<Key>> {
        keys.iter().map(|key| self.key(key.as_ref())).collect()
    }

    pub(super) async fn read(&self, keys: &[Key]) -> Result<Vec<Option<Arc<[u8]>>>> {
        let reader = self.reader();
        let mut values: Vec<_> = keys.iter().map(|key| reader.get(key)).collect();
        let missing: Vec<_> = keys
            .iter()
            .zip(&values)
            .filter(|(_, value)| value.is_none())
            .map(|(key, _)| key.clone())
            .collect();
        if !missing.is_empty() {
            self.link.fail_if_down().await?;
        }
        let readings = self.link.lookup(&missing).await?;
        let gaps = values.iter_mut().filter(|value| value.is_none());
        for ((key, reading), gap) in missing.into_iter().zip(readings).zip(gaps) {
            let cell = Cell::from_reading(key, &reading)?;
            *gap = reader.remember(cell.key(), value_at(&cell)?);
        }
        Ok(values)
    }

    /// Waits for a value, or for the right to load one. `name` is the caller's key.
    pub(super) async fn read_or_claim(&self, name: &str, key: &Key) -> Result<ValueOrClaim> {
        check_lease(self.lease)?;
        let reader = self.reader();
        if let Some(bytes) = reader.get(key) {
            return Ok(ValueOrClaim::Value(bytes));
        }
        let (link, owner) = (self.link.clone(), self.client.owner.clone());
        let options =
            ClaimOptions { link, owner, name: name.to_owned(), lease: self.lease, deadline: Duration::MAX };
        let mut claimant = Claimant::new(self.flight(key), options, AnyValue);
        let mut found = claimant.read_first().await?;
        loop {
            match found {
                Found::Won(mut hold) => {
                    hold.start(None);
                    return Ok(ValueOrClaim::Claim(Box::new(hold)));
                }
                Found::Answer(entry, now) => {
                    let value = entry.value(key, now)?.map(|cached| (cached, now));
                    return Ok(ValueOrClaim::Value(reader.remember(key, value).unwrap_or_default()));
                }
                Found::Busy(..) if self.fails_open => found = claimant.look_again().await?,
                Found::Busy(..) => found = claimant.wait().await?,
            }
        }
    }

    /// Whether a load that has ended should leave its claim to the background, and not wait for the store.
    pub(super) async fn goes_without_store(&self) -> bool {
        self.fails_open && self.link.fail_if_down().await.is_err()
    }

    /// Stores a loaded value, unless its claim has been written over. If it cannot be stored, the
    /// claim is freed for the next caller.
    pub(super) async fn fill(&self, hold: HeldClaim<CacheRecord>, entry: Result<CacheRecord>) {
        let reader = self.reader();
        let stored = match entry {
            Ok(entry) => hold.end_or_undo(entry).await,
            Err(unfit) => {
                // If this fails, the client keeps trying to free the claim in the background.
                let _ = hold.undo().await;
                Err(unfit)
            }
        };
        match stored {
            Ok(cell) => drop(reader.remember(cell.key(), value_at(&cell).ok().flatten())),
            Err(Error::Lost { .. }) => {}
            Err(error) => tracing::warn!(cache = self.name, %error, "a loaded value was not stored"),
        }
    }

    /// Writes each entry over whatever its key holds. Once begun, it does not depend on the caller.
    pub(super) async fn write(&self, changes: BTreeMap<Key, CacheRecord>) -> Result<()> {
        let queue = |(key, entry): (Key, CacheRecord)| {
            let flight = self.flight(&key);
            Overwrite { key, entry, sequence: flight.sequence(), flight }
        };
        let (raw, writes) = (self.clone(), changes.into_iter().map(queue).collect());
        let written = self.link.host.finish(async move { raw.write_waves(writes).await });
        written.await.unwrap_or_else(|| Err(runtime_gone()))
    }

    async fn write_waves(&self, writes: Vec<Overwrite>) -> Result<()> {
        let (total, begun) = (writes.len(), self.link.fail_if_down().await);
        let (mut done, mut worst) = (0, None);
        let (mut waiting, mut under_way) = (waves(writes), FuturesOrdered::new());
        loop {
            while under_way.len() < WAVES_AT_ONCE
                && let Some(wave) = waiting.pop_front()
            {
                under_way.push_back(self.write_wave(wave, begun.clone()));
            }
            let Some(results) = under_way.next().await else { break };
            done += results.iter().filter(|result| result.is_ok()).count();
            for error in results.into_iter().filter_map(Result::err) {
                // A bad record is its own key's problem, but the store's failure would be every wave's.
                if !matches!(error, Error::BadRecord { .. }) {
                    waiting.clear();
                }
                if worst.as_ref().is_none_or(|earlier| severity(&error) > severity(earlier)) {
                    worst = Some(error);
                }
            }
        }
        match worst {
            None => Ok(()),
            Some(Error::Unavailable(cause)) if done > 0 => Err(Error::OutcomeUnknown(
                cause.retold(format!("only {done} of {total} keys were written: {cause}")),
            )),
            Some(error) => Err(error),
        }
    }

    /// Reads the keys, and writes each conditionally. An unconditional write would save the read, but if
    /// it were delayed it could land over a later one.
    async fn write_wave(&self, wave: Vec<Overwrite>, begun: Result<()>) -> Vec<Result<()>> {
        let start = self.local().map(|local| local.start_request(self.link.host.now()));
        let keys: Vec<_> = wave.iter().map(|write| write.key.clone()).collect();
        let cells = match ready(begun).and_then(|()| self.link.lookup(&keys)).await {
            Ok(readings) => {
                let pairs = wave.into_iter().zip(readings);
                join_all(pairs.map(|(write, reading)| write.apply(&self.link, reading))).await
            }
            Err(error) => vec![Err(error); keys.len()],
        };
        // Another handle may have set the level up meanwhile.
        if let Some(local) = self.local() {
            let values = cells.iter().map(|cell| value_at(cell.as_ref().ok()?.as_ref()?).ok().flatten());
            local.wrote(start, &keys.iter().zip(values).collect::<Vec<_>>());
        }
        cells.into_iter().map(|cell| cell.map(drop)).collect()
    }

    fn flight(&self, key: &Key) -> Arc<Flight<CacheRecord>> {
        self.shared.flights.of(self.address.clone(), key.clone())
    }

    /// The client's level for this cache, whichever handle set it up.
    fn local(&self) -> Option<Arc<InProcessLevel>> {
        let address = (self.address.clone(), self.name.clone());
        let mut locals = self.shared.locals.lock();
        match self.in_process {
            Some((max_bytes, _)) => Some(
                locals.entry(address).or_insert_with(|| Arc::new(InProcessLevel::new(max_bytes))).clone(),
            ),
            None => locals.get(&address).cloned(),
        }
    }

    fn reader(&self) -> InProcessReader<'_> {
        let level = self.in_process.and_then(|(_, staleness)| {
            let local = self.local()?;
            Some((local.start_request(self.link.host.now()), local, staleness))
        });
        InProcessReader { link: &self.link, level }
    }
}

/// One key's put or invalidation.
struct Overwrite {
    key: Key,
    entry: CacheRecord,
    flight: Arc<Flight<CacheRecord>>,
    sequence: u64,
}

impl Overwrite {
    /// Returns the new record, or `None` if no write was needed. A write is skipped once a later call of
    /// this client has written the key, so that its writers of one hot key do not each have to win a
    /// race.
    async fn apply(self, link: &Link, reading: Reading) -> Result<Option<Cell<CacheRecord>>> {
        let Self { key, entry, flight, sequence } = self;
        let mut cells = vec![Cell::from_reading(key, &reading)?];
        let first = cells[0].version();
        let decide =
            |view: &View<'_, CacheRecord>| entry.overwrite(view, first, flight.is_overtaken(sequence));
        if link.update(&mut cells, Update::default(), decide).await?.sent.is_none() {
            return Ok(None);
        }
        flight.overwrote(sequence);
        Ok(cells.pop())
    }
}

/// One read's use of the in-process level. It is made before the read's first request.
struct InProcessReader<'a> {
    link: &'a Link,
    level: Option<(RequestStart, Arc<InProcessLevel>, Duration)>,
}

impl InProcessReader<'_> {
    fn get(&self, key: &Key) -> Option<Arc<[u8]>> {
        let (_, local, staleness) = self.level.as_ref()?;
        local.get(key, self.link.host.now(), *staleness)
    }

    fn remember(&self, key: &Key, value: Option<ValueAt<'_>>) -> Option<Arc<[u8]>> {
        if let Some((start, local, _)) = &self.level {
            local.read(*start, key, value);
        }
        value.map(|(cached, _)| cached.bytes.clone())
    }
}

fn value_at(cell: &Cell<CacheRecord>) -> Result<Option<ValueAt<'_>>> {
    let Some((entry, now)) = cell.record().zip(cell.time()) else { return Ok(None) };
    Ok(entry.value(cell.key(), now)?.map(|cached| (cached, now)))
}

/// Ranks errors, as a batch reports only one. That must not hide a write that may still land, or keys
/// that were never tried.
fn severity(error: &Error) -> u8 {
    match error {
        Error::BadRecord { .. } => 0,
        Error::OutcomeUnknown(_) => 2,
        _ => 1,
    }
}

fn waves(writes: Vec<Overwrite>) -> VecDeque<Vec<Overwrite>> {
    let (mut waves, mut bytes) = (VecDeque::<Vec<_>>::new(), 0);
    for write in writes {
        bytes += write.entry.size();
        match waves.back_mut() {
            Some(wave) if wave.len() < WAVE_KEYS && bytes <= WAVE_BYTES => wave.push(write),
            _ => {
                bytes = write.entry.size();
                waves.push_back(vec![write]);
            }
        }
    }
    waves
}
