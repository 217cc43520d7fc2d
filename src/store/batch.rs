//! Sends a client's requests from its background, and lets concurrent ones share a request.

use std::collections::{BTreeSet, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::{BoxFuture, join};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::health::Health;
use super::lanes::{Lane, Pool, Silences, Stream};
use super::throttle::Throttle;
use super::{Committed, Failure, Key, Page, Range, Reading, Store, StoreError, Write};
use crate::host::Host;
use crate::telemetry;

pub(super) const MAX_LOOKUP_KEYS: usize = 1000;
/// The most keys in a shared commit, by how often in a row they have had no answer. One stalled
/// key stalls its whole commit, and this parts the others from it in two steps.
const MAX_COMMIT_KEYS: [usize; 3] = [500, 20, 1];
const ENTITY_GROUP_KEYS: usize = 25;
const MAX_SHARED_BYTES: usize = 2 << 20;
/// With this many requests under way, the next one waits a moment for company.
const BUSY: usize = 2;
const GATHER: Duration = Duration::from_millis(1);
/// A timer that is this late was held up by a pause, and its request gets a little longer.
const OVERSLEPT: Duration = Duration::from_millis(250);
const CATCH_UP: Duration = Duration::from_secs(1);

/// How a request travels. Lookups tell only renewals from the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// With other renewals, in room that is kept for them.
    Renewal,
    /// With whatever else is waiting.
    Shared,
    /// By itself, because it is likely to be refused.
    Alone,
    /// By itself, because it carries the caller's entities.
    Data,
}

type Answer<T> = Result<T, StoreError>;

pub(super) struct Batcher {
    store: Arc<dyn Store>,
    host: Arc<Host>,
    timeout: Duration,
    renewals: Sharing,
    shared: Sharing,
    alone: Arc<Queue<CommitJob>>,
    data: Arc<Queue<CommitJob>>,
    scans: Arc<Queue<ScanJob>>,
    allocations: Arc<Queue<AllocateJob>>,
    /// Drops to 25 for good when the database turns out to be in entity-group mode.
    commit_keys: AtomicUsize,
    silences: Mutex<Silences>,
    /// Apart, as Datastore has a quota for each.
    pub(super) reads: Throttle,
    pub(super) writes: Throttle,
    pub(super) health: Health,
}

/// The queues of requests that share.
struct Sharing {
    lookups: Arc<Queue<LookupJob>>,
    /// In the order of [`MAX_COMMIT_KEYS`].
    commits: [Arc<Queue<CommitJob>>; 3],
}

impl Sharing {
    fn new(pool: &Pool) -> Self {
        let suspects = pool.lane();
        let mut lanes = [pool.lane()].into_iter();
        Self {
            lookups: Queue::new(pool.lane(), MAX_LOOKUP_KEYS),
            commits: MAX_COMMIT_KEYS.map(|most| Queue::new(lanes.next().unwrap_or(suspects.clone()), most)),
        }
    }
}

struct Queue<J> {
    /// `None` while no task is sending.
    waiting: Mutex<Option<VecDeque<J>>>,
    lane: Lane,
    /// The keys in a request. A job that has more travels by itself.
    most: usize,
}

impl<J> Queue<J> {
    fn new(lane: Lane, most: usize) -> Arc<Self> {
        Arc::new(Self { waiting: Mutex::new(None), lane, most })
    }
}

struct Job<I, T> {
    input: I,
    reply: oneshot::Sender<Answer<T>>,
    /// Set by the first of two: the task that sends it, and the caller that stops waiting.
    taken: Arc<AtomicBool>,
}

impl<I, T> Job<I, T> {
    /// Whether it is still wanted. If so, it counts as sent from now on.
    fn take(&self) -> bool {
        !self.reply.is_closed() && !self.taken.swap(true, Ordering::Relaxed)
    }
}

type LookupJob = Job<Vec<Key>, Vec<Reading>>;
type CommitJob = Job<Vec<Write>, Vec<(u64, Timestamp)>>;
type ScanJob = Job<Range, Page>;
type AllocateJob = Job<Vec<Key>, Vec<Key>>;

/// What the sorts of request do differently.
trait Batch: Sized + Send + 'static {
    /// Takes the jobs for the next request, of up to `most` keys, off the front of `waiting`.
    fn gather(batcher: &Batcher, waiting: &mut VecDeque<Self>, most: usize) -> Vec<Self>;

    fn send<'a>(batcher: &'a Batcher, lane: &'a Lane, stream: Stream, jobs: Vec<Self>) -> BoxFuture<'a, ()>;
}

