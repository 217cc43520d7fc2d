//! Callers' data: counters, each change of which says who made it.

use std::collections::{BTreeMap, BTreeSet};

use datastore_lock::testing::Write;
use datastore_lock::{Entity, Error, Key};

use crate::locks::{self, Grant};
use crate::world::{Time, World, require, trace};

pub const KIND: &str = "counters";

#[derive(Default)]
pub struct Data {
    changes: Vec<Change>,
    counters: BTreeMap<Key, Counter>,
}

#[derive(Clone, Copy, Default)]
struct Counter {
    value: i64,
    version: u64,
    changed: Time,
    change: usize,
}

struct Change {
    /// The locks that it is made under.
    under: Vec<Grant>,
    begun: Time,
    adds: i64,
    landed: bool,
    /// Its caller has been told that it was not written.
    refused: bool,
}

/// One attempt to add 1 to some counters, in one commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Increment(usize);

pub fn key(name: impl ToString) -> Key {
    Key::new(KIND, name.to_string())
}

/// A counter's value, and the id of the increment that made it.
pub fn latest(world: &World, key: &Key) -> Option<(i64, usize)> {
    world.data.lock().counters.get(key).map(|counter| (counter.value, counter.change))
}

impl Increment {
    pub fn begin(world: &World, under: &[Grant]) -> Self {
        let changes = &mut world.data.lock().changes;
        changes.push(Change {
            under: under.to_vec(),
            begun: world.now(),
            adds: 1,
            landed: false,
            refused: false,
        });
        Self(changes.len() - 1)
    }

    pub fn id(self) -> usize {
        self.0
    }

    /// It is made of this many additions, in transactions that have joined.
    pub fn adds(self, world: &World, count: usize) {
        world.data.lock().changes[self.0].adds = count as i64;
    }

    /// The entity that follows `old`.
    pub fn of(self, key: &Key, old: Option<&Entity>) -> Entity {
        let mut entity = Entity::new(key.clone());
        entity.set("value", old.map_or(0, |old| number(old, "value")) + 1).set("change", self.0 as i64);
        entity
    }

    pub fn acknowledged(self, world: &World) {
        world.saw("data: acknowledged");
        let landed = world.data.lock().changes[self.0].landed;
        require!(world, ExactlyOnce, landed, "{self:?} was acknowledged, and has not landed");
    }

    pub fn refused(self, world: &World) {
        world.saw("data: refused");
        let change = &mut world.data.lock().changes[self.0];
        change.refused = true;
        require!(world, ExactlyOnce, !change.landed, "{self:?} was refused, and has landed");
    }

    /// Checks what `error` says about the data. Returns whether that explains it.
    pub fn failed(self, world: &World, client: usize, error: &Error) -> bool {
        if matches!(error, Error::OutcomeUnknown(_)) {
            world.saw("data: outcome unknown");
            let unknowable =
                world.health.of(client).leaves_data_in_doubt_since(world.data.lock().changes[self.0].begun);
            require!(world, WrongResult, unknowable, "the store could have told about {self:?}: {error}");
        } else {
            self.refused(world);
        }
        let Error::Conflict(key) = error else { return false };
        world.saw("result: conflict");
        let data = world.data.lock();
        data.counters.get(key).is_some_and(|counter| counter.changed >= data.changes[self.0].begun)
    }
}

fn number(entity: &Entity, property: &str) -> i64 {
    entity.get(property).unwrap().unwrap()
}

/// Checks the counters of one commit, which come with their new versions.
pub fn landed<'a>(world: &World, client: usize, writes: impl Iterator<Item = (&'a Write, u64)>) {
    let data = &mut *world.data.lock();
    let mut changes = BTreeSet::new();
    for (Write { key, entity, .. }, version) in writes {
        let (entity, old) = (entity.as_ref().unwrap(), data.counters.entry(key.clone()).or_default());
        // An entity that was only read is written back as it is.
        if version != old.version {
            let (value, change) = (number(entity, "value"), number(entity, "change") as usize);
            let expected = old.value + data.changes[change].adds;
            require!(world, LostUpdate, value == expected, "{key} went from {} to {value}", old.value);
            *old = Counter { value, version, changed: world.now(), change };
            changes.insert(old.change);
        }
    }
    for id in changes {
        let change = &mut data.changes[id];
        trace!(world, client, "  Increment({id}) lands");
        require!(world, ExactlyOnce, !change.landed, "Increment({id}) landed twice");
        require!(world, ExactlyOnce, !change.refused, "Increment({id}) landed after it was refused");
        change.landed = true;
        change.under.iter().for_each(|grant| locks::check_still_holder(world, grant));
    }
}
