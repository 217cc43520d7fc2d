//! Duplicate deliveries of operations: each takes effect once, and everyone gets the same result.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use datastore_lock::idempotency::{Attempt, Idempotency, IfInterrupted, Operation, Outcome, Resolution};
use datastore_lock::{Error, Transaction};

use crate::actor::{Actor, Failed};
use crate::data::{self, Increment};
use crate::dice::{Dice, secs};
use crate::health::check_failure;
use crate::locks::UNCHECKED_LOCK;
use crate::world::{Time, World, require, trace};

/// The result of an operation that someone resolved as done.
const RESOLVED: usize = usize::MAX;
const DELIVERIES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Style {
    Transact,
    /// Some deliveries take a lock, and others do not.
    UnderLock,
    Outside(IfInterrupted),
}

#[derive(Clone, Debug)]
pub struct IdempotencyPlan {
    /// Keys take them in turn.
    styles: Vec<Style>,
    fast_level: bool,
    expect_replays: bool,
    /// The shares of calls that do not wait for long, and that have the wrong payload.
    impatient: f64,
    wrong_payload: f64,
}

impl IdempotencyPlan {
    pub fn new(dice: &Dice) -> Self {
        let styles = [
            Style::Transact,
            Style::UnderLock,
            Style::Outside(IfInterrupted::Refuse),
            Style::Outside(IfInterrupted::RunAgain),
        ];
        Self {
            styles: dice.some_of(&styles),
            fast_level: dice.chance(0.3),
            expect_replays: dice.chance(0.3),
            impatient: dice.pick(&[0.0, 0.4]),
            wrong_payload: dice.pick(&[0.0, 0.0, 0.2]),
        }
    }
}

#[derive(Default)]
pub struct Operations {
    calls: usize,
    keys: BTreeMap<usize, History>,
}

#[derive(Default)]
struct History {
    /// Of each call so far.
    payloads: Vec<bool>,
    /// By the result that each would have.
    attempts: BTreeMap<usize, Run>,
    /// What some caller has been given.
    result: Option<usize>,
    resolved: bool,
}

struct Run {
    payload: bool,
    /// Of an attempt with outside effects.
    lease: Option<Attempt>,
    /// Whether its work succeeded, once it has ended by itself and can tell.
    succeeded: Option<bool>,
}

struct Delivery<'a> {
    actor: &'a Actor,
    key: usize,
    style: Style,
    payload: bool,
    /// How long it waits, unless that is for ever.
    limit: Option<Duration>,
    has_waited: Arc<AtomicBool>,
    called: Time,
}

pub async fn operation(actor: &Actor) {
    let world = &actor.world;
    let calls = {
        let mut operations = world.operations.lock();
        operations.calls += 1;
        operations.calls
    };
    let waits = !world.dice.chance(world.plan.idempotency.impatient);
    Delivery::new(actor, calls / DELIVERIES + world.dice.number(0..=1), waits).deliver().await;
}

/// Every key can still be called, and has had its effect once.
pub async fn finale(actor: &Actor) {
    let keys: Vec<_> = actor.world.operations.lock().keys.keys().copied().collect();
    for key in keys {
        Delivery::new(actor, key, true).deliver().await;
    }
}

impl<'a> Delivery<'a> {
    fn new(actor: &'a Actor, key: usize, waits: bool) -> Self {
        let (world, plan) = (&actor.world, &actor.world.plan.idempotency);
        let (style, payload) = (plan.styles[key % plan.styles.len()], world.dice.chance(plan.wrong_payload));
        trace!(world, actor.id, "delivers operation {key} ({style:?}, payload {payload}, waits {waits})");
        world.operations.lock().keys.entry(key).or_default().payloads.push(payload);
        let limit = (!waits).then(|| world.dice.up_to(world.dice.pick(&world.plan.work)));
        Self { actor, key, style, payload, limit, has_waited: Arc::default(), called: world.now() }
    }

    fn history<T>(&self, with: impl FnOnce(&World, &mut History) -> T) -> T {
        with(&self.actor.world, self.actor.world.operations.lock().keys.get_mut(&self.key).unwrap())
    }

