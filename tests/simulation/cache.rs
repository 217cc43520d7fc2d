//! Racing readers, writers and loaders of a cache. Every value is different.

use std::time::Duration;

use datastore_lock::Error;
use datastore_lock::cache::Cache;

use crate::actor::{Actor, Failed};
use crate::dice::{Dice, ms, secs};
use crate::health::check_failure;
use crate::world::{Time, World, require, trace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Get,
    Load,
    Put,
    Invalidate,
}

#[derive(Clone, Debug)]
pub struct CachePlan {
    keys: usize,
    actions: Vec<Action>,
    ttls: Vec<Option<Duration>>,
    /// Of the in-process level.
    staleness: Option<Duration>,
}

impl CachePlan {
    pub fn new(dice: &Dice) -> Self {
        let mut actions = dice.some_of(&[Action::Load, Action::Put, Action::Get, Action::Invalidate]);
        actions.extend([
            Action::Get,
            Action::Invalidate,
            dice.pick(&[Action::Load, Action::Load, Action::Put]),
        ]);
        Self {
            keys: dice.pick(&[1, 1, 2]),
            actions,
            ttls: dice.some_of(&[None, None, Some(ms(50)), Some(secs(1))]),
            staleness: dice.pick(&[None, None, Some(ms(100)), Some(secs(5))]),
        }
    }
}

/// A time, and a count that orders what happens at the same time.
type Tick = (Time, u64);

#[derive(Default)]
pub struct Writes {
    ticks: u64,
    /// A write's index is its value.
    all: Vec<Write>,
    /// The loads whose loaders are running.
    loading: Vec<usize>,
}

struct Write {
    action: Action,
    key: usize,
    client: usize,
    ttl: Option<Duration>,
    called: Tick,
    /// When it was known to have taken its place in the order of writes. A load does that as it starts.
    placed: Option<Tick>,
    /// When its value was known to be in the store.
    stored: Option<Time>,
    returned: Option<Tick>,
    refused: bool,
}

/// One call, for one key.
struct Visit<'a> {
    actor: &'a Actor,
    key: usize,
    called: Tick,
}

pub async fn operation(actor: &Actor) {
    let (world, plan) = (&actor.world, &actor.world.plan.cache);
    let visit = Visit::new(actor, world.dice.number(0..=plan.keys - 1));
    match world.dice.pick(&plan.actions) {
        Action::Get => visit.get().await,
        Action::Load => visit.load().await,
        action => visit.write(action).await,
    }
}

pub async fn finale(actor: &Actor) {
    for key in 0..actor.world.plan.cache.keys {
        Visit::new(actor, key).load().await;
    }
}

fn tick(world: &World) -> Tick {
    let mut writes = world.cache.lock();
    writes.ticks += 1;
    (world.now(), writes.ticks)
}

impl<'a> Visit<'a> {
    fn new(actor: &'a Actor, key: usize) -> Self {
        Self { actor, key, called: tick(&actor.world) }
    }

    fn cache(&self) -> Cache<usize> {
        let Actor { world, client, .. } = self.actor;
        let cache = client.cache("pages").lease(world.plan.lease);
        match world.plan.cache.staleness {
            Some(staleness) => cache.in_process(1 << 20, staleness),
            None => cache,
        }
    }

    fn begin(&self, action: Action, ttl: Option<Duration>) -> usize {
        let (world, key, called) = (&self.actor.world, self.key, self.called);
        let (client, placed) = (self.actor.id, (action == Action::Load).then(|| tick(world)));
        let all = &mut world.cache.lock().all;
        all.push(Write {
            action,
            key,
            client,
            ttl,
            called,
            placed,
            stored: None,
            returned: None,
            refused: false,
        });
        trace!(world, client, "{action:?} {} of key {key} (ttl {ttl:?})", all.len() - 1);
        all.len() - 1
    }

    fn failed(&self, error: &Error) {
        check_failure(&self.actor.world, self.actor.id, self.called.0, error);
    }

    async fn write(&self, action: Action) {
        let (world, key) = (&self.actor.world, self.key.to_string());
        let ttl = world.dice.pick(&world.plan.cache.ttls);
        let value = self.begin(action, ttl);
        let result = match action {
            Action::Put => self.cache().put(&key, &value, ttl).await,
            _ => self.cache().invalidate(&key).await,
        };
        trace!(world, self.actor.id, "{action:?} {value}: {result:?}");
        match result {
            Ok(()) => {
                world.saw(if action == Action::Put { "cache: put" } else { "cache: invalidate" });
                let returned = self.has_landed(value);
                world.cache.lock().all[value].returned = Some(returned);
            }
            Err(error) => {
                let write = &mut world.cache.lock().all[value];
                write.refused = !matches!(error, Error::OutcomeUnknown(_));
                require!(
                    world,
                    ExactlyOnce,
                    !write.refused || write.stored.is_none(),
                    "{value} was read, then refused"
                );
                self.failed(&error);
            }
        }
    }

    fn has_landed(&self, value: usize) -> Tick {
        let now = tick(&self.actor.world);
        let write = &mut self.actor.world.cache.lock().all[value];
        write.placed.get_or_insert(now);
        write.stored.get_or_insert(now.0);
        now
    }