impl Batcher {
    pub(super) fn new(store: Arc<dyn Store>, host: Arc<Host>, timeout: Duration) -> Arc<Self> {
        let ordinary = Pool::ordinary();
        Arc::new(Self {
            store,
            host,
            timeout,
            renewals: Sharing::new(&Pool::for_renewals()),
            shared: Sharing::new(&ordinary),
            alone: Queue::new(ordinary.lane(), 1),
            data: Queue::new(ordinary.lane(), 1),
            scans: Queue::new(ordinary.lane(), 1),
            allocations: Queue::new(ordinary.lane(), 1),
            commit_keys: AtomicUsize::new(usize::MAX),
            silences: Mutex::default(),
            reads: Throttle::default(),
            writes: Throttle::default(),
            health: Health::new(timeout),
        })
    }

    pub(super) async fn lookup(self: &Arc<Self>, keys: Vec<Key>, route: Route) -> Answer<Vec<Reading>> {
        self.submit(&self.sharing(route).lookups, keys).await
    }

    pub(super) async fn scan(self: &Arc<Self>, range: Range) -> Answer<Page> {
        self.submit(&self.scans, range).await
    }

    pub(super) async fn allocate_ids(self: &Arc<Self>, keys: Vec<Key>) -> Answer<Vec<Key>> {
        self.submit(&self.allocations, keys).await
    }

    pub(super) async fn commit(self: &Arc<Self>, writes: Vec<Write>, route: Route) -> Answer<Committed> {
        let queue = match route {
            Route::Alone => &self.alone,
            Route::Data => &self.data,
            Route::Renewal | Route::Shared => {
                let silences = self.silences.lock();
                let most = writes.iter().map(|write| silences.of(&write.key)).max().unwrap_or(0);
                &self.sharing(route).commits[most.min(MAX_COMMIT_KEYS.len() - 1)]
            }
        };
        Ok(Committed { results: self.submit(queue, writes).await? })
    }

    fn sharing(&self, route: Route) -> &Sharing {
        if route == Route::Renewal { &self.renewals } else { &self.shared }
    }

    /// Queues a job, and waits for its answer until the timeout.
    async fn submit<I, T>(self: &Arc<Self>, queue: &Arc<Queue<Job<I, T>>>, input: I) -> Answer<T>
    where
        Job<I, T>: Batch,
    {
        let (host, timeout, asked) = (&self.host, self.timeout, self.host.now());
        let ((reply, answer), taken) = (oneshot::channel(), Arc::<AtomicBool>::default());
        let idle = {
            let mut waiting = queue.waiting.lock();
            let idle = waiting.is_none();
            waiting.get_or_insert_default().push_back(Job { input, reply, taken: taken.clone() });
            idle
        };
        if idle {
            host.spawn(Sender { batcher: self.clone(), queue: queue.clone(), done: false }.run());
        }

        let (mut answer, deadline) = (pin!(answer), host.after(timeout));
        let mut answered = host.before(deadline, &mut answer).await;
        // The process stood still, so the silence says nothing of the store: the reply may be waiting.
        if answered.is_none() && host.now() > deadline.saturating_add(OVERSLEPT) {
            answered = host.before(host.after(timeout.min(CATCH_UP)), answer).await;
        }
        let message = match answered {
            Some(Ok(answer)) => {
                self.health.note(asked, host.now(), answer.as_ref().err());
                return answer;
            }
            Some(Err(_)) => "the runtime that sent the request shut down".to_owned(),
            None => {
                format!("the store did not answer within {timeout:.1?}; check the network and the endpoint")
            }
        };
        let sent = taken.swap(true, Ordering::Relaxed);
        let error = StoreError::new(if sent { Failure::Unanswered } else { Failure::Unsent }, message);
        self.health.note(asked, host.now(), Some(&error));
        Err(error)
    }

    /// The answer to the request for `jobs`. It is abandoned once none of their callers waits.
    async fn request<I, T, A>(
        &self,
        method: &'static str,
        _stream: Stream,
        jobs: &mut [Job<I, T>],
        request: BoxFuture<'_, Answer<A>>,
    ) -> Answer<A> {
        let abandoned = async {
            for job in jobs {
                job.reply.closed().await;
            }
        };
        let answer = tokio::select! {
            biased;
            answer = request => answer,
            () = abandoned => Err(StoreError::new(Failure::Unanswered, "nobody waits for the answer")),
        };
        let throttle = if method == "commit" { &self.writes } else { &self.reads };
        throttle.note(&self.host, answer.as_ref().err());
        telemetry::request(method, answer.is_ok());
        answer
    }

