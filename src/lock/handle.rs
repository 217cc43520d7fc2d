//! A held lock as text, for another process to renew or release.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};

use super::queue::{Action, Edit, Queue, Wish};
use super::record::{Entry, Holder, LockRecord, Terms};
use super::session::{Registry, stopped};
use super::status::Fence;
use crate::host::{Moment, Uid};
use crate::lease::Lease;
use crate::limits::{check_lease, check_name, excerpt};
use crate::store::{Cell, Decision, Key, Stamp, Update, View};
use crate::{Client, Error, LossReason, LossSignal, Result};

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

/// As text it is a JSON array, so the order of the fields is part of the format.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
struct Detached {
    name: String,
    session: Uid,
    seat: u64,
    fence: u64,
    expires: Timestamp,
    /// The record's version, if a release at that version is a plain delete.
    deletable: Option<u64>,
}

impl Detached {
    fn id(&self) -> (Uid, u64) {
        (self.session, self.seat)
    }

    /// The record as far as the handle knows it, so that a release can begin with its delete.
    fn supposed(&self, key: Key) -> Cell<Entry> {
        let Some(version) = self.deletable else { return Cell::new(key) };
        let (holder, end) =
            (Holder::new(self.session, self.seat, Terms::fixed(Duration::ZERO)), Stamp::at(self.expires));
        let holders = vec![Holder { acquired: end, renewed: end, ..holder }];
        Cell::supposing(key, Entry::Lock(LockRecord { holders, ..LockRecord::default() }.into()), version)
    }

    /// The commit that does `action` to this holder, if the record still has it.
    fn edits(&self, queue: &Queue, action: Action) -> Vec<Edit> {
        let action = |holder: &Holder| if holder.id() == self.id() { action } else { Action::Keep };
        let step = || queue.step(&Wish::amending(&action, queue.now())).edits;
        queue.seated(self.id()).map_or_else(Vec::new, |_| queue.on_shares(&action, true).unwrap_or_else(step))
    }
}

/// The holder with this `id` as `queue` has it, or how it was lost.
fn find(queue: &Queue, id: (Uid, u64)) -> Result<Cow<'_, Holder>> {
    let lost = |reason| Error::Lost { name: queue.name().to_owned(), reason };
    let holder = queue.seated(id).ok_or_else(|| lost(LossReason::Revoked))?;
    queue.standing(holder).ok_or_else(|| lost(LossReason::Expired))
}

impl Handle {
    /// Names have yet to be [added](Self::add).
    pub(super) fn new(registry: &Registry) -> Self {
        Self { address: digest(&registry.address), seats: Vec::new() }
    }

