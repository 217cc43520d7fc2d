//! Checks each commit that changes a lock's record, tickets or shares.

use datastore_lock::Mode;
use datastore_lock::testing::Write;

use super::record::{Holder, Record, Ticket};
use super::{Grant, Name, can_coexist};
use crate::world::{World, require, trace};

/// More than one query lists.
const LONG_QUEUE: usize = 200;

/// A change of one lock by one client.
struct Step<'a> {
    world: &'a World,
    name: usize,
    client: usize,
    /// As it was before.
    state: &'a Name,
    next: &'a Record,
}

/// `writes` are one commit's for one name, with their versions.
pub fn landed(world: &World, client: usize, name: usize, writes: &[(&Write, u64)]) {
    let (now, mut locks) = (world.now(), world.locks.lock());
    let state = locks.name(name);
    let (mut next, version) = (state.record.clone(), writes[0].1);
    writes.iter().for_each(|(write, version)| next.apply(write, *version, now));
    let target = if writes[0].0.key.parent().is_none() { "lock" } else { "below lock" };
    trace!(world, client, "  v{version} {target} {name}: {next}");
    // What guards believed until now must have been true of the old record too.
    state.check_holds(world);
    state.check_idleness(world, name);

    let step = Step { world, name, client, state, next: &next };
    let evicted = step.check_holders();
    step.check_admissions();
    step.check_tickets();
    let admitted: Vec<_> = step.admitted().map(|holder| holder.client).collect();

    for victim in evicted {
        world.saw("fault: force-release");
        state.evicted.insert(victim, version);
        // Its other tasks go on waiting behind it until it notices.
        world.health.disturb(now + world.plan.lease * 2);
    }
    admitted.iter().for_each(|client| state.interest.entry(*client).or_default().served = now);
    if !admitted.is_empty() || state.free_from > now || next.room_at() > now {
        state.free_from = next.room_at().max(now);
    }
    state.occupied_until = state.occupied_until.max(state.record.occupied_until(now));
    state.versions.insert(version, (now, next.holders.clone()));
    state.longest_window =
        next.tickets.values().map(|ticket| ticket.window).fold(state.longest_window, Ord::max);
    state.silent_until = state.silent_until(now);
    state.record = next;
    state.check_holds(world);
}

