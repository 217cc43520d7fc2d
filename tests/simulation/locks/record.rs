//! A lock's record, tickets and shares, read without the library's help.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use datastore_lock::testing::Write;
use datastore_lock::{Entity, Mode, Timestamp};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::actor::client_of;
use crate::dice::ms;
use crate::world::{Time, time_of};

/// A session, and a grant's serial within it.
pub type HolderId = (u64, u64);

#[derive(Clone, Default)]
pub struct Record {
    /// With the leases that their shares have.
    pub holders: Vec<Holder>,
    /// By key name, which is their order.
    pub tickets: BTreeMap<String, Ticket>,
    pub shares: BTreeMap<String, Time>,
    pub is_marked: bool,
    /// As in the record, each with its share and the end of its minimum hold.
    listed: Vec<(Holder, Option<String>, Time)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    pub id: HolderId,
    pub client: usize,
    pub mode: Mode,
    pub fence: u64,
    pub expires: Time,
    pub released: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub session: u64,
    pub serials: Range<u64>,
    pub client: usize,
    pub mode: Mode,
    pub since: Time,
    pub created: Time,
    /// Until when it may be handed the lock, and may not be taken for dead.
    pub young_until: Time,
    pub window: Time,
}

#[derive(Deserialize)]
struct RecordJson {
    holders: Vec<HolderJson>,
    waiters: Vec<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
struct HolderJson {
    #[serde(rename = "line")]
    session: String,
    #[serde(rename = "seat")]
    serial: u64,
    owner: String,
    mode: Mode,
    fence: Option<u64>,
    acquired: Option<Timestamp>,
    renewed: Option<Timestamp>,
    released: bool,
    share: Option<String>,
    lease_ms: u64,
    min_hold_ms: u64,
}

#[derive(Deserialize)]
struct TicketJson {
    #[serde(rename = "seats")]
    serials: Range<u64>,
    owner: String,
    mode: Mode,
    renewed: Option<Timestamp>,
    round_trip_ms: u64,
}

#[derive(Deserialize)]
struct ShareJson {
    renewed: Option<Timestamp>,
    lease_ms: u64,
}

fn state<T: DeserializeOwned>(entity: &Entity) -> T {
    serde_json::from_str(&entity.get::<String>("state").unwrap().unwrap()).unwrap()
}

fn hex(text: &str) -> u64 {
    u64::from_str_radix(text, 16).unwrap()
}

impl Record {
    /// Takes in one write. What is null in it stands for its `version` and its time.
    pub fn apply(&mut self, Write { key, entity, .. }: &Write, version: u64, written: Time) {
        let time = |stamp: Option<Timestamp>| stamp.map_or(written, time_of);
        let name = key.name().unwrap().to_owned();
        match (key.parent().map(|_| name.contains("-seat")), entity) {
            (None, None) => (self.listed, self.is_marked) = Default::default(),
            (None, Some(entity)) => {
                let RecordJson { holders, waiters } = state(entity);
                let holder = |json: HolderJson| {
                    let rests_until = time(json.acquired) + ms(json.min_hold_ms);
                    let holder = Holder {
                        id: (hex(&json.session), json.serial),
                        client: client_of(&json.owner),
                        mode: json.mode,
                        fence: json.fence.unwrap_or(version),
                        expires: (time(json.renewed) + ms(json.lease_ms)).max(rests_until),
                        released: json.released,
                    };
                    (holder, json.share, rests_until)
                };
                (self.listed, self.is_marked) =
                    (holders.into_iter().map(holder).collect(), !waiters.is_empty());
            }
            (Some(true), None) => drop(self.shares.remove(&name)),
            (Some(true), Some(entity)) => {
                let ShareJson { renewed, lease_ms } = state(entity);
                self.shares.insert(name, time(renewed) + ms(lease_ms));
            }
            (Some(false), None) => drop(self.tickets.remove(&name)),
            (Some(false), Some(entity)) => {
                let (json, parts): (TicketJson, Vec<_>) = (state(entity), name.split('-').collect());
                let window = ms(2000 + 4 * json.round_trip_ms.min(1000));
                let ticket = Ticket {
                    session: hex(parts[1]),
                    serials: json.serials,
                    client: client_of(&json.owner),
                    mode: json.mode,
                    since: time_of(Timestamp::from_microsecond(parts[0].parse().unwrap()).unwrap()),
                    created: self.tickets.get(&name).map_or(written, |earlier| earlier.created),
                    young_until: time(json.renewed) + window,
                    window,
                };
                self.tickets.insert(name, ticket);
            }
        }
        let with_share = |(holder, share, rests_until): &(Holder, Option<String>, Time)| match share
            .as_ref()
            .map(|name| self.shares.get(name))
        {
            None => *holder,
            Some(Some(expires)) => Holder { expires: *expires.max(rests_until), ..*holder },
            Some(None) => Holder { expires: *rests_until, released: true, ..*holder },
        };
        self.holders = self.listed.iter().map(with_share).collect();
    }

    pub fn holder(&self, id: HolderId) -> Option<&Holder> {
        self.holders.iter().find(|holder| holder.id == id)
    }

    /// The shares that no holder has.
    pub fn orphans(&self) -> impl Iterator<Item = &String> {
        self.shares.keys().filter(|name| self.listed.iter().all(|(_, share, _)| share.as_ref() != Some(name)))
    }

    /// When others can tell that there is room for any caller. A share that is gone still counts
    /// while the record has it, as the client that is to clear it away may be dead.
    pub fn room_at(&self) -> Time {
        let end = |(holder, (listed, ..)): (&Holder, &(Holder, _, _))| holder.expires.max(listed.expires);
        let mut ends: Vec<_> = self.holders.iter().zip(&self.listed).map(end).collect();
        ends.sort();
        let may_stay = match self.holders.first().map(|holder| holder.mode) {
            Some(Mode::Permit(permits)) => permits as usize - 1,
            _ => 0,
        };
        ends.into_iter().rev().nth(may_stay).unwrap_or_default()
    }

    /// The last time up to `now` at which it had a holder or a waiter.
    pub fn occupied_until(&self, now: Time) -> Option<Time> {
        let held = self.holders.iter().map(|holder| holder.expires.min(now)).max();
        if self.tickets.is_empty() { held } else { Some(now) }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Holder { id, client, mode, fence, expires, released } in &self.holders {
            let released = if *released { " released" } else { "" };
            write!(f, "[c{client} {:02x}.{} {mode:?} f{fence} to {expires:?}{released}] ", id.0 >> 56, id.1)?;
        }
        f.write_str(if self.is_marked { "marked:" } else { "unmarked:" })?;
        self.tickets.values().try_for_each(|ticket| write!(f, " c{}@{:?}", ticket.client, ticket.since))
    }
}