    pub(super) fn add(&mut self, queue: &Queue, (session, seat): (Uid, u64)) -> Result<()> {
        let (holder, record) = (find(queue, (session, seat))?, queue.record.lock());
        let is_all = record.holders.len() == 1 && record.waiters.is_empty() && holder.share.is_none();
        let deletable = queue.record.version().filter(|_| is_all && holder.terms.min_hold.is_zero());
        let (fence, expires) = (holder.fence.unwrap_or_default(), holder.expires(queue.now()));
        self.seats.push(Detached { name: queue.name().to_owned(), session, seat, fence, expires, deletable });
        Ok(())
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

    /// What `cells` say of each name, or else the share that has yet to be read. The handle of a shared
    /// lock has one name, whose share follows its record.
    fn queues(&self, cells: &[Cell<Entry>]) -> Result<Vec<Queue>, Key> {
        let mut queues: Vec<_> = cells[..self.seats.len()].iter().cloned().map(Queue::new).collect();
        if let Some(name) = queues[0].seated(self.seats[0].id()).and_then(|holder| holder.share.clone()) {
            let share = cells.get(1).ok_or_else(|| queues[0].child(&name))?;
            queues[0].shares.insert(name, share.clone());
        }
        Ok(queues)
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
        let seats = self.seats.iter().map(|s| (&s.name, s.session, s.seat, s.fence, s.expires, s.deletable));
        let body = serde_json::to_vec(&(&self.address, seats.collect::<Vec<_>>())).map_err(|_| fmt::Error)?;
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

impl Serialize for Handle {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Handle {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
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
        Ok(handle.renew(&self.locks, lease, Update { urgent: true, ..Update::default() }).await?.handle)
    }

    /// Renews a detached lock as [`renew`](Self::renew) does, and then again and again with that
    /// lease, until the [`Renewal`] is dropped. The lock stays held after that.
    pub async fn keep_renewed(&self, handle: &Handle, lease: Option<Duration>) -> Result<Renewal> {
        let how = Update { urgent: true, ..Update::default() };
        let Renewed { handle, sent, length } = handle.renew(&self.locks, lease, how).await?;
        let lease = Lease::new(self.link.host.clone(), handle.name().to_owned(), sent, length);
        let (registry, renewal) = (self.locks.clone(), Renewal(lease.clone()));
        self.link.host.spawn(async move {
            // A renewal that is abandoned can only prolong this same grant.
            tokio::select! {
                biased;
                _ = lease.lost() => {}
                () = handle.keep_renewing(&registry, &lease) => {}
            }
        });
        Ok(renewal)
    }

    /// Releases a detached lock, and never anyone else's.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the lease had run out, or the lock was released before.
    pub async fn release(&self, handle: &Handle) -> Result<()> {
        handle.check_address(&self.locks)?;
        // On a task of its own, so that the lock is handed on even if the caller is cancelled.
        self.link.host.finish(handle.clone().release(self.locks.clone())).await.ok_or_else(stopped)?
    }
}

/// Keeps a detached lock renewed. Dropping it stops that, and releases nothing.
#[must_use = "dropping it stops the renewals"]
pub struct Renewal(Arc<Lease>);

impl Renewal {
    /// The lease that each renewal asks for.
    pub fn lease(&self) -> Duration {
        self.0.length()
    }

    /// Tells whether the lock is still held. Whoever else has the handle can end or shorten the
    /// lease, which shows only at the next renewal.
    pub fn loss_signal(&self) -> LossSignal {
        LossSignal([self.0.clone()].into())
    }
}

impl Drop for Renewal {
    fn drop(&mut self) {
        self.0.end(LossReason::Released);
    }
}

impl fmt::Debug for Renewal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Renewal").field(&self.0.name()).finish()
    }
}

struct Renewed {
    handle: Handle,
    /// When the write that landed was sent.
    sent: Moment,
    /// The shortest lease of any name.
    length: Duration,
}

impl Handle {
    async fn renew(&self, registry: &Registry, lease: Option<Duration>, how: Update) -> Result<Renewed> {
        lease.map_or(Ok(()), check_lease)?;
        self.check_address(registry)?;
        let mut cells: Vec<_> = self.seats.iter().map(|seat| Cell::new(registry.key(&seat.name))).collect();
        let decide = |view: &View<'_, Entry>| {
            let queues = match self.queues(view.cells) {
                Ok(queues) if view.fresh => queues,
                other => return Ok(Decision::ReadAlso(other.err().into_iter().collect())),
            };
            let (mut edits, mut shortest) = (Vec::new(), Duration::MAX);
            for (seat, queue) in self.seats.iter().zip(&queues) {
                let length = lease.unwrap_or(find(queue, seat.id())?.terms.lease);
                edits.extend(seat.edits(queue, Action::Renew(length)));
                shortest = shortest.min(length);
            }
            Ok(Decision::Edit(edits, shortest))
        };
        let asked = registry.link.host.now();
        let outcome = registry.link.update(&mut cells, how, decide).await?;
        let (mut handle, queues) = (Handle::new(registry), self.queues(&cells).unwrap_or_default());
        self.seats.iter().zip(queues).try_for_each(|(seat, queue)| handle.add(&queue, seat.id()))?;
        Ok(Renewed { handle, sent: outcome.sent.unwrap_or(asked), length: outcome.value })
    }

    async fn keep_renewing(&self, registry: &Registry, lease: &Arc<Lease>) {
        while lease.check().is_ok() {
            registry.link.host.sleep_until(lease.renew_at()).await;
            match self.renew(registry, Some(lease.length()), lease.renewal()).await {
                Ok(Renewed { sent, length, .. }) => lease.renewed(sent, length),
                Err(Error::Lost { reason, .. }) => lease.end(reason),
                Err(error) => lease.renewal_failed(&error),
            }
        }
    }

    pub(super) async fn release(self, registry: Arc<Registry>) -> Result<()> {
        let mut cells: Vec<_> =
            self.seats.iter().map(|seat| seat.supposed(registry.key(&seat.name))).collect();
        let decide = |view: &View<'_, Entry>| {
            let queues = match self.queues(view.cells) {
                Ok(queues) if view.fresh || self.seats.iter().all(|seat| seat.deletable.is_some()) => queues,
                other => return Ok(Decision::ReadAlso(other.err().into_iter().collect())),
            };
            let pairs = self.seats.iter().zip(&queues);
            let intact = pairs.clone().try_for_each(|(seat, queue)| find(queue, seat.id()).map(drop));
            let edits: Vec<_> = pairs.flat_map(|(seat, queue)| seat.edits(queue, Action::Release)).collect();
            Ok(match edits.is_empty() {
                // An unanswered release of ours is the likely reason that the seats are gone.
                true => Decision::Keep((if view.untraceable { Ok(()) } else { intact }, true)),
                false => Decision::Edit(edits, (intact, view.cells[0].time().is_some())),
            })
        };
        let how = Update { urgent: true, ..Update::default() };
        let (mut intact, was_checked) = registry.link.update(&mut cells, how, decide).await?.value;
        for (seat, record) in self.seats.iter().zip(&cells) {
            registry.follow_up(&seat.name, record.version().is_some());
            // After a delete without a read, its time tells whether the lease had held.
            if !was_checked && record.seen_at() >= seat.expires {
                intact =
                    intact.and(Err(Error::Lost { name: seat.name.clone(), reason: LossReason::Expired }));
            }
        }
        intact
    }
}
