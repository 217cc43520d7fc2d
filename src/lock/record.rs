//! What a lock stores: its record, and below that the tickets of waiters and the leases of those
//! who share it.

use std::borrow::Borrow;
use std::fmt;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Mode;
use crate::host::Uid;
use crate::store::{
    Cell, Change, Entity, Key, Record, Stamp, Written, decode_state, encode_state, later, millis,
};

/// The kind of tickets and of shared leases.
pub(crate) const TICKET_KIND: &str = "dslock_tickets";
/// With the limits on text, this keeps the record below Datastore's 1 MB.
pub(super) const MAX_HOLDERS: usize = 500;
/// A ticket that has not been written for this long is garbage.
pub(super) const TICKET_LIFE: Duration = Duration::from_mins(10);
/// No client has this id. A waiter with it is the mark, which says that there are tickets.
pub(super) const MARK_SESSION: Uid = Uid(0);

impl Mode {
    /// Whether the two disagree on what the name is, so that neither can wait for the other.
    pub(super) fn clashes_with(self, other: Self) -> bool {
        self != other && (matches!(self, Self::Permit(_)) || matches!(other, Self::Permit(_)))
    }
}

/// Counts holders, and admits only those that may hold together.
#[derive(Clone, Copy, Default)]
pub(super) struct Room(Option<(Mode, usize)>);

impl Room {
    pub(super) fn beside(holders: impl IntoIterator<Item = impl Borrow<Holder>>) -> Self {
        Self::holding(holders.into_iter().map(|holder| holder.borrow().terms.mode))
    }

    pub(super) fn holding(modes: impl IntoIterator<Item = Mode>) -> Self {
        let mut modes = modes.into_iter();
        Self(modes.next().map(|first| (first, 1 + modes.count())))
    }

    pub(super) fn has_space(self, mode: Mode) -> bool {
        let capacity = match mode {
            Mode::Exclusive => 1,
            Mode::Shared => MAX_HOLDERS,
            Mode::Permit(permits) => MAX_HOLDERS.min(permits as usize),
        };
        self.0.is_none_or(|(held, count)| held == mode && count < capacity)
    }

    /// Adds a holder, if there is space for it.
    pub(super) fn admit(&mut self, mode: Mode) -> bool {
        let fits = self.has_space(mode);
        if fits {
            self.0.get_or_insert((mode, 0)).1 += 1;
        }
        fits
    }
}

/// What a caller asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) mode: Mode,
    pub(super) owner: Arc<str>,
    pub(super) description: Arc<str>,
    #[serde(rename = "lease_ms", with = "millis")]
    pub(super) lease: Duration,
    pub(super) renews: bool,
    #[serde(rename = "min_hold_ms", with = "millis")]
    pub(super) min_hold: Duration,
}

impl Terms {
    /// Those of a mutex that is not renewed.
    pub(super) fn fixed(lease: Duration) -> Self {
        let (owner, description) = Default::default();
        Self { mode: Mode::Exclusive, owner, description, lease, renews: false, min_hold: Duration::ZERO }
    }
}

/// The record of a name. It alone decides who holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct LockRecord {
    pub(super) holders: Vec<Holder>,
    /// In order of `since`: the mark that there are tickets, and any clients of version 0.1, which
    /// wait in the record itself.
    pub(super) waiters: Vec<Waiter>,
    /// Present while there is room for the first waiter.
    pub(super) offer: Option<Offer>,
    /// What the last turn took, from its grant until the next could be made.
    #[serde(default, rename = "turn_ms", with = "millis", skip_serializing_if = "Duration::is_zero")]
    pub(super) turn: Duration,
    /// Another program wrote the record. It is held for ever, and we never write it.
    #[serde(skip)]
    pub(super) foreign: bool,
    #[serde(skip)]
    pub(super) written: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Holder {
    #[serde(rename = "line")]
    pub(super) session: Uid,
    /// New in each write that asks for a grant, so that no two grants of a session have the same.
    #[serde(rename = "seat")]
    pub(super) serial: u64,
    /// `None` stands for the version that this write gets.
    pub(super) fence: Option<u64>,
    pub(super) acquired: Stamp,
    pub(super) renewed: Stamp,
    /// It has let go, and stays only to serve out its minimum hold.
    pub(super) released: bool,
    /// The name of its [`Share`]. It holds until that is deleted, whatever `renewed` says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) share: Option<String>,
    #[serde(flatten)]
    pub(super) terms: Terms,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Waiter {
    #[serde(rename = "line")]
    pub(super) session: Uid,
    pub(super) mode: Mode,
    pub(super) owner: Arc<str>,
    pub(super) since: Stamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Offer {
    pub(super) to: Uid,
    pub(super) at: Stamp,
    /// Where waiters of version 0.1 say that they are alive.
    pub(super) present: Vec<Uid>,
}

/// One client's place in the queue. Only that client changes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Ticket {
    /// The serials that its callers get, in order.
    #[serde(rename = "seats")]
    pub(super) serials: std::ops::Range<u64>,
    #[serde(rename = "round_trip_ms", with = "millis")]
    pub(super) round_trip: Duration,
    pub(super) renewed: Stamp,
    #[serde(flatten)]
    pub(super) terms: Terms,
}

/// The lease of a reader or a permit. It is an entity of its own, so that its holder races nobody.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Share {
    pub(super) renewed: Stamp,
    #[serde(rename = "lease_ms", with = "millis")]
    pub(super) lease: Duration,
}

