//! Lets concurrent lookups and commits share requests, and bounds the requests in flight.

use std::collections::{BTreeSet, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::{BoxFuture, join};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use super::{Committed, Failure, Key, Page, Range, Reading, Store, StoreError, Write};
use crate::host::Host;
use crate::telemetry;

pub(super) const MAX_LOOKUP_KEYS: usize = 1000;
const MAX_COMMIT_KEYS: usize = 500;
const ENTITY_GROUP_KEYS: usize = 25;
const MAX_SHARED_BYTES: usize = 2 << 20;
/// For each of: lookups, scans, shared commits, commits sent alone, and commits of callers' data.
/// They are counted apart, so that slow data cannot hold up a renewal.
const MAX_IN_FLIGHT: usize = 32;
/// With more requests than this under way, the next one waits a moment for company.
const QUIET: usize = 2;
const GATHER: Duration = Duration::from_millis(1);
/// A timer that is this late was held up by a pause, and its request gets a little longer.
const OVERSLEPT: Duration = Duration::from_millis(250);
const CATCH_UP: Duration = Duration::from_secs(1);

/// How a commit travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    /// With whatever else is waiting.
    Shared,
    /// By itself, because it is likely to be refused.
    Alone,
    /// By itself, because it carries the caller's entities.
    Data,
}

type Answer<T> = Result<T, StoreError>;

struct Job<I, T> {
    items: Vec<I>,
    reply: oneshot::Sender<Answer<Vec<T>>>,
}

type LookupJob = Job<Key, Reading>;
type CommitJob = Job<Write, (u64, jiff::Timestamp)>;

struct Queue<J> {
    /// `None` while no task is sending.
    waiting: Mutex<Option<VecDeque<J>>>,
    slots: Arc<Semaphore>,
}

impl<J> Default for Queue<J> {
    fn default() -> Self {
        Self { waiting: Mutex::new(None), slots: Arc::new(Semaphore::new(MAX_IN_FLIGHT)) }
    }
}

/// What lookups and commits do differently.
trait Batch: Sized + Send + 'static {
    fn queue(batcher: &Batcher) -> &Queue<Self>;

    /// Takes the jobs for the next request off the front of `waiting`.
    fn take(batcher: &Batcher, waiting: &mut VecDeque<Self>) -> Vec<Self>;

    fn send(batcher: &Batcher, jobs: Vec<Self>) -> BoxFuture<'_, ()>;
}

pub(super) struct Batcher {
    store: Arc<dyn Store>,
    host: Arc<Host>,
    timeout: Duration,
    lookups: Queue<LookupJob>,
    commits: Queue<CommitJob>,
    alone: Semaphore,
    data: Semaphore,
    scans: Semaphore,
    /// Drops to 25 for good when the database turns out to be in entity-group mode.
    commit_keys: AtomicUsize,
}

/// The answer to `request`, if it comes within `timeout`.
pub(super) async fn within<T>(
    host: &Host,
    timeout: Duration,
    request: impl Future<Output = Answer<T>>,
) -> Answer<T> {
    let (mut request, deadline) = (pin!(request), host.after(timeout));
    let mut answer = host.before(deadline, &mut request).await;
    // The process stood still, so the silence says nothing of the store: the reply may be waiting.
    if answer.is_none() && host.now() > deadline.saturating_add(OVERSLEPT) {
        answer = host.before(host.after(timeout.min(CATCH_UP)), request).await;
    }
    answer.unwrap_or_else(|| {
        let message =
            format!("the store did not answer within {timeout:.1?}; check the network and the endpoint");
        Err(StoreError::new(Failure::Unanswered, message))
    })
}

