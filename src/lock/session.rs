//! One client's I/O for one name.
//!
//! Callers only leave their requests in the [`SessionState`]. Its task brings the store into
//! agreement with them, so a caller can be cancelled anywhere without cutting a write short.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard, Semaphore};
use tokio::task::unconstrained;
use tracing::Instrument;

use super::callers::{Callers, Commit};
use super::fetch::{Fetch, Next};
use super::plan::{Effects, Plan};
use super::queue::{Action, delete, renew};
use super::record::{Entry, Place, TICKET_KIND};
use super::state::{Asked, SessionState};
use crate::host::Moment;
use crate::lease::PerKey;
use crate::store::{
    Cell, Decision, Key, Link, Observer, Reads, Update, Updated, View, Write, is_newer_format,
};
use crate::{Cause, Error, LossReason, Result};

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
    sessions: PerKey<Arc<str>, Session>,
    updates: Semaphore,
}

pub(super) struct Session {
    pub(super) name: Arc<str>,
    pub(super) registry: Arc<Registry>,
    pub(super) state: Mutex<SessionState>,
    /// Held for each update: a session has one commit under way at a time.
    commit_lock: Arc<tokio::sync::Mutex<()>>,
    /// Callers queue here for the commit lock, so that a renewal is never behind more than one of them.
    pub(super) callers_turn: tokio::sync::Mutex<()>,
    /// Tells waiting callers that the store has answered.
    pub(super) answered: Notify,
    /// Tells the task that there may be work.
    wake: Notify,
}

impl Registry {
    pub(crate) fn new(link: Arc<Link>, kind: String, owner: String, address: String) -> Arc<Self> {
        let (owner, updates) = (owner.into(), Semaphore::new(UPDATES_AT_ONCE));
        Arc::new(Self { link, kind, owner, address, sessions: PerKey::default(), updates })
    }

    pub(super) fn key(&self, name: &str) -> Key {
        Key::new(&self.kind, name)
    }

    /// [Updates](Session::update) the session for `name`, which is started if there is none.
    pub(super) fn enter<T>(
        self: &Arc<Self>,
        name: &Arc<str>,
        change: impl FnOnce(&mut SessionState) -> T,
    ) -> (Arc<Session>, T) {
        let mut task = None;
        let start = || {
            let (state, (commit_lock, callers_turn, answered, wake)) =
                (SessionState::new(self.link.clone(), self.key(name)).into(), Default::default());
            let session = Session {
                name: name.clone(),
                registry: self.clone(),
                state,
                commit_lock,
                callers_turn,
                answered,
                wake,
            };
            task.insert(Task(Arc::new(session))).0.clone()
        };
        let entered = self.sessions.enter(name, start, |session| session.update(change));
        // Only now, as a runtime that is shutting down drops the task at once, which retires it.
        task.map(|task| self.link.host.spawn(async move { task.run().await }));
        entered
    }

    /// As [`Link::fail_if_down`], unless one of this client's own guards may be the call's answer.
    pub(super) async fn fail_if_down(&self, names: &[Arc<str>]) -> Result<()> {
        let is_held = |session: Arc<Session>| session.state.lock().callers.valid_holds().next().is_some();
        match self.link.fail_if_down().await {
            Err(_) if names.iter().any(|name| self.sessions.get(name).is_some_and(is_held)) => Ok(()),
            result => result,
        }
    }

    /// Follows up a change to `name` that was made outside its session. If the record is
    /// `untidy`, a session is started to hand the lock on or clear it away.
    pub(super) fn follow_up(self: &Arc<Self>, name: &str, untidy: bool) {
        let name = name.into();
        if untidy || self.sessions.get(&name).is_some() {
            self.enter(&name, SessionState::follow_up);
        }
    }
}

pub(super) fn stopped() -> Error {
    Error::Unavailable("the runtime that served this lock has shut down".into())
}

