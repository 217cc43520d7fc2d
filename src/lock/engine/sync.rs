//! Runs the update loop for one line, or for several in one commit.

use std::sync::Arc;

use tokio::sync::{OwnedMutexGuard, oneshot};

use super::grant::{Grant, Seated, Ticket};
use super::plan::{Effects, Plan};
use super::{Line, LineRef};
use crate::lock::state::{Need, State, Terms};
use crate::lock::status::Status;
use crate::store::{Change, Decision, Outcome, Update, View, Write};
use crate::{Error, LossReason, Result};

/// What an update must achieve on all of its lines or on none. The numbers go with the lines.
pub(super) enum Goal {
    /// Whatever each line's callers want.
    Routine,
    /// Grant these requests.
    Grant(Vec<u64>),
    /// Write the caller's data, if these seats are still in their records.
    Commit(Vec<u64>, Vec<Write>),
}

enum Verdict {
    /// What each line's part of the write means; `None` for a line that had no part.
    Done(Vec<Option<Effects>>),
    /// The line at this index is busy.
    Busy(usize),
}

/// Brings the records into agreement with `lines`, whose turns the caller holds. Returns the index
/// of the line that stood in the way of a [`Goal::Grant`].
pub(super) async fn sync(lines: &[Arc<Line>], mut goal: Goal) -> Result<Option<usize>> {
    let link = &lines[0].registry.link;
    let mut how = Update { urgent: true, on_trouble: Some(tell_trouble(lines)), ..Update::default() };
    if let Goal::Commit(_, data) = &mut goal {
        how.data = std::mem::take(data);
    }
    let (mut cells, mut horizons) = (Vec::new(), Vec::new());
    for line in lines {
        let mut local = line.local.lock();
        local.contact.epoch += 1;
        local.contact.ask(link.host.now());
        how.attempt_timeout = how.attempt_timeout.into_iter().chain(local.attempt_timeout()).min();
        let state = local.cell.state();
        let mut lines_in_it = state
            .holders
            .iter()
            .map(|holder| holder.line)
            .chain(state.waiters.iter().map(|waiter| waiter.line));
        how.contended |= lines_in_it.any(|other| other != local.id);
        cells.push(local.cell.clone());
        horizons.push(local.next_number);
    }

    let mut progress = Progress::default();
    let result = link.update(&mut cells, how, |view| progress.decide(lines, &goal, view)).await;

    let (mut effects, sent, busy, error) = match result {
        Ok(Outcome { value: Verdict::Done(effects), sent }) => (effects, sent, None, None),
        Ok(Outcome { value: Verdict::Busy(index), .. }) => (Vec::new(), None, Some(index), None),
        Err(error) => (Vec::new(), None, None, Some(error)),
    };
    for (index, (line, cell)) in lines.iter().zip(cells).enumerate() {
        line.update(|local| {
            local.contact.epoch += 1;
            if let Goal::Grant(numbers) = &goal
                && (busy.is_some() || error.is_some())
            {
                local.withdraw(numbers[index]);
            }
            if let Some(error) = &error {
                local.contact.unsure |= matches!(error, Error::OutcomeUnknown(_)) || !local.seats.is_empty();
                local.cell = cell;
                // Other callers of the line have no part in a joint goal's failure.
                if matches!(goal, Goal::Routine) {
                    local.failed(error);
                }
                return;
            }
            let written = effects.get_mut(index).and_then(Option::take).zip(sent);
            if written.is_some() || progress.read {
                local.contact.unsure = false;
                written
                    .into_iter()
                    .for_each(|(effects, sent)| local.landed(&cell, effects, sent, progress.untraceable));
                local.observe(cell, horizons[index], progress.untraceable);
            }
        });
        line.seen.notify_waiters();
    }
    error.map_or(Ok(busy), Err)
}

pub(super) fn tell_trouble(lines: &[Arc<Line>]) -> Box<dyn Fn(&str) + Send + Sync> {
    let lines = lines.to_vec();
    Box::new(move |cause| lines.iter().for_each(|line| line.local.lock().troubled(cause)))
}

/// What one update has been through.
#[derive(Default)]
struct Progress {
    read: bool,
    untraceable: bool,
    /// The number of conflicts when a write was proposed for the sake of a place alone.
    queueing_at: Option<u32>,
}

impl Progress {
    fn decide(
        &mut self,
        lines: &[Arc<Line>],
        goal: &Goal,
        view: &View<'_, State>,
    ) -> Result<Decision<State, Verdict>> {
        self.read |= view.fresh;
        self.untraceable |= view.untraceable;
        let lost_race = self.queueing_at.take().is_some_and(|conflicts| view.conflicts > conflicts);
        let (mut changes, mut effects, mut needs_read, mut for_seats) =
            (Vec::new(), Vec::new(), false, false);

        for (index, (line, cell)) in lines.iter().zip(view.cells).enumerate() {
            let mut local = line.local.lock();
            // A closed line has forgotten its seats, and would remove them all.
            if local.closed {
                return Err(stopped());
            }
            if lost_race {
                local.lost_queue_race();
            }
            let Plan { next, need, effects: meaning } = local.plan(cell);
            let writes = match goal {
                Goal::Grant(numbers)
                    if !meaning.granted.iter().any(|(number, _)| *number == numbers[index]) =>
                {
                    return Ok(if view.fresh {
                        Decision::Keep(Verdict::Busy(index))
                    } else {
                        Decision::Read
                    });
                }
                Goal::Grant(_) => true,
                Goal::Commit(numbers, _) => local.may_commit(numbers[index], cell).map(|()| true)?,
                Goal::Routine => {
                    // A place is not worth a write that an old record dooms.
                    let age = local.link.host.now().saturating_sub(local.contact.answered);
                    let recent = view.fresh || age <= local.link.round_trip() || local.blocked_locally();
                    let queues = need == Need::Queue && recent && local.may_queue(cell);
                    need == Need::Seats || queues
                }
            };
            for_seats |= need == Need::Seats;
            needs_read |= !writes;
            changes.push(if writes { next.into_change() } else { Change::Leave });
            effects.push(writes.then_some(meaning));
        }

        if effects.iter().any(Option::is_some) {
            self.queueing_at = (!for_seats && matches!(goal, Goal::Routine)).then_some(view.conflicts);
            return Ok(Decision::Write(changes, Verdict::Done(effects)));
        }
        Ok(if needs_read && !view.fresh { Decision::Read } else { Decision::Keep(Verdict::Done(effects)) })
    }
}

