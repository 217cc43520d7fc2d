//! Checks each attempt to take a lock: its result, its turn, and how long it waited.

use std::time::Duration;

use datastore_lock::{Error, Mode};

use super::record::Ticket;
use super::workload::{Wait, Wish};
use super::{Grant, Name};
use crate::actor::Actor;
use crate::dice::{ms, secs};
use crate::health::check_failure;
use crate::world::{Time, World, require, trace};

const SLOWEST_POLL: Duration = secs(1);
/// How long after its own outage a client waits for silent waiters to come back.
const COMEBACK: Duration = secs(9);
/// How long a client remembers a name after its last caller.
const LINGER: Duration = ms(50);

/// A call that has not returned.
pub struct Pending {
    id: u64,
    pub client: usize,
    called: Time,
    /// It waits in this name's queue until it is served. A `lock_all` comes and goes.
    queued: bool,
    /// When it turns into a single try.
    gives_up: Time,
    /// The highest fence that anyone had been given when it was made.
    fence_before: u64,
    /// The earliest time from which it can claim to have waited.
    came: Time,
    /// When a reader or a permit holder that came clearly later was first served.
    overtaken: Option<Time>,
}

impl Pending {
    pub fn is_queued_since(&self, time: Time) -> bool {
        self.queued && self.called <= time
    }
}

/// What one client has wanted of one name.
#[derive(Clone, Copy, Default)]
pub struct Interest {
    /// The earliest time from which the client can claim to have waited for its next grant.
    pub turn_from: Time,
    /// When the record last admitted it. A `lock_all` may give that grant back unseen.
    pub served: Time,
    /// When one of its calls or holds last ended.
    pub last_active: Option<Time>,
}

/// For requests that are under way and races that are lost: 20 of the slowest round trips, and two
/// slow commits.
pub fn slack(world: &World) -> Duration {
    LINGER * 2 + world.plan.latency * 40 + world.plan.slow_commit() * 2
}

/// A call, for as long as it lasts.
pub struct Call<'a> {
    actor: &'a Actor,
    wish: &'a Wish,
    id: u64,
    pub called: Time,
}

impl<'a> Call<'a> {
    pub fn begin(actor: &'a Actor, wish: &'a Wish) -> Self {
        let (world, client, called) = (&actor.world, actor.id, actor.world.now());
        let mut locks = world.locks.lock();
        let id = locks.new_id();
        trace!(world, client, "#{id} asks for {wish:?}");
        let (queued, gives_up) = match wish.wait {
            Wait::No => (false, called),
            Wait::AtMost(limit) => (wish.names.len() == 1, called + limit),
            Wait::Forever => (wish.names.len() == 1, Time::MAX),
        };
        for name in &wish.names {
            let state = locks.name(*name);
            let calling = state.calls.iter().any(|call| call.client == client);
            let interest = state.interest.entry(client).or_default();
            if !calling && interest.last_active.is_none_or(|time| time + slack(world) < called) {
                interest.turn_from = called;
            }
            let came = if calling { interest.turn_from } else { called };
            state.calls.push(Pending {
                id,
                client,
                called,
                queued,
                gives_up,
                fence_before: state.highest_fence(),
                came,
                overtaken: None,
            });
        }
        Self { actor, wish, id, called }
    }

    pub fn granted(&self, grant: Grant) {
        let (world, Grant { name, client, mode, fence }) = (&*self.actor.world, grant);
        trace!(world, client, "#{} is granted lock {name} with fence {fence}", self.id);
        world.saw("grants");
        let mut locks = world.locks.lock();
        let state = locks.name(name);
        let holders = state.holders_of(&grant);
        require!(world, RisingFences, !holders.is_empty(), "the fence of {grant:?} is no write of its own");
        let written = state.versions.get(&fence).map_or(self.called, |(time, _)| *time);

        if mode == Mode::Exclusive {
            self.check_fence(state, &grant);
            self.check_turn(state, &grant);
        } else {
            self.record_overtaken(state);
        }
        state.resting.retain(|(_, until)| world.now() < *until);
        let resting = state.resting.iter().map(|(earlier, _)| earlier);
        let resting: Vec<_> =
            resting.filter(|earlier| earlier.fence < fence && !state.was_evicted(earlier)).collect();
        let has_room = match mode {
            Mode::Shared => resting.iter().all(|earlier| earlier.mode == mode),
            Mode::Permit(permits) => resting.len() < permits as usize,
            _ => resting.is_empty(),
        };
        require!(world, MinimumHold, has_room, "{grant:?} came within the minimum hold of {resting:?}");
        state.resting.push((grant, written + self.wish.min_hold));
        state.grants.push(grant);
        // A `lock_all` may have had this name for a while.
        if self.wish.names.len() == 1 && mode == Mode::Exclusive {
            state.interest.entry(client).or_default().turn_from = written;
        }
    }

    fn check_fence(&self, state: &Name, grant: &Grant) {
        // The news of a grant that was force-released can arrive after that of its successor.
        let pending = state.calls.iter().find(|call| call.id == self.id).unwrap();
        let floor = if state.was_evicted(grant) { pending.fence_before } else { state.highest_fence() };
        let new = state.grants.iter().all(|earlier| earlier.fence != grant.fence);
        require!(
            self.actor.world,
            RisingFences,
            new && grant.fence > floor,
            "{grant:?} follows fence {floor}"
        );
    }