impl Batcher {
    pub(super) fn new(store: Arc<dyn Store>, host: Arc<Host>, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            store,
            host,
            timeout,
            lookups: Queue::default(),
            commits: Queue::default(),
            alone: Semaphore::new(MAX_IN_FLIGHT),
            data: Semaphore::new(MAX_IN_FLIGHT),
            scans: Semaphore::new(MAX_IN_FLIGHT),
            commit_keys: AtomicUsize::new(MAX_COMMIT_KEYS),
        })
    }

    pub(super) async fn lookup(self: &Arc<Self>, keys: Vec<Key>) -> Answer<Vec<Reading>> {
        self.submit(keys).await
    }

    pub(super) async fn scan(&self, range: Range) -> Answer<Page> {
        let _slot = self.scans.acquire().await;
        self.request("scan", self.store.scan(range)).await
    }

    pub(super) async fn commit(self: &Arc<Self>, writes: Vec<Write>, lane: Lane) -> Answer<Committed> {
        let _slot = match lane {
            Lane::Shared => return Ok(Committed { results: self.submit(writes).await? }),
            Lane::Alone => self.alone.acquire().await,
            Lane::Data => self.data.acquire().await,
        };
        self.request("commit", self.store.commit(writes)).await
    }

    async fn request<T>(&self, method: &'static str, request: BoxFuture<'_, Answer<T>>) -> Answer<T> {
        let answer = within(&self.host, self.timeout, request).await;
        telemetry::request(method, answer.is_ok());
        answer
    }

    async fn submit<I, T>(self: &Arc<Self>, items: Vec<I>) -> Answer<Vec<T>>
    where
        Job<I, T>: Batch,
    {
        let (reply, answer) = oneshot::channel();
        let idle = {
            let mut waiting = Job::queue(self).waiting.lock();
            let idle = waiting.is_none();
            waiting.get_or_insert_default().push_back(Job { items, reply });
            idle
        };
        if idle {
            tokio::spawn(
                Sender::<Job<I, T>> { batcher: self.clone(), done: false, jobs: std::marker::PhantomData }
                    .run(),
            );
        }
        let stopped = || StoreError::new(Failure::Unanswered, "the runtime that sent the request shut down");
        answer.await.unwrap_or_else(|_| Err(stopped()))
    }

    /// A shared request failed for a reason that only some of its jobs can be guilty of.
    async fn send_halves<J: Batch>(&self, mut jobs: Vec<J>) {
        let second = jobs.split_off(jobs.len() / 2);
        join(J::send(self, jobs), J::send(self, second)).await;
    }

    /// Fails the jobs whose precondition no longer holds, and sends the others again.
    async fn sift(&self, jobs: Vec<CommitJob>) {
        let keys = jobs.iter().flat_map(|job| &job.items).map(|write| write.key.clone()).collect();
        let mut readings = match self.request("lookup", self.store.lookup(keys)).await {
            Ok(readings) => readings.into_iter(),
            Err(error) => return fail(jobs, &StoreError::new(Failure::Transient, error.message)),
        };
        let (stale, current): (Vec<_>, Vec<_>) = jobs.into_iter().partition(|job| {
            let pairs = job.items.iter().zip(readings.by_ref());
            pairs.filter(|(write, reading)| !write.expect.is_met_by(reading.stored.as_ref())).count() > 0
        });
        if stale.is_empty() {
            return self.send_halves(current).await;
        }
        fail(stale, &StoreError::new(Failure::Conflict, "the record has changed"));
        if !current.is_empty() {
            CommitJob::send(self, current).await;
        }
    }
}

fn fail<I, T>(jobs: Vec<Job<I, T>>, error: &StoreError) {
    for job in jobs {
        let _ = job.reply.send(Err(error.clone()));
    }
}

/// The task that empties one queue.
struct Sender<J: Batch> {
    batcher: Arc<Batcher>,
    done: bool,
    jobs: std::marker::PhantomData<fn(J)>,
}

impl<J: Batch> Sender<J> {
    async fn run(mut self) {
        let queue = J::queue(&self.batcher);
        // Tasks that are ready to run get to add their jobs; a lone caller loses no time.
        tokio::task::yield_now().await;
        while !self.done {
            if MAX_IN_FLIGHT - queue.slots.available_permits() >= QUIET {
                self.batcher.host.sleep(GATHER).await;
            }
            let slot = queue.slots.clone().acquire_owned().await;
            let jobs = {
                let mut waiting = queue.waiting.lock();
                let jobs = J::take(&self.batcher, waiting.get_or_insert_default());
                self.done = waiting.take_if(|rest| rest.is_empty()).is_some();
                jobs
            };
            if !jobs.is_empty() {
                let batcher = self.batcher.clone();
                tokio::spawn(async move {
                    J::send(&batcher, jobs).await;
                    drop(slot);
                });
            }
        }
    }
}