    fn scope(&self) -> Idempotency {
        let Actor { world, client, .. } = self.actor;
        let (plan, scope) = (&world.plan.idempotency, client.idempotency("orders").lease(world.plan.lease));
        let scope = if plan.fast_level { scope.fast_level_in_memory(1 << 20, secs(3600)) } else { scope };
        if plan.expect_replays { scope.expect_replays() } else { scope }
    }

    fn operation(&self) -> Operation<usize> {
        let has_waited = self.has_waited.clone();
        let operation = self.scope().key(self.key.to_string()).payload(&self.payload);
        let operation = operation.on_wait(move |_| has_waited.store(true, Ordering::Relaxed));
        operation.wait_at_most(self.limit.unwrap_or(Duration::MAX))
    }

    async fn deliver(self) {
        let (world, increment) = (&self.actor.world, Increment::begin(&self.actor.world, &[]));
        let result = match self.style {
            Style::UnderLock if self.limit.is_none() => {
                let lock = self.actor.client.mutex(UNCHECKED_LOCK.to_string()).ttl(world.plan.lease);
                let credit = async |tx: &Transaction| {
                    world.saw("idempotency: under a lock");
                    lock.transact(async |_| Ok::<_, Error>(())).await?;
                    self.credit(increment, tx).await
                };
                self.operation().transact_under(&lock, credit).await
            }
            Style::Transact | Style::UnderLock => {
                self.operation().transact(async |tx| self.credit(increment, tx).await).await
            }
            Style::Outside(choice) => {
                self.operation().run(choice, async |attempt| self.charge(increment.id(), attempt).await).await
            }
        };
        trace!(world, self.actor.id, "operation {} ({increment:?}): {result:?}", self.key);
        match result {
            Ok(outcome) => self.check_outcome(increment, &outcome),
            Err(Failed::OnPurpose) => increment.refused(world),
            Err(Failed::Library(error)) => {
                if !matches!(self.style, Style::Outside(_)) {
                    increment.failed(world, self.actor.id, &error);
                }
                self.check_error(increment.id(), &error);
                if matches!(error, Error::Interrupted { .. }) {
                    self.resolve().await;
                }
            }
        }
    }

    async fn credit(&self, increment: Increment, tx: &Transaction) -> Result<usize, Failed> {
        self.begin(increment.id(), None);
        let other = self.actor.client.mutex("other");
        let stray = other.transact(async |_| -> Result<(), Error> { panic!("it ran") });
        let refused = matches!(stray.await, Err(Error::Invalid(_)));
        require!(self.actor.world, ExactlyOnce, refused, "a transaction ran inside operation {}", self.key);
        let key = data::key(format_args!("order {}", self.key));
        let blind = self.actor.world.dice.chance(0.5);
        let old = if blind { self.actor.client.get(&key).await? } else { tx.get(&key).await? };
        tx.put(increment.of(&key, old.as_ref()));
        self.work(increment.id()).await
    }

    async fn charge(&self, id: usize, attempt: &Attempt) -> Result<usize, Failed> {
        self.history(|world, history| {
            let mut leases = history.attempts.values().filter_map(|run| run.lease.as_ref());
            let alone = attempt.is_held() && !leases.any(Attempt::is_held);
            require!(world, Exclusion, alone, "operation {} runs without a claim of its own", self.key);
            let effects = history.attempts.values().filter(|run| run.succeeded != Some(false)).count();
            let announced = attempt.number() as usize > effects || history.resolved;
            let chosen = attempt.number() == 1 || self.style == Style::Outside(IfInterrupted::RunAgain);
            require!(
                world,
                ExactlyOnce,
                announced && chosen,
                "{attempt:?} follows {effects} that may have had effects"
            );
            world.saw_if(attempt.number() > 1, "idempotency: run again");
        });
        self.begin(id, Some(attempt.clone()));
        let result = self.work(id).await;
        if result.is_err() && self.actor.world.dice.chance(0.5) {
            attempt.nothing_happened();
        } else if result.is_err() {
            self.actor.world.saw("idempotency: failed after its effect");
            self.history(|_, history| history.attempts.get_mut(&id).unwrap().succeeded = None);
        }
        result
    }

