//! Looking at locks, and breaking them.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use super::queue::{Action, Intent, LOOK_BACK, Queue, WINDOW};
use super::record::{Entry, Holder, Place, TICKET_KIND};
use super::session::Registry;
use crate::limits::{MAX_NAME_BYTES, check_name, check_size};
use crate::store::{Cell, Decision, Key, Link, Reading, Reads, Update, View, is_newer_format, later};
use crate::{Client, Error, Mode, Result, Status};

/// Most records of a listing need no further request, and the others take two.
const DESCRIBED_AT_ONCE: usize = 16;

impl Client {
    /// Who holds the lock `name`, and who waits for it.
    pub async fn status(&self, name: &str) -> Result<Status> {
        check_name("lock name", name)?;
        Ok(Status::of(&survey(&self.link, self.link.read(self.locks.key(name)).await?).await?))
    }

    /// The locks that are held or waited for and whose names start with `prefix`, in order of name.
    /// They are read a page at a time, so the stream is not a snapshot.
    pub fn list(&self, prefix: &str) -> impl Stream<Item = Result<Status>> + Send + Unpin + use<> {
        if let Err(error) = check_size("prefix", prefix, MAX_NAME_BYTES) {
            return stream::iter([Err(error)]).boxed();
        }
        let link = self.link.clone();
        let all = self.link.scan(&self.locks.kind, prefix).map_ok(move |(key, reading)| {
            let link = link.clone();
            async move { describe(&link, key, &reading).await }
        });
        let is_in_use = |status: &Status| ready(status.is_held() || !status.waiters.is_empty());
        all.try_buffered(DESCRIBED_AT_ONCE).try_filter(is_in_use).boxed()
    }

    /// Removes the present holders of `name`, and returns the lock as it was, or `None` if nobody
    /// held it. Foreign and damaged records are removed too; waiters keep their places.
    ///
    /// A holder finds out at its next renewal, and until then believes that it holds the lock.
    /// Its `transact` writes nothing, and its fence is lower than its successor's.
    pub async fn force_release(&self, name: &str) -> Result<Option<Status>> {
        check_name("lock name", name)?;
        let (link, key) = (&self.link, self.locks.key(name));
        let reading = link.lookup(std::slice::from_ref(&key)).await?.remove(0);
        let Some(stored) = &reading.stored else { return Ok(None) };
        let status = describe(link, key.clone(), &reading).await?;
        match Cell::<Entry>::from_reading(key.clone(), &reading) {
            Err(error) if is_newer_format::<Entry>(&stored.entity) => return Err(error),
            Ok(record) if !record.lock().foreign => {
                evict(&self.locks, &record, record.lock().holders.iter().collect()).await?;
            }
            _ => {
                // A damaged record no longer says who shares it, and they must not go on.
                let names =
                    link.children((&key, TICKET_KIND), String::new(), usize::MAX, &Reads::default()).await?;
                let shares = names.into_iter().filter(|name| Place::parse(name).is_none());
                // Unless the record has changed since, these are not a successor's.
                let again = link.lookup(std::slice::from_ref(&key)).await?.remove(0).stored;
                let is_same = again.is_some_and(|again| again.version == stored.version);
                link.delete(shares.filter(|_| is_same).map(|name| key.child(TICKET_KIND, name)).collect())
                    .await?;
                if link.remove([(key, stored.version)].into()).await?.is_empty() {
                    return Err(Error::Busy(Box::new(self.status(name).await?)));
                }
                self.locks.follow_up(name, false);
            }
        }
        Ok(Some(status).filter(Status::is_held))
    }

    /// As [`force_release`](Self::force_release), for one `holder` that a [`Status`] has shown, and
    /// never its successor. Returns whether it still held the lock.
    pub async fn force_release_holder(&self, name: &str, holder: &crate::Holder) -> Result<bool> {
        check_name("lock name", name)?;
        let queue = survey(&self.link, self.link.read(self.locks.key(name)).await?).await?;
        let (record, fence) = (&queue.record, holder.fence.get());
        let is_meant =
            |it: &&Holder| it.fence.or(record.version()) == Some(fence) && it.label() == holder.grant;
        let mut standing = record.lock().holders.iter().filter(|it| queue.standing(it).is_some());
        let Some(victim) = standing.find(is_meant) else { return Ok(false) };
        if record.lock().foreign {
            let removed = self.link.remove([(record.key().clone(), fence)].into()).await?;
            self.locks.follow_up(name, false);
            return Ok(!removed.is_empty());
        }
        evict(&self.locks, record, vec![victim]).await.map(|()| true)
    }
}

