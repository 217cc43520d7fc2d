//! What callers do with a lock once they have it.

use std::panic::{AssertUnwindSafe, resume_unwind};

use datastore_lock::testing::{Expect, Store, Write};
use datastore_lock::{Entity, Error, Guard, Handle, Key, Mode, Transaction};
use futures_util::FutureExt;
use futures_util::future::{join_all, join3};
use tokio::time::timeout;

use super::holds::Hold;
use super::workload::Taken;
use crate::actor::{Actor, Failed};
use crate::data::{self, Increment};
use crate::dice::secs;
use crate::plan::Sabotage;
use crate::world::{World, require, trace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Release,
    Drop,
    Run,
    Transact,
    Checkpoint,
    Nest,
    Join,
    Juggle,
    Extend,
    Detach,
    Outside,
}

impl Use {
    pub const ALL: [Self; 12] = [
        Self::Release,
        Self::Drop,
        Self::Run,
        Self::Transact,
        Self::Transact,
        Self::Checkpoint,
        Self::Nest,
        Self::Join,
        Self::Juggle,
        Self::Extend,
        Self::Detach,
        Self::Outside,
    ];
}

pub async fn use_lock(taken: Taken<'_>, how: Use, operator: &Actor) {
    let actor = taken.hold.actor;
    trace!(actor.world, actor.id, "{how:?} under {:?}", taken.hold.grants);
    match how {
        Use::Release => {
            actor.work().await;
            release(taken).await;
        }
        Use::Drop => {
            tokio::select! {
                biased;
                reason = taken.guard.lost() => {
                    taken.hold.failed(actor.id, actor.world.now(), &Error::Lost { name: String::new(), reason });
                }
                () = actor.work() => actor.world.saw("use: drop"),
            }
        }
        Use::Run => run(taken).await,
        Use::Transact if actor.world.plan.sabotage == Some(Sabotage::ReleaseBeforeCommit) => {
            release_before_commit(taken).await;
        }
        Use::Transact => transact(taken).await,
        Use::Checkpoint => checkpoint(taken).await,
        Use::Nest => nest(taken).await,
        Use::Join => join(taken).await,
        Use::Juggle => juggle(taken).await,
        Use::Extend => extend(taken).await,
        Use::Detach => detach(taken, operator).await,
        Use::Outside => outside(taken).await,
    }
}

impl Hold<'_> {
    fn keys(&self) -> Vec<Key> {
        self.grants.iter().map(|grant| data::key(grant.name)).collect()
    }

    fn is_exclusive(&self) -> bool {
        self.grants[0].mode == Mode::Exclusive
    }

    /// Awaits a call of the holder's own client. An error has to have a reason.
    async fn attempt<T>(
        &self,
        what: &'static str,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Option<T> {
        self.attempt_by(self.actor.id, what, call).await
    }

    async fn attempt_by<T>(
        &self,
        client: usize,
        what: &'static str,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Option<T> {
        let (world, called) = (&self.actor.world, self.actor.world.now());
        trace!(world, client, "{what} of {:?}", self.grants);
        let result = call.await;
        world.saw_if(result.is_ok(), what);
        result.inspect_err(|error| self.failed(client, called, error)).ok()
    }

    /// Adds 1 to the counter of each name. Now and then it fails, or panics.
    async fn add(&self, increment: Increment, tx: &Transaction) -> Result<(), Failed> {
        let world = &self.actor.world;
        let blind = self.is_exclusive() && !world.plan.locks.bypassed && world.dice.chance(0.5);
        self.add_as(blind, increment, tx).await
    }

    /// A `blind` read is outside the transaction, which leaves only the lock to keep the counter right.
    async fn add_as(&self, blind: bool, increment: Increment, tx: &Transaction) -> Result<(), Failed> {
        let Actor { world, client, .. } = self.actor;
        for key in self.keys() {
            let old = if blind { client.get(&key).await? } else { tx.get(&key).await? };
            tx.put(increment.of(&key, old.as_ref()));
        }
        self.actor.work().await;
        match world.dice.number(0..=20) {
            0 => Err(Failed::OnPurpose),
            1 => resume_unwind(Box::new(Failed::OnPurpose)),
            _ => Ok(()),
        }
    }

    /// Awaits a call that commits `increment`, and holds it to what it says. Returns whether it did.
    async fn commit(
        &self,
        what: &'static str,
        increment: Increment,
        call: impl Future<Output = Result<(), Failed>>,
    ) -> bool {
        let (world, called) = (&self.actor.world, self.actor.world.now());
        self.commits.update(|commits| commits + 1);
        let result = AssertUnwindSafe(call).catch_unwind().await.unwrap_or(Err(Failed::OnPurpose));
        self.commits.update(|commits| commits - 1);
        trace!(world, self.actor.id, "{what} of {increment:?}: {result:?}");
        match &result {
            Ok(()) => increment.acknowledged(world),
            Err(Failed::OnPurpose) => increment.refused(world),
            Err(Failed::Library(error))
                if !self.was_stopped_in_a_commit(error) && increment.failed(world, self.actor.id, error) => {}
            Err(Failed::Library(error)) => self.failed(self.actor.id, called, error),
        }
        world.saw_if(result.is_ok(), what);
        result.is_ok()
    }

    fn increment(&self) -> Increment {
        Increment::begin(&self.actor.world, &self.grants)
    }
}

