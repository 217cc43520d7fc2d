//! A caller's side of a session: its request, and then its hold.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio::task::unconstrained;

use super::plan::Commit;
use super::record::{Holder, Mode, Terms};
use super::session::sync::{Goal, sync};
use super::session::{Session, SessionRef, stopped};
use super::status::{Fence, Status};
use crate::host::{Host, Moment};
use crate::lease::Lease;
use crate::store::Write;
use crate::{Error, LossReason, Result, telemetry};

/// However short the wait, the store gets this long for its first answer: "busy" needs one.
const FIRST_ANSWER: Duration = Duration::from_secs(2);

pub(super) type Watcher = Arc<dyn Fn(&Status) + Send + Sync>;

/// How long a caller waits.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    No,
    Until { deadline: Moment },
    Forever,
}

impl Wait {
    pub(super) fn at_most(limit: Duration, host: &Host) -> Self {
        if limit.is_zero() { Self::No } else { Self::Until { deadline: host.after(limit) } }
    }

    /// Completes when the caller's time is up.
    pub(super) async fn end(self, host: &Host) {
        match self {
            Self::No => {}
            Self::Until { deadline } => host.sleep_until(deadline).await,
            Self::Forever => std::future::pending().await,
        }
    }

    pub(super) fn is_over(self, host: &Host) -> bool {
        match self {
            Self::No => true,
            Self::Until { deadline } => host.now() >= deadline,
            Self::Forever => false,
        }
    }

    /// When a request that is made now stops waiting for a store that does not answer.
    fn last_moment(self, host: &Host) -> Option<Moment> {
        if let Self::Until { deadline } = self { Some(deadline.max(host.after(FIRST_ANSWER))) } else { None }
    }
}

/// A request. Dropping it undoes it, even if it has just been granted.
struct Request {
    session: Option<SessionRef>,
    number: u64,
    mode: Mode,
    answer: oneshot::Receiver<Result<(Fence, Arc<Lease>)>>,
}

impl Request {
    fn new(session: SessionRef, terms: Arc<Terms>, waits: bool, deadline: Option<Moment>) -> Self {
        let ((reply, answer), mode) = (oneshot::channel(), terms.mode);
        let number = session.update(|local| local.enqueue(terms, waits, deadline, reply));
        Self { session: Some(session), number, mode, answer }
    }

    fn into_grant(mut self, (fence, lease): (Fence, Arc<Lease>)) -> Result<Grant> {
        let (session, number, mode) = (self.session.take().ok_or_else(stopped)?, self.number, self.mode);
        Ok(Grant {
            seat: Seat { session, number, mode, fence, lease, commits: Arc::default() },
            used_since: None,
        })
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(session) = &self.session {
            session.update(|local| local.withdraw(self.number));
        }
    }
}

/// Completes once it is past `moment`, if there is one, and the store is not answering.
async fn outage_after(session: &Session, moment: Option<Moment>) -> Error {
    let (link, Some(mut moment)) = (&session.registry.link, moment) else {
        return std::future::pending().await;
    };
    loop {
        link.host.sleep_until(moment).await;
        let local = session.local.lock();
        if let Some(error) = local.outage_error() {
            return error;
        }
        moment = local.outage.silent_at(link.round_trip()).unwrap_or_else(|| link.host.after(FIRST_ANSWER));
    }
}

/// Refers to a hold, without owning it.
#[derive(Clone)]
pub(super) struct Seat {
    pub(super) session: SessionRef,
    number: u64,
    pub(super) mode: Mode,
    pub(super) fence: Fence,
    pub(super) lease: Arc<Lease>,
    /// Has a weak reference for each commit of data that may have landed without its caller knowing.
    commits: Arc<()>,
}

/// Owns a hold. Dropping it releases the hold in the background.
pub(super) struct Grant {
    pub(super) seat: Seat,
    /// Until a caller has had it, there was no hold, and so no minimum hold.
    pub(super) used_since: Option<Moment>,
}