/// Only the holders that were seen are removed, so a retry never hits their successors.
async fn evict(registry: &std::sync::Arc<Registry>, seen: &Cell<Entry>, victims: Vec<&Holder>) -> Result<()> {
    let link = &registry.link;
    // Shares go first and whatever their versions, or their holders' renewals could outrun this.
    let shares = victims.iter().filter_map(|holder| holder.share.as_ref());
    let shares: BTreeMap<_, _> =
        shares.map(|name| (name.clone(), Cell::new(seen.key().child(TICKET_KIND, name)))).collect();
    link.delete(shares.values().map(|share| share.key().clone()).collect()).await?;
    let ids: BTreeSet<_> = victims.iter().map(|holder| holder.id()).collect();
    let action = |holder: &Holder| if ids.contains(&holder.id()) { Action::Remove } else { Action::Keep };
    // An heir goes with its predecessor. Once that has gone by itself, the heir is a successor.
    let heir = victims.get(1).filter(|second| second.terms.mode == Mode::Exclusive && !victims[0].released);
    let is_victim =
        |holder: &Holder| ids.contains(&holder.id()) && heir.is_none_or(|heir| heir.id() != holder.id());
    let decide = |view: &View<'_, Entry>| {
        let mut queue = Queue::new(view.cells[0].clone());
        queue.shares = shares.clone();
        Ok(match queue.record.lock().holders.iter().any(is_victim) {
            true => Decision::Edit(queue.step(&Intent::amending(&action, queue.now())).edits, ()),
            false => Decision::Keep(()),
        })
    };
    let mut cells = vec![seen.clone()];
    link.update(&mut cells, Update { skips_backoff: true, ..Update::default() }, decide).await?;
    registry.follow_up(seen.key().name().unwrap_or_default(), cells[0].version().is_some());
    Ok(())
}

/// All there is to know of the lock with this `record`.
async fn survey(link: &Link, record: Cell<Entry>) -> Result<Queue> {
    let mut queue = Queue::new(record);
    let mut names: Vec<_> = queue.record.lock().shares().cloned().collect();
    if let Some(mark) = queue.record.lock().mark() {
        let from = Place::bound(mark.since.saturating_sub(LOOK_BACK).unwrap_or(Timestamp::MIN));
        let listed =
            link.children((queue.record.key(), TICKET_KIND), from, usize::MAX, &Reads::default()).await?;
        names.extend(listed.into_iter().filter(|name| Place::parse(name).is_some()));
    }
    let keys: Vec<_> = names.iter().map(|name| queue.child(name)).collect();
    let readings = link.lookup(&keys).await?;
    for ((name, key), reading) in names.into_iter().zip(keys).zip(readings) {
        match (Place::parse(&name), Cell::from_reading(key.clone(), &reading)?) {
            (Some(_), cell) if cell.version().is_none() || is_garbage_child(key, &reading) => {}
            (Some(place), cell) => drop(queue.tickets.insert(place, cell)),
            (None, cell) => drop(queue.shares.insert(name, cell)),
        }
    }
    Ok(queue)
}

/// One unreadable record must not hide the rest of a listing.
async fn describe(link: &Link, key: Key, reading: &Reading) -> Result<Status> {
    match async { survey(link, Cell::from_reading(key.clone(), reading)?).await }.await {
        Ok(queue) => Ok(Status::of(&queue)),
        Err(Error::BadRecord { problem, .. }) => Ok(Status {
            problem: Some(problem),
            as_of: reading.time,
            ..Status::of(&Queue::new(Cell::new(key)))
        }),
        Err(error) => Err(error),
    }
}

/// Whether this is a lock record of ours that nobody holds or has come for. A holder with a share
/// counts until that is deleted.
pub(crate) async fn is_garbage(link: &Link, key: Key, reading: &Reading) -> Result<bool> {
    let Ok(record) = Cell::<Entry>::from_reading(key, reading) else { return Ok(false) };
    let (lock, now) = (record.lock(), reading.time);
    let offered = lock.holders.iter().map(|holder| holder.expires(now)).fold(lock.written, Timestamp::max);
    if lock.foreign || now < if lock.waiters.is_empty() { offered } else { later(offered, WINDOW) } {
        return Ok(false);
    }
    let keys: Vec<_> = lock.shares().map(|name| record.key().child(TICKET_KIND, name)).collect();
    Ok(link.lookup(&keys).await?.iter().all(|share| share.stored.is_none()))
}

/// Whether this is a share that has expired, or the ticket of a client that has long been silent.
pub(crate) fn is_garbage_child(key: Key, reading: &Reading) -> bool {
    let ends = |cell: Cell<Entry>| cell.share().map(|share| share.expires(reading.time));
    Cell::<Entry>::expired(key.clone(), reading).is_some()
        || Cell::from_reading(key, reading).ok().and_then(ends).is_some_and(|end| end <= reading.time)
}
