//! One client's I/O for one name.
//!
//! Callers only leave their wishes in the session's [`Local`] state. Its task brings the store into
//! agreement with them, so a caller can be cancelled anywhere without cutting a write short.

pub(super) mod sync;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tracing::Instrument;

use self::sync::{Goal, sync};
use super::local::{Asked, Local};
use super::plan::look::{Look, Looking};
use super::record::{Entry, Place, TICKET_KIND};
use crate::Error;
use crate::host::Moment;
use crate::store::{Cell, Key, Link, OnTrouble, Reads, is_newer_format};

/// Enough to fill a request while another is under way. Sessions beyond that wait before their
/// update takes memory, and before its timeout starts.
const UPDATES_AT_ONCE: usize = 750;
/// A session outlasts its last caller by two round trips, and at least by this, so that one who
/// comes straight back finds what it has learnt.
const MIN_LINGER: Duration = Duration::from_millis(50);
/// `shutdown` does not wait for more lost races than this. Their winners tidy up too.
const RACES_AWAITED: u32 = 6;

/// A client's sessions.
pub(crate) struct Registry {
    pub(super) link: Arc<Link>,
    pub(crate) kind: String,
    pub(super) owner: Arc<str>,
    /// Database, namespace and kind.
    pub(crate) address: String,
    sessions: Mutex<BTreeMap<Arc<str>, Arc<Session>>>,
    updates: Semaphore,
}

pub(super) struct Session {
    pub(super) name: Arc<str>,
    pub(super) registry: Arc<Registry>,
    pub(super) local: Mutex<Local>,
    /// Held for each update: a session has one commit under way at a time.
    pub(super) turn: Arc<tokio::sync::Mutex<()>>,
    /// Tells waiting callers that the store has answered.
    pub(super) answered: Notify,
    /// Tells the task that there may be work.
    wake: Notify,
    users: AtomicUsize,
}

/// Keeps a session's task running.
pub(super) struct SessionRef(Arc<Session>);

impl Registry {
    pub(crate) fn new(link: Arc<Link>, kind: String, owner: String, address: String) -> Arc<Self> {
        let (owner, updates) = (owner.into(), Semaphore::new(UPDATES_AT_ONCE));
        Arc::new(Self { link, kind, owner, address, sessions: Mutex::default(), updates })
    }

    pub(super) fn key(&self, name: &str) -> Key {
        Key::new(&self.kind, name)
    }

    pub(super) fn session(self: &Arc<Self>, name: &Arc<str>) -> SessionRef {
        let mut sessions = self.sessions.lock();
        if let Some(session) = sessions.get(name) {
            return SessionRef::new(session.clone());
        }
        let session = SessionRef::new(Arc::new(Session {
            name: name.clone(),
            registry: self.clone(),
            local: Mutex::new(Local::new(self.link.clone(), self.key(name))),
            turn: Arc::default(),
            answered: Notify::new(),
            wake: Notify::new(),
            users: AtomicUsize::new(0),
        }));
        sessions.insert(name.clone(), session.0.clone());
        // A runtime that is shutting down drops the task at once, and that takes this lock.
        drop(sessions);
        let task = Task(session.0.clone());
        self.link.host.spawn(async move { task.run().await });
        session
    }

    /// Follows up a change to `name` that was made outside its session. If the record is
    /// `untidy`, a session is started to hand the lock on or clear it away.
    pub(super) fn follow_up(self: &Arc<Self>, name: &str, untidy: bool) {
        if untidy || self.sessions.lock().contains_key(name) {
            self.session(&name.into()).update(Local::tidy);
        }
    }
}

pub(super) fn stopped() -> Error {
    Error::Unavailable("the runtime that served this lock has shut down".to_owned())
}

impl Session {
    /// Changes the local state, and lets the task see to the consequences.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Local) -> T) -> T {
        let result = change(&mut self.local.lock());
        self.wake.notify_one();
        result
    }

    async fn look(self: Arc<Self>, look: Look, asked: Asked, how: Reads) {
        let (link, key) = (&self.registry.link, self.registry.key(&self.name));
        let read = async |keys: Vec<Key>| {
            let readings = link.lookup_with(&keys, &how).await?;
            let mut cells = Vec::new();
            for (key, reading) in keys.into_iter().zip(&readings) {
                cells.push(match (Cell::from_reading(key.clone(), reading), &reading.stored) {
                    // It must not block the queue. If its client is alive, that writes it again.
                    (Err(_), Some(stored))
                        if is_ticket(&key) && !is_newer_format::<Entry>(&stored.entity) =>
                    {
                        link.remove([(key.clone(), stored.version)].into()).await?;
                        Cell::new(key)
                    }
                    (cell, _) => cell?,
                });
            }
            self.update(|local| cells.into_iter().for_each(|cell| local.learn(cell, asked)));
            Ok(())
        };
        let looked = match look {
            Look::Poll => read(vec![key]).await,
            Look::Read(keys) => read(keys).await,
            Look::List { from, limit } => {
                link.children((&key, TICKET_KIND), from, limit, &how).await.map(|names| {
                    let is_whole = names.len() < limit;
                    self.update(|local| local.learn_names(names, is_whole, asked));
                })
            }
        };
        match looked {
            Err(error) => self.update(|local| local.failed(&error)),
            Ok(()) => self.update(|local| {
                if !local.is_writing {
                    local.conclude();
                }
            }),
        }
        self.answered.notify_waiters();
    }
}

impl SessionRef {
    fn new(session: Arc<Session>) -> Self {
        session.users.fetch_add(1, Ordering::SeqCst);
        Self(session)
    }
}

impl Clone for SessionRef {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl Deref for SessionRef {
    type Target = Arc<Session>;