impl<J: Batch> Drop for Sender<J> {
    /// A client can outlive a runtime. The next caller must then start a new sender.
    fn drop(&mut self) {
        if !self.done {
            J::queue(&self.batcher).waiting.lock().take();
        }
    }
}

impl Batch for LookupJob {
    fn queue(batcher: &Batcher) -> &Queue<Self> {
        &batcher.lookups
    }

    fn take(_: &Batcher, waiting: &mut VecDeque<Self>) -> Vec<Self> {
        let (mut jobs, mut keys) = (Vec::new(), 0);
        while let Some(job) =
            waiting.pop_front_if(|job| keys == 0 || keys + job.items.len() <= MAX_LOOKUP_KEYS)
        {
            if !job.reply.is_closed() {
                keys += job.items.len();
                jobs.push(job);
            }
        }
        jobs
    }

    fn send(batcher: &Batcher, jobs: Vec<Self>) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let keys: BTreeSet<&Key> = jobs.iter().flat_map(|job| &job.items).collect();
            let keys: Vec<Key> = keys.into_iter().cloned().collect();
            match batcher.request("lookup", batcher.store.lookup(keys.clone())).await {
                Ok(readings) => {
                    for job in jobs {
                        let reading = |key| readings[keys.partition_point(|other| other < key)].clone();
                        let _ = job.reply.send(Ok(job.items.iter().map(reading).collect()));
                    }
                }
                Err(error) if error.kind == Failure::Refused && jobs.len() > 1 => {
                    batcher.send_halves(jobs).await
                }
                Err(error) => fail(jobs, &error),
            }
        })
    }
}

impl Batch for CommitJob {
    fn queue(batcher: &Batcher) -> &Queue<Self> {
        &batcher.commits
    }

    fn take(batcher: &Batcher, waiting: &mut VecDeque<Self>) -> Vec<Self> {
        let most = batcher.commit_keys.load(Ordering::Relaxed);
        let (mut jobs, mut keys, mut bytes) = (Vec::<Self>::new(), BTreeSet::new(), 0);
        while let Some(job) = waiting.pop_front() {
            if job.reply.is_closed() {
                continue;
            }
            bytes += job.items.iter().map(Write::size).sum::<usize>();
            let fits = keys.len() + job.items.len() <= most
                && bytes <= MAX_SHARED_BYTES
                && !job.items.iter().any(|write| keys.contains(&write.key));
            if !fits && !jobs.is_empty() {
                waiting.push_front(job);
                break;
            }
            keys.extend(job.items.iter().map(|write| write.key.clone()));
            jobs.push(job);
        }
        jobs
    }

    fn send(batcher: &Batcher, mut jobs: Vec<Self>) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            jobs.retain(|job| !job.reply.is_closed());
            let writes: Vec<_> = jobs.iter().flat_map(|job| job.items.iter().cloned()).collect();
            let too_many = writes.len() > batcher.commit_keys.load(Ordering::Relaxed);
            if jobs.is_empty() {
                return;
            } else if too_many && jobs.len() > 1 {
                return batcher.send_halves(jobs).await;
            }
            match batcher.request("commit", batcher.store.commit(writes)).await {
                Ok(committed) => {
                    let mut results = committed.results.into_iter();
                    for job in jobs {
                        let _ = job.reply.send(Ok(results.by_ref().take(job.items.len()).collect()));
                    }
                }
                Err(error) if jobs.len() == 1 => fail(jobs, &error),
                Err(error) => match error.kind {
                    Failure::TooManyKeys => {
                        batcher.commit_keys.store(ENTITY_GROUP_KEYS, Ordering::Relaxed);
                        batcher.send_halves(jobs).await;
                    }
                    Failure::Conflict | Failure::Refused => batcher.sift(jobs).await,
                    _ => fail(jobs, &error),
                },
            }
        })
    }
}
