//! Locks and run-once jobs in words, for messages and reports.

use datastore_lock::idempotency::{self, State};
use datastore_lock::{Holder, Mode, Status};

use crate::duration::{self, show_moment};

pub fn mode(mode: Mode) -> String {
    match mode {
        Mode::Exclusive => "exclusive".to_owned(),
        Mode::Shared => "shared".to_owned(),
        Mode::Permit(permits) => format!("one of {permits} permits"),
        _ => "other".to_owned(),
    }
}

/// A few words, for a column or a heading.
pub fn state(status: &Status) -> String {
    match (&status.problem, status.holders.first().map(|holder| holder.mode)) {
        (Some(problem), _) => format!("unreadable: {problem}"),
        _ if status.foreign => "held by another program".to_owned(),
        (_, None) => "free".to_owned(),
        (_, Some(Mode::Shared)) => "shared".to_owned(),
        (_, Some(Mode::Permit(permits))) => format!("{} of {permits} permits held", status.holders.len()),
        (_, Some(_)) => "held".to_owned(),
    }
}

pub fn owner(holder: &Holder) -> &str {
    if holder.owner.is_empty() { "unknown" } else { &holder.owner }
}

/// For how long `holder` has had the lock.
pub fn age(holder: &Holder, status: &Status) -> Option<String> {
    holder.acquired_at.map(|since| duration::show(status.as_of.duration_since(since).unsigned_abs()))
}

/// One sentence on who has the lock.
pub fn lock(status: &Status) -> String {
    let Some((first, others)) = status.holders.split_first().filter(|_| !status.foreign) else {
        return status.to_string();
    };
    let parts = [
        Some(format!("the lock {:?} is held by {:?}", status.name, first.owner)),
        (!first.description.is_empty()).then(|| format!(" ({:?})", first.description)),
        age(first, status).map(|age| format!(" for {age} now")),
        first.expires_at.map(|end| format!(", until {}", show_moment(end, status.as_of))),
        (!others.is_empty()).then(|| format!(", and by {} more", others.len())),
        (!status.waiters.is_empty()).then(|| format!(", with {} waiting", status.waiters.len())),
    ];
    parts.into_iter().flatten().collect()
}

/// One sentence on how far a job has got, and where.
pub fn job(status: &idempotency::Status) -> String {
    let idempotency::Status { key, owner, started_at, attempt, .. } = status;
    match status.state {
        State::Running => format!("{key:?} is being run by {owner:?}, since {started_at:.0}"),
        State::Completed => {
            format!("{key:?} was done by {owner:?} at {:.0}", status.completed_at.unwrap_or(*started_at))
        }
        State::Interrupted => {
            format!("attempt {attempt} of {key:?}, which {owner:?} began at {started_at:.0}, was interrupted")
        }
    }
}