async fn release(Taken { guard, hold, .. }: Taken<'_>) {
    hold.check();
    hold.attempt("use: release", guard.release()).await;
}

async fn run(Taken { guard, hold, .. }: Taken<'_>) {
    let work = async |guard: &Guard| {
        for _ in 0..2 {
            hold.actor.work().await;
            require!(
                hold.actor.world,
                Exclusion,
                guard.is_held(),
                "work goes on under {:?}, which is lost",
                hold.grants
            );
            hold.check();
        }
        Ok(())
    };
    hold.attempt("use: run", guard.run(work)).await;
}

async fn transact(Taken { guard, hold, .. }: Taken<'_>) {
    let increment = hold.increment();
    hold.commit("use: transact", increment, guard.transact(async |tx| hold.add(increment, tx).await)).await;
}

async fn checkpoint(taken: Taken<'_>) {
    let Taken { guard, hold, .. } = &taken;
    for _ in 0..2 {
        let increment = hold.increment();
        let call = guard.checkpoint(async |tx| hold.add(increment, tx).await);
        if !hold.commit("use: checkpoint", increment, call).await {
            break;
        }
    }
    release(taken).await;
}

/// A `transact` inside a `transact` joins it. Inside a `run` it commits at once.
async fn nest(Taken { lock, guard, hold }: Taken<'_>) {
    let increment = hold.increment();
    let inner = || lock.transact(async |tx| hold.add(increment, tx).await);
    if hold.actor.world.dice.chance(0.5) {
        hold.commit("use: transact in transact", increment, guard.transact(async |_| inner().await)).await;
        return;
    }
    let work = async |_: &Guard| {
        hold.commit("use: transact in run", increment, inner()).await;
        hold.actor.work().await;
        hold.check();
        Ok(())
    };
    hold.attempt("use: run", guard.run(work)).await;
}

/// The outer work and two nested transactions run side by side. All that succeed count, or none does.
async fn join(Taken { lock, guard, hold }: Taken<'_>) {
    let (Actor { world, client, .. }, increment) = (hold.actor, hold.increment());
    // Another permit would be one that the checks know nothing of.
    let nested = if matches!(hold.grants[0].mode, Mode::Permit(_)) { 1 } else { 2 };
    let add = async |tx: &Transaction| {
        hold.actor.work().await;
        for key in hold.keys() {
            let old = tx.get(&key).await?;
            if world.dice.chance(0.3) {
                hold.actor.work().await;
            }
            tx.put(increment.of(&key, old.as_ref()));
        }
        Ok::<_, Failed>(())
    };
    let work = async |tx: &Transaction| {
        let other = client.mutex("other");
        let stray = other.transact(async |_| -> Result<(), Error> { panic!("it ran") });
        let refused = matches!(stray.await, Err(Error::Invalid(_)));
        require!(world, ExactlyOnce, refused, "a transaction of another lock ran inside {increment:?}");
        let (outer, inner) =
            tokio::join!(biased; add(tx), join_all((0..nested).map(|_| lock.transact(&add))));
        increment.adds(world, 1 + inner.iter().filter(|added| added.is_ok()).count());
        outer
    };
    let call = guard.transact(work).map(|result| match result {
        Err(Failed::Library(Error::Invalid(cause))) if cause.contains("runs beside it") => {
            world.saw("result: overtaken by a nested transact");
            Err(Failed::OnPurpose)
        }
        result => result,
    });
    hold.commit("use: transacts side by side", increment, call).await;
}