/// A ticket's key name. Names sort in the order of the queue, and tell all that waiting needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    /// When its client first found the lock busy, on the store's clock.
    pub(super) since: Timestamp,
    pub(super) session: Uid,
    pub(super) mode: Mode,
}

impl Place {
    /// The place that `key` stands for, if it is a ticket's.
    pub(super) fn of(key: &Key) -> Option<Self> {
        Self::parse(child_name(key)?)
    }

    pub(super) fn parse(name: &str) -> Option<Self> {
        let mut parts = name.splitn(3, '-');
        let since = Timestamp::from_microsecond(parts.next()?.parse().ok()?).ok()?;
        let session = parts.next()?.parse().ok()?;
        let mode = match parts.next()? {
            "exclusive" => Mode::Exclusive,
            "shared" => Mode::Shared,
            other => Mode::Permit(other.strip_prefix("permit")?.parse().ok()?),
        };
        Some(Self { since, session, mode })
    }

    /// The first time after `time` that a name can tell.
    pub(super) fn after(time: Timestamp) -> Timestamp {
        Timestamp::from_microsecond(time.as_microsecond() + 1).unwrap_or(time)
    }

    /// What the names from `time` on start with, or sort after.
    pub(super) fn bound(time: Timestamp) -> String {
        format!("{:018}", time.as_microsecond().max(0))
    }

    /// The name of a share that is granted to this place.
    pub(super) fn share(self, serial: u64) -> String {
        format!("{}-{}-seat{serial}", Self::bound(self.since), self.session)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-", Self::bound(self.since), self.session)?;
        match self.mode {
            Mode::Exclusive => f.write_str("exclusive"),
            Mode::Shared => f.write_str("shared"),
            Mode::Permit(permits) => write!(f, "permit{permits}"),
        }
    }
}

/// The name of a ticket or a share; `None` for a record.
pub(super) fn child_name(key: &Key) -> Option<&str> {
    key.name().filter(|_| key.path.len() > 1)
}

impl Holder {
    /// A holder that this write admits.
    pub(super) fn new(session: Uid, serial: u64, terms: Terms) -> Self {
        let now = Stamp::THIS_WRITE;
        Self {
            session,
            serial,
            fence: None,
            acquired: now,
            renewed: now,
            released: false,
            share: None,
            terms,
        }
    }

    /// The same holder, with a lease that runs from this write.
    pub(super) fn renewed_for(&self, lease: Duration) -> Self {
        Self { renewed: Stamp::THIS_WRITE, terms: Terms { lease, ..self.terms.clone() }, ..self.clone() }
    }

    /// What tells it from every other grant.
    pub(super) fn id(&self) -> (Uid, u64) {
        (self.session, self.serial)
    }

    /// Its [id](Self::id) as text.
    pub(super) fn label(&self) -> String {
        format!("{}-{}", self.session, self.serial)
    }

    pub(super) fn expires(&self, now: Timestamp) -> Timestamp {
        later(self.renewed.or(now), self.terms.lease).max(later(self.acquired.or(now), self.terms.min_hold))
    }

    /// Whether it stays in the record if it lets go `now`.
    pub(super) fn serves_minimum(&self, now: Timestamp) -> bool {
        !self.terms.min_hold.is_zero() && later(self.acquired.or(now), self.terms.min_hold) > now
    }

    /// What is left of it then: the rest of its minimum hold.
    pub(super) fn into_released(self) -> Self {
        let terms = Terms { lease: Duration::ZERO, renews: false, ..self.terms };
        Self { released: true, share: None, renewed: self.acquired, terms, ..self }
    }
}

impl Waiter {
    /// To version 0.1 the mark is one waiter, so old and new clients take turns.
    pub(super) fn mark(first: Place) -> Self {
        Self { session: MARK_SESSION, mode: first.mode, owner: Arc::default(), since: Stamp::at(first.since) }
    }

    pub(super) fn place(&self) -> Place {
        Place { since: self.since.or(Timestamp::MAX), session: self.session, mode: self.mode }
    }
}

impl Share {
    pub(super) fn expires(&self, now: Timestamp) -> Timestamp {
        later(self.renewed.or(now), self.lease)
    }
}

impl LockRecord {
    pub(super) fn held_by(&self, session: Uid) -> impl Iterator<Item = &Holder> {
        self.holders.iter().filter(move |holder| holder.session == session && !holder.released)
    }

    /// The names of the holders' shares.
    pub(super) fn shares(&self) -> impl Iterator<Item = &String> {
        self.holders.iter().filter_map(|holder| holder.share.as_ref())
    }