impl Session {
    /// Changes the state, and lets the task see to the consequences.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut SessionState) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.wake.notify_one();
        result
    }

    async fn fetch(self: Arc<Self>, fetch: Fetch, asked: Asked, how: Reads) {
        let (link, key) = (&self.registry.link, self.registry.key(&self.name));
        let (mut cells, mut listing) = (Vec::new(), None);
        let fetched = match &fetch {
            Fetch::Poll => read(link, &[key], &how).await.map(|read| cells = read),
            Fetch::Lookup(keys) => read(link, keys, &how).await.map(|read| cells = read),
            Fetch::List { from, limit } => {
                let names = link.children((&key, TICKET_KIND), from.clone(), *limit, &how).await;
                names.map(|names| listing = Some((names.len() < *limit, names)))
            }
        };
        self.update(|state| {
            state.end_fetch(&fetch);
            match (fetched, listing) {
                (Err(error), _) => state.failed(&error),
                (_, Some((is_whole, names))) => state.learn_names(&names, is_whole, asked),
                _ => state.learn(cells.iter(), asked),
            }
            if !state.freshness.is_writing {
                state.reconcile();
            }
        });
        self.answered.notify_waiters();
    }

    /// Renews or releases one hold's share, beside another's commit of data.
    async fn write_share(self: Arc<Self>, (number, share, how): (u64, Cell<Entry>, Update)) {
        let decide = |view: &View<'_, Entry>| {
            let (share, mut state) = (&view.cells[0], self.state.lock());
            // Asked each time, as the hold may since have been detached, or have begun a commit of its own.
            let (now, hold) = (state.now(), state.callers.hold(number).filter(|hold| hold.can_write_share()));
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
        self.update(|state| state.end_share_write(number, &cells[0], ended));
    }
}

impl Observer for Session {
    fn troubled(&self, cause: &Cause) {
        self.state.lock().troubled(cause);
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
        // A client can have a great many of these tasks, so everything but their long waits is boxed.
        loop {
            match self.start_jobs() {
                (Next::Write, _) => {
                    let committer = Box::pin(self.committer()).await;
                    let _slot = self.0.registry.updates.acquire().await;
                    // The callers have been told of any error.
                    let _ = Box::pin(committer.commit(Goal::Routine).instrument(self.span())).await;
                }
                (Next::Wait, alarm) => self.wait(alarm).await,
                (Next::Retire, _) if Box::pin(self.retire()).await => return,
                (Next::Retire, _) => {}
            }
        }
    }

    async fn wait(&self, alarm: Moment) {
        self.0.registry.link.host.before(alarm, self.0.wake.notified()).await;
    }

    fn span(&self) -> tracing::Span {
        tracing::debug_span!("lock", name = &*self.0.name)
    }

    async fn committer(&self) -> Arc<Committer> {
        // A commit of data can have the commit lock, and the other holds still need serving.
        let serve = async {
            loop {
                self.wait(self.start_jobs().1).await;
            }
        };
        tokio::select! {
            biased;
            committer = Committer::take(vec![self.0.clone()]) => committer,
            never = serve => never,
        }
    }

    /// Takes the session out of the registry, unless a caller has come meanwhile.
    async fn retire(&self) -> bool {
        let _guard = self.0.commit_lock.lock().await;
        self.0.registry.sessions.retire(&self.0.name, &self.0, || {
            let mut state = self.0.state.lock();
            state.callers.is_closed = state.next() == Next::Retire;
            state.callers.is_closed
        })
    }

    /// Starts the requests that need no commit lock. Returns what to do beside them, and when to think again.
    fn start_jobs(&self) -> (Next, Moment) {
        // This pass takes in every change so far, so none of them needs another.
        self.0.wake.notified().now_or_never();
        let (session, mut state, mut jobs) = (&self.0, self.0.state.lock(), Vec::new());
        let now = state.now();
        if !state.freshness.is_writing {
            state.reconcile();
        }
        let next = state.next();
        while let Some(fetch) = state.next_fetch(next) {
            let how = Reads { urgency: state.urgency().awaited(), observer: Some(session.clone()) };
            let asked = state.begin_fetch(&fetch);
            jobs.push(session.clone().fetch(fetch, asked, how).boxed());
        }
        jobs.extend(
            state.begin_share_writes().into_iter().map(|write| session.clone().write_share(write).boxed()),
        );
        let alarm = state.timers().filter(|moment| *moment > now).min().unwrap_or(Moment::MAX);
        drop(state);
        jobs.into_iter().for_each(|job| drop(session.registry.link.host.spawn(job)));
        (next, alarm)
    }
}

