//! A store that is reached over a bad network, from a process that can stop.

use std::collections::BTreeMap;
use std::fmt;
use std::future::pending;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::answer::answer_of;
use super::process::{Process, ProcessClock, RunState};
use super::{Clock, Committed, Failure, Fault, Page, Range, Reading, Request, Store, StoreError, Write};
use crate::host::TokioClock;
use crate::store::Answer;
use crate::{Client, Key};

type Chooser = Box<dyn FnMut(Request<'_>) -> Option<Fault> + Send>;

/// One process's way to a store, with faults on demand and a count of what it costs.
///
/// Make one for each process of a test, round clones of one [`MemoryStore`](super::MemoryStore).
/// Clones of this are the same process. All its delays follow tokio's paused time.
#[derive(Clone)]
pub struct FaultyStore(Arc<Inner>);

struct Inner {
    store: Box<dyn Store>,
    process: Arc<Process>,
    /// Apart from the rest, so that it can call back into the store.
    chooser: Mutex<Option<Chooser>>,
    network: Mutex<Network>,
}

struct Network {
    random: fastrand::Rng,
    latency: RangeInclusive<Duration>,
    cut: bool,
    /// By the number of requests sent before.
    script: BTreeMap<u64, Fault>,
    usage: Usage,
}

/// What a [`FaultyStore`] has been asked to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Requests made, whatever became of them.
    pub requests: u64,
    /// Keys looked up, found or not, and entities scanned. An empty page counts as one.
    pub reads: u64,
    /// Entities written by commits that landed, also those written back unchanged as a check.
    pub writes: u64,
    /// Keys deleted by commits that landed.
    pub deletes: u64,
}

impl FaultyStore {
    /// A way to `store` with no faults and no latency yet.
    pub fn new(store: impl Store) -> Self {
        Self::with_seed(store, fastrand::u64(..))
    }

    /// As [`new`](Self::new), but with paused time on one thread, the same `seed` gives the same
    /// run. Each process needs a seed of its own.
    pub fn with_seed(store: impl Store, seed: u64) -> Self {
        let network = Network {
            random: fastrand::Rng::with_seed(seed),
            latency: Duration::ZERO..=Duration::ZERO,
            cut: false,
            script: BTreeMap::new(),
            usage: Usage::default(),
        };
        Self(Arc::new(Inner {
            store: Box::new(store),
            process: Arc::default(),
            chooser: Mutex::default(),
            network: Mutex::new(network),
        }))
    }

    /// A new client in this process.
    pub fn client(&self) -> Client {
        let seed = self.0.network.lock().random.u64(..);
        super::client(self.clone(), self.clock(TokioClock::new()), seed)
    }

    /// `clock` as this process sees it, for [`client`](super::client()): it wakes nobody during a
    /// pause or after a crash.
    pub fn clock<C: Clock>(&self, clock: C) -> impl Clock + use<C> {
        ProcessClock { process: self.0.process.clone(), clock }
    }

