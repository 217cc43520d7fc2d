//! One client's I/O for one name.
//!
//! Callers only leave their wishes in the session's [`Local`] state. Its task brings the store into
//! agreement with them, so a caller can be cancelled anywhere without cutting a write short.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard, Semaphore};
use tokio::task::unconstrained;
use tracing::Instrument;

use super::callers::Callers;
use super::local::{Asked, Local};
use super::look::{Look, Next};
use super::plan::{Effects, Plan};
use super::queue::{Action, delete, renew};
use super::record::{Entry, Place, TICKET_KIND};
use crate::host::Moment;
use crate::store::{
    Cell, Decision, Haste, Key, Link, OnTrouble, Outcome, Reads, Update, View, Write, is_newer_format,
};
use crate::{Error, LossReason, Result};

/// Enough to fill a request while another is under way. Sessions beyond that wait before their
/// update takes memory, and before its timeout starts.
const UPDATES_AT_ONCE: usize = 750;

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
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Tells waiting callers that the store has answered.
    pub(super) answered: Notify,
    /// Tells the task that there may be work.
    wake: Notify,
}

impl Registry {
    pub(crate) fn new(link: Arc<Link>, kind: String, owner: String, address: String) -> Arc<Self> {
        let (owner, updates) = (owner.into(), Semaphore::new(UPDATES_AT_ONCE));
        Arc::new(Self { link, kind, owner, address, sessions: Mutex::default(), updates })
    }

    pub(super) fn key(&self, name: &str) -> Key {
        Key::new(&self.kind, name)
    }

    /// [Updates](Session::update) the session for `name`, which is started if there is none.
    pub(super) fn enter<T>(
        self: &Arc<Self>,
        name: &Arc<str>,
        change: impl FnOnce(&mut Local) -> T,
    ) -> (Arc<Session>, T) {
        let (mut sessions, mut task) = (self.sessions.lock(), None);
        let start = || {
            let (local, (turn, answered, wake)) =
                (Local::new(self.link.clone(), self.key(name)).into(), Default::default());
            let session = Session { name: name.clone(), registry: self.clone(), local, turn, answered, wake };
            task.insert(Task(Arc::new(session))).0.clone()
        };
        let session = sessions.entry(name.clone()).or_insert_with(start).clone();
        let result = session.update(change);
        // A runtime that is shutting down drops the task at once, and that takes this lock.
        drop(sessions);
        task.map(|task| self.link.host.spawn(async move { task.run().await }));
        (session, result)
    }

    /// As [`Link::fail_if_down`], unless one of this client's own guards may be the call's answer.
    pub(super) async fn fail_if_down(&self, names: &[Arc<str>]) -> Result<()> {
        let is_held = |session: &Arc<Session>| session.local.lock().callers.valid_holds().next().is_some();
        match self.link.fail_if_down().await {
            Err(_) if names.iter().any(|name| self.sessions.lock().get(name).is_some_and(is_held)) => Ok(()),
            result => result,
        }
    }

    /// Follows up a change to `name` that was made outside its session. If the record is
    /// `untidy`, a session is started to hand the lock on or clear it away.
    pub(super) fn follow_up(self: &Arc<Self>, name: &str, untidy: bool) {
        if untidy || self.sessions.lock().contains_key(name) {
            self.enter(&name.into(), Local::follow_up);
        }
    }
}