/// Uses one guard for several things at once, and releases it before they may have ended.
async fn juggle(mut taken: Taken<'_>) {
    let World { plan, dice, .. } = &*taken.hold.actor.world;
    let length = plan.lease.mul_f64(dice.pick(&[0.5, 1.0, 2.0]));
    taken.hold.may_shorten(length);
    let Taken { lock, guard, hold } = &taken;
    let (first, second) = (hold.increment(), hold.increment());
    let checkpoint = guard.checkpoint(async |tx| hold.add_as(false, first, tx).await);
    let nested = guard.scope(lock.transact(async |tx| hold.add_as(false, second, tx).await));
    let extend = async {
        hold.actor.work().await;
        hold.attempt("use: extend", guard.extend(length)).await
    };
    let all = join3(
        hold.commit("use: checkpoint", first, checkpoint),
        hold.commit("use: transact in scope", second, nested),
        extend,
    );
    let _ = timeout(dice.up_to(plan.latency * 16 + dice.pick(&plan.work) * 2), all).await;
    release(taken).await;
}

async fn extend(mut taken: Taken<'_>) {
    let actor = taken.hold.actor;
    for _ in 0..2 {
        let length = actor.world.plan.lease.mul_f64(actor.world.dice.pick(&[0.5, 1.0, 2.0]));
        taken.hold.may_shorten(length);
        taken.hold.attempt("use: extend", taken.guard.extend(length)).await;
        taken.hold.check();
        actor.work().await;
    }
    release(taken).await;
}

async fn detach(Taken { guard, mut hold, .. }: Taken<'_>, operator: &Actor) {
    let (actor, dice) = (hold.actor, &hold.actor.world.dice);
    let Some(handle) = hold.attempt("use: detach", guard.detach()).await else { return };
    let handle: Handle = handle.to_string().parse().unwrap();
    hold.detached(&handle);
    let user = dice.pick(&[actor, operator]);
    actor.work().await;
    if dice.chance(0.5) {
        let length = actor.world.plan.lease.mul_f64(dice.pick(&[0.5, 1.0]));
        hold.may_shorten(length);
        let renewed =
            hold.attempt_by(user.id, "use: renew a handle", user.client.renew(&handle, Some(length))).await;
        renewed.iter().for_each(|renewed| hold.detached(renewed));
        actor.work().await;
    }
    if dice.chance(0.9) {
        hold.give_up();
        hold.attempt_by(user.id, "use: release a handle", user.client.release(&handle)).await;
    }
}

/// Reads and then writes a system that has only the fence to go by, and never asks the guard.
async fn outside(taken: Taken<'_>) {
    let (actor, grant) = (taken.hold.actor, taken.hold.grants[0]);
    let world = &actor.world;
    let visit = |new_value: Option<u64>| {
        let mut locks = world.locks.lock();
        let (highest, value) = &mut locks.name(grant.name).outside;
        if grant.fence < *highest && world.plan.sabotage != Some(Sabotage::WriteWithoutFence) {
            world.saw("use: stale fence refused outside");
            return None;
        }
        *highest = grant.fence.max(*highest);
        if let Some(new) = new_value {
            require!(world, LostUpdate, new == *value + 1, "{grant:?} wrote {new} over {value} outside");
            *value = new;
        }
        Some(*value)
    };
    if let Some(value) = taken.hold.is_exclusive().then(|| visit(None)).flatten() {
        // Work that outlasts a fixed lease makes a stale holder without any fault.
        if taken.hold.renews {
            actor.work().await
        } else {
            actor.spend(world.plan.lease * 2).await
        }
        world.saw_if(visit(Some(value + 1)).is_some(), "use: fenced write outside");
    }
    release(taken).await;
}

/// Adds to a counter without its lock, but only if nobody else has meanwhile.
pub async fn bypass(actor: &Actor, name: usize) {
    let (key, increment) = (data::key(name), Increment::begin(&actor.world, &[]));
    let add = async {
        let old = actor.store.lookup(vec![key.clone()]).await.ok()?.remove(0).stored;
        let entity = increment.of(&key, old.as_ref().map(|old| &*old.entity));
        write(actor, entity, old.map_or(Expect::Absent, |old| Expect::Version(old.version))).await;
        Some(())
    };
    let _ = timeout(secs(5), add).await;
}

async fn write(actor: &Actor, entity: Entity, expect: Expect) {
    let write = Write { key: entity.key().unwrap().clone(), expect, entity: Some(entity.into()) };
    let _ = actor.store.commit(vec![write]).await;
}

/// The mistake that `transact` exists to prevent.
async fn release_before_commit(taken: Taken<'_>) {
    let (actor, key, increment) = (taken.hold.actor, taken.hold.keys().remove(0), taken.hold.increment());
    let Ok(old) = actor.client.get(&key).await else { return };
    release(taken).await;
    actor.work().await;
    write(actor, increment.of(&key, old.as_ref()), Expect::Any).await;
}
