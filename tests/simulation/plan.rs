//! What one seed runs. Each seed turns on only some of the workloads and faults.

use std::time::Duration;

use crate::cache::CachePlan;
use crate::dice::{Dice, ms, secs};
use crate::idempotency::IdempotencyPlan;
use crate::limits::LimitPlan;
use crate::locks::{LockPlan, Use};
use crate::nemesis::Trouble;

/// One seed in this many fills a lock's queue, which takes a hundred times as long as the others.
const CROWDED_EVERY: u64 = 2000;
/// With the living, more than the 256 that a record lists.
const CROWD: usize = 254;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weather {
    Calm,
    /// Strikes the request with this number.
    OneFault(usize),
    Storm {
        share: f64,
        until: Duration,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    Locks,
    Idempotency,
    Limiter,
    Counter,
    Cache,
}

/// A way to break the system from outside, which the checks have to notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    IgnorePreconditions,
    ReverseQueue,
    ReleaseBeforeCommit,
    WriteWithoutFence,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    pub weather: Weather,
    pub troubles: Vec<Trouble>,
    pub workloads: Vec<Workload>,
    pub clients: usize,
    /// Further clients, which die while they wait for a lock.
    pub ghosts: usize,
    /// In each client.
    pub tasks: usize,
    /// Operations of each task.
    pub rounds: usize,
    /// The longest, one way.
    pub latency: Duration,
    pub lease: Duration,
    /// The longest that a piece of work takes; each picks one.
    pub work: Vec<Duration>,
    /// The longest rest between operations.
    pub rest: Duration,
    /// The share of operations that are dropped half-way.
    pub cancel: f64,
    pub drift: bool,
    /// The store takes only 25 keys in a commit.
    pub entity_groups: bool,
    pub locks: LockPlan,
    pub idempotency: IdempotencyPlan,
    pub limits: LimitPlan,
    pub cache: CachePlan,
    pub sabotage: Option<Sabotage>,
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let dice = Dice::new(seed);
        let storm =
            Weather::Storm { share: dice.pick(&[0.02, 0.05, 0.15, 0.4]), until: dice.up_to(secs(40)) };
        let one_fault = Weather::OneFault(dice.number(0..=60));
        let weather = dice.pick(&[Weather::Calm, one_fault, storm, storm]);
        let latency = dice.pick(&[ms(0), ms(1), ms(3), ms(3), ms(10)]);
        let lease = dice.pick(&[ms(300), secs(1), secs(1), secs(3), secs(10)]).max(latency * 100);
        let mut plan = Self {
            seed,
            weather,
            troubles: dice.some_of(&Trouble::ALL),
            workloads: match dice.number(0..=19) {
                0..=10 => vec![Workload::Locks],
                11..=13 => vec![Workload::Idempotency],
                14..=15 => vec![Workload::Limiter, Workload::Limiter, Workload::Counter],
                16..=17 => vec![Workload::Cache],
                _ => vec![
                    Workload::Locks,
                    Workload::Idempotency,
                    Workload::Limiter,
                    Workload::Counter,
                    Workload::Cache,
                ],
            },
            clients: dice.pick(&[1, 2, 2, 3, 3, 4, 6]),
            ghosts: 0,
            tasks: dice.number(1..=3),
            rounds: 0,
            latency,
            lease,
            work: dice.some_of(&[ms(0), latency * 3, latency * 3, ms(100), lease / 2, lease * 3 / 2]),
            rest: dice.pick(&[ms(0), ms(0), ms(20), ms(200), lease]),
            cancel: dice.pick(&[0.0, 0.0, 0.1, 0.4]),
            drift: dice.chance(0.5),
            entity_groups: dice.chance(0.5),
            locks: LockPlan::new(&dice),
            idempotency: IdempotencyPlan::new(&dice),
            limits: LimitPlan::new(&dice),
            cache: CachePlan::new(&dice),
            sabotage: None,
        };
        // Brief holds that follow each other closely are what sets off the fast paths.
        if plan.workloads == [Workload::Locks] && dice.chance(0.25) {
            (plan.clients, plan.tasks) = (dice.pick(&[1, 1, 2, 3]), dice.pick(&[1, 3, 4]));
            (plan.work, plan.rest) =
                (vec![ms(0), latency * 2, latency * 5], dice.pick(&[ms(0), latency * 4]));
            plan.locks = plan.locks.hot();
        }
        plan.rounds = (dice.number(12..=45) / (plan.clients * plan.tasks)).max(2);
        if seed % CROWDED_EVERY == 1 {
            (plan.ghosts, plan.clients, plan.tasks, plan.rounds) = (CROWD, 5, 1, 2);
            (plan.weather, plan.workloads, plan.cancel) = (Weather::Calm, vec![Workload::Locks], 0.0);
            (plan.lease, plan.rest, plan.work) = (secs(10), ms(0), vec![ms(100)]);
            plan.locks = LockPlan::one_mutex(&[Use::Release, Use::Transact]);
        } else if plan.workloads == [Workload::Locks] && dice.chance(0.02) {
            // A lock that changes hands for seconds without a break, so that rivals lose every race.
            (plan.clients, plan.tasks, plan.rounds) = (dice.number(2..=3), 3, 24);
            (plan.latency, plan.lease) = (ms(20), secs(3));
            (plan.work, plan.rest) = ([vec![ms(0); 60], vec![plan.lease]].concat(), ms(0));
            plan.locks = LockPlan::relentless(&dice);
        } else if weather != Weather::Calm && plan.workloads.contains(&Workload::Locks) && dice.chance(0.08) {
            plan.ghosts = dice.number(1..=6);
        }
        plan
    }

    /// Renews and releases other clients' handles. It is never paused or killed.
    pub fn operator(&self) -> usize {
        self.clients
    }

    /// Does nothing but force-release, so that the ledger can tell those commits.
    pub fn breaker(&self) -> usize {
        self.clients + 1
    }

    pub fn ghosts(&self) -> std::ops::Range<usize> {
        self.clients + 2..self.processes()
    }

    pub fn processes(&self) -> usize {
        self.clients + 2 + self.ghosts
    }
}
