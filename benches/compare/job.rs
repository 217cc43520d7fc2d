//! What the benchmark and its worker processes say to each other, as one line of JSON each way.

use std::ops::Add;

use datastore_lock::testing;
use serde::{Deserialize, Serialize};

use crate::support::Counts;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    Take(Job),
    /// Do nothing for this many seconds but renew the kept locks.
    Idle(f64),
    /// Release the locks that earlier jobs kept.
    Release,
}

/// Tasks that take locks. It ends after `grants` turns or `seconds`, and abandons those who still wait.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// The names that each task takes, one after the other: once to keep them, or else over and over.
    pub tasks: Vec<Vec<String>>,
    pub work: Work,
    pub grants: usize,
    pub seconds: f64,
    pub hold_ms: u64,
    /// The mean of a uniformly random pause before each ask.
    pub think_ms: u64,
    /// The lock's own default if absent.
    pub lease_ms: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Work {
    /// Hold the lock for `hold_ms`, and release it.
    Hold,
    /// Add one to a counter in Datastore, and release the lock.
    Update,
    Keep,
}

impl Job {
    pub fn new(work: Work, tasks: Vec<Vec<String>>, grants: usize) -> Self {
        Self { tasks, work, grants, seconds: 60.0, hold_ms: 0, think_ms: 0, lease_ms: None }
    }

    /// Takes all of `names` at once, and keeps them.
    pub fn keep(names: &[String]) -> Self {
        Self::new(Work::Keep, names.iter().map(|name| vec![name.clone()]).collect(), names.len())
    }

    /// Tasks that each hold `name` for 10 ms and ask again, until the time is over.
    pub fn contend(name: &str, tasks: usize, seconds: f64) -> Self {
        let endless = Self::new(Work::Hold, vec![vec![name.to_owned()]; tasks], usize::MAX);
        Self { seconds, hold_ms: 10, ..endless }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub turns: Vec<Turn>,
    /// From the workers whose requests the proxy does not see.
    pub usage: Usage,
    /// Locks that were lost while they were held.
    pub lost: usize,
}

/// One ask for a lock, as far as it got. Times are seconds on a clock that a lock's workers share.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Turn {
    pub name: String,
    pub asked: f64,
    pub granted: Option<f64>,
    /// The end of the critical section.
    pub worked: Option<f64>,
    pub released: Option<f64>,
    /// What an update set the counter to.
    pub count: Option<i64>,
}

/// Requests, and the operations that Datastore bills for those that succeed.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    pub requests: f64,
    pub reads: f64,
    pub writes: f64,
    pub deletes: f64,
}

impl Usage {
    pub fn between(before: testing::Usage, after: testing::Usage) -> Self {
        Self {
            requests: (after.requests - before.requests) as f64,
            reads: (after.reads - before.reads) as f64,
            writes: (after.writes - before.writes) as f64,
            deletes: (after.deletes - before.deletes) as f64,
        }
    }

    pub fn per(self, operations: usize) -> Self {
        let each = |total: f64| total / operations as f64;
        Self {
            requests: each(self.requests),
            reads: each(self.reads),
            writes: each(self.writes),
            deletes: each(self.deletes),
        }
    }

    /// At the list price of the cheapest region, which is quoted for 100,000.
    pub fn dollars_a_million(self) -> f64 {
        10.0 * (0.03 * self.reads + 0.09 * self.writes + 0.01 * self.deletes)
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            requests: self.requests + other.requests,
            reads: self.reads + other.reads,
            writes: self.writes + other.writes,
            deletes: self.deletes + other.deletes,
        }
    }
}

impl From<Counts> for Usage {
    fn from(counts: Counts) -> Self {
        Self {
            requests: counts.requests() as f64,
            reads: counts.reads as f64,
            writes: counts.writes as f64,
            deletes: counts.deletes as f64,
        }
    }
}