impl Drop for Task {
    /// A client in memory can outlive a runtime. Its callers must then not wait for this task.
    fn drop(&mut self) {
        self.0.registry.sessions.retire(&self.0.name, &self.0, || true);
        self.0.state.lock().callers = Callers { is_closed: true, ..Callers::default() };
    }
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
pub(super) struct Committer {
    pub(super) sessions: Vec<Arc<Session>>,
    _guards: Vec<OwnedMutexGuard<()>>,
}

/// The keys that a commit writes, in order, and each session's effects, or else the name that cannot be granted.
type Verdict = Result<(Vec<Key>, Vec<Effects>), Arc<str>>;

impl Committer {
    /// A commit lock that is slow in coming is awaited with none in hand, since a session cannot renew its
    /// leases without it.
    pub(super) async fn take(sessions: Vec<Arc<Session>>) -> Arc<Self> {
        let (link, mut slow) = (sessions[0].registry.link.clone(), 0);
        loop {
            let first = sessions[slow].commit_lock.clone().lock_owned().await;
            let others = sessions.iter().filter(|other| other.name != sessions[slow].name);
            // Unconstrained, or tokio's own pauses would make free ones look slow.
            let others = unconstrained(join_all(
                others.map(|other| other.commit_lock.clone().lock_owned()).collect::<Vec<_>>(),
            ));
            let limit = link.host.after(link.round_trip() * 4 + link.host.jitter(link.round_trip() * 4));
            if let Some(others) = link.host.before(limit, others).await {
                return Arc::new(Self { sessions, _guards: others.into_iter().chain([first]).collect() });
            }
            drop(first);
            slow =
                sessions.iter().position(|session| session.commit_lock.try_lock().is_err()).unwrap_or(slow);
        }
    }

