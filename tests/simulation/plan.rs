//! What one seed runs. Each seed turns on only some of the workloads and faults.

use std::time::Duration;

use datastore_lock::testing::Timing;

use crate::cache::CachePlan;
use crate::dice::{Dice, ms, secs};
use crate::idempotency::IdempotencyPlan;
use crate::limits::LimitPlan;
use crate::locks::{LockPlan, Use};
use crate::nemesis::Trouble;

/// One seed in this many makes a long queue, which takes a hundred times as long as the others.
const CROWDED_EVERY: u64 = 2000;
/// Several times what one query lists.
const CROWD: usize = 254;
/// The share of seeds whose database has production's timing.
const TIMED: f64 = 1.0 / 3.0;
/// A lease lasts at least this many of the slowest round trips, and this many slow commits. Callers
/// may halve it, and a renewal has two thirds of that: 16 round trips, or three slow commits in a row.
const LEASE_IN_ROUND_TRIPS: u32 = 50;
const LEASE_IN_SLOW_COMMITS: u32 = 10;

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
    HideFirstTicket,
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
    /// Of a production database, which the processes take in turn. With none, it answers at once.
    pub timings: Vec<Timing>,
    /// Half of the slowest round trip that meets no fault, no other commit and no slow one.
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
        let is_crowded = seed % CROWDED_EVERY == 1;
        // Dice of their own, so that the seeds without timings do not depend on how these are drawn.
        let timing_dice = Dice::new(seed.rotate_left(32) ^ u64::from(u32::MAX));
        let timings =
            if timing_dice.chance(TIMED) && !is_crowded { timings(&timing_dice) } else { Vec::new() };
        let latency = timings.iter().map(|timing| longest(timing.round_trip()) / 2).max().unwrap_or(latency);
        let shortest_lease =
            (latency * 2 * LEASE_IN_ROUND_TRIPS).max(slow_commit(&timings) * LEASE_IN_SLOW_COMMITS);
        let lease = dice.pick(&[ms(300), secs(1), secs(1), secs(3), secs(10)]).max(shortest_lease);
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
            timings,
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
        if is_crowded {
            (plan.ghosts, plan.clients, plan.tasks, plan.rounds) = (CROWD, 5, 1, 2);
            (plan.weather, plan.workloads, plan.cancel) = (Weather::Calm, vec![Workload::Locks], 0.0);
            (plan.lease, plan.rest, plan.work) = (secs(10), ms(0), vec![ms(100)]);
            plan.locks = LockPlan::one_mutex(&[Use::Release, Use::Transact]);
        } else if plan.is_timed() && plan.workloads == [Workload::Locks] && timing_dice.chance(0.25) {
            plan.throng(&dice);
        } else if plan.is_timed() && plan.workloads[0] == Workload::Limiter && timing_dice.chance(0.3) {
            plan.rush(&dice);
        } else if plan.workloads == [Workload::Locks] && dice.chance(0.02) {
            // A lock that changes hands for seconds without a break, so that rivals lose every race.
            (plan.clients, plan.tasks, plan.rounds) = (dice.number(2..=3), 3, 24);
            if !plan.is_timed() {
                (plan.latency, plan.lease) = (ms(20), secs(3));
            }
            (plan.work, plan.rest) = ([vec![ms(0); 60], vec![plan.lease]].concat(), ms(0));
            plan.locks = LockPlan::relentless(&dice);
        } else if weather != Weather::Calm && plan.workloads.contains(&Workload::Locks) && dice.chance(0.08) {
            plan.ghosts = dice.number(1..=6);
        }
        plan
    }

    /// A dozen or more clients at one lock. Most holds are brief, and some must be renewed meanwhile.
    fn throng(&mut self, dice: &Dice) {
        // Where nobody has to wait, holders come and go for as long as a lease lasts.
        let has_room = dice.chance(0.4);
        let (clients, rounds) = if has_room { (16..=24, 12..=20) } else { (12..=16, 3..=6) };
        (self.clients, self.tasks, self.rounds) = (dice.number(clients), 1, dice.number(rounds));
        self.work = [vec![dice.pick(&[ms(20), ms(200)]); 20], vec![self.lease * 2]].concat();
        self.rest = dice.pick(&[ms(0), ms(0), ms(200)]);
        self.locks = LockPlan::thronged(dice, self.clients, has_room);
        self.spare_half(dice);
    }

    /// Calls of one rate limit that go on for longer than a caller waits, and are all within the quota.
    fn rush(&mut self, dice: &Dice) {
        (self.clients, self.tasks, self.rounds) = (dice.number(2..=4), 2, 200);
        (self.workloads, self.rest) = (vec![Workload::Limiter], ms(40));
        self.limits = self.limits.clone().generous();
        self.spare_half(dice);
    }

    /// Any fault excuses a lost turn or a failure, so starvation shows best without them.
    fn spare_half(&mut self, dice: &Dice) {
        if dice.chance(0.5) {
            self.weather = Weather::Calm;
        }
    }

    pub fn is_timed(&self) -> bool {
        !self.timings.is_empty()
    }

    pub fn timing_of(&self, process: usize) -> Option<Timing> {
        self.timings.iter().cycle().nth(process).copied()
    }

    /// The longest that a slow commit occupies its entities. It is no fault, and can happen at any time.
    pub fn slow_commit(&self) -> Duration {
        slow_commit(&self.timings)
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

/// One database from several distances. The farthest comes first, so that some client has it.
fn timings(dice: &Dice) -> Vec<Timing> {
    let database = dice.pick(&[Timing::REGION, Timing::REGION, Timing::FAR]);
    let (near, far) = (Timing::REGION.one_way, Timing::FAR.one_way);
    let farthest = dice.pick(&[near, near, ms(15), ms(15), far, far, far, ms(300)]);
    let others = (0..5).map(|_| dice.pick(&[near, near, near, farthest / 3, farthest]).max(near));
    [farthest].into_iter().chain(others).map(|one_way| database.with_one_way(one_way)).collect()
}

/// The most that a `TimedStore` draws for `figure`.
fn longest(figure: Duration) -> Duration {
    ms((figure * 5 / 4).as_millis().next_multiple_of(2) as u64)
}

fn slow_commit(timings: &[Timing]) -> Duration {
    timings.iter().map(|timing| longest(timing.slow_commit())).max().unwrap_or_default()
}
