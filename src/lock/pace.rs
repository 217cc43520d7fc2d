//! When a waiter reads the record again. Datastore has no way to watch one.

use std::time::Duration;

use jiff::Timestamp;

use super::state::{OFFER_WINDOW, ROLL_CALL, State};
use crate::store::{later, since};

/// Behind a long hold: under two reads a second, and a grant within a second of the release.
pub(super) const SLOW: Duration = Duration::from_millis(700);
/// Far back in the queue. It must leave time to answer a roll call.
const SLOWEST: Duration = Duration::from_millis(1000);
const FASTEST: Duration = Duration::from_millis(2);
const FAR_BACK: usize = 8;

/// What a waiter knows besides the record.
#[derive(Clone, Copy)]
pub(super) struct Outlook {
    /// Other lines ahead of it.
    pub(super) ahead: usize,
    pub(super) round_trip: Duration,
    /// Whether it has seen the lock change hands.
    pub(super) moving: bool,
}

/// How long ago the lock was last granted or offered.
pub(super) fn turn_age(state: &State, now: Timestamp) -> Duration {
    let times =
        state.holders.iter().map(|holder| holder.acquired).chain(state.offer.as_ref().map(|offer| offer.at));
    times.map(|time| since(time.or(now), now)).min().unwrap_or_default()
}

/// The time from one read to the next, for `state` as it stands at `now`.
pub(super) fn poll_interval(state: &State, now: Timestamp, outlook: Outlook) -> Duration {
    let Outlook { ahead, round_trip, moving } = outlook;
    if state.foreign {
        return SLOW;
    }
    let offered = state.offer.as_ref().map(|offer| offer.at.or(now));
    let age = turn_age(state, now);

    // A hold that has lasted is likely to last, so the interval grows with its age.
    let patience = if moving { age / 4 } else { age };
    // Each turn ahead takes two round trips at the least, and the one under way perhaps one.
    let turns = u32::try_from(ahead / state.holders.len().max(1)).unwrap_or(u32::MAX);
    let slowest = if ahead < FAR_BACK { SLOW } else { SLOWEST };
    let interval = patience
        .saturating_add(round_trip.saturating_mul(turns.saturating_mul(2).saturating_sub(1)) * 4 / 5)
        .max(round_trip / 4)
        .min(slowest);

    let expiries = state.holders.iter().map(|holder| holder.expires(now));
    let offer_ends = offered.into_iter().flat_map(|at| [later(at, ROLL_CALL), later(at, OFFER_WINDOW)]);
    let next_event = expiries.chain(offer_ends).filter(|time| *time > now).min();
    next_event.map_or(interval, |time| interval.min(since(now, time))).max(FASTEST)
}
