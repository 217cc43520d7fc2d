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

use super::queue::{Action, Edit, Intent, Queue};
use super::record::{Entry, Holder, LockRecord, Terms};
use super::session::{Registry, stopped};
use crate::host::{Moment, Uid};
use crate::lease::Lease;
use crate::limits::{check_lease, check_name, excerpt};
use crate::store::{Cell, Decision, Key, Stamp, Update, View};
use crate::{Client, Error, Fence, LossReason, LossSignal, Result};

const PREFIX: &str = "dsl1.";
const CHECKSUM_BYTES: usize = 6;

/// A lock that [`Guard::detach`](crate::Guard::detach) left held. As text it is one word, safe in
/// a shell or a URL. It is no secret: whoever can write to the database can release any lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    /// A digest of the database, namespace and kind.
    address: String,
    /// In order of name; never empty.
    grants: Vec<Detached>,
}

/// As text it is a JSON array, so the order of the fields is part of the format.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
struct Detached {
    name: String,
    session: Uid,
    serial: u64,
    fence: u64,
    expires: Timestamp,
    /// The record's version, if a release at that version is a plain delete.
    deletable: Option<u64>,
}

impl Detached {
    fn id(&self) -> (Uid, u64) {
        (self.session, self.serial)
    }

    /// The record as far as the handle knows it, so that a release can begin with its delete.
    fn supposed(&self, key: Key) -> Cell<Entry> {
        let Some(version) = self.deletable else { return Cell::new(key) };
        let (holder, end) =
            (Holder::new(self.session, self.serial, Terms::fixed(Duration::ZERO)), Stamp::at(self.expires));
        let holders = vec![Holder { acquired: end, renewed: end, ..holder }];
        Cell::supposing(key, Entry::Lock(LockRecord { holders, ..LockRecord::default() }.into()), version)
    }

    /// The commit that does `action` to this holder, if the record still has it.
    fn edits(&self, queue: &Queue, action: Action) -> Vec<Edit> {
        let action = |holder: &Holder| if holder.id() == self.id() { action } else { Action::Keep };
        let step = || queue.step(&Intent::amending(&action, queue.now())).edits;
        queue.holder(self.id()).map_or_else(Vec::new, |_| queue.on_shares(&action, true).unwrap_or_else(step))
    }
}

/// The holder with this `id` as `queue` has it, or how it was lost.
fn find(queue: &Queue, id: (Uid, u64)) -> Result<Cow<'_, Holder>> {
    let lost = |reason| Error::Lost { name: queue.name().to_owned(), reason };
    let holder = queue.holder(id).ok_or_else(|| lost(LossReason::Revoked))?;
    queue.standing(holder).ok_or_else(|| lost(LossReason::Expired))
}

impl Handle {
    /// Names have yet to be [added](Self::add).
    pub(super) fn new(registry: &Registry) -> Self {
        Self { address: digest(&registry.address), grants: Vec::new() }
    }

    pub(super) fn add(&mut self, queue: &Queue, (session, serial): (Uid, u64)) -> Result<()> {
        let (holder, record) = (find(queue, (session, serial))?, queue.record.lock());
        let is_all = record.holders.len() == 1 && record.waiters.is_empty() && holder.share.is_none();
        let deletable = queue.record.version().filter(|_| is_all && holder.terms.min_hold.is_zero());
        let (fence, expires) = (holder.fence.unwrap_or_default(), holder.expires(queue.now()));
        self.grants.push(Detached {
            name: queue.name().to_owned(),
            session,
            serial,
            fence,
            expires,
            deletable,
        });
        Ok(())
    }

    /// The lock's name. For `lock_all`, the one that sorts first.
    pub fn name(&self) -> &str {
        &self.grants[0].name
    }

    /// The fence that goes with [`name`](Self::name).
    pub fn fence(&self) -> Fence {
        Fence(self.grants[0].fence)
    }

    /// When the lease was going to end when this handle was made, on the store's clock.
    pub fn expires_at(&self) -> Timestamp {
        self.grants.iter().map(|grant| grant.expires).fold(Timestamp::MAX, Timestamp::min)
    }