pub(super) fn stopped() -> Error {
    Error::Unavailable("the runtime that served this lock has shut down".into())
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
        let (mut cells, mut listing) = (Vec::new(), None);
        let looked = match &look {
            Look::Poll => read(link, &[key], &how).await.map(|read| cells = read),
            Look::Read(keys) => read(link, keys, &how).await.map(|read| cells = read),
            Look::List { from, limit } => {
                let names = link.children((&key, TICKET_KIND), from.clone(), *limit, &how).await;
                names.map(|names| listing = Some((names.len() < *limit, names)))
            }
        };
        self.update(|local| {
            local.end_look(&look);
            match (looked, listing) {
                (Err(error), _) => local.failed(&error),
                (_, Some((is_whole, names))) => local.learn_names(&names, is_whole, asked),
                _ => local.learn(cells.iter(), asked),
            }
            if !local.sight.is_writing {
                local.settle();
            }
        });
        self.answered.notify_waiters();
    }

    /// Renews or releases one hold's share, beside another's commit of data.
    async fn write_aside(self: Arc<Self>, (number, share, how): (u64, Cell<Entry>, Update)) {
        let decide = |view: &View<'_, Entry>| {
            let (share, mut local) = (&view.cells[0], self.local.lock());
            // Asked each time, as the hold may since have been detached, or have begun a commit of its own.
            let (now, hold) = (local.now(), local.callers.hold(number).filter(|hold| hold.can_go_aside()));
            Ok(match (hold.map_or(Action::Keep, |hold| hold.action(now)), share.version()) {
                (Action::Renew(length), Some(_)) => {
                    Decision::Edit(vec![renew(share, length)], Action::Renew(length))
                }
                (Action::Release, Some(_)) => Decision::Edit(vec![delete(share)], Action::Release),
                (Action::Release, None) if view.untraceable => Decision::Keep(Action::Release),
                _ => Decision::Keep(Action::Keep),
            })
        };
        let mut cells = vec![share];
        let ended = self.registry.link.update(&mut cells, how, decide).await;
        self.update(|local| local.end_aside(number, &cells[0], ended));
    }
}

async fn read(link: &Link, keys: &[Key], how: &Reads) -> Result<Vec<Cell<Entry>>> {
    let mut cells = Vec::new();
    for (key, reading) in keys.iter().zip(link.lookup_with(keys, how).await?) {
        cells.push(match (Cell::from_reading(key.clone(), &reading), &reading.stored) {
            // A damaged ticket must not block the queue. If its client is alive, that writes it again.
            (Err(_), Some(stored))
                if Place::of(key).is_some() && !is_newer_format::<Entry>(&stored.entity) =>
            {
                link.remove([(key.clone(), stored.version)].into()).await?;
                Cell::new(key.clone())
            }
            (cell, _) => cell?,
        });
    }
    Ok(cells)
}

/// The task that serves one session.
struct Task(Arc<Session>);

impl Task {
    async fn run(&self) {
        // A client can have a great many of these tasks, so all but their wait is boxed.
        loop {
            match self.start_jobs() {
                (Next::Write, _) => Box::pin(self.write()).await,
                (Next::Wait, alarm) => self.wait(alarm).await,
                (Next::Retire, _) if Box::pin(self.retire()).await => return,
                (Next::Retire, _) => {}
            }
        }
    }

    async fn wait(&self, alarm: Moment) {
        self.0.registry.link.host.before(alarm, self.0.wake.notified()).await;
    }

    async fn write(&self) {
        // Commits of data can be ahead in the queue for the turn, and the other holds still need serving.
        let serve = async {
            loop {
                self.wait(self.start_jobs().1).await;
            }
        };
        let turn = Box::pin(async { tokio::select! { biased; turn = Turns::take(vec![self.0.clone()]) => turn, never = serve => never } }).await;
        let _slot = self.0.registry.updates.acquire().await;
        // The callers have been told of any error.
        let _ = Box::pin(
            turn.commit(Goal::Routine).instrument(tracing::debug_span!("lock", name = &*self.0.name)),
        )
        .await;
    }

    /// Takes the session out of the registry, unless a caller has come meanwhile.
    async fn retire(&self) -> bool {
        let _turn = self.0.turn.lock().await;
        let (mut sessions, mut local) = (self.0.registry.sessions.lock(), self.0.local.lock());
        local.callers.is_closed = local.next() == Next::Retire;
        local.callers.is_closed && sessions.remove(&self.0.name).is_some()
    }

    /// Starts the requests that need no turn. Returns what to do beside them, and when to think again.
    fn start_jobs(&self) -> (Next, Moment) {
        let (session, mut local, mut jobs) = (&self.0, self.0.local.lock(), Vec::new());
        let now = local.now();
        if !local.sight.is_writing {
            local.settle();
        }
        let next = local.next();
        while let Some(look) = local.next_look(next) {
            let how = Reads {
                haste: local.haste().awaited(),
                on_trouble: Some(tell_trouble(vec![session.clone()])),
            };
            let asked = local.begin_look(&look);
            jobs.push(session.clone().look(look, asked, how).boxed());
        }
        jobs.extend(local.begin_asides().into_iter().map(|aside| session.clone().write_aside(aside).boxed()));
        let alarm = local.timers().filter(|moment| *moment > now).min().unwrap_or(Moment::MAX);
        drop(local);
        jobs.into_iter().for_each(|job| drop(session.registry.link.host.spawn(job)));
        (next, alarm)
    }
}