    /// A shared request failed for a reason that only some of its jobs can be guilty of.
    async fn send_halves<J: Batch>(&self, lane: &Lane, mut jobs: Vec<J>) {
        let second = jobs.split_off(jobs.len() / 2);
        let send = |half| async { J::send(self, lane, lane.stream().await, half).await };
        join(send(jobs), send(second)).await;
    }

    /// Fails the jobs whose precondition no longer holds, and sends the others again.
    async fn sift(&self, lane: &Lane, mut jobs: Vec<CommitJob>) {
        let keys = jobs.iter().flat_map(|job| &job.input).map(|write| write.key.clone()).collect();
        let stream = lane.stream().await;
        let mut readings = match self.request("lookup", stream, &mut jobs, self.store.lookup(keys)).await {
            Ok(readings) => readings.into_iter(),
            Err(error) => return fail(jobs, &StoreError::new(Failure::Unsent, error.message)),
        };
        let (stale, current): (Vec<_>, Vec<_>) = jobs.into_iter().partition(|job| {
            let pairs = job.input.iter().zip(readings.by_ref());
            pairs.filter(|(write, reading)| !write.expect.is_met_by(reading.stored.as_ref())).count() > 0
        });
        if stale.is_empty() {
            return self.send_halves(lane, current).await;
        }
        fail(stale, &StoreError::new(Failure::Conflict, "the record has changed"));
        if !current.is_empty() {
            CommitJob::send(self, lane, lane.stream().await, current).await;
        }
    }

    /// Commits the writes of `jobs`, and keeps count of the keys that get no answer.
    async fn commit_together(&self, stream: Stream, jobs: &mut [CommitJob]) -> Answer<Committed> {
        let writes: Vec<_> = jobs.iter().flat_map(|job| job.input.iter().cloned()).collect();
        let sent = self.host.now();
        writes.iter().for_each(|write| self.silences.lock().sent(&write.key, sent));
        let answer = self.request("commit", stream, jobs, self.store.commit(writes)).await;
        let mut silences = self.silences.lock();
        if answer.as_ref().is_err_and(|error| error.kind == Failure::Unanswered) {
            silences.forget_old(sent);
        } else {
            jobs.iter().flat_map(|job| &job.input).for_each(|write| silences.answered(&write.key));
        }
        answer
    }
}

fn fail<I, T>(jobs: Vec<Job<I, T>>, error: &StoreError) {
    for job in jobs {
        let _ = job.reply.send(Err(error.clone()));
    }
}

/// The task that empties one queue.
struct Sender<J> {
    batcher: Arc<Batcher>,
    queue: Arc<Queue<J>>,
    done: bool,
}

impl<J: Batch> Sender<J> {
    async fn run(mut self) {
        let (host, shares) = (self.batcher.host.clone(), self.queue.most > 1);
        if shares {
            // Tasks that are ready to run get to add their jobs; a lone caller loses no time.
            tokio::task::yield_now().await;
        }
        while !self.done {
            let Queue { waiting, lane, most } = &*self.queue;
            let is_full = waiting.lock().as_ref().is_some_and(|jobs| jobs.len() >= *most);
            if !is_full && lane.in_use() >= BUSY {
                host.sleep(GATHER).await;
            }
            let stream = lane.stream().await;
            let jobs = {
                let mut waiting = waiting.lock();
                let jobs = J::gather(&self.batcher, waiting.get_or_insert_default(), *most);
                self.done = waiting.take_if(|rest| rest.is_empty()).is_some();
                jobs
            };
            if !jobs.is_empty() {
                let (batcher, lane) = (self.batcher.clone(), lane.clone());
                host.spawn(async move { J::send(&batcher, &lane, stream, jobs).await });
            }
        }
    }
}

impl<J> Drop for Sender<J> {
    /// A client in memory can outlive a runtime. The next caller must then start a new sender.
    fn drop(&mut self) {
        if !self.done {
            self.queue.waiting.lock().take();
        }
    }
}

impl Batch for ScanJob {
    fn gather(_: &Batcher, waiting: &mut VecDeque<Self>, _: usize) -> Vec<Self> {
        waiting.pop_front().filter(Job::take).into_iter().collect()
    }

