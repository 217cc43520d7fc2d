//! What a caller does on several lines at once, or together with its data, in one commit.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio::task::unconstrained;

use super::grant::{Grant, Seated, Ticket, Wait};
use super::sync::{Goal, sync};
use super::{Line, LineRef, stopped};
use crate::lock::state::Terms;
use crate::lock::status::Status;
use crate::store::Write;
use crate::{Error, LossReason, Result};

/// The lines' turns. One that is slow in coming is awaited with none in hand, since a line cannot
/// renew its leases without its turn.
pub(super) async fn take_turns(lines: &[Arc<Line>]) -> Vec<OwnedMutexGuard<()>> {
    let link = &lines[0].registry.link;
    let mut slow = 0;
    loop {
        let first = lines[slow].turn.clone().lock_owned().await;
        let others = lines.iter().enumerate().filter(|(index, _)| *index != slow);
        // Unconstrained, or tokio's own pauses would make free turns look slow.
        let others = unconstrained(join_all(
            others.map(|(_, line)| line.turn.clone().lock_owned()).collect::<Vec<_>>(),
        ));
        let limit = link.host.after(link.round_trip() * 4 + link.host.jitter(link.round_trip() * 4));
        if let Some(mut turns) = link.host.before(limit, others).await {
            turns.push(first);
            return turns;
        }
        drop(first);
        slow = lines.iter().position(|line| line.turn.try_lock().is_err()).unwrap_or(slow);
    }
}

/// Takes all of `lines` in one commit, or none.
/// A caller that can wait is told "busy" behind another task, and so sits out a failed request.
pub(in crate::lock) async fn try_together(
    lines: Vec<LineRef>,
    terms: &Arc<Terms>,
    wait: Wait,
) -> Result<Vec<Grant>> {
    let can_wait = !wait.is_over(&lines[0].registry.link.host);
    let shared: Vec<_> = lines.iter().map(|line| Arc::clone(line)).collect();
    let turns = take_turns(&shared).await;
    let mut tickets = Vec::new();
    for (line, shared) in lines.into_iter().zip(&shared) {
        let mut ticket = Ticket::new(line, terms.clone(), false, wait);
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

/// Writes `data` in the one commit that checks `seats` and releases some.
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
    let mut unreported: Vec<_> = seats.iter().map(|(seat, _)| seat.commits.one_more()).collect();
    let attempt = host.finish(async move {
        let _turns = turns;
        let result = sync(&lines, goal).await;
        if !matches!(result, Ok(_) | Err(Error::OutcomeUnknown(_))) {
            unreported.clear();
        }
        if let Err(Error::Lost { name, reason }) = &result {
            seats
                .iter()
                .filter(|(seat, _)| *seat.line.name == **name)
                .for_each(|(seat, _)| seat.lease.end(reason.clone()));
        }
        (result, unreported)
    });
    let (result, _unreported) = attempt.await.ok_or_else(|| Error::OutcomeUnknown(stopped().to_string()))?;
    if matches!(result, Err(Error::Conflict(_) | Error::Invalid(_))) {
        join_all(releases).await;
    }
    result.map(drop)
}

/// Releases `seats` in one commit.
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
