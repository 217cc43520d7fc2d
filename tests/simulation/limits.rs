//! Racing callers of one rate limit and one counter.

use std::time::Duration;

use datastore_lock::Error;
use datastore_lock::rate_limit::{Decision, Quota};
use futures_util::future::join_all;

use crate::actor::Actor;
use crate::dice::{Dice, ms, secs};
use crate::health::check_failure;
use crate::world::{Time, World, require, trace};

/// Each addition to a count has two bits of its own, which show how often it was made.
const ADDITIONS_PER_COUNT: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Algorithm {
    Fixed,
    Sliding,
    Bucket,
}

#[derive(Clone, Debug)]
pub struct LimitPlan {
    algorithm: Algorithm,
    permits: u64,
    /// The most that can be taken at once.
    capacity: u64,
    period: Duration,
    block: Duration,
    most_cost: u64,
    /// The share of calls that wait for their permits.
    waiting: f64,
}

impl LimitPlan {
    pub fn new(dice: &Dice) -> Self {
        let algorithm = dice.pick(&[Algorithm::Fixed, Algorithm::Sliding, Algorithm::Bucket]);
        let permits = dice.pick(&[1, 3, 5, 10]);
        let capacity = if algorithm == Algorithm::Bucket { permits * dice.pick(&[1, 2]) } else { permits };
        Self {
            algorithm,
            permits,
            capacity,
            period: dice.pick(&[ms(50), ms(300), secs(2), secs(10)]),
            block: dice.pick(&[ms(0), ms(0), ms(0), secs(1)]),
            most_cost: dice.pick(&[1, capacity]),
            waiting: dice.pick(&[0.0, 0.3, 1.0]),
        }
    }

    /// So many permits that every call is admitted, and so has to write.
    pub fn generous(self) -> Self {
        Self { permits: 1_000_000, capacity: 1_000_000, most_cost: 1, ..self }
    }

    fn quota(&self) -> Quota {
        let quota = match self.algorithm {
            Algorithm::Fixed => Quota::fixed_window(self.permits, self.period),
            Algorithm::Sliding => Quota::sliding_window(self.permits, self.period),
            Algorithm::Bucket => Quota::token_bucket(self.permits, self.period).burst(self.capacity),
        };
        quota.block_for(self.block)
    }

    fn refill(&self, span: Duration) -> u64 {
        (span.as_nanos() * u128::from(self.permits) / self.period.as_nanos()) as u64
    }

    /// The most that may be admitted within `span`. A fixed window may have been open before it.
    fn most_within(&self, span: Duration, from_the_start: bool) -> u64 {
        let windows = (span.as_nanos() / self.period.as_nanos()) as u64 + 1;
        match self.algorithm {
            Algorithm::Bucket => self.capacity + self.refill(span),
            Algorithm::Fixed if !from_the_start => self.permits * (windows + 1),
            _ => self.permits * windows,
        }
    }
}

#[derive(Default)]
pub struct Limits {
    /// In order of time.
    asks: Vec<Ask>,
    /// When a caller heard of a block, and until when that lasts at least.
    blocks: Vec<(Time, Time)>,
    /// Whether each addition was made, once that is known.
    additions: Vec<Option<bool>>,
}

struct Ask {
    called: Time,
    cost: u64,
    /// When it was answered, and whether it was admitted.
    verdict: Option<(Time, bool)>,
}

pub async fn operation(actor: &Actor) {
    join_all((0..actor.world.dice.pick(&[1, 1, 3])).map(|_| ask(actor))).await;
}

async fn ask(Actor { world, client, id, .. }: &Actor) {
    let (plan, called) = (&world.plan.limits, world.now());
    let (cost, waits) =
        (world.dice.number(1..=plan.most_cost as usize) as u64, world.dice.chance(plan.waiting));
    let index = {
        let asks = &mut world.limits.lock().asks;
        asks.push(Ask { called, cost, verdict: None });
        asks.len() - 1
    };
    trace!(world, *id, "ask {index} for {cost} permits (waits {waits})");
    let limiter = client.rate_limiter("api", plan.quota()).cost(cost);
    let result =
        if waits { limiter.wait("key").await.map(|()| None) } else { limiter.check("key").await.map(Some) };
    trace!(world, *id, "ask {index}: {result:?}");
    match result {
        Ok(Some(decision)) if !decision.is_admitted() => refused(world, index, &decision),
        Ok(_) => admitted(world, index, waits),
        Err(error @ Error::Unavailable(_)) => check_failure(world, *id, called, &error),
        Err(error) => require!(world, WrongResult, false, "ask {index} gave {error:?}"),
    }
}