    fn begin(&self, id: usize, lease: Option<Attempt>) {
        trace!(self.actor.world, self.actor.id, "runs operation {} as {id}", self.key);
        self.history(|world, history| {
            require!(
                world,
                ExactlyOnce,
                // Without a claim, a duplicate can complete between the look and the work.
                history.result.is_none() || self.style == Style::UnderLock,
                "operation {} runs after it completed",
                self.key
            );
            history.attempts.insert(id, Run { payload: self.payload, lease, succeeded: None });
        });
    }

    async fn work(&self, id: usize) -> Result<usize, Failed> {
        self.actor.work().await;
        let succeeded = self.actor.world.dice.chance(0.8);
        self.history(|_, history| history.attempts.get_mut(&id).unwrap().succeeded = Some(succeeded));
        if succeeded { Ok(id) } else { Err(Failed::OnPurpose) }
    }

    fn check_outcome(&self, increment: Increment, outcome: &Outcome<usize>) {
        let (key, value) = (self.key, *outcome.value());
        self.history(|world, history| {
            world.saw(if outcome.is_replay() { "idempotency: replay" } else { "idempotency: first run" });
            let first = *history.result.get_or_insert(value);
            require!(world, ExactlyOnce, first == value, "operation {key} gave both {first} and {value}");
            let genuine = match history.attempts.get(&value) {
                Some(run) => run.succeeded == Some(true) && run.payload == self.payload,
                None => value == RESOLVED && history.resolved,
            };
            let labelled = outcome.is_replay() == (value != increment.id());
            require!(world, WrongResult, genuine && labelled, "operation {key} gave {outcome:?}");
            if !matches!(self.style, Style::Outside(_)) {
                world.saw("idempotency: transact");
                let credited = data::latest(world, &data::key(format_args!("order {key}")));
                require!(
                    world,
                    ExactlyOnce,
                    credited == Some((1, value)),
                    "operation {key} left {credited:?}"
                );
            }
        });
    }

    fn check_error(&self, id: usize, error: &Error) {
        self.history(|world, history| {
            let (what, true_of_it) = match error {
                Error::PayloadMismatch { .. } => {
                    ("idempotency: wrong payload", history.payloads.contains(&!self.payload))
                }
                Error::InProgress { .. } => {
                    ("idempotency: in progress", self.limit.is_some() && history.payloads.len() > 1)
                }
                Error::Interrupted { .. } => {
                    let cut_short = history.attempts.values().any(|run| run.succeeded.is_none());
                    let refuses = self.style == Style::Outside(IfInterrupted::Refuse);
                    ("idempotency: interrupted", refuses && (cut_short || !world.health.is_calm()))
                }
                Error::Conflict(_) => (
                    "idempotency: claimed beside a lock",
                    self.style == Style::UnderLock && history.payloads.len() > 1,
                ),
                Error::Lost { .. } => ("idempotency: claim lost", !world.health.is_unharmed(self.actor.id)),
                // A waiter reports an outage only when its time is up, on a clock that may run fast.
                Error::Unavailable(_) | Error::OutcomeUnknown(_)
                    if self.has_waited.load(Ordering::Relaxed) && !history.attempts.contains_key(&id) =>
                {
                    let is_up =
                        self.limit.is_some_and(|limit| world.now() >= self.called + limit.mul_f64(0.98));
                    let is_outage =
                        matches!(error, Error::Unavailable(_)) && !world.health.is_unharmed(self.actor.id);
                    ("idempotency: wait ends in an outage", is_up && is_outage)
                }
                _ => return check_failure(world, self.actor.id, self.called, error),
            };
            world.saw(what);
            require!(world, WrongResult, true_of_it, "operation {} gave {error:?}", self.key);
        });
    }

    async fn resolve(&self) {
        let world = &self.actor.world;
        if self.history(|_, history| std::mem::replace(&mut history.resolved, true)) {
            return;
        }
        let resolution = world.dice.pick(&[Resolution::not_done(), Resolution::done(&RESOLVED).unwrap()]);
        let resolved = self.scope().resolve(&self.key.to_string(), resolution).await;
        trace!(world, self.actor.id, "resolves operation {}: {resolved:?}", self.key);
        match resolved {
            Ok(()) => world.saw("idempotency: resolved"),
            // The attempt that seemed dead has reported after all.
            Err(Error::Invalid(_) | Error::InProgress { .. }) if !world.health.is_calm() => {}
            Err(error) => check_failure(world, self.actor.id, self.called, &error),
        }
    }
}
