//! A held lock as text, for another process to renew or release.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::queue::{Queue, delete, is_shortened, renew};
use super::record::{Entry, Holder, LockRecord, Terms};
use super::session::Registry;
use super::status::Fence;
use crate::host::Uid;
use crate::limits::{check_lease, check_name, excerpt};
use crate::store::{Cell, Change, Decision, Stamp, Update, View};
use crate::{Client, Error, LossReason, Result};

const PREFIX: &str = "dsl1.";
const CHECKSUM_BYTES: usize = 6;

/// A lock that [`Guard::detach`](crate::Guard::detach) left held. As text it is one word, safe in
/// a shell or a URL. It is no secret: whoever can write to the database can release any lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    /// A digest of the database, namespace and kind.
    address: String,
    /// In order of name; never empty.
    seats: Vec<Detached>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Packed", into = "Packed")]
struct Detached {
    name: String,
    session: Uid,
    seat: u64,
    fence: u64,
    expires: Timestamp,
    /// The record's version, if a release at that version is a plain delete.
    deletable: Option<u64>,
}

type Packed = (String, Uid, u64, u64, Timestamp, Option<u64>);

impl From<Packed> for Detached {
    fn from((name, session, seat, fence, expires, deletable): Packed) -> Self {
        Self { name, session, seat, fence, expires, deletable }
    }
}

impl From<Detached> for Packed {
    fn from(Detached { name, session, seat, fence, expires, deletable }: Detached) -> Self {
        (name, session, seat, fence, expires, deletable)
    }
}

impl Detached {
    fn lost(&self, reason: LossReason) -> Error {
        Error::Lost { name: self.name.clone(), reason }
    }

    /// The holder in `queue`, or how it was lost.
    fn find(&self, queue: &Queue) -> Result<(Holder, Option<u64>)> {
        let is_stored = queue.seats_of(self.session).any(|seat| seat == self.seat);
        let reason = if is_stored { LossReason::Expired } else { LossReason::Revoked };
        queue.entry(self.session, self.seat).ok_or_else(|| self.lost(reason))
    }

    /// Just enough of a record to release, so that the first request can be the delete.
    fn supposed(&self) -> Entry {
        let (fence, end) = (Some(self.fence), Stamp::at(self.expires));
        let holder = Holder::new(self.session, self.seat, Terms::fixed(Duration::ZERO));
        let holders = vec![Holder { fence, acquired: end, renewed: end, ..holder }];
        Entry::Lock(LockRecord { holders, ..LockRecord::default() }.into())
    }

    /// The record with what `change` makes of this holder.
    fn amend(&self, queue: &Queue, change: impl Fn(Holder) -> Option<Holder>) -> Change<Entry> {
        let is_this = |holder: &Holder| (holder.session, holder.seat) == (self.session, self.seat);
        queue
            .record
            .lock()
            .amended(|holder| if is_this(holder) { change(holder.clone()) } else { Some(holder.clone()) })
    }
}

/// What `cells` say of each of a handle's locks. A handle of a shared lock has one name, whose share
/// follows its record.
fn queues(cells: &[Cell<Entry>]) -> Vec<Queue> {
    let (shares, records): (Vec<_>, Vec<_>) =
        cells.iter().cloned().partition(|cell| cell.key().path.len() > 1);
    let mut queues: Vec<_> = records.into_iter().map(Queue::new).collect();
    queues[0]
        .shares
        .extend(shares.into_iter().map(|cell| (cell.key().name().unwrap_or_default().to_owned(), cell)));
    queues
}

impl Handle {
    /// From each name's entry in its record, and the record's version if deleting that releases it.
    pub(super) fn new<'a>(
        registry: &Registry,
        entries: impl Iterator<Item = (&'a str, (Holder, Option<u64>))>,
    ) -> Self {
        let seat = |(name, (holder, deletable)): (&str, (Holder, Option<u64>))| Detached {
            name: name.to_owned(),
            session: holder.session,
            seat: holder.seat,
            fence: holder.fence.unwrap_or_default(),
            expires: holder.expires(Timestamp::UNIX_EPOCH),
            deletable,
        };
        Self { address: digest(&registry.address), seats: entries.map(seat).collect() }
    }