    fn deref(&self) -> &Arc<Session> {
        &self.0
    }
}

impl Drop for SessionRef {
    fn drop(&mut self) {
        if self.users.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.wake.notify_one();
        }
    }
}

/// The task that serves one session.
struct Task(Arc<Session>);

/// What the task has under way. That is mostly nothing, for which a plain list takes no memory.
#[derive(Default)]
struct Jobs {
    running: Vec<(Job, BoxFuture<'static, ()>)>,
    polled_at: Moment,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Job {
    Write,
    Poll,
    Read,
    List,
}

impl Jobs {
    fn count(&self, job: Job) -> usize {
        self.running.iter().filter(|(running, _)| *running == job).count()
    }

    fn looking(&self) -> Looking {
        let (reads, lists) = (self.count(Job::Read) > 0, self.count(Job::List) > 0);
        Looking { polls: self.count(Job::Poll), polled_at: self.polled_at, reads, lists }
    }

    async fn finish_one(&mut self) {
        let poll = |context: &mut std::task::Context<'_>| {
            let finished = self.running.iter_mut().position(|(_, job)| job.as_mut().poll(context).is_ready());
            finished.map_or(Poll::Pending, Poll::Ready).map(|index| drop(self.running.remove(index)))
        };
        poll_fn(poll).await;
        self.running.shrink_to_fit();
    }
}

impl Task {
    async fn run(&self) {
        let (session, mut jobs) = (&self.0, Jobs::default());
        loop {
            let alarm = self.start_jobs(&mut jobs);
            if alarm.is_none() && jobs.running.is_empty() && self.retire() {
                return;
            }
            let host = &session.registry.link.host;
            let timer = alarm.map_or_else(
                || Box::pin(std::future::pending()) as BoxFuture<'_, ()>,
                |moment| host.sleep_until(moment),
            );
            tokio::select! {
                biased;
                () = jobs.finish_one() => {}
                () = session.wake.notified() => {}
                () = timer => {}
            }
        }
    }

    /// Starts what is due, and returns when to think again.
    fn start_jobs(&self, jobs: &mut Jobs) -> Option<Moment> {
        let (session, link) = (&self.0, &self.0.registry.link);
        let (mut local, now) = (session.local.lock(), link.host.now());
        let is_writing = local.is_writing || jobs.count(Job::Write) > 0;
        if !local.is_writing {
            local.conclude();
        }
        let is_idle = !local.is_in_use();
        let has_work = !is_writing && !local.plan(None).is_empty();
        let owes = is_writing || has_work || (local.tidy_from.is_some() && local.races_lost < RACES_AWAITED);
        local.chore = local.chore.take().filter(|_| owes);
        if is_idle && !local.is_urged && now > local.habit.used_at + local.longest_lease {
            return None;
        }

        let may_try = local.is_urged || local.outage.next_try() <= now;
        let held_back = local.holds_back_until(&jobs.looking());
        if has_work && held_back.is_none() && (may_try || local.must_renew()) {
            let span = tracing::debug_span!("lock", name = &*session.name);
            jobs.running.push((Job::Write, Box::pin(write(session.clone()).instrument(span))));
        }
        // What a commit is about to show needs no look.
        local.is_about_to_write = jobs.count(Job::Write) > 0;
        while let Some(look) = local.next_look(&jobs.looking()).filter(|_| may_try) {
            let job = match look {
                Look::Poll => Job::Poll,
                Look::Read(_) => Job::Read,
                Look::List { .. } => Job::List,
            };
            jobs.polled_at = if job == Job::Poll { now } else { jobs.polled_at };
            let how = Reads {
                haste: local.haste().awaited(),
                on_trouble: Some(tell_trouble(std::slice::from_ref(session))),
            };
            jobs.running.push((job, Box::pin(session.clone().look(look, local.ask(), how))));
        }
        let linger = local.habit.used_at + MIN_LINGER.max(link.round_trip() * 2);
        let others = [
            held_back,
            local.poll_at(&jobs.looking()),
            Some(local.outage.next_try()),
            is_idle.then_some(linger),
        ];
        local.timers().chain(others.into_iter().flatten()).filter(|moment| *moment > now).min()
    }

    /// Takes the session out of the registry, unless a caller has it or has just left it work.
    fn retire(&self) -> bool {
        let mut sessions = self.0.registry.sessions.lock();
        let is_done = self.0.users.load(Ordering::SeqCst) == 0 && {
            let local = self.0.local.lock();
            local.chore.is_none() && !local.is_writing
        };
        is_done && sessions.remove(&self.0.name).is_some()
    }
}

impl Drop for Task {
    /// A client in memory can outlive a runtime. Its callers must then not wait for this task.
    fn drop(&mut self) {
        let mut sessions = self.0.registry.sessions.lock();
        if sessions.get(&self.0.name).is_some_and(|session| Arc::ptr_eq(session, &self.0)) {
            sessions.remove(&self.0.name);
        }
        self.0.local.lock().close();
    }
}

async fn write(session: Arc<Session>) {
    let _slot = session.registry.updates.acquire().await;
    let _turn = session.turn.lock().await;
    // The callers have been told of any error.
    let _ = Box::pin(sync(std::slice::from_ref(&session), Goal::Routine)).await;
}

fn is_ticket(key: &Key) -> bool {
    key.path.len() > 1 && key.name().is_some_and(|name| name.parse::<Place>().is_ok())
}

fn tell_trouble(sessions: &[Arc<Session>]) -> OnTrouble {
    let sessions = sessions.to_vec();
    Box::new(move |cause| sessions.iter().for_each(|session| session.local.lock().troubled(cause)))
}
