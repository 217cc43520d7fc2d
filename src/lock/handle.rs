//! A held lock as text, for another process to renew or release.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Fence;
use super::engine::Registry;
use super::state::{Action, Holder, Mode, State, Terms};
use crate::host::Uid;
use crate::limits::{check_lease, check_name, excerpt};
use crate::store::{Cell, Change, Decision, Stamp, View};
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
    line: Uid,
    seat: u64,
    fence: u64,
    expires: Timestamp,
    /// The record's version, if a release at that version is a plain delete.
    deletable: Option<u64>,
}

type Packed = (String, Uid, u64, u64, Timestamp, Option<u64>);

impl From<Packed> for Detached {
    fn from((name, line, seat, fence, expires, deletable): Packed) -> Self {
        Self { name, line, seat, fence, expires, deletable }
    }
}

impl From<Detached> for Packed {
    fn from(Detached { name, line, seat, fence, expires, deletable }: Detached) -> Self {
        (name, line, seat, fence, expires, deletable)
    }
}

impl Detached {
    fn lost(&self, reason: LossReason) -> Error {
        Error::Lost { name: self.name.clone(), reason }
    }

    /// The seat in `cell`, or how it was lost.
    fn find<'a>(&self, cell: &'a Cell<State>) -> Result<&'a Holder> {
        let holder =
            cell.state().holder(self.line, self.seat).ok_or_else(|| self.lost(LossReason::Revoked))?;
        if holder.expires(cell.now()) > cell.now() { Ok(holder) } else { Err(self.lost(LossReason::Expired)) }
    }

    /// Just enough of a record to release, so that the first request can be the delete.
    fn supposed(&self) -> State {
        let (owner, description, none) = (Default::default(), Default::default(), Duration::ZERO);
        let terms =
            Terms { mode: Mode::Exclusive, owner, description, lease: none, renews: false, min_hold: none };
        let (line, seat, end) = (self.line, self.seat, Stamp::at(self.expires));
        let holder = Holder {
            line,
            seat,
            fence: Some(self.fence),
            acquired: end,
            renewed: end,
            released: false,
            terms,
        };
        State { holders: vec![holder], ..State::default() }
    }
}

impl Handle {
    /// From each name's entry in its record, and the record's version if that entry is all it has.
    pub(super) fn new<'a>(
        registry: &Registry,
        entries: impl Iterator<Item = (&'a str, (Holder, Option<u64>))>,
    ) -> Self {
        let seat = |(name, (holder, alone)): (&str, (Holder, Option<u64>))| Detached {
            name: name.to_owned(),
            line: holder.line,
            seat: holder.seat,
            fence: holder.fence.unwrap_or_default(),
            expires: holder.expires(Timestamp::UNIX_EPOCH),
            deletable: alone.filter(|_| holder.terms.min_hold.is_zero()),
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
        let renew = |(seat, cell): (&Detached, &Cell<State>)| {
            let action =
                Action::Renew { lease: lease.unwrap_or(seat.find(cell)?.terms.lease), fence: seat.fence };
            Ok(cell.state().after(seat.line, seat.seat, action, cell.now()).into_change())
        };
        let decide = |view: &View<'_, State>| match view.fresh {
            true => Ok(Decision::Write(
                handle.seats.iter().zip(view.cells).map(renew).collect::<Result<_>>()?,
                (),
            )),
            false => Ok(Decision::Read),
        };
        self.locks.amend(&mut cells, decide).await?;
        let entry = |(seat, cell): (&Detached, &Cell<State>)| Ok(cell.entry(seat.find(cell)?));
        let entries = handle.seats.iter().zip(&cells).map(entry).collect::<Result<Vec<_>>>()?;
        Ok(Handle::new(&self.locks, handle.seats.iter().map(|seat| seat.name.as_str()).zip(entries)))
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
        let decide = |view: &View<'_, State>| {
            let pairs = || handle.seats.iter().zip(view.cells);
            let intact = pairs().try_for_each(|(seat, cell)| seat.find(cell).map(drop));
            if intact.is_err() && !view.fresh {
                return Ok(Decision::Read);
            }
            let release =
                |(seat, cell): (&Detached, &Cell<State>)| match cell.state().holder(seat.line, seat.seat) {
                    Some(_) => {
                        cell.state().after(seat.line, seat.seat, Action::Release, cell.now()).into_change()
                    }
                    None => Change::Leave,
                };
            let changes: Vec<_> = pairs().map(release).collect();
            Ok(match changes.iter().all(|change| matches!(change, Change::Leave)) {
                // An unanswered release of ours is the likely reason that the seats are gone.
                true => Decision::Keep((if view.untraceable { Ok(()) } else { intact }, true)),
                false => Decision::Write(changes, (intact, view.fresh)),
            })
        };
        let (intact, checked) = self.locks.amend(&mut cells, decide).await?;
        handle.seats.iter().for_each(|seat| self.locks.refresh(&seat.name));
        // After a delete without a read, its time tells whether the lease had held.
        let late =
            handle.seats.iter().zip(&cells).find(|(seat, cell)| !checked && cell.now() >= seat.expires);
        late.map_or(intact, |(seat, _)| Err(seat.lost(LossReason::Expired)))
    }
}
