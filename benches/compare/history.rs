//! The turns of all processes in one job: the check of exclusion, and the figures.

use crate::{
    Fallible, ensure,
    job::{Report, Turn, Usage},
    stage::ROUND_TRIP,
};

/// An ask has this many round trips to reach the queue before a later one counts as passing it.
const JOINING_ROUND_TRIPS: f64 = 10.0;

pub struct History {
    pub turns: Vec<Turn>,
    /// Grants for each process.
    pub shares: Vec<usize>,
    pub usage: Usage,
    pub lost: usize,
}

impl History {
    /// Fails if two critical sections of one name overlap, or an update was lost.
    pub fn checked(reports: Vec<Report>, relayed: Usage) -> Fallible<Self> {
        let mut history = Self { turns: Vec::new(), shares: Vec::new(), usage: relayed, lost: 0 };
        for report in reports {
            history.shares.push(report.turns.iter().filter(|turn| turn.granted.is_some()).count());
            history.usage = history.usage + report.usage;
            history.lost += report.lost;
            history.turns.extend(report.turns);
        }
        let mut grants: Vec<_> = history.granted().collect();
        grants.sort_by(|a, b| a.0.name.cmp(&b.0.name).then(a.1.total_cmp(&b.1)));
        for ((earlier, began), (later, next_began)) in grants.iter().zip(grants.iter().skip(1)) {
            if earlier.name == later.name {
                // A holder that the end of the job cut short has no recorded end.
                let ended = earlier.worked.unwrap_or(*began);
                ensure(ended <= *next_began, format!("two holders of {} at once", later.name))?;
                let counted_on = earlier.count.zip(later.count).is_none_or(|(a, b)| a + 1 == b);
                ensure(counted_on, format!("an update of {} was lost", later.name))?;
            }
        }
        Ok(history)
    }

    pub fn grants(&self) -> usize {
        self.shares.iter().sum()
    }

    pub fn usage_a_grant(&self) -> Usage {
        self.usage.per(self.grants())
    }

    /// From each ask to the end of its release.
    pub fn cycles(&self) -> Samples {
        self.turns.iter().filter_map(|turn| Some(turn.released? - turn.asked)).collect()
    }

    /// From each ask to its grant. Those never granted count with the time that they had waited.
    pub fn waits(&self) -> Samples {
        let end = self.last_grant();
        self.turns.iter().map(|turn| (turn.granted.unwrap_or(end) - turn.asked).max(0.0)).collect()
    }

    /// From the first ask to the last grant.
    pub fn span(&self) -> f64 {
        self.last_grant() - self.turns.iter().map(|turn| turn.asked).fold(f64::INFINITY, f64::min)
    }

    /// Grants that passed someone who had asked clearly earlier.
    pub fn out_of_order(&self) -> usize {
        let joining = JOINING_ROUND_TRIPS * ROUND_TRIP.as_secs_f64();
        let passes = |turn: &Turn, granted: f64, other: &Turn| {
            other.asked + joining < turn.asked && other.granted.is_none_or(|time| time > granted)
        };
        let passed_any = |(turn, at): &(&Turn, f64)| self.turns.iter().any(|other| passes(turn, *at, other));
        self.granted().filter(passed_any).count()
    }

    /// How far the furthest process's share is from the mean, as a fraction of it.
    pub fn share_spread(&self) -> f64 {
        let mean = self.grants() as f64 / self.shares.len() as f64;
        self.shares.iter().map(|&share| (share as f64 / mean - 1.0).abs()).fold(0.0, f64::max)
    }

    fn granted(&self) -> impl Iterator<Item = (&Turn, f64)> {
        self.turns.iter().filter_map(|turn| Some((turn, turn.granted?)))
    }

    fn last_grant(&self) -> f64 {
        self.granted().map(|(_, time)| time).fold(0.0, f64::max)
    }
}

/// Durations in seconds, in order.
pub struct Samples(Vec<f64>);

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(samples: I) -> Self {
        let mut sorted: Vec<_> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        Self(sorted)
    }
}

impl Samples {
    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub fn p99(&self) -> f64 {
        self.quantile(0.99)
    }

    /// By nearest rank. Without samples it is NaN, which meets no target.
    fn quantile(&self, fraction: f64) -> f64 {
        let rank = (fraction * self.0.len() as f64).ceil() as usize;
        self.0.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
    }
}