impl Drop for Task {
    /// A client in memory can outlive a runtime. Its callers must then not wait for this task.
    fn drop(&mut self) {
        let mut sessions = self.0.registry.sessions.lock();
        if sessions.get(&self.0.name).is_some_and(|session| Arc::ptr_eq(session, &self.0)) {
            sessions.remove(&self.0.name);
        }
        self.0.local.lock().callers = Callers { is_closed: true, ..Callers::default() };
    }
}

fn tell_trouble(sessions: Vec<Arc<Session>>) -> OnTrouble {
    Box::new(move |cause| sessions.iter().for_each(|session| session.local.lock().troubled(cause)))
}

/// What one commit must achieve in all of its sessions, or in none.
pub(super) enum Goal {
    /// Whatever the callers want.
    Routine,
    /// Grant the first request of each.
    Grant,
    /// Write the caller's data, if the store still has the hold that commits in each.
    Data(Vec<Write>),
}

/// The right to write for some sessions, which are in order of name.
pub(super) struct Turns {
    pub(super) sessions: Vec<Arc<Session>>,
    _guards: Vec<OwnedMutexGuard<()>>,
}

/// The keys that a commit writes, in order, and each session's effects, or else the name that cannot be granted.
type Verdict = Result<(Vec<Key>, Vec<Effects>), Arc<str>>;

impl Turns {
    /// A turn that is slow in coming is awaited with none in hand, since a session cannot renew its
    /// leases without it.
    pub(super) async fn take(sessions: Vec<Arc<Session>>) -> Self {
        let (link, mut slow) = (sessions[0].registry.link.clone(), 0);
        loop {
            let first = sessions[slow].turn.clone().lock_owned().await;
            let others = sessions.iter().filter(|other| other.name != sessions[slow].name);
            // Unconstrained, or tokio's own pauses would make free turns look slow.
            let others = unconstrained(join_all(
                others.map(|other| other.turn.clone().lock_owned()).collect::<Vec<_>>(),
            ));
            let limit = link.host.after(link.round_trip() * 4 + link.host.jitter(link.round_trip() * 4));
            if let Some(others) = link.host.before(limit, others).await {
                return Self { sessions, _guards: others.into_iter().chain([first]).collect() };
            }
            drop(first);
            slow = sessions.iter().position(|session| session.turn.try_lock().is_err()).unwrap_or(slow);
        }
    }