impl Step<'_> {
    fn admitted(&self) -> impl Iterator<Item = &Holder> {
        self.next.holders.iter().filter(|holder| self.state.record.holder(holder.id).is_none())
    }

    /// The tickets that the commit deletes.
    fn taken(&self) -> impl Iterator<Item = (&String, &Ticket)> {
        self.state.record.tickets.iter().filter(|(name, _)| !self.next.tickets.contains_key(*name))
    }

    /// Nobody renews or releases another's grant. Returns the clients that were force-released.
    fn check_holders(&self) -> Vec<usize> {
        let Self { world, name, client, state, next } = *self;
        let modes: Vec<_> = next.holders.iter().map(|holder| holder.mode).collect();
        let has_heir = matches!(next.holders[..], [first, heir] if first.id.0 == heir.id.0 && modes == [Mode::Exclusive; 2]);
        world.saw_if(has_heir, "path: heir");
        require!(world, Exclusion, has_heir || can_coexist(&modes), "lock {name} is stored as {next}");
        require!(world, Exclusion, next.orphans().count() == 0, "lock {name} has a share and not its holder");
        let mut evicted = Vec::new();
        for old in &state.record.holders {
            let new = next.holder(old.id);
            let by_handle = client == world.plan.operator() && state.detached.contains(&old.id);
            if new == Some(old) {
                continue;
            } else if old.client == client || by_handle {
                world.saw_if(new.is_some_and(|new| new.expires > old.expires), "path: renewal");
            } else if new.is_none_or(|new| new.released) && client == world.plan.breaker() {
                evicted.push(old.client);
            } else if new.is_none() && old.expires <= world.now() {
                world.saw(if old.released { "path: cleared after another" } else { "path: takeover" });
            } else {
                require!(world, OnlyTheHolder, false, "c{client} changed {old:?} of lock {name} to {new:?}");
            }
        }
        evicted
    }

    /// A client is let in by itself or through its ticket, and not past one that was there before that.
    fn check_admissions(&self) {
        let Self { world, name, client, next, .. } = *self;
        for holder in self.admitted() {
            // A ticket that landed late can stand beside its session's present one.
            let own = self.taken().filter(|(_, ticket)| ticket.session == holder.id.0);
            let ticket = own.min_by_key(|(_, ticket)| !ticket.serials.contains(&holder.id.1));
            if holder.client != client {
                world.saw("path: hand-over");
                let was_asked = ticket.is_some_and(|(_, ticket)| ticket.serials.contains(&holder.id.1));
                require!(world, OnlyTheHolder, was_asked, "c{client} wrote {holder:?} into lock {name}");
                // The commit takes a while, and the writer's idea of the time may lag.
                let slack = super::calls::slack(world) + world.plan.lease / 10;
                let young = ticket.is_none_or(|(_, ticket)| world.now() < ticket.young_until + slack);
                require!(
                    world,
                    Progress,
                    young || !world.health.is_unharmed(client),
                    "c{client} handed lock {name} to {ticket:?}"
                );
            }
            let Some((place, ticket)) = ticket.filter(|_| world.health.is_calm()) else { continue };
            world.saw("path: grant from the queue");
            // Those who join within a few round trips of each other may swap.
            let joining = world.plan.latency * 8 + world.plan.slow_commit();
            let is_earlier =
                |other: &&Ticket| other.created + joining < ticket.created && other.session != ticket.session;
            let passed = next.tickets.range(..place.clone()).map(|(_, other)| other).find(is_earlier);
            require!(
                world,
                QueueOrder,
                passed.is_none(),
                "c{client} let c{} pass {passed:?} at lock {name}",
                holder.client
            );
        }
    }

    /// Only its own client writes a ticket. Others take it away with a grant, or once it is silent.
    fn check_tickets(&self) {
        let Self { world, name, client, state, next } = *self;
        for (place, ticket) in next.tickets.iter().filter(|(_, ticket)| ticket.client != client) {
            let is_same = state.record.tickets.get(place) == Some(ticket);
            require!(world, QueueOrder, is_same, "c{client} wrote {ticket:?} at lock {name}");
        }
        let is_granted = |ticket: &Ticket| self.admitted().any(|holder| holder.id.0 == ticket.session);
        for (_, ticket) in self.taken().filter(|(_, ticket)| ticket.client != client && !is_granted(ticket)) {
            world.saw("path: silent waiter dropped");
            let waits = state
                .calls
                .iter()
                .any(|call| call.client == ticket.client && call.is_queued_since(ticket.since));
            // Behind a guard of its own client that was force-released, a waiter does not look.
            let alive = waits
                && world.health.is_unharmed(ticket.client)
                && !state.evicted.contains_key(&ticket.client);
            let silent = ticket.young_until <= world.now();
            require!(world, QueueOrder, silent && !alive, "c{client} dropped {ticket:?} from lock {name}");
        }
        let is_renewed =
            |(place, new): (&String, &Ticket)| state.record.tickets.get(place).is_some_and(|old| old != new);
        world.saw_if(next.tickets.iter().any(is_renewed), "path: ticket renewed");
        world.saw_if(next.tickets.len() > LONG_QUEUE, "path: long queue");
    }
}

/// Data that is written under `grant` is landing now.
pub fn check_still_holder(world: &World, grant: &Grant) {
    let mut locks = world.locks.lock();
    let state = locks.name(grant.name);
    let is_held = |holder: &Holder| state.record.holder(holder.id).is_some_and(|holder| !holder.released);
    // An heir can start without a write.
    let succeeded = grant.mode == Mode::Exclusive && state.highest_fence() > grant.fence;
    let holds = state.holders_of(grant).iter().any(is_held) && !succeeded;
    require!(world, StaleWrite, holds, "data of {grant:?} landed on {}", state.record);
}

/// Only a minimum hold, or a handle that nobody released, keeps a record.
pub fn check_nothing_is_left(world: &World) {
    for (name, Name { record, detached, .. }) in &world.locks.lock().names {
        let meant = record.holders.iter().all(|holder| holder.released || detached.contains(&holder.id));
        let is_bare = record.tickets.is_empty() && !(record.is_marked && record.holders.is_empty());
        require!(world, Leftovers, meant && is_bare, "lock {name} is left as {record}");
    }
}