    fn send<'a>(batcher: &'a Batcher, _: &Lane, stream: Stream, mut jobs: Vec<Self>) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let scan = batcher.store.scan(jobs[0].input.clone());
            let answer = batcher.request("scan", stream, &mut jobs, scan).await;
            let _ = jobs.remove(0).reply.send(answer);
        })
    }
}

impl Batch for AllocateJob {
    fn gather(_: &Batcher, waiting: &mut VecDeque<Self>, _: usize) -> Vec<Self> {
        waiting.pop_front().filter(Job::take).into_iter().collect()
    }

    fn send<'a>(batcher: &'a Batcher, _: &Lane, stream: Stream, mut jobs: Vec<Self>) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let allocate = batcher.store.allocate_ids(std::mem::take(&mut jobs[0].input));
            let answer = batcher.request("allocate", stream, &mut jobs, allocate).await;
            let _ = jobs.remove(0).reply.send(answer);
        })
    }
}

impl Batch for LookupJob {
    fn gather(_: &Batcher, waiting: &mut VecDeque<Self>, most: usize) -> Vec<Self> {
        let (mut jobs, mut keys) = (Vec::new(), 0);
        while let Some(job) = waiting.pop_front_if(|job| keys == 0 || keys + job.input.len() <= most) {
            if job.take() {
                keys += job.input.len();
                jobs.push(job);
            }
        }
        jobs
    }

    fn send<'a>(
        batcher: &'a Batcher,
        lane: &'a Lane,
        stream: Stream,
        mut jobs: Vec<Self>,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let keys: BTreeSet<&Key> = jobs.iter().flat_map(|job| &job.input).collect();
            let keys: Vec<Key> = keys.into_iter().cloned().collect();
            match batcher.request("lookup", stream, &mut jobs, batcher.store.lookup(keys.clone())).await {
                Ok(readings) => {
                    for job in jobs {
                        let reading = |key| readings[keys.partition_point(|other| other < key)].clone();
                        let _ = job.reply.send(Ok(job.input.iter().map(reading).collect()));
                    }
                }
                Err(error) if error.kind == Failure::Refused && jobs.len() > 1 => {
                    batcher.send_halves(lane, jobs).await
                }
                Err(error) => fail(jobs, &error),
            }
        })
    }
}

impl Batch for CommitJob {
    fn gather(batcher: &Batcher, waiting: &mut VecDeque<Self>, most: usize) -> Vec<Self> {
        let most = most.min(batcher.commit_keys.load(Ordering::Relaxed));
        let (mut jobs, mut keys, mut bytes) = (Vec::<Self>::new(), BTreeSet::new(), 0);
        while let Some(job) = waiting.pop_front() {
            bytes += job.input.iter().map(Write::size).sum::<usize>();
            let fits = keys.len() + job.input.len() <= most
                && bytes <= MAX_SHARED_BYTES
                && !job.input.iter().any(|write| keys.contains(&write.key));
            if !fits && !jobs.is_empty() {
                waiting.push_front(job);
                break;
            }
            if job.take() {
                keys.extend(job.input.iter().map(|write| write.key.clone()));
                jobs.push(job);
            }
        }
        jobs
    }

    fn send<'a>(
        batcher: &'a Batcher,
        lane: &'a Lane,
        stream: Stream,
        mut jobs: Vec<Self>,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            jobs.retain(|job| !job.reply.is_closed());
            let keys: usize = jobs.iter().map(|job| job.input.len()).sum();
            if jobs.is_empty() {
                return;
            } else if keys > batcher.commit_keys.load(Ordering::Relaxed) && jobs.len() > 1 {
                drop(stream);
                return batcher.send_halves(lane, jobs).await;
            }
            match batcher.commit_together(stream, &mut jobs).await {
                Ok(committed) => {
                    let mut results = committed.results.into_iter();
                    for job in jobs {
                        let _ = job.reply.send(Ok(results.by_ref().take(job.input.len()).collect()));
                    }
                }
                Err(error) if jobs.len() == 1 => fail(jobs, &error),
                Err(error) => match error.kind {
                    Failure::TooManyKeys => {
                        batcher.commit_keys.store(ENTITY_GROUP_KEYS, Ordering::Relaxed);
                        batcher.send_halves(lane, jobs).await;
                    }
                    Failure::Conflict | Failure::Refused => batcher.sift(lane, jobs).await,
                    _ => fail(jobs, &error),
                },
            }
        })
    }
}
