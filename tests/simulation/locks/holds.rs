//! Checks what holders believe against each other, and against the store.

use std::cell::Cell;
use std::time::Duration;

use datastore_lock::{Error, Handle, LossSignal};

use super::{Grant, Name, can_coexist};
use crate::actor::Actor;
use crate::health::check_failure;
use crate::world::{Time, World, require, time_of, trace};

/// One name that a caller believes it holds.
pub struct Held {
    id: u64,
    pub grant: Grant,
    belief: Belief,
}

#[derive(Clone)]
enum Belief {
    Guard(LossSignal),
    /// Detached until then.
    Handle(Time),
}

impl Held {
    /// The true time until which its caller counts on it, if that is still to come.
    fn safe_until(&self, world: &World) -> Option<Time> {
        let until = match &self.belief {
            Belief::Guard(guard) => {
                world.now() + world.clocks[self.grant.client].true_span(guard.valid_for())
            }
            Belief::Handle(until) => *until,
        };
        Some(until).filter(|until| *until > world.now())
    }
}

impl Name {
    /// Valid guards do not exclude each other, and each has a stored lease that outlasts it.
    pub fn check_holds(&self, world: &World) {
        let intact = self.holds.iter().filter(|held| !self.was_evicted(&held.grant));
        let mut valid: Vec<_> =
            intact.filter_map(|held| Some((held.safe_until(world)?, held.grant))).collect();
        let modes: Vec<_> = valid.iter().map(|(_, grant)| grant.mode).collect();
        require!(world, Exclusion, can_coexist(&modes), "valid at once: {valid:?}");

        let mut holders: Vec<_> = self.record.holders.iter().filter(|holder| !holder.released).collect();
        holders.sort_by_key(|holder| holder.expires);
        valid.sort_by_key(|(until, _)| *until);
        for (until, grant) in valid {
            let backing =
                holders.iter().position(|holder| holder.client == grant.client && holder.expires >= until);
            let backed = backing.map(|index| holders.remove(index)).is_some();
            require!(
                world,
                Exclusion,
                backed,
                "{grant:?} counts on {until:?}, but the store has {}",
                self.record
            );
        }
    }
}

/// A guard as the checks see it, for as long as its operation lasts.
pub struct Hold<'a> {
    pub actor: &'a Actor,
    pub grants: Vec<Grant>,
    id: u64,
    pub renews: bool,
    /// Commits that have been begun, and have not returned.
    pub commits: Cell<u32>,
    /// No loss before this time has a reason, except a force-release.
    safe_until: Time,
}

impl<'a> Hold<'a> {
    pub fn begin(actor: &'a Actor, grants: Vec<Grant>, renews: bool, signal: LossSignal) -> Self {
        let world = &actor.world;
        let safe_until = world.now() + world.clocks[actor.id].true_span(signal.valid_for());
        let (mut locks, belief) = (world.locks.lock(), Belief::Guard(signal));
        let id = locks.new_id();
        for grant in &grants {
            let state = locks.name(grant.name);
            state.holds.push(Held { id, grant: *grant, belief: belief.clone() });
            state.check_holds(world);
            world.saw_if(
                state.holds.iter().filter(|held| held.safe_until(world).is_some()).count() > 1,
                "path: several holders",
            );
        }
        Self { actor, grants, id, renews, commits: Cell::new(0), safe_until }
    }

    /// The caller is about to ask for a lease of `length`, which may be a shorter one.
    pub fn may_shorten(&mut self, length: Duration) {
        let until = self.actor.world.now() + length.mul_f64(0.97);
        self.safe_until = self.safe_until.min(until);
        self.change(|belief| {
            if let Belief::Handle(end) = belief {
                *end = until.min(*end);
            }
        });
    }

    pub fn detached(&mut self, handle: &Handle) {
        let until = time_of(handle.expires_at());
        trace!(self.actor.world, self.actor.id, "has a handle for {:?} until {until:?}", self.grants);
        (self.renews, self.safe_until) = (false, until);
        self.change(|belief| *belief = Belief::Handle(until));
        let mut locks = self.actor.world.locks.lock();
        for grant in &self.grants {
            let state = locks.name(grant.name);
            state.detached.extend(state.holders_of(grant).iter().map(|holder| holder.id));
        }
    }

    /// The caller is about to release its handle.
    pub fn give_up(&self) {
        self.change(|belief| *belief = Belief::Handle(Time::ZERO));
    }

    pub fn check(&self) {
        self.change(|_| {});
    }

    fn change(&self, change: impl Fn(&mut Belief)) {
        let mut locks = self.actor.world.locks.lock();
        for grant in &self.grants {
            let state = locks.name(grant.name);
            state
                .holds
                .iter_mut()
                .filter(|held| held.id == self.id)
                .for_each(|held| change(&mut held.belief));
            state.check_holds(&self.actor.world);
        }
    }

    /// Work that loses the lock is stopped at once. With another commit of the guard under way, it
    /// cannot say that nothing was written.
    pub fn was_stopped_in_a_commit(&self, error: &Error) -> bool {
        self.commits.get() > 0
            && matches!(error, Error::OutcomeUnknown(cause) if cause.starts_with("lost the lock"))
    }

    /// Checks the error of a call that `client` made at `called` as this lock's holder.
    pub fn failed(&self, client: usize, called: Time, error: &Error) {
        let world = &*self.actor.world;
        trace!(world, client, "as holder of {:?}: {error}", self.grants);
        if !matches!(error, Error::Lost { .. }) && !self.was_stopped_in_a_commit(error) {
            return check_failure(world, client, called, error);
        }
        world.saw("result: lost");
        let mut locks = world.locks.lock();
        let evicted = self.grants.iter().any(|grant| locks.name(grant.name).was_evicted(grant));
        // Whatever waiters and other holders do or suffer, they cannot keep a healthy holder from renewing.
        let renewable = self.renews && world.health.is_unharmed(client);
        let ran_out = world.now() >= self.safe_until && !renewable;
        require!(world, WrongResult, evicted || ran_out, "{:?} was lost for no reason: {error}", self.grants);
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let world = &self.actor.world;
        let mut locks = world.locks.lock();
        for grant in &self.grants {
            let state = locks.name(grant.name);
            state.holds.retain(|held| held.id != self.id);
            state.interest.entry(grant.client).or_default().last_active = Some(world.now());
        }
    }
}