    /// Runs `work` in this process: it stands still during a pause, and a crash drops it and
    /// gives `None`.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.0.process.run(work).await
    }

    /// The counts so far.
    pub fn usage(&self) -> Usage {
        self.0.network.lock().usage
    }

    /// Makes each request, and each reply, take a random time within `one_way`.
    pub fn set_latency(&self, one_way: RangeInclusive<Duration>) {
        self.0.network.lock().latency = one_way;
    }

    /// Lets `skip` more requests pass, and gives `fault` to the one after them.
    pub fn inject_after(&self, skip: u64, fault: Fault) {
        let mut network = self.0.network.lock();
        let number = network.usage.requests.saturating_add(skip);
        network.script.insert(number, fault);
    }

    /// Gives this `share` of all requests, from 0 to 1, a random fault that is worth a retry.
    /// None is a pause or a crash. It replaces the choice of [`inject_with`](Self::inject_with).
    pub fn inject_randomly(&self, share: f64) {
        let mut random = self.0.network.lock().random.fork();
        self.inject_with(move |_| (random.f64() < share).then(|| Fault::random(&mut random)));
    }

    /// Asks `choose` about each request that [`inject_after`](Self::inject_after) has no fault for.
    /// It replaces any earlier choice, and must not itself set another.
    pub fn inject_with(&self, choose: impl FnMut(Request<'_>) -> Option<Fault> + Send + 'static) {
        *self.0.chooser.lock() = Some(Box::new(choose));
    }

    /// Loses every request and reply until [`heal`](Self::heal).
    pub fn cut(&self) {
        self.0.network.lock().cut = true;
    }

    /// Ends a [`cut`](Self::cut). What was lost stays lost.
    pub fn heal(&self) {
        self.0.network.lock().cut = false;
    }

    /// Freezes the process, as `SIGSTOP` does, until [`resume`](Self::resume). Its clock goes on,
    /// and the requests that it has sent still land.
    pub fn pause(&self) {
        self.0.process.set(RunState::Paused);
    }

    /// Ends a [`pause`](Self::pause).
    pub fn resume(&self) {
        self.0.process.set(RunState::Running);
    }

    /// Kills the process, as `SIGKILL` does. The requests that it has sent still land, and it
    /// sends no more, not even for the guards that are dropped. Calls of its clients never return.
    pub fn crash(&self) {
        self.0.process.set(RunState::Crashed);
    }

    async fn choose(&self, request: Request<'_>) -> Option<Fault> {
        self.0.process.running().await;
        let scripted = {
            let mut network = self.0.network.lock();
            let number = network.usage.requests;
            network.usage.requests += 1;
            network.script.remove(&number)
        };
        scripted.or_else(|| self.0.chooser.lock().as_mut()?(request))
    }

    /// Takes a request to the store, where `serve` carries it out, and the answer back.
    async fn send<T, F>(&self, fault: Option<Fault>, serve: F) -> Answer<T>
    where
        T: Send + 'static,
        F: Future<Output = Answer<T>> + Send + 'static,
    {
        let process = &self.0.process;
        let (mut there, mut back) = (self.latency(), self.latency());
        match fault {
            Some(Fault::PauseBefore(span)) => process.pause_for(span),
            Some(Fault::CrashBefore) => self.crash(),
            Some(Fault::LandLate(delay) | Fault::DelayRequest(delay)) => there = there.saturating_add(delay),
            Some(Fault::DelayReply(delay)) => back = back.saturating_add(delay),
            _ => {}
        }
        process.running().await;
        self.lose_if(fault == Some(Fault::LoseRequest)).await;
        if let Some(Fault::Fail(kind)) = fault {
            return self.reply(there + back, Err(injected(kind))).await;
        }
        // A request that has been sent does not depend on its caller any more.
        let served = tokio::spawn(async move {
            travel(there).await;
            serve.await
        });
        match fault {
            Some(Fault::PauseAfter(span)) => process.pause_for(span),
            Some(Fault::CrashAfter) => self.crash(),
            Some(Fault::LandLate(_)) => return self.reply(back, Err(injected(Failure::Unanswered))).await,
            _ => {}
        }
        let answer = answer_of(served).await;
        self.lose_if(fault == Some(Fault::LoseReply)).await;
        match fault {
            Some(Fault::FailAfterLanding(kind)) => self.reply(back, Err(injected(kind))).await,
            _ => self.reply(back, answer).await,
        }
    }

    async fn reply<T>(&self, latency: Duration, answer: Answer<T>) -> Answer<T> {
        travel(latency).await;
        self.0.process.running().await;
        answer
    }

    async fn lose_if(&self, lost: bool) {
        if lost || self.0.network.lock().cut {
            pending().await
        }
    }

    fn latency(&self) -> Duration {
        let Network { latency, random, .. } = &mut *self.0.network.lock();
        *latency.start() + latency.end().saturating_sub(*latency.start()).mul_f64(random.f64())
    }
}

async fn travel(latency: Duration) {
    if !latency.is_zero() {
        tokio::time::sleep(latency).await;
    }
}

fn injected(kind: Failure) -> StoreError {
    StoreError::new(kind, format!("an injected failure ({kind:?})"))
}

impl Store for FaultyStore {
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Answer<Vec<Reading>>> {
        Box::pin(async move {
            let (fault, inner) = (self.choose(Request::Lookup(&keys)).await, self.0.clone());
            let serve = async move {
                let readings = inner.store.lookup(keys).await?;
                inner.network.lock().usage.reads += readings.len() as u64;
                Ok(readings)
            };
            self.send(fault, serve).await
        })
    }

    fn scan(&self, range: Range) -> BoxFuture<'_, Answer<Page>> {
        Box::pin(async move {
            let (fault, inner) = (self.choose(Request::Scan(&range)).await, self.0.clone());
            let serve = async move {
                let page = inner.store.scan(range).await?;
                inner.network.lock().usage.reads += page.entities.len().max(1) as u64;
                Ok(page)
            };
            self.send(fault, serve).await
        })
    }

    fn allocate_ids(&self, keys: Vec<Key>) -> BoxFuture<'_, Answer<Vec<Key>>> {
        Box::pin(async move {
            let (fault, inner) = (self.choose(Request::Lookup(&keys)).await, self.0.clone());
            self.send(fault, async move { inner.store.allocate_ids(keys).await }).await
        })
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Answer<Committed>> {
        Box::pin(async move {
            let (fault, inner) = (self.choose(Request::Commit(&writes)).await, self.0.clone());
            let deletes = writes.iter().filter(|write| write.entity.is_none()).count() as u64;
            let puts = writes.len() as u64 - deletes;
            let serve = async move {
                let committed = inner.store.commit(writes).await?;
                let usage = &mut inner.network.lock().usage;
                usage.writes += puts;
                usage.deletes += deletes;
                Ok(committed)
            };
            self.send(fault, serve).await
        })
    }
}

impl fmt::Debug for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FaultyStore").field("usage", &self.usage()).finish_non_exhaustive()
    }
}