    /// No call that came clearly earlier is still waiting.
    fn check_turn(&self, state: &Name, grant: &Grant) {
        let world = &*self.actor.world;
        if !world.health.is_unharmed(grant.client) || self.wish.names.len() > 1 {
            return;
        }
        let waiting = |call: &&Pending| call.queued && call.gives_up > world.now() + slack(world);
        for call in state.calls.iter().filter(waiting).filter(|call| call.id < self.id) {
            let passed = if call.client == grant.client {
                true
            } else {
                // A client goes to the back after each grant, and joining can take a while.
                let Interest { served, last_active, .. } = state.interest[&call.client];
                let waits_from = call.called.max(served).max(last_active.unwrap_or_default());
                let joined = waits_from + SLOWEST_POLL + slack(world);
                world.health.is_calm() && joined < state.interest[&grant.client].turn_from
            };
            require!(
                world,
                QueueOrder,
                !passed,
                "#{} was served before #{} of c{}",
                self.id,
                call.id,
                call.client
            );
        }
    }

    /// Those who are let in together may hear of it in any order, so a shared grant passes an earlier
    /// call only if that then goes on waiting.
    fn record_overtaken(&self, state: &mut Name) {
        let world = &*self.actor.world;
        let came = state.calls.iter().find(|call| call.id == self.id).unwrap().came;
        for call in state.calls.iter_mut().filter(|call| call.queued) {
            let Interest { served, last_active, .. } = state.interest[&call.client];
            let waits_from = call.called.max(served).max(last_active.unwrap_or_default());
            if waits_from + SLOWEST_POLL + slack(world) < came {
                call.overtaken.get_or_insert(world.now());
            }
        }
    }

    /// Without faults, a call that was overtaken ends within a poll. Its client may serve another first.
    fn check_not_starved(&self, state: &Name) {
        let world = &*self.actor.world;
        let call = state.calls.iter().find(|call| call.id == self.id).unwrap();
        let Some(since) = call.overtaken.filter(|_| world.health.is_calm()) else { return };
        let is_next = state.interest[&call.client].last_active < Some(since);
        let starved = is_next && since + SLOWEST_POLL + slack(world) < world.now();
        require!(world, QueueOrder, !starved, "#{} has been passed by later calls since {since:?}", self.id);
    }

    /// "Busy" needs a holder or a waiter, or another task of the same client, and a full wait.
    pub fn busy(&self) {
        let (world, client) = (&*self.actor.world, self.actor.id);
        trace!(world, client, "#{} finds it busy", self.id);
        world.saw("result: busy");
        let mut locks = world.locks.lock();
        let was_busy = |name: &usize| {
            let state = locks.name(*name);
            let stored = state.occupied_until.max(state.record.occupied_until(world.now()));
            stored.max(state.interest[&client].last_active) >= Some(self.called)
                || state.calls.iter().any(|call| call.client == client && call.id != self.id)
                || state.holds.iter().any(|held| held.grant.client == client)
        };
        require!(
            world,
            WrongResult,
            self.wish.names.iter().any(was_busy),
            "#{} found a free lock busy",
            self.id
        );
        let waited = match self.wish.wait {
            Wait::No => true,
            Wait::AtMost(limit) => world.now() - self.called >= limit.mul_f64(0.99),
            Wait::Forever => false,
        };
        require!(world, WrongResult, waited, "#{} gave up early", self.id);
    }

    pub fn failed(&self, error: &Error) {
        let (world, client) = (&*self.actor.world, self.actor.id);
        trace!(world, client, "#{} fails: {error}", self.id);
        let unavailable = matches!(error, Error::Unavailable(_));
        require!(world, WrongResult, unavailable, "#{} failed with {error:?}", self.id);
        // A caller with a time limit cannot ride out even one lost request, and a single try
        // behind another task is told what that one knows.
        let locks = world.locks.lock();
        let mut others = self.wish.names.iter().flat_map(|name| &locks.names[name].calls);
        let hurried = match self.wish.wait {
            Wait::No => others.any(|call| call.client == client && call.id != self.id),
            Wait::AtMost(_) => true,
            Wait::Forever => false,
        };
        if !hurried || world.health.is_unharmed(client) {
            check_failure(world, client, self.called, error);
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let world = &self.actor.world;
        let mut locks = world.locks.lock();
        for name in &self.wish.names {
            let state = locks.name(*name);
            state.check_idleness(world, *name);
            self.check_not_starved(state);
            state.calls.retain(|call| call.id != self.id);
            state.interest.entry(self.actor.id).or_default().last_active = Some(world.now());
        }
    }
}

impl Name {
    /// Until when a live waiter has been behind a silent one.
    pub fn silent_until(&self, now: Time) -> Time {
        let is_young = |ticket: &Ticket| now < ticket.young_until;
        let mut behind = self.record.tickets.values().skip_while(|ticket| is_young(ticket));
        if behind.any(is_young) { now } else { self.silent_until }
    }

    /// A lock with room does not keep a caller waiting for more than a poll, and dead waiters,
    /// however many, add one window to that. So a dead holder costs its lease and no more.
    pub fn check_idleness(&self, world: &World, name: usize) {
        let Some(call) = self.calls.iter().find(|call| call.queued) else { return };
        let recovered = world.health.recovered();
        let was_cut_off = self.calls.iter().any(|call| !world.health.is_unharmed(call.client));
        let excused = was_cut_off.then(|| self.silent_until(world.now()).min(recovered + COMEBACK));
        let idle = world
            .now()
            .saturating_sub(self.free_from.max(call.called).max(recovered).max(excused.unwrap_or_default()));
        let dead_waiters = if world.health.is_calm() { Duration::ZERO } else { self.longest_window };
        let prompt = idle <= SLOWEST_POLL + dead_waiters + slack(world);
        require!(world, Progress, prompt, "lock {name} was free for {idle:?} while #{} waited", call.id);
    }
}