    async fn get(&self) {
        match self.cache().get(&self.key.to_string()).await {
            Ok(Some(value)) => self.check_hit(value),
            Ok(None) => self.check_miss(),
            Err(error) => self.failed(&error),
        }
    }

    async fn load(&self) {
        let world = &self.actor.world;
        let (ttl, mut own) = (world.dice.pick(&world.plan.cache.ttls), None);
        let loader = async || {
            self.check_miss();
            let value = *own.insert(self.begin(Action::Load, ttl));
            let _loading = Loading::begin(self, value);
            self.actor.work().await;
            if world.dice.chance(0.9) { Ok(value) } else { Err(Failed::OnPurpose) }
        };
        let (cache, key, mut has_waited) = (self.cache(), self.key.to_string(), false);
        let watch = async {
            has_waited = self.finds_a_loader().await;
            std::future::pending().await
        };
        let result = tokio::select! {
            biased;
            result = cache.get_with(&key, ttl, loader) => result,
            never = watch => never,
        };
        world.saw_if(has_waited, "cache: wait");
        match result {
            Err(Failed::Library(error @ (Error::Unavailable(_) | Error::OutcomeUnknown(_))))
                if has_waited =>
            {
                require!(world, WrongResult, false, "a waiter for key {} gave up: {error:?}", self.key);
            }
            Ok(value) if own == Some(value) => world.saw("cache: load"),
            Ok(value) => self.check_hit(value),
            Err(Failed::OnPurpose) => world.cache.lock().all[own.unwrap()].refused = true,
            Err(Failed::Library(error)) => self.failed(&error),
        }
    }

    /// Whether this call, unless it has ended, is certain to have seen another's claim: one loader
    /// has been at work, with no fault anywhere, for longer than a first look takes.
    async fn finds_a_loader(&self) -> bool {
        let world = &self.actor.world;
        let rivals = world.cache.lock().loading.clone();
        tokio::time::sleep(world.plan.latency * 20 + ms(10)).await;
        let Writes { all, loading, .. } = &*world.cache.lock();
        let is_at_work = |rival: &usize| all[*rival].key == self.key && loading.contains(rival);
        world.health.recovered() <= self.called.0 && rivals.iter().any(is_at_work)
    }

    /// A value is gone for every read that starts after a later write has returned, or it expired.
    fn check_hit(&self, value: usize) {
        let (world, client) = (&self.actor.world, self.actor.id);
        trace!(world, client, "reads {value} from key {}, asked at {:?}", self.key, self.called.0);
        world.saw("cache: hit");
        self.has_landed(value);
        let all = &world.cache.lock().all;
        let source = &all[value];
        require!(world, ExactlyOnce, source.key == self.key && !source.refused, "{value} was never stored");
        let expired =
            source.ttl.zip(source.stored).is_some_and(|(ttl, stored)| stored + ttl <= self.called.0);
        require!(world, StaleValue, !expired, "{value} was read after it had expired");
        for (index, later) in all.iter().enumerate().filter(|(_, write)| write.key == self.key) {
            let own = later.client == client && later.returned.is_some_and(|returned| returned < self.called);
            let lag = world.plan.cache.staleness.filter(|_| !own).unwrap_or_default();
            let follows = later.action != Action::Load && Some(later.called) > source.placed;
            let binds = later.placed.is_some_and(|(time, count)| (time + lag, count) < self.called);
            require!(
                world,
                StaleValue,
                !(follows && binds),
                "{value} was read after {:?} {index}",
                later.action
            );
        }
    }

    /// A put without expiry stays until something that may have come later removes it.
    fn check_miss(&self) {
        let world = &self.actor.world;
        trace!(world, self.actor.id, "misses key {}, asked at {:?}", self.key, self.called.0);
        world.saw("cache: miss");
        let all = &world.cache.lock().all;
        let direct = || all.iter().filter(|write| write.key == self.key && write.action != Action::Load);
        let lasts = |write: &Write| write.action == Action::Put && write.ttl.is_none();
        let is_before = |write: &Write, time: Tick| write.placed.is_some_and(|placed| placed < time);
        let stays = direct().any(|put| {
            lasts(put)
                && is_before(put, self.called)
                && direct().all(|other| lasts(other) || is_before(other, put.called))
        });
        require!(world, WrongResult, !stays, "key {} has lost its value", self.key);
    }
}

/// A loader at work.
struct Loading<'a>(&'a World, usize);

impl<'a> Loading<'a> {
    /// Without faults, only a put or an invalidation lets a second loader start beside the first.
    fn begin(visit: &Visit<'a>, value: usize) -> Self {
        let world = &*visit.actor.world;
        let Writes { all, loading, .. } = &mut *world.cache.lock();
        for rival in loading.iter().map(|other| &all[*other]).filter(|other| other.key == visit.key) {
            let since = rival.called.min(visit.called);
            let overtaken = all.iter().any(|write| {
                write.key == visit.key
                    && write.action != Action::Load
                    && write.placed.is_none_or(|end| end > since)
            });
            require!(
                world,
                Exclusion,
                overtaken || !world.health.is_calm(),
                "key {} has two loaders",
                visit.key
            );
        }
        loading.push(value);
        Self(world, value)
    }
}

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        self.0.cache.lock().loading.retain(|value| *value != self.1);
    }
}