    /// The lock's name. For `lock_all`, the one that sorts first.
    pub fn name(&self) -> &str {
        &self.seats[0].name
    }

    /// The fence that goes with [`name`](Self::name).
    pub fn fence(&self) -> Fence {
        Fence(self.seats[0].fence)
    }

    /// When the lease was going to end when this handle was made, on the store's clock.
    pub fn expires_at(&self) -> Timestamp {
        self.seats.iter().map(|seat| seat.expires).fold(Timestamp::MAX, Timestamp::min)
    }

    /// The share that `cells` should have and do not. Only the record tells its name.
    fn unread_share(&self, cells: &[Cell<Entry>]) -> Option<Cell<Entry>> {
        let (seat, queue) = (&self.seats[0], queues(cells).swap_remove(0));
        let holder = queue
            .record
            .lock()
            .holder(seat.session, seat.seat)
            .filter(|holder| queue.share_of(holder).is_none())?;
        Some(Cell::new(queue.child(holder.share.as_ref()?)))
    }

    /// Versions of different databases can coincide, so a handle must not stray into another.
    fn check_address(&self, registry: &Registry) -> Result<()> {
        if self.address == digest(&registry.address) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "the handle for {:?} is from another project, database, namespace or kind than {:?}",
            self.name(),
            registry.address
        )))
    }
}

fn checksum(bytes: &[u8]) -> Vec<u8> {
    Sha256::digest(bytes)[..CHECKSUM_BYTES].to_vec()
}

fn digest(text: &str) -> String {
    URL_SAFE_NO_PAD.encode(checksum(text.as_bytes()))
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let body = serde_json::to_vec(&(&self.address, &self.seats)).map_err(|_| fmt::Error)?;
        write!(f, "{PREFIX}{}", URL_SAFE_NO_PAD.encode([checksum(&body), body].concat()))
    }
}

impl FromStr for Handle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let word = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            let bytes = URL_SAFE_NO_PAD.decode(word.strip_prefix(PREFIX)?).ok()?;
            let (_, body) =
                bytes.split_at_checked(CHECKSUM_BYTES).filter(|(sum, body)| **sum == checksum(body))?;
            let (address, seats): (String, Vec<Detached>) = serde_json::from_slice(body).ok()?;
            let sound = seats.is_sorted_by(|a, b| a.name < b.name)
                && seats.iter().all(|seat| check_name("name", &seat.name).is_ok());
            (sound && !seats.is_empty()).then_some(Self { address, seats })
        };
        parse().ok_or_else(|| {
            Error::Invalid(format!(
                "{} is not a lock handle; pass the whole word, which starts with {PREFIX:?}",
                excerpt(text)
            ))
        })
    }
}

