//! Checks each change of a lock record.

use std::time::Duration;

use datastore_lock::Mode;
use datastore_lock::testing::Write;

use super::record::{Holder, Record, Waiter};
use super::{Grant, Name, can_coexist, name_of};
use crate::dice::secs;
use crate::world::{World, note, require};

const FULL_QUEUE: usize = 256;
const OFFER_WINDOW: Duration = secs(2);

/// A change of one record by one client.
struct Step<'a> {
    world: &'a World,
    name: usize,
    client: usize,
    /// As it was before.
    state: &'a Name,
    next: &'a Record,
}

pub fn landed(world: &World, client: usize, write: &Write, version: u64, notes_taken: &[u64]) {
    let (name, now) = (name_of(&write.key), world.now());
    let next =
        write.entity.as_ref().map_or_else(Record::default, |entity| Record::parse(entity, version, now));
    note!(world, client, "  v{version} lock {name}: {next}");
    let mut locks = world.locks.lock();
    let state = locks.name(name);
    // What guards believed until now must have been true of the old record too.
    state.check_holds(world);
    state.check_idleness(world, name);

    let step = Step { world, name, client, state, next: &next };
    let evicted = step.check_holders();
    step.check_admissions();
    step.check_waiters(notes_taken);
    let admitted = step.admitted().next().is_some();

    for victim in evicted {
        world.saw("fault: force-release");
        state.evicted.insert(victim, version);
        // Its other tasks go on waiting behind it until it notices.
        world.health.disturb(now + world.plan.lease * 2);
    }
    if admitted {
        state.interest.entry(client).or_default().served = now;
    }
    if admitted || state.free_from > now || next.room_at() > now {
        state.free_from = next.room_at().max(now);
    }
    state.occupied_until = state.occupied_until.max(state.record.occupied_until(now));
    state.versions.insert(version, (now, next.holders.clone()));
    state.record = next;
    state.check_holds(world);
}

impl Step<'_> {
    fn admitted(&self) -> impl Iterator<Item = &Holder> {
        self.next.holders.iter().filter(|holder| self.state.record.holder(holder.seat).is_none())
    }

    /// Nobody renews or releases another's seat. Returns the clients that were force-released.
    fn check_holders(&self) -> Vec<usize> {
        let Self { world, name, client, state, next } = *self;
        let modes: Vec<_> = next.holders.iter().map(|holder| holder.mode).collect();
        require!(world, Exclusion, can_coexist(&modes), "lock {name} is stored as {next}");
        let mut evicted = Vec::new();
        for old in &state.record.holders {
            let new = next.holder(old.seat);
            let by_handle = client == world.plan.operator() && state.detached.contains(&old.seat);
            if new == Some(old) {
                continue;
            } else if old.client == client || by_handle {
                world.saw_if(new.is_some_and(|new| new.expires > old.expires), "path: renewal");
            } else if new.is_none() && client == world.plan.breaker() {
                evicted.push(old.client);
            } else if new.is_none() && old.expires <= world.now() {
                world.saw_if(!old.released, "path: takeover");
            } else {
                require!(world, OnlyTheHolder, false, "c{client} changed {old:?} of lock {name} to {new:?}");
            }
        }
        evicted
    }

    /// Nobody is let in past a waiter that came first.
    fn check_admissions(&self) {
        let Self { world, name, client, state, next } = *self;
        for holder in self.admitted() {
            require!(
                world,
                OnlyTheHolder,
                holder.client == client,
                "c{client} wrote {holder:?} into lock {name}"
            );
            // A client without a place may have had its turn noted only in its own memory.
            let ahead = match state.record.place(holder.seat.0) {
                Some(place) => &state.record.waiters[..place],
                None if !world.health.is_unharmed(client) => continue,
                None => {
                    let came = state.interest.get(&client).map(|interest| interest.turn_from);
                    let earlier = state.record.waiters.iter().take_while(|waiter| Some(waiter.since) < came);
                    &state.record.waiters[..earlier.count()]
                }
            };
            let passed = ahead.iter().filter(|waiter| next.place(waiter.line).is_some());
            let modes: Vec<_> = passed.map(|waiter| waiter.mode).chain([holder.mode]).collect();
            require!(
                world,
                QueueOrder,
                can_coexist(&modes),
                "c{client} jumped the queue of lock {name}: {next}"
            );
            world.saw_if(!state.record.waiters.is_empty(), "path: grant from the queue");
        }
    }

    /// Others keep their order, and lose their places only by staying silent. They gain one only
    /// through a note that the same commit takes away.
    fn check_waiters(&self, notes_taken: &[u64]) {
        let Self { world, name, client, state, next } = *self;
        let (old, full) = (&state.record, next.waiters.len() == FULL_QUEUE);
        let others = |record: &Record| -> Vec<_> {
            let is_other = |waiter: &&Waiter| waiter.client != client && !notes_taken.contains(&waiter.line);
            record.waiters.iter().filter(is_other).copied().collect()
        };
        let mut kept = others(next).into_iter().peekable();
        for waiter in others(old) {
            if kept.next_if_eq(&waiter).is_some() || full {
                continue;
            }
            world.saw("path: silent waiter dropped");
            // A reader at the head has an offer while other readers hold, and so has a further permit.
            let offered =
                state.free_from + OFFER_WINDOW <= world.now() || old.waiters[0].mode != Mode::Exclusive;
            let waits = state
                .calls
                .iter()
                .any(|call| call.client == waiter.client && call.is_in_line_since(waiter.since));
            // Behind a guard of its own client that was force-released, a waiter does not look.
            let alive = waits
                && world.health.is_unharmed(waiter.client)
                && !state.evicted.contains_key(&waiter.client);
            require!(world, QueueOrder, offered && !alive, "c{client} dropped {waiter:?} from lock {name}");
        }
        require!(
            world,
            QueueOrder,
            kept.next().is_none() && next.waiters.is_sorted_by_key(|waiter| waiter.since),
            "c{client} reordered the queue of lock {name}: {next}"
        );

        let is_in = |record: &Record| record.waiters.iter().any(|waiter| waiter.client == client);
        let calling = state.calls.iter().any(|call| call.client == client);
        let is_enrolled = |waiter: &Waiter| waiter.client != client && notes_taken.contains(&waiter.line);
        world.saw_if(next.waiters.iter().any(is_enrolled), "path: enrolled from a note");
        world.saw_if(full, "path: full queue");
        world.saw_if(is_in(old) && next.present > old.present, "path: roll call answered");
        world.saw_if(
            is_in(next) && !calling && next.holders.len() < old.holders.len(),
            "path: standing place",
        );
    }
}

/// Data that is written under `grant` is landing now.
pub fn check_still_holder(world: &World, grant: &Grant) {
    let mut locks = world.locks.lock();
    let state = locks.name(grant.name);
    let is_held = |seat: &Holder| state.record.holder(seat.seat).is_some_and(|holder| !holder.released);
    // A seat can pass to the client's next caller without a write.
    let succeeded = grant.mode == Mode::Exclusive && state.highest_fence() > grant.fence;
    let holds = state.seats_of(grant).iter().any(is_held) && !succeeded;
    require!(world, StaleWrite, holds, "data of {grant:?} landed on {}", state.record);
}

/// Only a minimum hold, or a handle that nobody released, keeps a record.
pub fn check_nothing_is_left(world: &World) {
    for (name, Name { record, detached, .. }) in &world.locks.lock().names {
        let meant = record.holders.iter().all(|holder| holder.released || detached.contains(&holder.seat));
        require!(world, Leftovers, meant && record.waiters.is_empty(), "lock {name} is left as {record}");
    }
}
