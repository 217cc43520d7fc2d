//! A caller's side of a session: its request, and then its hold.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::callers::{Callers, Commit, Phase, RequestOptions};
use super::handle::Handle;
use super::record::Terms;
use super::session::{Committer, Goal, Registry, Session, stopped};
use crate::host::{Host, Moment, ShutdownGuard};
use crate::lease::Lease;
use crate::store::Write;
use crate::{Error, Fence, LossReason, Mode, Result, Status};

/// However short the wait, the store gets this long for its first answer: "busy" needs one.
const FIRST_ANSWER: Duration = Duration::from_secs(2);

pub(super) type Watcher = Arc<dyn Fn(&Status) + Send + Sync>;

/// When a request that is made now stops waiting for a store that does not answer. A single try,
/// whose `deadline` is zero, leaves that to the client's timeouts.
pub(super) fn last_moment(host: &Host, deadline: Moment) -> Option<Moment> {
    (Moment::ZERO < deadline && deadline < Moment::MAX).then(|| deadline.max(host.after(FIRST_ANSWER)))
}

/// A request. Dropping it undoes it, even if it has just been granted.
struct PendingRequest {
    session: Option<Arc<Session>>,
    number: u64,
    answer: oneshot::Receiver<Result<(Fence, Arc<Lease>)>>,
}

impl PendingRequest {
    fn into_grant(mut self, mode: Mode, (fence, lease): (Fence, Arc<Lease>)) -> Result<Grant> {
        let (session, number) = (self.session.take().ok_or_else(stopped)?, self.number);
        Ok(Grant { hold: HoldRef { session, number, mode, fence, lease, commits: Arc::default() } })
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        if let Some(session) = &self.session {
            session.update(|state| state.withdraw(self.number));
        }
    }
}

/// Completes once it is past `moment`, if there is one, and the store is not answering.
async fn outage_after(sessions: &[Arc<Session>], moment: Option<Moment>) -> Error {
    let (link, mut moment) = (&sessions[0].registry.link, moment.unwrap_or(Moment::MAX));
    loop {
        link.host.sleep_until(moment).await;
        let now = link.host.now();
        moment = now + FIRST_ANSWER;
        for state in sessions.iter().map(|session| session.state.lock()) {
            if let Some(error) = state.outage_error() {
                return error;
            }
            let silences = [&state.outage, &state.commits].map(|outage| outage.silent_at(link.round_trip()));
            moment = silences.into_iter().flatten().filter(|at| *at > now).fold(moment, Moment::min);
        }
    }
}

/// Refers to a hold, without owning it.
#[derive(Clone)]
pub(super) struct HoldRef {
    pub(super) session: Arc<Session>,
    number: u64,
    pub(super) mode: Mode,
    pub(super) fence: Fence,
    pub(super) lease: Arc<Lease>,
    /// Has a weak reference for each commit of data that may have landed without its caller knowing.
    commits: Arc<()>,
}

/// Owns a hold. Dropping it releases the hold in the background.
pub(super) struct Grant {
    pub(super) hold: HoldRef,
}

