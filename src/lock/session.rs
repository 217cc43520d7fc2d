//! One client's I/O for one name.
//!
//! Callers only leave their wishes in the session's [`Local`] state. Its task brings the store into
//! agreement with them, so a caller can be cancelled anywhere without cutting a write short.

use std::collections::{BTreeMap, BTreeSet};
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

use super::local::{Asked, Effects, Local, Phase};
use super::plan::{Commit, Look, Looking, Plan};
use super::queue::Edit;
use super::record::{Entry, Place, TICKET_KIND};
use crate::host::Moment;
use crate::store::{
    Cell, Change, Decision, Key, Link, OnTrouble, Outcome, Reads, Update, View, Write, is_newer_format,
};
use crate::{Error, LossReason, Result};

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

/// What one commit must achieve in all of its sessions, or in none. The lists go with the sessions.
pub(super) enum Goal {
    /// Whatever the callers want.
    Routine,
    /// Grant these requests.
    Grant(Vec<u64>),
    /// Write the caller's data, if the store still has these holds.
    Commit(Vec<Commit>, Vec<Write>),
}

/// How an update ended.
enum Verdict {
    /// For each session, what it wrote and what that means.
    Written(Vec<(Vec<Key>, Effects)>),
    /// There is nothing to write, or the next plan has other entities.
    Replan,
    /// The session at this index cannot be granted just now.
    Blocked(usize),
}

/// Commits the plans of `sessions`, whose turns the caller holds. Returns the index of the one that
/// stood in the way of a [`Goal::Grant`].
pub(super) async fn sync(sessions: &[Arc<Session>], mut goal: Goal) -> Result<Option<usize>> {
    let data = if let Goal::Commit(_, data) = &mut goal { std::mem::take(data) } else { Vec::new() };
    let mut run = Run {
        sessions,
        goal,
        asked: Vec::new(),
        cells: Vec::new(),
        new_shares: BTreeSet::new(),
        races: 0,
        raced: Vec::new(),
    };
    loop {
        let (mut cells, how) = run.prepare(data.clone());
        let updated = sessions[0].registry.link.update(&mut cells, how, |view| run.decide(view)).await;
        match updated {
            Ok(Outcome { value: Verdict::Written(effects), sent }) => {
                run.landed(&cells, effects, sent.unwrap_or_default())
            }
            Ok(Outcome { value: Verdict::Blocked(index), .. }) => return Ok(Some(index)),
            Ok(_) if !matches!(run.goal, Goal::Routine) => continue,
            Ok(_) => {}
            Err(error) => return Err(run.failed(&cells, error)),
        }
        return Ok(None);
    }
}

/// The updates of one [`sync`]. The lists go with the sessions.
struct Run<'a> {
    sessions: &'a [Arc<Session>],
    goal: Goal,
    asked: Vec<Asked>,
    /// Where each session's entities are among the cells. Its record comes first.
    cells: Vec<std::ops::Range<usize>>,
    /// The shares that the plans insert. That one is absent does not say that it has been released.
    new_shares: BTreeSet<Key>,
    /// How often the update has been refused, and whose records the last commit was to change.
    races: u32,
    raced: Vec<bool>,
}

