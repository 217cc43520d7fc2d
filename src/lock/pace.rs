//! When a waiter expects its turn, and so when it reads the record again and renews its ticket.
//! Datastore has no way to watch an entity.

use std::time::Duration;

use jiff::Timestamp;

use super::queue::{Queue, WINDOW};
use super::record::{Place, Room, TICKET_LIFE, Ticket};
use crate::Mode;
use crate::store::{later, since};

/// Behind a long hold: under two reads a second, and a grant within a second of the release.
pub(super) const SLOWEST: Duration = Duration::from_millis(700);
/// Timers do no better.
const FASTEST: Duration = Duration::from_millis(2);

/// When a waiter expects the lock.
pub(super) struct Forecast {
    /// The end of the present turn.
    next_turn: Timestamp,
    /// From then to its own.
    rest: Duration,
    /// How much of all that is holders' work, which may well be shorter next time.
    work: Duration,
    turn: Duration,
}

impl Forecast {
    /// It goes by the last turn as its holder measured that. An estimate from observed turns would
    /// feed on itself, since a waiter that oversleeps makes them longer.
    pub(super) fn new(queue: &Queue, place: Place, round_trip: Duration) -> Self {
        let (record, now) = (queue.record.lock(), queue.now());
        let turn = if record.turn.is_zero() { round_trip } else { record.turn };
        let ahead = queue.ahead(place);
        let mut grants: Vec<_> = queue.holders().map(|holder| holder.acquired.or(now)).collect();
        grants.sort();
        let latest = grants.last().copied();
        let (granted, turns_ahead) = match place.mode {
            // Permits come free in the order of their grants, but for those that are kept for long.
            Mode::Permit(_) => {
                grants.retain(|granted| now < later(*granted, turn.saturating_mul(2)));
                let count = grants.len().max(1);
                (grants.get(ahead.len() % count).copied().or(latest), (ahead.len() / count) as u32)
            }
            _ => (latest, turns_before(&ahead, place.mode)),
        };
        let next_turn = match (queue.room_since(), granted) {
            (None, Some(granted)) => later(granted, turn),
            (offered, _) => later(offered.unwrap_or(place.since), round_trip),
        };
        let work = turn.saturating_sub(round_trip).saturating_mul(turns_ahead + 1);
        Self { next_turn, rest: turn.saturating_mul(turns_ahead), work, turn }
    }

    fn left(&self, time: Timestamp) -> Duration {
        since(time, self.next_turn).saturating_add(self.rest)
    }

    /// From `time` until the waiter should find out who is behind it. That takes a listing and a
    /// read, with a turn and a read to spare.
    pub(super) fn until_near(&self, time: Timestamp, read_time: Duration) -> Duration {
        self.left(time).saturating_sub(read_time * 3 + self.turn.min(WINDOW / 4))
    }

    /// Whether the waiter's turn gets near before the present one has ended.
    pub(super) fn nears_by_itself(&self, read_time: Duration) -> bool {
        self.until_near(self.next_turn, read_time).is_zero()
    }

    /// From a read at `time` to the next.
    pub(super) fn interval(&self, time: Timestamp, read_time: Duration) -> Duration {
        let left = self.left(time);
        // A hold that has lasted is likely to last, so the interval grows with the delay.
        let early = left.min(self.work) / 2 + self.rest / 8;
        let interval = left.saturating_sub(early).max(since(self.next_turn, time) / 2);
        interval.max(read_time / 3).max(self.turn / 20).clamp(FASTEST, SLOWEST)
    }

    /// Whether `ticket` would be too old for a hand-over at its turn, which is near.
    pub(super) fn outlasts(&self, ticket: &Ticket, now: Timestamp) -> bool {
        let youth = since(ticket.renewed.or(now), ticket.trusted_until(Timestamp::MIN));
        let left = self.left(now);
        let is_on_time = since(self.next_turn, now) <= self.turn.max(ticket.round_trip * 2);
        let needs_youth =
            ticket.terms.mode != Mode::Exclusive || is_worth_handing_over(self.turn, ticket.round_trip);
        let age_then = since(ticket.renewed.or(now), now) + left.min(youth);
        // The waiter ahead may have read the ticket by now, and a renewal would fail its hand-over.
        let may_be_read = ticket.terms.mode == Mode::Exclusive && left <= (self.turn + ticket.round_trip) * 2;
        let margin = if may_be_read { Duration::ZERO } else { youth / 4 };
        is_on_time && needs_youth && left <= youth / 2 && age_then + margin > youth
    }
}

/// After a longer `turn` the next waiter takes the lock by itself. That costs it one commit more,
/// and saves the requests that keep its ticket young and known.
pub(super) fn is_worth_handing_over(turn: Duration, round_trip: Duration) -> bool {
    turn.saturating_sub(round_trip) < WINDOW / 4
}

/// Readers that wait side by side take one turn together.
fn turns_before(ahead: &[Place], mode: Mode) -> u32 {
    let mut room = Room::default();
    let starts_turn = |mode: &Mode| {
        let is_full = !room.admit(*mode);
        room = if is_full { Room::holding([*mode]) } else { room };
        is_full
    };
    ahead.iter().map(|place| place.mode).chain([mode]).filter(starts_turn).count() as u32
}

/// When a ticket is renewed whatever the forecast. Once the first waiter has let half of its window
/// pass, as a dead one would, the others show that they are alive.
pub(super) fn renew_by(ticket: &Ticket, passed_over_since: Option<Timestamp>, now: Timestamp) -> Timestamp {
    let renewed = ticket.renewed.or(now);
    passed_over_since
        .map_or(later(renewed, TICKET_LIFE / 2), |offered| later(offered.max(renewed), WINDOW / 2))
}

/// The next time after `time` at which the lock changes without a write.
pub(super) fn next_event(queue: &Queue, time: Timestamp) -> Option<Timestamp> {
    let now = queue.now();
    let windows = queue.room_since().into_iter().flat_map(|offered| {
        let first = queue.tickets.values().next().and_then(|cell| cell.ticket());
        [later(offered, WINDOW / 2), later(offered, WINDOW)]
            .into_iter()
            .chain(first.map(|ticket| ticket.trusted_until(offered)))
    });
    // Shares are many, and mostly renewed. The next poll is soon enough for them.
    let ends = queue.holders().filter(|holder| holder.share.is_none()).map(|holder| holder.expires(now));
    ends.chain(windows).filter(|event| *event > time).min()
}
