//! Taking whichever one of several names is free.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::grant::{Grant, Watcher, last_moment};
use super::pace::SLOWEST;
use super::queue::Queue;
use super::record::{Entry, Terms};
use super::session::Registry;
use crate::host::Moment;
use crate::lease::lease_too_short;
use crate::outage::{Outage, urgency_until};
use crate::store::{Cell, Reads};
use crate::{Error, Result, Status};

/// Takes one of `names`. Its caller has no place in any queue, and looks at them all until one is free.
pub(super) async fn acquire(
    registry: &Arc<Registry>,
    names: &[Arc<str>],
    terms: &Arc<Terms>,
    deadline: Moment,
    watcher: Option<&Watcher>,
) -> Result<Grant> {
    let (host, mut outage, mut is_waiting) = (&registry.link.host, Outage::default(), false);
    loop {
        let round = try_each(registry, names, terms, deadline);
        // A store that is known to be failing gets no time beyond the deadline.
        let tried = match outage.error(host.now(), registry.link.round_trip(), "any of the locks is free") {
            Some(failing) => host.before(deadline, round).await.unwrap_or(Err(failing)),
            None => round.await,
        };
        match tried {
            Err(Error::Busy(status)) => {
                (outage, is_waiting) = (Outage::default(), true);
                watcher.iter().for_each(|watcher| watcher(&status));
                host.sleep_until(host.after(SLOWEST).min(deadline)).await;
                if host.now() >= deadline {
                    return Err(Error::Busy(status));
                }
            }
            Err(Error::Lost { name, .. }) => return Err(lease_too_short(&name, terms.lease)),
            Err(error) if is_waiting => outage.sit_out(host, error, deadline).await?,
            result => return result,
        }
    }
}

/// Reads all the records in one request, and tries those that look free.
async fn try_each(
    registry: &Arc<Registry>,
    names: &[Arc<str>],
    terms: &Arc<Terms>,
    deadline: Moment,
) -> Result<Grant> {
    let (host, mut tried) = (&registry.link.host, BTreeSet::new());
    let mut records = read(registry, names, deadline).await?;
    loop {
        let free = records.iter().filter(|(name, record)| {
            let now = record.seen_at();
            !tried.contains(*name) && record.lock().holders.iter().all(|holder| holder.expires(now) <= now)
        });
        // Waiters and readers make a name less likely. Chance spreads out workers that start together.
        let is_doubtful =
            |record: &Cell<Entry>| !record.lock().waiters.is_empty() || record.lock().has_shares();
        let next = free.min_by_key(|(_, record)| (is_doubtful(record), host.uid()));
        let is_over = !tried.is_empty() && !deadline.is_zero() && host.now() >= deadline;
        let Some(&(name, ref record)) = next.filter(|_| !is_over) else {
            return Err(Error::Busy(Box::new(Status::of(&Queue::new(records.swap_remove(0).1)))));
        };
        registry.enter(name, |state| state.suppose(record));
        match Grant::acquire(registry, name, terms, (deadline, false), None).await {
            Err(Error::Busy(_) | Error::Mismatch { .. }) => tried.insert(name),
            result => return result,
        };
        // Another worker was quicker, so other names are likely to have gone too.
        if !is_doubtful(record) {
            records = read(registry, names, deadline).await?;
        }
    }
}

/// The records that are sound, of which there is at least one. A damaged one must not keep workers from the others.
async fn read<'a>(
    registry: &Registry,
    names: &'a [Arc<str>],
    deadline: Moment,
) -> Result<Vec<(&'a Arc<str>, Cell<Entry>)>> {
    let (link, keys): (_, Vec<_>) = (&registry.link, names.iter().map(|name| registry.key(name)).collect());
    let last = last_moment(&link.host, deadline).unwrap_or(Moment::MAX);
    let how = Reads { urgency: urgency_until(&link.host, last), observer: None };
    let silent = || {
        Error::Unavailable("cannot tell whether any of the locks is free: the store has not answered".into())
    };
    let readings = link.host.before(last, link.lookup_with(&keys, &how)).await.ok_or_else(silent)??;
    let records = names
        .iter()
        .zip(keys)
        .zip(&readings)
        .map(|((name, key), reading)| Ok((name, Cell::from_reading(key, reading)?)));
    let (sound, damaged): (Vec<_>, Vec<_>) = records.partition(Result::is_ok);
    if sound.is_empty() { damaged } else { sound }.into_iter().collect()
}