    pub(super) fn has_shares(&self) -> bool {
        self.shares().next().is_some()
    }

    pub(super) fn is_held_only_by(&self, session: Uid) -> bool {
        self.holders.iter().all(|holder| holder.session == session)
    }

    /// The change that stores this record, and notes `since` when it has had room for its first waiter.
    pub(super) fn into_change(mut self, since: Stamp) -> Change<Entry> {
        // A lock that nobody holds or wants has no record, so that the next acquire is one insert.
        if self.holders.is_empty() && self.waiters.is_empty() {
            return Change::Delete;
        }
        let room = Room::beside(&self.holders);
        let first = self.waiters.first().filter(|first| room.has_space(first.mode));
        self.offer = first.map(|first| Offer { to: first.session, at: since, present: Vec::new() });
        Change::Put(Entry::Lock(Arc::new(self)))
    }

    /// What the waiter says that stands for all tickets. Those before its `since` have been served.
    pub(super) fn mark(&self) -> Option<Place> {
        self.waiters.iter().find(|waiter| waiter.session == MARK_SESSION).map(Waiter::place)
    }
}

/// Any entity of a lock. One commit can change all three sorts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    Lock(Arc<LockRecord>),
    Ticket(Box<Ticket>),
    Share(Share),
}

impl Record for Entry {
    const NEWEST_FORMAT: i64 = 2;

    /// Version 0.1 would take a holder for expired whose lease is elsewhere.
    fn format(&self) -> i64 {
        match self {
            Self::Lock(record) if !record.has_shares() => 1,
            _ => 2,
        }
    }

    fn encode(&self, entity: &mut Entity) {
        let record = match self {
            Self::Lock(record) => record,
            Self::Ticket(ticket) => return encode_state(entity, ticket),
            Self::Share(share) => return encode_state(entity, share),
        };
        // Copies for people who look at the console. Only `state` is read back.
        if let Some(holder) = record.holders.first() {
            entity.set_unindexed("owner", &*holder.terms.owner);
            if !holder.terms.description.is_empty() {
                entity.set_unindexed("description", &*holder.terms.description);
            }
        }
        encode_state(entity, record);
    }

    fn decode(entity: &Entity, written: Written) -> Result<Self, String> {
        match entity.key().and_then(child_name).map(Place::parse) {
            Some(Some(_)) => decode_state(entity).map(|mut ticket: Box<Ticket>| {
                ticket.renewed.settle(written);
                Self::Ticket(ticket)
            }),
            Some(None) => decode_state(entity).map(|mut share: Share| {
                share.renewed.settle(written);
                Self::Share(share)
            }),
            None => decode_state(entity).map(|record| Self::Lock(Arc::new(settled(record, written)))),
        }
    }

    fn foreign(entity: &Entity) -> Option<Self> {
        let text = |name| entity.get::<String>(name).ok().flatten().unwrap_or_default();
        let created = entity.get("dateCreated").ok().flatten().or_else(|| text("dateCreated").parse().ok());
        let (owner, description) = (text("owner").into(), text("description").into());
        let holder = Holder {
            acquired: created.map_or(Stamp::THIS_WRITE, Stamp::at),
            ..Holder::new(Uid(0), 0, Terms { owner, description, ..Terms::fixed(Duration::MAX) })
        };
        let record = LockRecord { holders: vec![holder], foreign: true, ..LockRecord::default() };
        child_name(entity.key()?).is_none().then(|| Self::Lock(Arc::new(record)))
    }

    fn discard_at(&self, now: Timestamp) -> Option<Timestamp> {
        matches!(self, Self::Ticket(_)).then(|| later(now, TICKET_LIFE))
    }
}

fn settled(mut record: LockRecord, written: Written) -> LockRecord {
    for holder in &mut record.holders {
        holder.fence.get_or_insert(written.version);
        holder.acquired.settle(written);
        holder.renewed.settle(written);
    }
    record.waiters.iter_mut().for_each(|waiter| waiter.since.settle(written));
    record.offer.iter_mut().for_each(|offer| offer.at.settle(written));
    // A client keeps the record of each lock that it holds, and most have one holder.
    record.holders.shrink_to_fit();
    LockRecord { written: written.time, ..record }
}

impl Cell<Entry> {
    /// The lock's record. That of a free name is empty.
    pub(super) fn lock(&self) -> &LockRecord {
        static FREE: LazyLock<LockRecord> = LazyLock::new(LockRecord::default);
        if let Some(Entry::Lock(record)) = self.record() { record } else { &FREE }
    }

    pub(super) fn ticket(&self) -> Option<&Ticket> {
        if let Some(Entry::Ticket(ticket)) = self.record() { Some(ticket) } else { None }
    }

    pub(super) fn share(&self) -> Option<&Share> {
        if let Some(Entry::Share(share)) = self.record() { Some(share) } else { None }
    }

    /// The store's time when it was seen. Nothing has expired in a cell that is only supposed.
    pub(super) fn seen_at(&self) -> Timestamp {
        self.time().unwrap_or(Timestamp::UNIX_EPOCH)
    }
}