impl Run<'_> {
    fn plan(&self, index: usize, local: &mut Local) -> Plan {
        local.conclude();
        local.plan(if let Goal::Commit(commits, _) = &self.goal { Some(commits[index]) } else { None })
    }

    fn prepare(&mut self, data: Vec<Write>) -> (Vec<Cell<Entry>>, Update) {
        let mut how =
            Update { data, urgent: true, on_trouble: Some(tell_trouble(self.sessions)), ..Update::default() };
        let mut cells = Vec::new();
        (self.cells, self.asked, self.new_shares, self.races) = Default::default();
        for (index, session) in self.sessions.iter().enumerate() {
            let (mut local, start) = (session.local.lock(), cells.len());
            let Plan { edits, unread, .. } = self.plan(index, &mut local);
            let is_new_share = |(cell, change): &&Edit| {
                cell.version().is_none() && matches!(change, Change::Put(Entry::Share(_)))
            };
            self.new_shares.extend(edits.iter().filter(is_new_share).map(|(cell, _)| cell.key().clone()));
            let children = edits.into_iter().map(|(cell, _)| cell).filter(|cell| cell.key().path.len() > 1);
            cells.extend(
                [local.queue.record.clone()]
                    .into_iter()
                    .chain(children)
                    .chain(unread.into_iter().map(Cell::new)),
            );
            self.cells.push(start..cells.len());
            self.asked.push(local.ask());
            how.contended |= local.queue.record.lock().mark().is_some() || local.races_lost > 0;
            how.haste = how.haste.min(if matches!(self.goal, Goal::Routine) {
                local.haste()
            } else {
                local.haste().awaited()
            });
        }
        (cells, how)
    }

    fn decide(&mut self, view: &View<'_, Entry>) -> Result<Decision<Entry, Verdict>> {
        let was_refused = view.conflicts > std::mem::replace(&mut self.races, view.conflicts);
        for (index, session) in self.sessions.iter().enumerate().filter(|_| view.fresh) {
            let (mut local, cells) = (session.local.lock(), &view.cells[self.cells[index].clone()]);
            if was_refused {
                local.commits.answered();
            }
            // Of several records, only one that has changed is known to have been raced for.
            let is_culprit = self.sessions.len() == 1 || cells[0].version() != local.queue.record.version();
            if was_refused && self.raced.get(index) == Some(&true) && is_culprit {
                local.lost_race();
            }
            cells
                .iter()
                .filter(|cell| !self.new_shares.contains(cell.key()))
                .for_each(|cell| local.learn(cell.clone(), self.asked[index]));
            for hold in local
                .holds
                .iter_mut()
                .filter(|hold| view.untraceable && matches!(hold.phase, Phase::Leaving { .. }))
            {
                hold.phase = Phase::Leaving { maybe_gone: true };
            }
        }
        let give_up = |verdict| Ok(if view.fresh { Decision::Keep(verdict) } else { Decision::Read });
        let (mut changes, mut written): (Vec<_>, _) =
            (view.cells.iter().map(|_| Change::Leave).collect(), Vec::new());
        self.raced.clear();
        for (index, session) in self.sessions.iter().enumerate() {
            let (mut local, range) = (session.local.lock(), self.cells[index].clone());
            // A closed session has forgotten its holds, and would remove them all.
            if local.is_closed {
                return Err(stopped());
            }
            let Plan { edits, effects, unread } = self.plan(index, &mut local);
            self.asked[index] = Asked { event: local.event(), at: session.registry.link.host.now() };
            match &self.goal {
                _ if !unread.is_empty() => return give_up(Verdict::Replan),
                Goal::Grant(numbers) if !effects.grants(numbers[index]) => {
                    return give_up(Verdict::Blocked(index));
                }
                Goal::Commit(commits, _) => check_holder(&mut local, commits[index])?,
                _ => {}
            }
            let places: BTreeMap<_, _> =
                range.clone().map(|place| (view.cells[place].key(), place)).collect();
            let mut keys = Vec::new();
            for (cell, change) in edits {
                // The commit must be conditional on what the plan was made from.
                match places.get(cell.key()).filter(|place| view.cells[**place].version() == cell.version()) {
                    Some(place) => changes[*place] = change,
                    None => return Ok(Decision::Keep(Verdict::Replan)),
                }
                keys.push(cell.key().clone());
            }
            self.raced.push(!matches!(changes[range.start], Change::Leave));
            written.push((keys, effects));
        }
        if written.iter().all(|(keys, _)| keys.is_empty()) {
            return Ok(Decision::Keep(Verdict::Replan));
        }
        for (session, (_, effects)) in self.sessions.iter().zip(&written) {
            let mut local = session.local.lock();
            let heir = local.pending_heir().map(|(seat, _)| seat);
            local.begin_write(effects.seats, heir);
        }
        Ok(Decision::Write(changes, Verdict::Written(written)))
    }

    fn landed(&self, cells: &[Cell<Entry>], written: Vec<(Vec<Key>, Effects)>, sent: Moment) {
        for (index, (session, (keys, effects))) in self.sessions.iter().zip(written).enumerate() {
            let (mut local, cells) = (session.local.lock(), &cells[self.cells[index].clone()]);
            let places: BTreeMap<_, _> = cells.iter().map(|cell| (cell.key(), cell)).collect();
            let (joins, wrote_record) = (!local.has_ticket(), keys.first() == Some(cells[0].key()));
            keys.iter().for_each(|key| local.learn(places[key].clone(), self.asked[index]));
            let removed = |key: &Key| key.path.len() > 1 && places[key].version().is_none();
            let is_others_ticket = |key: &Key| {
                key.name()
                    .and_then(|name| name.parse::<Place>().ok())
                    .is_some_and(|place| place.session != local.id)
            };
            let swept = !wrote_record && keys.iter().any(is_others_ticket);
            let left = !wrote_record && !swept && keys.iter().any(removed);
            local.landed(effects, sent);
            let joined = joins && local.has_ticket();
            local.follow_write(wrote_record, joined, swept, left);
        }
    }

    fn failed(&self, cells: &[Cell<Entry>], error: Error) -> Error {
        for (index, session) in self.sessions.iter().enumerate() {
            let mut local = session.local.lock();
            if matches!(error, Error::OutcomeUnknown(_)) {
                local.doubt(cells[self.cells[index].clone()].iter().map(Cell::key));
            }
            if local.is_writing {
                local.commits.troubled(&error.to_string());
            }
            // Other callers of the session have no part in a joint goal's failure.
            if matches!(self.goal, Goal::Routine) {
                local.failed(&error);
            }
        }
        error
    }
}

impl Drop for Run<'_> {
    /// Also if the update is dropped, as it is when its runtime shuts down.
    fn drop(&mut self) {
        for (index, session) in self.sessions.iter().enumerate() {
            session.update(|local| {
                local.is_writing = false;
                local.conclude();
                // Such a request has no place in the queue.
                if let Goal::Grant(numbers) = &self.goal {
                    local.drop_request(numbers[index]);
                }
            });
            session.answered.notify_waiters();
        }
    }
}

/// Checks that a commit of data would be made by a holder.
fn check_holder(local: &mut Local, commit: Commit) -> Result<()> {
    let lost = Error::Lost { name: local.name().to_owned(), reason: LossReason::Revoked };
    let Some(hold) = local.hold(commit.number) else { return Err(lost) };
    // A release that has begun goes through for as long as the store still has the holder.
    if commit.releases { Ok(()) } else { hold.lease.check() }
}