/// No span of time holds more whole admitted calls than the quota allows.
fn admitted(world: &World, index: usize, waited: bool) {
    let (plan, now, mut limits) = (&world.plan.limits, world.now(), world.limits.lock());
    world.saw(match plan.algorithm {
        Algorithm::Fixed => "limit: fixed window admits",
        Algorithm::Sliding => "limit: sliding window admits",
        Algorithm::Bucket => "limit: token bucket admits",
    });
    world.saw_if(waited && now - limits.asks[index].called > plan.period / 2, "limit: waited");
    limits.asks[index].verdict = Some((now, true));
    let mut taken = 0;
    for (earlier, ask) in limits.asks.iter().enumerate().rev() {
        taken += if matches!(ask.verdict, Some((_, true))) { ask.cost } else { 0 };
        let (span, most) = (now - ask.called, plan.most_within(now - ask.called, earlier == 0));
        require!(world, Quota, taken <= most, "{taken} permits were taken within {span:?}");
    }
    let blocked =
        limits.blocks.iter().any(|(heard, until)| *heard < limits.asks[index].called && now < *until);
    require!(world, Quota, !blocked, "ask {index} was admitted during a block");
}

/// Without faults no permit is wasted, so enough other calls must have come shortly before.
fn refused(world: &World, index: usize, decision: &Decision) {
    let (plan, now, mut limits) = (&world.plan.limits, world.now(), world.limits.lock());
    world.saw(if decision.is_blocked() { "limit: blocked" } else { "limit: refused" });
    limits.asks[index].verdict = Some((now, false));
    let Ask { called, cost, .. } = limits.asks[index];
    // A refusal from memory is off by the drift, and by the time that the last reply took.
    let error = plan.period.max(plan.block) / 20 + world.plan.latency * 4 + ms(2);
    if decision.is_blocked() {
        if decision.retry_after() <= plan.block && plan.period * 2 < plan.block && world.health.is_calm() {
            limits.blocks.push((now, (called + decision.retry_after()).saturating_sub(error)));
        }
        return;
    }
    let others = || limits.asks.iter().filter(|ask| !matches!(ask.verdict, Some((_, false))));
    let ended = |ask: &Ask| ask.verdict.map_or(now, |(time, _)| time);
    let is_used_up_since = |from: Time| {
        let taken: u64 = others().filter(|ask| ended(ask) >= from).map(|ask| ask.cost).sum();
        let span = called.saturating_sub(from + error);
        match plan.algorithm {
            Algorithm::Bucket => taken + cost > plan.capacity + plan.refill(span),
            _ => taken + cost > plan.capacity && span <= plan.period,
        }
    };
    let justified = !world.health.is_calm() || others().map(ended).any(is_used_up_since);
    require!(world, WrongResult, justified, "ask {index} was refused with permits left: {decision:?}");
}

pub async fn add(actor: &Actor) {
    let index = {
        let additions = &mut actor.world.limits.lock().additions;
        additions.push(None);
        additions.len() - 1
    };
    count(actor, index / ADDITIONS_PER_COUNT, Some(index)).await;
}

pub async fn finale(actor: &Actor) {
    let counts = actor.world.limits.lock().additions.len().div_ceil(ADDITIONS_PER_COUNT);
    for key in 0..counts {
        count(actor, key, None).await;
    }
}

/// Makes the `addition`, if any. The count has every earlier one once, and no refused one.
async fn count(Actor { world, client, id, .. }: &Actor, key: usize, addition: Option<usize>) {
    let shift = |index: usize| index % ADDITIONS_PER_COUNT * 2;
    let (called, before) = (world.now(), world.limits.lock().additions.clone());
    let amount = addition.map_or(0, |index| 1 << shift(index));
    let result = client.counter("visits", secs(86_400)).add(key.to_string(), amount).await;
    trace!(world, *id, "addition {addition:?}: {result:?}");
    let additions = &mut world.limits.lock().additions;
    if let Some(index) = addition.filter(|_| !matches!(result, Err(Error::OutcomeUnknown(_)))) {
        additions[index] = Some(result.is_ok());
    }
    let value = match result {
        Ok(count) => count.value,
        Err(error) => return check_failure(world, *id, called, &error),
    };
    world.saw("counter: counted");
    for index in key * ADDITIONS_PER_COUNT..(key + 1) * ADDITIONS_PER_COUNT {
        let least = u64::from(before.get(index) == Some(&Some(true)) || addition == Some(index));
        let most = u64::from(additions.get(index).is_some_and(|made| *made != Some(false)));
        let times = value >> shift(index) & 3;
        require!(
            world,
            ExactlyOnce,
            (least..=most).contains(&times),
            "addition {index} counts {times} times"
        );
    }
}