impl Grant {
    /// Takes one name. Unless it `queues`, it makes a single try, for which `wait` only bounds the time.
    pub(super) async fn acquire(
        session: SessionRef,
        terms: Arc<Terms>,
        (wait, queues): (Wait, bool),
        watcher: Option<&Watcher>,
    ) -> Result<Self> {
        let shared = Arc::clone(&session);
        let host = &shared.registry.link.host;
        let last_moment = wait.last_moment(host);
        let mut request = Request::new(session, terms, queues && !matches!(wait, Wait::No), last_moment);
        let number = request.number;
        let time_out = async {
            wait.end(host).await;
            shared.update(|local| local.stop_waiting(number));
            // Lets a refusal be seen before an outage.
            tokio::task::yield_now().await;
            outage_after(&shared, last_moment).await
        };
        let report = async {
            let Some(watcher) = watcher else { return std::future::pending().await };
            loop {
                let answered = shared.answered.notified();
                let status = shared.local.lock().status_for(number);
                status.iter().for_each(|status| watcher(status));
                answered.await;
            }
        };
        let answer = tokio::select! {
            biased;
            answer = &mut request.answer => answer.unwrap_or_else(|_| Err(stopped())),
            outage = time_out => Err(outage),
            never = report => never,
        };
        request.into_grant(answer?)
    }

    /// Takes all of `sessions` in one commit, or else returns the name of one that needs a closer look.
    pub(super) async fn acquire_together(
        sessions: Vec<SessionRef>,
        terms: &Arc<Terms>,
        wait: Wait,
    ) -> Result<Result<Vec<Self>, Arc<str>>> {
        let shared: Vec<_> = sessions.iter().map(|session| Arc::clone(session)).collect();
        let (first, host) = (shared[0].clone(), shared[0].registry.link.host.clone());
        let last_moment = wait.last_moment(&host);
        let attempt = async {
            let is_wanted = |session: &&Arc<Session>| session.local.lock().is_in_use();
            if let Some(session) = shared.iter().find(is_wanted) {
                return Ok(Err(session.name.clone()));
            }
            let turns = take_turns(&shared).await;
            let request = |session| Request::new(session, terms.clone(), false, last_moment);
            let requests: Vec<_> = sessions.into_iter().map(request).collect();
            let goal = Goal::Grant(requests.iter().map(|request| request.number).collect());
            let synced = host.finish(async move {
                let _turns = turns;
                sync(&shared, goal).await.map(|blocked| blocked.map(|index| shared[index].name.clone()))
            });
            if let Some(name) = synced.await.ok_or_else(stopped)?.map_err(Error::into_failure)? {
                return Ok(Err(name));
            }
            // A grant that came too late to use is missing, and is asked for again.
            let granted = |mut request: Request| {
                Some(request.answer.try_recv().ok()?.and_then(|grant| request.into_grant(grant)))
            };
            requests.into_iter().filter_map(granted).collect::<Result<_>>().map(Ok)
        };
        tokio::select! {
            biased;
            answer = attempt => answer,
            outage = outage_after(&first, last_moment) => Err(outage),
        }
    }

    /// Leaves the holds to whoever gets the handle. Returns each as the store has it, and its
    /// record's version if deleting that releases it.
    pub(super) async fn detach(grants: &[&Self]) -> Result<Vec<(Holder, Option<u64>)>> {
        let sessions: Vec<_> = grants.iter().map(|grant| Arc::clone(&grant.seat.session)).collect();
        let _turns = take_turns(&sessions).await;
        let entry = |Self { seat, .. }: &&Self| {
            let mut local = seat.session.local.lock();
            seat.lease.check()?;
            let stored = local.hold(seat.number).map(|hold| hold.seat);
            stored
                .and_then(|stored| local.queue.entry(local.id, stored))
                .ok_or_else(|| seat.lease.error(LossReason::Revoked))
        };
        let entries = grants.iter().map(entry).collect::<Result<_>>()?;
        grants.iter().for_each(|Self { seat, .. }| seat.session.update(|local| local.detach(seat.number)));
        Ok(entries)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let Seat { session, number, .. } = &self.seat;
        let Some(since) = self.used_since else { return session.update(|local| local.withdraw(*number)) };
        session.update(|local| local.leave(*number, None));
        telemetry::held(session.registry.link.host.now().saturating_sub(since));
    }
}

impl Seat {
    /// Whether to stop the holder's work now would hide the outcome of a commit.
    pub(super) fn has_unreported_commit(&self) -> bool {
        Arc::weak_count(&self.commits) > 0
    }

    pub(super) fn renews(&self) -> bool {
        self.session.local.lock().hold(self.number).is_some_and(|hold| hold.terms.renews)
    }

    pub(super) fn busy(&self) -> Error {
        Error::Busy(Box::new(Status::of(&self.session.local.lock().queue)))
    }

    /// Puts a hold that was renewed while its caller waited for others on the terms asked for.
    pub(super) fn restart(&self, terms: &Arc<Terms>) -> impl Future<Output = Result<()>> {
        self.session.update(|local| local.hold(self.number).map(|hold| hold.terms = terms.clone()));
        self.extend(terms.lease)
    }