impl Grant {
    /// Takes one name. Unless it `queues`, it makes a single try, for which `deadline` only bounds the time.
    /// [`Error::Lost`] means that several grants in a row had expired on arrival.
    pub(super) async fn acquire(
        registry: &Arc<Registry>,
        name: &Arc<str>,
        terms: &Arc<Terms>,
        (deadline, queues): (Moment, bool),
        watcher: Option<&Watcher>,
    ) -> Result<Self> {
        let (host, (reply, answer)) = (&registry.link.host, oneshot::channel());
        let (last, waits) = (last_moment(host, deadline), queues && !deadline.is_zero());
        let options = RequestOptions { terms: terms.clone(), waits, is_joint: false, deadline: last };
        let (session, number) = registry.enter(name, |state| state.enqueue(options, reply));
        let mut request = PendingRequest { session: Some(session.clone()), number, answer };
        let time_out = async {
            host.sleep_until(if waits { deadline } else { last.unwrap_or(Moment::MAX) }).await;
            session.update(|state| state.stop_waiting(number));
            // Lets a refusal be seen before an outage.
            tokio::task::yield_now().await;
            outage_after(std::slice::from_ref(&session), last).await
        };
        let report = async {
            let Some(watcher) = watcher else { return std::future::pending().await };
            loop {
                let answered = session.answered.notified();
                let status = session.state.lock().status_for(number);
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
        request.into_grant(terms.mode, answer?)
    }

    /// Takes all of `names` in one commit, or else returns one that needs a closer look.
    pub(super) async fn acquire_together(
        registry: &Arc<Registry>,
        names: &[&Arc<str>],
        terms: &Arc<Terms>,
        deadline: Moment,
    ) -> Result<Result<Vec<Self>, Arc<str>>> {
        let enter = |name: &&Arc<str>| registry.enter(name, |state| state.touch(terms.lease)).0;
        let (host, sessions): (_, Vec<_>) = (&registry.link.host, names.iter().map(enter).collect());
        let options = RequestOptions {
            terms: terms.clone(),
            waits: false,
            is_joint: true,
            deadline: last_moment(host, deadline),
        };
        let last = options.deadline;
        let begin = async move |committer: Arc<Committer>| {
            unfit(&committer.sessions).map_or(Ok(()), Err)?;
            let request = |session: &Arc<Session>| {
                let (reply, answer) = oneshot::channel();
                let number = session.update(|state| state.enqueue(options.clone(), reply));
                PendingRequest { session: Some(session.clone()), number, answer }
            };
            let requests: Vec<_> = committer.sessions.iter().map(request).collect();
            let host = committer.sessions[0].registry.link.host.clone();
            Ok((requests, host.finish(committer.commit(Goal::Grant))))
        };
        let attempt = async {
            // A session that is in use can keep its commit lock for long, so it is not waited for.
            let begun = match unfit(&sessions) {
                Some(name) => Err(name),
                None => with_committer(sessions.clone(), begin).await.ok_or_else(stopped)?,
            };
            let (requests, committed) = match begun {
                Ok((requests, commit)) => (requests, commit.await.ok_or_else(stopped)?),
                Err(name) => return Ok(Err(name)),
            };
            if let Some(name) = committed.map_err(Error::into_failure)? {
                return Ok(Err(name));
            }
            // A grant that came too late to use is missing, and is asked for again.
            let granted = |mut request: PendingRequest| {
                Some(request.answer.try_recv().ok()?.and_then(|grant| request.into_grant(terms.mode, grant)))
            };
            requests.into_iter().filter_map(granted).collect::<Result<_>>().map(Ok)
        };
        tokio::select! {
            biased;
            answer = attempt => answer,
            outage = outage_after(&sessions, last) => Err(outage),
        }
    }
}

/// The name of a session that cannot take part in a joint grant.
fn unfit(sessions: &[Arc<Session>]) -> Option<Arc<str>> {
    let is_unfit = |callers: &Callers| callers.is_closed || !callers.is_idle();
    sessions
        .iter()
        .find(|session| is_unfit(&session.state.lock().callers))
        .map(|session| session.name.clone())
}

impl Drop for Grant {
    fn drop(&mut self) {
        let HoldRef { session, number, lease, .. } = &self.hold;
        session.update(|state| state.give_up(*number, lease.is_used()));
    }
}

impl HoldRef {
    /// Whether to stop the holder's work now would hide the outcome of a commit.
    pub(super) fn has_unreported_commit(&self) -> bool {
        Arc::weak_count(&self.commits) > 0
    }

    pub(super) fn renews(&self) -> bool {
        self.session.state.lock().callers.hold(self.number).is_some_and(|hold| hold.terms.renews)
    }

    pub(super) fn busy(&self) -> Error {
        self.session.state.lock().busy()
    }

    /// Puts a hold that was renewed while its caller waited for others on the terms asked for.
    pub(super) fn restart(&self, terms: &Arc<Terms>) -> impl Future<Output = Result<()>> {
        self.session.update(|state| state.callers.hold(self.number).map(|hold| hold.terms = terms.clone()));
        self.extend(terms.lease)
    }

    /// Asks at once; the future only waits for the answer.
    pub(super) fn extend(&self, length: Duration) -> impl Future<Output = Result<()>> {
        let (reply, answer) = oneshot::channel();
        self.session.update(|state| state.extend(self.number, length, reply));
        async { answer.await.unwrap_or_else(|_| self.lease.check().and(Err(stopped()))) }
    }

    /// The answer to a release, which this begins if nothing else has.
    fn released(&self) -> oneshot::Receiver<Result<()>> {
        let (reply, answer) = oneshot::channel();
        self.session.update(|state| state.leave(self.number, Some(reply)));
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

/// Runs `work` with the commit locks of `sessions`, which are in order of name, unless its caller has gone by then. That is on the
/// client's own thread: a caller whose executor is blocked would keep them, and so stop renewals.
async fn with_committer<T: Send + 'static, F: Future<Output = T> + Send>(
    sessions: Vec<Arc<Session>>,
    work: impl FnOnce(Arc<Committer>) -> F + Send + 'static,
) -> Option<T> {
    let (host, (mut wanted, _caller)) = (sessions[0].registry.link.host.clone(), oneshot::channel::<()>());
    let run = async move {
        let take = async {
            let mut turns = Vec::new();
            for session in &sessions {
                turns.push(session.callers_turn.lock().await);
            }
            (Committer::take(sessions.clone()).await, turns)
        };
        let (committer, _turns) = tokio::select! {
            biased;
            () = wanted.closed() => return None,
            taken = take => taken,
        };
        Some(work(committer).await)
    };
    host.finish(run).await.flatten()
}

fn sessions_of<'a>(holds: impl IntoIterator<Item = &'a HoldRef>) -> Vec<Arc<Session>> {
    holds.into_iter().map(|hold| hold.session.clone()).collect()
}

/// Writes `data` in the one commit that checks `holds`, and releases those that say so. They are
/// released even if the data is not written.
pub(super) async fn commit(holds: Vec<(HoldRef, bool)>, data: Vec<Write>) -> Result<()> {
    let (checked, unreported): (_, Vec<_>) =
        (holds.clone(), holds.iter().map(|(hold, _)| Arc::downgrade(&hold.commits)).collect());
    let attempt = with_committer(sessions_of(holds.iter().map(|(hold, _)| hold)), async |committer| {
        for (hold, releases) in checked {
            let commit = if releases { Commit::Releases } else { Commit::Keeps };
            // In one step, so that no heir starts between the check and the commit.
            hold.session.update(|state| {
                hold.lease.check()?;
                state.callers.hold(hold.number).into_iter().for_each(|own| own.commit = Some(commit));
                releases.then(|| state.leave(hold.number, None));
                state.freshness.is_writing = true;
                Result::<()>::Ok(())
            })?;
        }
        match committer.commit(Goal::Data(data)).await {
            result @ (Ok(_) | Err(Error::OutcomeUnknown(_))) => Ok((result, unreported)),
            Err(error) => Err(error),
        }
    });
    let result = attempt.await.ok_or_else(|| Error::OutcomeUnknown(stopped().cause()))?;
    if matches!(result, Err(Error::Conflict(_) | Error::Invalid(_))) {
        join_all(holds.iter().filter(|(_, releases)| *releases).map(|(hold, _)| hold.released())).await;
    }
    result?.0.map(drop)
}

/// Releases `holds` in one commit.
pub(super) async fn release_together(holds: Vec<HoldRef>) -> Result<()> {
    // A single session's own task does this best: it can merge the release with others.
    if holds.len() < 2 {
        return join_all(holds.iter().map(HoldRef::leave)).await.into_iter().collect();
    }
    let released = with_committer(sessions_of(&holds), async move |committer| {
        let releases: Vec<_> = holds.iter().map(HoldRef::leave).collect();
        // The callers have been told of any error.
        let _ = committer.commit(Goal::Routine).await;
        join_all(releases).await.into_iter().collect()
    });
    released.await.ok_or_else(stopped)?
}

/// Leaves the holds to whoever gets the handle.
pub(super) async fn detach(holds: Vec<HoldRef>) -> Result<Handle> {
    let detached = with_committer(sessions_of(&holds), async move |_committer| {
        let mut handle = Handle::new(&holds[0].session.registry);
        for HoldRef { session, number, lease, .. } in &holds {
            let mut state = session.state.lock();
            let serial = lease.check().and(state.callers.hold(*number).ok_or_else(stopped))?.serial;
            handle.add(&state.queue, (state.id, serial))?;
        }
        for hold in &holds {
            // Both at once, or an heir could take the guard's end for a release.
            hold.session.update(|state| {
                let own = state.callers.hold(hold.number).filter(|own| own.phase == Phase::Held);
                own.into_iter().for_each(|own| own.phase = Phase::Detached);
                hold.lease.end(LossReason::Released);
            });
        }
        let registry = holds[0].session.registry.clone();
        Result::<_>::Ok(Unclaimed {
            handle: Some(handle),
            _shutdown_guard: registry.link.host.delay_shutdown(),
            registry,
        })
    });
    detached.await.ok_or_else(stopped)??.handle.take().ok_or_else(stopped)
}

/// A handle on its way to the caller. If that is cancelled, its locks are released.
struct Unclaimed {
    handle: Option<Handle>,
    registry: Arc<Registry>,
    _shutdown_guard: ShutdownGuard,
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some(handle) = self.handle.take() {
            drop(self.registry.link.host.finish(handle.release(self.registry.clone())));
        }
    }
}
