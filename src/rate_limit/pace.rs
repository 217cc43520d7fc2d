//! How a client shares a hot key with other processes. Pure, and no verdict depends on it.
//!
//! A process gets its turn only if nobody writes between its read and its commit. The last winner
//! needs no read, and has not backed off as the losers have, so left alone it would win for ever.

use std::time::Duration;

use crate::host::Moment;

/// The shortest sleep that timers manage.
pub(super) const TICK: Duration = Duration::from_millis(1);
/// A client cannot see those who keep losing to it. So after this many round trips of writing
/// without a break, it rests for [`REST`] more.
const STINT: u32 = 8;
const REST: u32 = 2;
const WARY_ROUNDS: u8 = 4;
/// In round trips. With less, one of two busy clients gets most of the turns.
const FIRST_SPACING: u32 = 8;
const MAX_SPACING: Duration = Duration::from_secs(2);

/// How one update went.
pub(super) struct Round {
    pub(super) started: Moment,
    /// When its last request was sent, and answered.
    pub(super) asked: Moment,
    pub(super) answered: Moment,
    /// Whether the record had changed since the round before.
    pub(super) met_others: bool,
    pub(super) races_lost: u32,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Pace {
    /// The next round starts no earlier.
    pub(super) rest_until: Moment,
    /// Since when there has been no gap.
    busy_since: Moment,
    /// The longest gap after each round. Lost races widen it, and clear runs narrow it.
    spacing: Duration,
    /// For how many more rounds the key counts as shared.
    wary: u8,
}

impl Pace {
    /// Whether a guess of the record is likely to be wrong, so that reading first is cheaper.
    pub(super) fn is_shared(&self) -> bool {
        self.wary > 0
    }

    pub(super) fn after(self, round: &Round, jitter: impl FnOnce(Duration) -> Duration) -> Self {
        let round_trip = round.answered.saturating_sub(round.asked);
        let had_gap = self.is_shared() || round.started.saturating_sub(self.rest_until) >= round_trip * REST;
        let crowded = round.races_lost > 0 || (round.met_others && !had_gap);
        let spacing = if crowded {
            (self.spacing * 5 / 4).max(round_trip * FIRST_SPACING).min(MAX_SPACING)
        } else if self.spacing < round_trip.max(TICK) {
            Duration::ZERO
        } else {
            self.spacing * 9 / 10
        };
        let wary = if round.met_others { WARY_ROUNDS } else { self.wary.saturating_sub(1) };
        let busy_since = if had_gap || !self.spacing.is_zero() { round.started } else { self.busy_since };
        if round.answered.saturating_sub(busy_since) >= round_trip.max(TICK) * STINT && spacing.is_zero() {
            let rest_until = round.answered + round_trip * REST;
            return Self { rest_until, busy_since: rest_until, spacing, wary };
        }
        Self { rest_until: round.answered + jitter(spacing), busy_since, spacing, wary }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUND_TRIP: Duration = Duration::from_millis(20);

    /// The rests of a client that calls again `idle` after each answer. Only its first round loses races.
    fn rests(idle: Duration, races_lost: u32) -> Vec<Duration> {
        let (mut pace, mut started) = (Pace::default(), Duration::from_secs(1));
        let rest = |number| {
            let answered = started + ROUND_TRIP;
            let races_lost = if number == 0 { races_lost } else { 0 };
            let round = Round { started, asked: started, answered, met_others: false, races_lost };
            pace = pace.after(&round, |most| most);
            started = pace.rest_until.max(answered + idle);
            pace.rest_until - answered
        };
        (0..80).map(rest).collect()
    }

    #[test]
    fn a_client_that_leaves_gaps_never_rests() {
        assert_eq!(rests(ROUND_TRIP * REST, 0), [Duration::ZERO; 80]);
    }

    #[test]
    fn a_client_that_leaves_none_rests_after_each_stint() {
        let stint = [0, 0, 0, 0, 0, 0, 0, REST].map(|round_trips| ROUND_TRIP * round_trips);
        assert_eq!(rests(Duration::ZERO, 0), stint.repeat(10));
    }

    #[test]
    fn the_spacing_after_a_lost_race_wears_off() {
        let rests = rests(ROUND_TRIP * REST, 1);
        assert_eq!((rests[0], rests[30]), (ROUND_TRIP * FIRST_SPACING, Duration::ZERO));
        assert!(rests.iter().rev().is_sorted());
    }
}