impl Client {
    /// Makes a detached lock's lease end `lease` from now, or as long from now as it last was.
    /// Returns a handle with the new expiry; the old one goes on working.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the lease has run out, or the lock was released.
    pub async fn renew(&self, handle: &Handle, lease: Option<Duration>) -> Result<Handle> {
        lease.map_or(Ok(()), check_lease)?;
        handle.check_address(&self.locks)?;
        let mut cells: Vec<_> =
            handle.seats.iter().map(|seat| Cell::new(self.locks.key(&seat.name))).collect();
        let decide = |view: &View<'_, Entry>| {
            if !view.fresh {
                return Ok(Decision::Read);
            }
            let (mut changes, mut of_share) = (Vec::new(), None);
            for (seat, queue) in handle.seats.iter().zip(queues(view.cells)) {
                let (holder, _) = seat.find(&queue)?;
                let (lease, share) = (lease.unwrap_or(holder.terms.lease), queue.share_of(&holder));
                of_share = share.map(|cell| renew(cell, lease).1);
                let renewed = |old: Holder| {
                    Some(Holder { renewed: Stamp::THIS_WRITE, terms: Terms { lease, ..old.terms }, ..old })
                };
                let is_in_record = share.is_none() || is_shortened(holder.terms.lease, lease);
                changes.push(if is_in_record { seat.amend(&queue, renewed) } else { Change::Leave });
            }
            Ok(Decision::Write(changes.into_iter().chain(of_share).collect(), ()))
        };
        self.amend(handle, &mut cells, decide).await?;
        let entries = handle
            .seats
            .iter()
            .zip(queues(&cells))
            .map(|(seat, queue)| Ok((seat.name.as_str(), seat.find(&queue)?)));
        Ok(Handle::new(&self.locks, entries.collect::<Result<Vec<_>>>()?.into_iter()))
    }

    /// Releases a detached lock, and never anyone else's.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the lease had run out, or the lock was released before.
    pub async fn release(&self, handle: &Handle) -> Result<()> {
        handle.check_address(&self.locks)?;
        let cell = |seat: &Detached| match (self.locks.key(&seat.name), seat.deletable) {
            (key, Some(version)) => Cell::supposing(key, seat.supposed(), version),
            (key, None) => Cell::new(key),
        };
        let mut cells: Vec<_> = handle.seats.iter().map(cell).collect();
        let decide = |view: &View<'_, Entry>| {
            let queues = queues(view.cells);
            let pairs = || handle.seats.iter().zip(&queues);
            let intact = pairs().try_for_each(|(seat, queue)| seat.find(queue).map(drop));
            if intact.is_err() && !view.fresh {
                return Ok(Decision::Read);
            }
            let release = |(seat, queue): (&Detached, &Queue)| match queue
                .record
                .lock()
                .holder(seat.session, seat.seat)
            {
                Some(holder) if holder.share.is_none() => {
                    seat.amend(queue, |holder| holder.into_released(queue.record.seen_at()))
                }
                _ => Change::Leave,
            };
            let share = view
                .cells
                .get(queues.len())
                .map(|cell| if cell.version().is_some() { delete(cell).1 } else { Change::Leave });
            let changes: Vec<_> = pairs().map(release).chain(share).collect();
            Ok(match changes.iter().all(|change| matches!(change, Change::Leave)) {
                // An unanswered release of ours is the likely reason that the seats are gone.
                true => Decision::Keep((if view.untraceable { Ok(()) } else { intact }, true)),
                false => Decision::Write(changes, (intact, view.fresh)),
            })
        };
        let (intact, checked) = self.amend(handle, &mut cells, decide).await?;
        for (seat, record) in handle.seats.iter().zip(&cells) {
            let is_kept = record.lock().holder(seat.session, seat.seat).is_some_and(|holder| holder.released);
            self.locks.follow_up(&seat.name, record.version().is_some() && !is_kept);
        }
        // After a delete without a read, its time tells whether the lease had held.
        let late =
            handle.seats.iter().zip(&cells).find(|(seat, cell)| !checked && cell.seen_at() >= seat.expires);
        late.map_or(intact, |(seat, _)| Err(seat.lost(LossReason::Expired)))
    }

    /// Updates a handle's records in `cells`, and adds its share to them if it has one.
    async fn amend<T>(
        &self,
        handle: &Handle,
        cells: &mut Vec<Cell<Entry>>,
        decide: impl Fn(&View<'_, Entry>) -> Result<Decision<Entry, T>>,
    ) -> Result<T> {
        loop {
            let decide = |view: &View<'_, Entry>| match handle.unread_share(view.cells) {
                Some(_) => Ok(Decision::Keep(None)),
                None => decide(view).map(|decision| decision.map(Some)),
            };
            match self.link.update(cells, Update { urgent: true, ..Update::default() }, decide).await?.value {
                Some(value) => return Ok(value),
                None => cells.extend(handle.unread_share(cells)),
            }
        }
    }
}