    /// Commits the sessions' plans. Returns the name that stood in the way of a [`Goal::Grant`].
    pub(super) async fn commit(self, mut goal: Goal) -> Result<Option<Arc<str>>> {
        let data = if let Goal::Data(data) = &mut goal { std::mem::take(data) } else { Vec::new() };
        let on_trouble = Some(tell_trouble(self.sessions.clone()));
        let (mut how, mut cells, mut sent) = (
            Update { data, urgent: true, on_trouble, ..Update::default() },
            Vec::with_capacity(self.sessions.len()),
            Vec::new(),
        );
        for mut local in self.sessions.iter().map(|session| session.local.lock()) {
            how.contended |= local.queue.record.lock().mark().is_some() || local.race.lost > 0;
            how.haste = how.haste.min(local.haste());
            cells.push(local.queue.record.clone());
            sent.push((local.ask(), false));
        }
        let (mut conflicts, renewal) = (0, matches!(how.haste, Haste::Renewal(_)).then_some(sent[0].0.at));
        let decide = |view: &View<'_, Entry>| {
            let was_refused = view.conflicts > std::mem::replace(&mut conflicts, view.conflicts);
            self.decide(&goal, view, was_refused, &mut sent)
        };
        let updated = self.sessions[0].registry.link.update(&mut cells, how, decide).await;
        let locals = self.sessions.iter().map(|session| session.local.lock()).enumerate();
        let Outcome { value, sent: landed, was_read, has_stray } = updated.inspect_err(|error| {
            for (index, mut local) in locals.clone() {
                local.write_failed(error, self.part(&cells, index));
                // Other callers have no part in a joint goal's failure. Nor has one that came during a
                // renewal, whose tries are in no hurry.
                let came_since = renewal.is_some_and(|began| local.habit.used_at >= began);
                (matches!(goal, Goal::Routine) && !came_since).then(|| local.failed(error));
            }
        })?;
        let ((written, effects), blocked) =
            value.map_or_else(|name| (Default::default(), Some(name)), |done| (done, None));
        let mut effects = effects.into_iter();
        for (index, mut local) in locals {
            if let Some((effects, landed)) = effects.next().zip(landed) {
                let seen = self
                    .part(&cells, index)
                    .filter(|cell| was_read || written.binary_search(cell.key()).is_ok());
                local.learn(seen, sent[index].0);
                local.landed(effects, landed);
            }
            if has_stray {
                local.doubt(self.part(&cells, index));
            }
        }
        Ok(blocked)
    }

    /// One session's `cells`. The records come first, in the order of the sessions.
    fn part<'a>(
        &self,
        cells: &'a [Cell<Entry>],
        index: usize,
    ) -> impl Iterator<Item = &'a Cell<Entry>> + Clone + use<'a> {
        let children = cells[self.sessions.len()..]
            .iter()
            .filter(move |cell| cell.key().path[0] == cells[index].key().path[0]);
        children.chain([&cells[index]])
    }

    /// `sent` has each session's last request, and whether that was to write its record.
    fn decide(
        &self,
        goal: &Goal,
        view: &View<'_, Entry>,
        was_refused: bool,
        sent: &mut [(Asked, bool)],
    ) -> Result<Decision<Entry, Verdict>> {
        // They stay locked, so that no guard starts between a plan that removes it and its commit.
        let mut locals: Vec<_> = self.sessions.iter().map(|session| session.local.lock()).collect();
        for (index, (local, (asked, raced))) in
            locals.iter_mut().zip(&*sent).enumerate().filter(|_| view.fresh)
        {
            // Of several records, only one that has changed is known to have been raced for.
            let is_culprit = sent.len() == 1 || view.cells[index].version() != local.queue.record.version();
            if was_refused {
                local.refused(*raced && is_culprit);
            }
            if view.untraceable {
                local.doubt_releases();
            }
            local.learn(self.part(view.cells, index), *asked);
        }
        let (mut all, mut all_effects, mut blocked) =
            (Plan::default(), Vec::with_capacity(locals.len()), None);
        for (session, local) in self.sessions.iter().zip(&mut locals) {
            local.settle();
            // A closed session has forgotten its holds, and would remove them all.
            let Plan { edits, effects, unread } =
                if local.callers.is_closed { Plan::default() } else { local.plan() };
            match (goal, local.callers.committing()) {
                (Goal::Grant | Goal::Data(_), _) if local.callers.is_closed => return Err(stopped()),
                (Goal::Grant, _) if !effects.grants => blocked = blocked.or(Some(session.name.clone())),
                (Goal::Data(_), None) => {
                    return Err(Error::Lost { name: session.name.to_string(), reason: LossReason::Revoked });
                }
                // A release that has begun goes through for as long as the store still has the holder.
                (_, Some(hold)) if hold.commit == Some(false) => hold.lease.check()?,
                _ => {}
            }
            all.edits.extend(edits);
            all.unread.extend(unread);
            all_effects.push(effects);
        }
        let writes = all.unread.is_empty() && blocked.is_none() && !all.edits.is_empty();
        for ((local, effects), sent) in locals.iter_mut().zip(&all_effects).zip(sent) {
            writes.then(|| local.begin_write(effects));
            *sent = (Asked { event: local.event(), at: local.now() }, effects.writes_record);
        }
        let mut keys: Vec<_> = all.edits.iter().map(|(cell, _)| cell.key().clone()).collect();
        keys.sort();
        Ok(match blocked {
            _ if writes => Decision::Edit(all.edits, Ok((keys, all_effects))),
            _ if !all.unread.is_empty() || (blocked.is_some() && !view.fresh) => {
                Decision::ReadAlso(all.unread)
            }
            // A committing hold is always written. If it were not, the data must not count as stored.
            None if matches!(goal, Goal::Data(_)) => return Err(stopped()),
            blocked => Decision::Keep(blocked.map_or(Ok(Default::default()), Err)),
        })
    }
}

impl Drop for Turns {
    /// Also if the update is dropped, as it is when its runtime shuts down.
    fn drop(&mut self) {
        for session in &self.sessions {
            session.update(Local::end_write);
            session.answered.notify_waiters();
        }
    }
}
