//! Queues a client's requests, and merges concurrent ones into one request to the store.
//!
//! Each call becomes a job in the queue for its sort of request. A background task empties each queue, as
//! fast as the queue's lane has room. The caller only waits for the answer, until its timeout.

mod requests;
mod unanswered;

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::health::Health;
use super::lanes::{Lane, Pool, StreamPermit};
use super::throttle::Throttle;
use super::{Answer, Committed, Failure, Key, Page, Range, Reading, Store, StoreError, Write};
use crate::host::Host;
use unanswered::UnansweredCommits;

pub(super) const MAX_LOOKUP_KEYS: usize = 1000;
/// The most keys in a shared commit, for keys whose last 0, 1, or 2 and more commits got no answer. One
/// stalled key stalls its whole commit, and smaller commits isolate it in two steps.
const MAX_COMMIT_KEYS: [usize; 3] = [500, 20, 1];
/// With this many requests under way, the next one waits for [`GATHER`], so that more jobs can join it.
const BUSY: usize = 2;
const GATHER: Duration = Duration::from_millis(1);
/// A timeout that fires this late shows that the process was paused. Its request gets [`CATCH_UP`] more.
const OVERSLEPT: Duration = Duration::from_millis(250);
const CATCH_UP: Duration = Duration::from_secs(1);

/// Which other jobs may share a request with this one. For a lookup, all but `Renewal` mean `Shared`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// Other lease renewals, on streams that are reserved for them.
    Renewal,
    /// Any others.
    Shared,
    /// None, because it is likely to be refused, and would take the others with it.
    Alone,
    /// None, because it carries the caller's entities, on which a commit can stall.
    Data,
}

pub(super) struct Batcher {
    store: Arc<dyn Store>,
    host: Arc<Host>,
    timeout: Duration,
    renewals: SharedQueues,
    shared: SharedQueues,
    alone: Arc<JobQueue<CommitJob>>,
    data: Arc<JobQueue<CommitJob>>,
    scans: Arc<JobQueue<ScanJob>>,
    allocations: Arc<JobQueue<AllocateJob>>,
    /// Drops to 25 for good when the database turns out to be in entity-group mode.
    commit_keys: AtomicUsize,
    unanswered: Mutex<UnansweredCommits>,
    /// Reads and writes are throttled separately, as Datastore has a quota for each.
    pub(super) reads: Throttle,
    pub(super) writes: Throttle,
    pub(super) health: Health,
}

/// The queues whose jobs are merged.
struct SharedQueues {
    lookups: Arc<JobQueue<LookupJob>>,
    /// In the order of [`MAX_COMMIT_KEYS`].
    commits: [Arc<JobQueue<CommitJob>>; 3],
}

impl SharedQueues {
    fn new(pool: &Pool) -> Self {
        let suspects = pool.lane();
        let mut lanes = [pool.lane()].into_iter();
        Self {
            lookups: JobQueue::new(pool.lane(), MAX_LOOKUP_KEYS),
            commits: MAX_COMMIT_KEYS
                .map(|most| JobQueue::new(lanes.next().unwrap_or(suspects.clone()), most)),
        }
    }
}

struct JobQueue<J> {
    /// `None` while no task is sending.
    waiting: Mutex<Option<VecDeque<J>>>,
    lane: Lane,
    /// The keys in a request. A job that has more travels by itself.
    most: usize,
}

impl<J> JobQueue<J> {
    fn new(lane: Lane, most: usize) -> Arc<Self> {
        Arc::new(Self { waiting: Mutex::new(None), lane, most })
    }
}

/// One caller's request.
struct Job<I, T> {
    input: I,
    reply: oneshot::Sender<Answer<T>>,
    /// Set by the task that sends the job, or by the caller when it times out. Whichever comes second
    /// sees that, so a job that is reported as unsent is never sent.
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

/// How the jobs of one sort are merged into a request, and sent.
trait Batchable: Sized + Send + 'static {
    /// Takes the jobs for the next request, of up to `most` keys, off the front of `waiting`.
    fn gather(batcher: &Batcher, waiting: &mut VecDeque<Self>, most: usize) -> Vec<Self>;

    fn send<'a>(
        batcher: &'a Batcher,
        lane: &'a Lane,
        stream: StreamPermit,
        jobs: Vec<Self>,
    ) -> BoxFuture<'a, ()>;
}

impl Batcher {
    pub(super) fn new(store: Arc<dyn Store>, host: Arc<Host>, timeout: Duration) -> Arc<Self> {
        let ordinary = Pool::ordinary();
        Arc::new(Self {
            store,
            host,
            timeout,
            renewals: SharedQueues::new(&Pool::for_renewals()),
            shared: SharedQueues::new(&ordinary),
            alone: JobQueue::new(ordinary.lane(), 1),
            data: JobQueue::new(ordinary.lane(), 1),
            scans: JobQueue::new(ordinary.lane(), 1),
            allocations: JobQueue::new(ordinary.lane(), 1),
            commit_keys: AtomicUsize::new(usize::MAX),
            unanswered: Mutex::default(),
            reads: Throttle::default(),
            writes: Throttle::default(),
            health: Health::new(timeout),
        })
    }

    pub(super) async fn lookup(self: &Arc<Self>, keys: Vec<Key>, route: Route) -> Answer<Vec<Reading>> {
        self.submit(&self.shared_queues(route).lookups, keys).await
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
                let unanswered = self.unanswered.lock();
                let most = writes.iter().map(|write| unanswered.of(&write.key)).max().unwrap_or(0);
                &self.shared_queues(route).commits[most.min(MAX_COMMIT_KEYS.len() - 1)]
            }
        };
        Ok(Committed { results: self.submit(queue, writes).await? })
    }

    fn shared_queues(&self, route: Route) -> &SharedQueues {
        if route == Route::Renewal { &self.renewals } else { &self.shared }
    }

    /// Queues a job, and waits for its answer until the timeout.
    async fn submit<I, T>(self: &Arc<Self>, queue: &Arc<JobQueue<Job<I, T>>>, input: I) -> Answer<T>
    where
        Job<I, T>: Batchable,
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
}

/// The task that empties one queue.
struct Sender<J> {
    batcher: Arc<Batcher>,
    queue: Arc<JobQueue<J>>,
    done: bool,
}

impl<J: Batchable> Sender<J> {
    async fn run(mut self) {
        let (host, JobQueue { waiting, lane, most }) = (self.batcher.host.clone(), &*self.queue);
        let count = || waiting.lock().as_ref().map_or(0, VecDeque::len);
        while !self.done {
            // Lets tasks that are ready to run add their jobs first, for as long as some do. Unlike a sleep,
            // this costs a lone caller no time.
            let mut gathered = 0;
            while (gathered + 1..*most).contains(&count()) {
                gathered = count();
                tokio::task::yield_now().await;
            }
            if count() < *most && lane.in_use() >= BUSY {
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
    /// An in-memory client can outlive the runtime that this task ran on. Marking the queue as idle makes
    /// the next caller start a new sender.
    fn drop(&mut self) {
        if !self.done {
            self.queue.waiting.lock().take();
        }
    }
}