    /// What `cells` say of each name, or else the share that has yet to be read. The handle of a shared
    /// lock has one name, whose share follows its record.
    fn queues(&self, cells: &[Cell<Entry>]) -> Result<Vec<Queue>, Key> {
        let mut queues: Vec<_> = cells[..self.grants.len()].iter().cloned().map(Queue::new).collect();
        if let Some(name) = queues[0].holder(self.grants[0].id()).and_then(|holder| holder.share.clone()) {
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
        let grants =
            self.grants.iter().map(|s| (&s.name, s.session, s.serial, s.fence, s.expires, s.deletable));
        let body =
            serde_json::to_vec(&(&self.address, grants.collect::<Vec<_>>())).map_err(|_| fmt::Error)?;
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
            let (address, grants): (String, Vec<Detached>) = serde_json::from_slice(body).ok()?;
            let sound = grants.is_sorted_by(|a, b| a.name < b.name)
                && grants.iter().all(|grant| check_name("name", &grant.name).is_ok());
            (sound && !grants.is_empty()).then_some(Self { address, grants })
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
        Ok(handle
            .renew(&self.locks, lease, Update { skips_backoff: true, ..Update::default() })
            .await?
            .handle)
    }

    /// Renews a detached lock as [`renew`](Self::renew) does, and then again and again with that
    /// lease, until the [`Renewal`] is dropped. The lock stays held after that.
    pub async fn keep_renewed(&self, handle: &Handle, lease: Option<Duration>) -> Result<Renewal> {
        let how = Update { skips_backoff: true, ..Update::default() };
        let Renewed { handle, sent, length } = handle.renew(&self.locks, lease, how).await?;
        let lease = Lease::new(self.link.host.clone(), handle.name().to_owned(), sent, length);
        let (registry, renewal) = (self.locks.clone(), Renewal(lease.clone()));
        self.link.host.spawn(async move {
            let renew = async {
                while let Some(how) = lease.next_renewal().await {
                    lease.end_renewal(
                        handle.renew(&registry, Some(length), how).await.map(|renewed| renewed.sent),
                    );
                }
            };
            // A renewal that is abandoned can only prolong this same grant.
            tokio::select! {
                biased;
                _ = lease.lost() => {}
                () = renew => {}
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
        let mut cells: Vec<_> =
            self.grants.iter().map(|grant| Cell::new(registry.key(&grant.name))).collect();
        let decide = |view: &View<'_, Entry>| {
            let queues = match self.queues(view.cells) {
                Ok(queues) if view.fresh => queues,
                other => return Ok(Decision::ReadAlso(other.err().into_iter().collect())),
            };
            let (mut edits, mut shortest) = (Vec::new(), Duration::MAX);
            for (grant, queue) in self.grants.iter().zip(&queues) {
                let length = lease.unwrap_or(find(queue, grant.id())?.terms.lease);
                edits.extend(grant.edits(queue, Action::Renew(length)));
                shortest = shortest.min(length);
            }
            Ok(Decision::Edit(edits, shortest))
        };
        let asked = registry.link.host.now();
        let outcome = registry.link.update(&mut cells, how, decide).await?;
        let (mut handle, queues) = (Handle::new(registry), self.queues(&cells).unwrap_or_default());
        self.grants.iter().zip(queues).try_for_each(|(grant, queue)| handle.add(&queue, grant.id()))?;
        Ok(Renewed { handle, sent: outcome.sent.unwrap_or(asked), length: outcome.value })
    }

    pub(super) async fn release(self, registry: Arc<Registry>) -> Result<()> {
        let mut cells: Vec<_> =
            self.grants.iter().map(|grant| grant.supposed(registry.key(&grant.name))).collect();
        let decide = |view: &View<'_, Entry>| {
            let queues = match self.queues(view.cells) {
                Ok(queues) if view.fresh || self.grants.iter().all(|grant| grant.deletable.is_some()) => {
                    queues
                }
                other => return Ok(Decision::ReadAlso(other.err().into_iter().collect())),
            };
            let pairs = self.grants.iter().zip(&queues);
            let intact = pairs.clone().try_for_each(|(grant, queue)| find(queue, grant.id()).map(drop));
            let edits: Vec<_> =
                pairs.flat_map(|(grant, queue)| grant.edits(queue, Action::Release)).collect();
            Ok(match edits.is_empty() {
                // An unanswered release of ours is the likely reason that the holders are gone.
                true => Decision::Keep((if view.untraceable { Ok(()) } else { intact }, true)),
                false => Decision::Edit(edits, (intact, view.cells[0].time().is_some())),
            })
        };
        let how = Update { skips_backoff: true, ..Update::default() };
        let (mut intact, was_checked) = registry.link.update(&mut cells, how, decide).await?.value;
        for (grant, record) in self.grants.iter().zip(&cells) {
            registry.follow_up(&grant.name, record.version().is_some());
            // After a delete without a read, its time tells whether the lease had held.
            if !was_checked && record.seen_at() >= grant.expires {
                intact =
                    intact.and(Err(Error::Lost { name: grant.name.clone(), reason: LossReason::Expired }));
            }
        }
        intact
    }
}