/// The lines' turns. Every caller lists lines in order of name, so this cannot deadlock.
pub(super) async fn take_turns(lines: &[Arc<Line>]) -> Vec<OwnedMutexGuard<()>> {
    let mut turns = Vec::new();
    for line in lines {
        turns.push(line.turn.clone().lock_owned().await);
    }
    turns
}

pub(super) fn stopped() -> Error {
    Error::Unavailable("the runtime that served this lock has shut down".to_owned())
}

/// Takes all of `lines`, which are in order of name, in one commit, or none.
/// A caller that `can_wait` is told "busy" behind another task, and so sits out a failed request.
pub(in crate::lock) async fn try_together(
    lines: Vec<LineRef>,
    terms: &Arc<Terms>,
    can_wait: bool,
) -> Result<Vec<Grant>> {
    let shared: Vec<_> = lines.iter().map(|line| Arc::clone(line)).collect();
    let turns = take_turns(&shared).await;
    let mut tickets = Vec::new();
    for (line, shared) in lines.into_iter().zip(&shared) {
        let mut ticket = Ticket::new(line, terms.clone(), false);
        match ticket.early_error() {
            Some(Error::Unavailable(_)) if can_wait => {
                return Err(Error::Busy(Box::new(Status::of(&shared.local.lock().cell))));
            }
            Some(error) => return Err(error),
            None => tickets.push(ticket),
        }
    }
    let (numbers, mode) = (tickets.iter().map(Ticket::number).collect(), terms.mode);
    let host = shared[0].registry.link.host.clone();
    let attempt = host.finish(async move {
        let _turns = turns;
        let busy = sync(&shared, Goal::Grant(numbers)).await?;
        busy.map_or(Ok(()), |index| Err(shared[index].local.lock().refusal_of(mode)))
    });
    attempt.await.ok_or_else(stopped)?.map_err(Error::into_failure)?;
    let mut grants = Vec::new();
    for ticket in tickets {
        grants.push(ticket.granted().await?);
    }
    Ok(grants)
}

/// What a commit does to a seat.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::lock) enum Ending {
    Release,
    Keep,
}

/// Writes `data` in the one commit that checks `seats`, in order of name, and releases some.
/// Those are released even if the data is not written.
pub(in crate::lock) async fn commit(seats: Vec<(Seated, Ending)>, data: Vec<Write>) -> Result<()> {
    let lines: Vec<_> = seats.iter().map(|(seat, _)| Arc::clone(&seat.line)).collect();
    let turns = take_turns(&lines).await;
    seats.iter().try_for_each(|(seat, _)| seat.lease.check())?;
    let mut releases = Vec::new();
    for (seat, ending) in &seats {
        let (reply, release) = oneshot::channel();
        seat.line.local.lock().prepare_commit(seat.number, (*ending == Ending::Release).then_some(reply));
        releases.push(release);
    }
    let host = lines[0].registry.link.host.clone();
    let goal = Goal::Commit(seats.iter().map(|(seat, _)| seat.number).collect(), data);
    let attempt = host.finish(async move {
        let _held = (turns, seats);
        sync(&lines, goal).await
    });
    let result = attempt.await.ok_or_else(|| Error::OutcomeUnknown(stopped().to_string()))?;
    if matches!(result, Err(Error::Conflict(_) | Error::Invalid(_))) {
        futures_util::future::join_all(releases).await;
    }
    result.map(drop)
}

/// Releases `seats`, which are in order of name, in one commit.
pub(in crate::lock) async fn release_together(seats: Vec<Seated>) -> Result<()> {
    let lines: Vec<_> = seats.iter().map(|seat| Arc::clone(&seat.line)).collect();
    // A single line's own task does this best: it can merge the release with others.
    let turns = if lines.len() > 1 { take_turns(&lines).await } else { Vec::new() };
    let mut releases = Vec::new();
    for seat in &seats {
        let (reply, release) = oneshot::channel();
        let intact = seat.lease.check();
        seat.line.update(|local| local.leave(seat.number, Some(reply)));
        releases.push((intact, release));
    }
    if !turns.is_empty() {
        // The seats keep the lines open: a closed one has forgotten which holders are its own.
        let held = (turns, seats.clone());
        drop(lines[0].registry.link.host.clone().finish(async move {
            let _held = held;
            sync(&lines, Goal::Routine).await
        }));
    }
    let mut result = Ok(());
    for (seat, (intact, release)) in seats.iter().zip(releases) {
        let vanished = || match seat.lease.deadline() {
            Err(LossReason::Revoked) => seat.lease.check(),
            _ => Err(stopped()),
        };
        result = result.and(match intact {
            Ok(()) => release.await.unwrap_or_else(|_| vanished()),
            lost => lost,
        });
    }
    result
}
