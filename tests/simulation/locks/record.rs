//! A stored lock record, read without the library's help.

use std::fmt;

use datastore_lock::{Entity, Mode, Timestamp};
use serde::Deserialize;

use crate::actor::client_of;
use crate::dice::ms;
use crate::world::{Time, time_of};

/// A line, and a number within it.
pub type Seat = (u64, u64);

#[derive(Default)]
pub struct Record {
    pub holders: Vec<Holder>,
    pub waiters: Vec<Waiter>,
    /// How many waiters have answered the present offer's roll call.
    pub present: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    pub seat: Seat,
    pub client: usize,
    pub mode: Mode,
    pub fence: u64,
    pub expires: Time,
    pub released: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Waiter {
    pub line: u64,
    pub client: usize,
    pub mode: Mode,
    pub since: Time,
}

#[derive(Deserialize)]
struct Json<'a> {
    #[serde(borrow)]
    holders: Vec<HolderJson<'a>>,
    waiters: Vec<WaiterJson<'a>>,
    offer: Option<OfferJson<'a>>,
}

#[derive(Deserialize)]
struct HolderJson<'a> {
    line: &'a str,
    seat: u64,
    owner: &'a str,
    mode: Mode,
    fence: Option<u64>,
    acquired: Option<Timestamp>,
    renewed: Option<Timestamp>,
    released: bool,
    lease_ms: u64,
    min_hold_ms: u64,
}

#[derive(Deserialize)]
struct WaiterJson<'a> {
    line: &'a str,
    owner: &'a str,
    mode: Mode,
    since: Option<Timestamp>,
}

#[derive(Deserialize)]
struct OfferJson<'a> {
    #[serde(borrow)]
    present: Vec<&'a str>,
}

impl Record {
    /// What is null in `entity` stands for the `version` and the time of its write.
    pub fn parse(entity: &Entity, version: u64, written: Time) -> Self {
        let text: String = entity.get("state").unwrap().unwrap();
        let Json { holders, waiters, offer } = serde_json::from_str(&text).unwrap();
        let time = |stamp: Option<Timestamp>| stamp.map_or(written, time_of);
        let line = |hex| u64::from_str_radix(hex, 16).unwrap();
        let holder = |json: &HolderJson<'_>| Holder {
            seat: (u64::from_str_radix(json.line, 16).unwrap(), json.seat),
            client: client_of(json.owner),
            mode: json.mode,
            fence: json.fence.unwrap_or(version),
            expires: (time(json.renewed) + ms(json.lease_ms)).max(time(json.acquired) + ms(json.min_hold_ms)),
            released: json.released,
        };
        let waiters = waiters.iter().map(|json| Waiter {
            line: line(json.line),
            client: client_of(json.owner),
            mode: json.mode,
            since: time(json.since),
        });
        Self {
            holders: holders.iter().map(holder).collect(),
            waiters: waiters.collect(),
            present: offer.map_or(0, |offer| offer.present.len()),
        }
    }

    pub fn holder(&self, seat: Seat) -> Option<&Holder> {
        self.holders.iter().find(|holder| holder.seat == seat)
    }

    pub fn place(&self, line: u64) -> Option<usize> {
        self.waiters.iter().position(|waiter| waiter.line == line)
    }

    /// When expiry alone makes room for any caller.
    pub fn room_at(&self) -> Time {
        let mut ends: Vec<_> = self.holders.iter().map(|holder| holder.expires).collect();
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
        if self.waiters.is_empty() { held } else { Some(now) }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Holder { seat, client, mode, fence, expires, released } in &self.holders {
            let released = if *released { " released" } else { "" };
            write!(
                f,
                "[c{client} {:02x}.{} {mode:?} f{fence} to {expires:?}{released}] ",
                seat.0 >> 56,
                seat.1
            )?;
        }
        f.write_str("queue:")?;
        self.waiters.iter().try_for_each(|waiter| write!(f, " c{}@{:?}", waiter.client, waiter.since))?;
        write!(f, " ({} present)", self.present)
    }
}