    /// Asks at once; the future only waits for the answer.
    pub(super) fn extend(&self, length: Duration) -> impl Future<Output = Result<()>> {
        let (reply, answer) = oneshot::channel();
        self.session.update(|local| local.extend(self.number, length, reply));
        async { answer.await.unwrap_or_else(|_| self.lease.check().and(Err(stopped()))) }
    }

    /// The answer to a release, which this begins if nothing else has.
    fn released(&self) -> oneshot::Receiver<Result<()>> {
        let (reply, answer) = oneshot::channel();
        self.session.update(|local| local.leave(self.number, Some(reply)));
        answer
    }

    /// Asks at once; the future only waits for the answer.
    fn leave(&self) -> impl Future<Output = Result<()>> {
        let (intact, answer) = (self.lease.check(), self.released());
        let vanished = |_| match self.lease.deadline() {
            Err(LossReason::Revoked) => self.lease.check(),
            _ => Err(stopped()),
        };
        async move { intact.and(Ok(answer))?.await.unwrap_or_else(vanished) }
    }
}

/// The sessions' turns. One that is slow in coming is awaited with none in hand, since a session
/// cannot renew its leases without its turn.
async fn take_turns(sessions: &[Arc<Session>]) -> Vec<OwnedMutexGuard<()>> {
    let link = &sessions[0].registry.link;
    let mut slow = 0;
    loop {
        let first = sessions[slow].turn.clone().lock_owned().await;
        let others = sessions.iter().enumerate().filter(|(index, _)| *index != slow);
        // Unconstrained, or tokio's own pauses would make free turns look slow.
        let others = unconstrained(join_all(
            others.map(|(_, other)| other.turn.clone().lock_owned()).collect::<Vec<_>>(),
        ));
        let limit = link.host.after(link.round_trip() * 4 + link.host.jitter(link.round_trip() * 4));
        if let Some(mut turns) = link.host.before(limit, others).await {
            turns.push(first);
            return turns;
        }
        drop(first);
        slow = sessions.iter().position(|session| session.turn.try_lock().is_err()).unwrap_or(slow);
    }
}

/// Writes `data` in the one commit that checks `seats`, and releases those that say so. They are
/// released even if the data is not written.
pub(super) async fn commit(seats: Vec<(Seat, bool)>, data: Vec<Write>) -> Result<()> {
    let sessions: Vec<_> = seats.iter().map(|(seat, _)| Arc::clone(&seat.session)).collect();
    let turns = take_turns(&sessions).await;
    seats.iter().try_for_each(|(seat, _)| seat.lease.check())?;
    let commits: Vec<_> =
        seats.iter().map(|(seat, releases)| Commit { number: seat.number, releases: *releases }).collect();
    for (session, commit) in sessions.iter().zip(&commits) {
        session.local.lock().begin_commit(commit.number, commit.releases);
    }
    let (host, leaving) = (sessions[0].registry.link.host.clone(), seats.clone());
    let mut unreported: Vec<_> = seats.iter().map(|(seat, _)| Arc::downgrade(&seat.commits)).collect();
    let attempt = host.finish(async move {
        let _turns = turns;
        let result = sync(&sessions, Goal::Commit(commits, data)).await;
        if !matches!(result, Ok(_) | Err(Error::OutcomeUnknown(_))) {
            unreported.clear();
        }
        for (seat, _) in &seats {
            seat.session.update(|local| local.end_commit(seat.number));
        }
        (result, unreported)
    });
    let (result, _unreported) = attempt.await.ok_or_else(|| Error::OutcomeUnknown(stopped().to_string()))?;
    if matches!(result, Err(Error::Conflict(_) | Error::Invalid(_))) {
        let leaving = leaving.iter().filter(|(_, releases)| *releases);
        join_all(leaving.map(|(seat, _)| seat.released())).await;
    }
    result.map(drop)
}

/// Releases `seats` in one commit.
pub(super) async fn release_together(seats: Vec<Seat>) -> Result<()> {
    let sessions: Vec<_> = seats.iter().map(|seat| Arc::clone(&seat.session)).collect();
    // A single session's own task does this best: it can merge the release with others.
    let turns = if sessions.len() > 1 { take_turns(&sessions).await } else { Vec::new() };
    let releases: Vec<_> = seats.iter().map(Seat::leave).collect();
    if !turns.is_empty() {
        // The seats keep the sessions open.
        let (host, held) = (sessions[0].registry.link.host.clone(), (turns, seats.clone()));
        drop(host.finish(async move {
            let _held = held;
            sync(&sessions, Goal::Routine).await
        }));
    }
    join_all(releases).await.into_iter().collect()
}