    /// Commits the sessions' plans. Returns the name that stood in the way of a [`Goal::Grant`].
    pub(super) async fn commit(self: Arc<Self>, mut goal: Goal) -> Result<Option<Arc<str>>> {
        let data = if let Goal::Data(data) = &mut goal { std::mem::take(data) } else { Vec::new() };
        let mut how = Update { data, skips_backoff: true, observer: Some(self.clone()), ..Update::default() };
        let (mut cells, mut sent) = (Vec::with_capacity(self.sessions.len()), Vec::new());
        for mut state in self.sessions.iter().map(|session| session.state.lock()) {
            how.contended |= state.queue.record.lock().mark().is_some() || state.race.lost > 0;
            how.urgency = how.urgency.min(state.commit_urgency());
            cells.push(state.queue.record.clone());
            sent.push((state.begin_request(), false));
        }
        let mut conflicts = 0;
        let renewal = how.urgency.is_renewal().then_some(sent[0].0.at);
        let decide = |view: &View<'_, Entry>| {
            let was_refused = view.conflicts > std::mem::replace(&mut conflicts, view.conflicts);
            self.decide(&goal, view, was_refused, &mut sent)
        };
        let updated = self.sessions[0].registry.link.update(&mut cells, how, decide).await;
        let states = self.sessions.iter().map(|session| session.state.lock()).enumerate();
        let Updated { value, sent: landed, was_read, may_insert_late } = updated.inspect_err(|error| {
            for (index, mut state) in states.clone() {
                state.write_failed(error, self.part(&cells, index));
                // Other callers have no part in a joint goal's failure. Nor has one that came during a
                // renewal, whose tries are in no hurry.
                let came_since = renewal.is_some_and(|began| state.activity.used_at >= began);
                (matches!(goal, Goal::Routine) && !came_since).then(|| state.failed(error));
            }
        })?;
        let ((written, effects), blocked) =
            value.map_or_else(|name| (Default::default(), Some(name)), |done| (done, None));
        let mut effects = effects.into_iter();
        for (index, mut state) in states {
            state.commits.answered();
            if let Some((effects, landed)) = effects.next().zip(landed) {
                let seen = self
                    .part(&cells, index)
                    .filter(|cell| was_read || written.binary_search(cell.key()).is_ok());
                state.learn(seen, sent[index].0);
                state.landed(effects, landed);
            }
            if may_insert_late {
                state.note_pending_commit(self.part(&cells, index));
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
        let mut states: Vec<_> = self.sessions.iter().map(|session| session.state.lock()).collect();
        for (index, (state, (asked, raced))) in
            states.iter_mut().zip(&*sent).enumerate().filter(|_| view.fresh)
        {
            // Of several records, only one that has changed is known to have been raced for.
            let is_culprit = sent.len() == 1 || view.cells[index].version() != state.queue.record.version();
            if was_refused {
                state.refused(*raced && is_culprit);
            }
            if view.untraceable {
                state.note_pending_releases();
            }
            state.learn(self.part(view.cells, index), *asked);
        }
        let (mut all, mut all_effects, mut blocked) =
            (Plan::default(), Vec::with_capacity(states.len()), None);
        for (session, state) in self.sessions.iter().zip(&mut states) {
            state.reconcile();
            // A closed session has forgotten its holds, and would remove them all.
            let Plan { edits, effects, unread } =
                if state.callers.is_closed { Plan::default() } else { state.plan() };
            match (goal, state.callers.committing()) {
                (Goal::Grant | Goal::Data(_), _) if state.callers.is_closed => return Err(stopped()),
                (Goal::Grant, _) if !effects.grants => blocked = blocked.or(Some(session.name.clone())),
                (Goal::Data(_), None) => {
                    return Err(Error::Lost { name: session.name.to_string(), reason: LossReason::Revoked });
                }
                // A release that has begun goes through for as long as the store still has the holder.
                (_, Some(hold)) if hold.commit == Some(Commit::Keeps) => {
                    hold.check_checkpoint(view.stalls > 1)?
                }
                _ => {}
            }
            all.edits.extend(edits);
            all.unread.extend(unread);
            all_effects.push(effects);
        }
        let writes = all.unread.is_empty() && blocked.is_none() && !all.edits.is_empty();
        let reads = !all.unread.is_empty() || (blocked.is_some() && !view.fresh);
        // After any other decision only a barrier can follow, and the cells are then no newer than they were.
        for ((state, effects), sent) in
            states.iter_mut().zip(&all_effects).zip(sent).filter(|_| writes || reads)
        {
            writes.then(|| state.begin_write(effects));
            *sent = (state.begin_request(), effects.writes_record);
        }
        let mut keys: Vec<_> = all.edits.iter().map(|(cell, _)| cell.key().clone()).collect();
        keys.sort();
        Ok(match blocked {
            _ if writes => Decision::Edit(all.edits, Ok((keys, all_effects))),
            _ if reads => Decision::ReadAlso(all.unread),
            // A committing hold is always written. If it were not, the data must not count as stored.
            None if matches!(goal, Goal::Data(_)) => return Err(stopped()),
            blocked => Decision::Keep(blocked.map_or(Ok(Default::default()), Err)),
        })
    }
}

impl Observer for Committer {
    fn troubled(&self, cause: &Cause) {
        self.sessions.iter().for_each(|session| session.troubled(cause));
    }

    fn held_up_lease_end(&self) -> Option<Moment> {
        self.sessions.iter().filter_map(|session| session.state.lock().callers.held_up_lease_end()).min()
    }
}

impl Drop for Committer {
    /// Also if the update is dropped, as it is when its runtime shuts down.
    fn drop(&mut self) {
        for session in &self.sessions {
            session.update(SessionState::end_write);
            session.answered.notify_waiters();
        }
    }
}
