//! The ways to ask for a lock.

use std::time::Duration;

use datastore_lock::{Error, Guard, Lock, Mode};
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::calls::Call;
use super::holding::{self, Use};
use super::holds::Hold;
use super::{BURST, Grant};
use crate::actor::{Actor, client_of};
use crate::dice::{Dice, ms, secs};
use crate::health::check_failure;
use crate::nemesis;
use crate::world::{World, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    Mutex,
    ReadWrite,
    Semaphore(u32),
    Election,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    No,
    AtMost(Duration),
    Forever,
}

#[derive(Clone, Debug)]
pub struct LockPlan {
    /// By name.
    shapes: Vec<Shape>,
    /// A limit stands for any up to it.
    waits: Vec<Wait>,
    pub uses: Vec<Use>,
    /// The shares of operations that take several names, have a fixed lease, and have a minimum hold.
    several: f64,
    fixed: f64,
    min_hold: f64,
    /// The share of a read-write lock's callers that read.
    reads: f64,
    /// The share of operations whose lease is twice the usual one.
    long: f64,
    /// The share of operations that take many separate locks at once.
    bursts: f64,
    /// Someone changes the data without taking its lock.
    pub bypassed: bool,
}

impl LockPlan {
    pub fn new(dice: &Dice) -> Self {
        let semaphore = Shape::Semaphore(dice.pick(&[1, 2, 3]));
        let shapes = [Shape::Mutex, Shape::Mutex, Shape::Mutex, Shape::ReadWrite, semaphore, Shape::Election];
        let waits = [
            Wait::Forever,
            Wait::Forever,
            Wait::Forever,
            Wait::No,
            Wait::AtMost(ms(100)),
            Wait::AtMost(secs(5)),
        ];
        Self {
            shapes: (0..dice.pick(&[1, 1, 2, 3])).map(|_| dice.pick(&shapes)).collect(),
            waits: dice.some_of(&waits),
            uses: dice.some_of(&Use::ALL),
            several: dice.pick(&[0.0, 0.3, 0.8]),
            fixed: dice.pick(&[0.0, 0.0, 0.0, 0.4]),
            min_hold: dice.pick(&[0.0, 0.0, 0.0, 0.3]),
            reads: 0.6,
            long: dice.pick(&[0.0, 0.0, 0.3]),
            bursts: if dice.chance(0.04) { 0.15 } else { 0.0 },
            bypassed: dice.chance(0.15),
        }
    }

    pub fn one_mutex(uses: &[Use]) -> Self {
        Self {
            shapes: vec![Shape::Mutex],
            waits: vec![Wait::Forever],
            uses: uses.to_vec(),
            several: 0.0,
            fixed: 0.0,
            min_hold: 0.0,
            reads: 0.6,
            long: 0.0,
            bursts: 0.0,
            bypassed: false,
        }
    }

    /// One name, held briefly.
    pub fn relentless(dice: &Dice) -> Self {
        let shape = dice.pick(&[Shape::Mutex, Shape::Mutex, Shape::ReadWrite, Shape::Semaphore(3)]);
        let uses = [vec![dice.pick(&[Use::Release, Use::Drop]); 30], Use::ALL.to_vec()].concat();
        Self { shapes: vec![shape], ..Self::one_mutex(&uses) }
    }

    /// One name for `clients`: a lock that `has_room` for them all, or one that has not.
    pub fn thronged(dice: &Dice, clients: usize, has_room: bool) -> Self {
        let permits = if has_room { clients } else { dice.pick(&[3, clients / 2]) };
        let semaphore = Shape::Semaphore(permits as u32);
        let shape = dice.pick(&[semaphore, Shape::ReadWrite, Shape::Mutex][..if has_room { 2 } else { 3 }]);
        Self { shapes: vec![shape], reads: if has_room { 1.0 } else { 0.6 }, ..Self::relentless(dice) }
    }

    /// Plain mutexes that are mostly waited for.
    pub fn hot(mut self) -> Self {
        self.shapes = vec![Shape::Mutex; self.shapes.len().min(2)];
        self.waits.extend([Wait::Forever; 4]);
        self.uses.extend([Use::Release, Use::Drop]);
        Self { several: self.several / 4.0, fixed: 0.0, min_hold: 0.0, ..self }
    }

    pub fn any_name(&self, dice: &Dice) -> usize {
        dice.number(0..=self.shapes.len() - 1)
    }

    fn shape(&self, name: usize) -> Shape {
        self.shapes.get(name).copied().unwrap_or(Shape::Mutex)
    }
}

/// What one call asks for.
#[derive(Debug)]
pub struct Wish {
    pub names: Vec<usize>,
    pub mode: Mode,
    pub wait: Wait,
    pub lease: Duration,
    pub fixed: bool,
    pub min_hold: Duration,
}

impl Wish {
    fn plain(world: &World, name: usize) -> Self {
        let mode = match world.plan.locks.shape(name) {
            Shape::Semaphore(permits) => Mode::Permit(permits),
            _ => Mode::Exclusive,
        };
        Self {
            names: vec![name],
            mode,
            wait: Wait::Forever,
            lease: world.plan.lease,
            fixed: false,
            min_hold: Duration::ZERO,
        }
    }

    fn random(world: &World) -> Self {
        let (plan, dice) = (&world.plan.locks, &world.dice);
        let name = plan.any_name(dice);
        let mut wish = Self::plain(world, name);
        let joinable = |name: usize| matches!(plan.shape(name), Shape::Mutex | Shape::ReadWrite);
        if joinable(name) && dice.chance(plan.several) {
            let others = (0..plan.shapes.len()).filter(|other| *other != name && joinable(*other));
            wish.names.extend(others.filter(|_| dice.chance(0.7)));
        } else if plan.shape(name) == Shape::ReadWrite && dice.chance(plan.reads) {
            wish.mode = Mode::Shared;
        }
        wish.wait = match dice.pick(&plan.waits) {
            Wait::AtMost(limit) => Wait::AtMost(dice.up_to(limit)),
            wait => wait,
        };
        wish.lease *= 1 + u32::from(dice.chance(plan.long));
        wish.fixed = dice.chance(plan.fixed);
        if dice.chance(plan.min_hold) {
            wish.min_hold = dice.up_to(world.plan.lease * 2);
        }
        wish
    }

    fn lock(&self, Actor { world, client, id, .. }: &Actor) -> Lock {
        let name = self.names[0].to_string();
        let (kind, lock) = match (world.plan.locks.shape(self.names[0]), self.mode) {
            _ if self.names.len() > 1 => {
                ("lock: all", client.lock_all(self.names.iter().map(usize::to_string)))
            }
            (Shape::Mutex, _) => ("lock: mutex", client.mutex(name)),
            (Shape::ReadWrite, Mode::Shared) => ("lock: read side", client.rw_lock(name).read()),
            (Shape::ReadWrite, _) => ("lock: write side", client.rw_lock(name).write()),
            (Shape::Semaphore(permits), _) => ("lock: semaphore", client.semaphore(name, permits)),
            (Shape::Election, _) => ("lock: election", client.election(name).candidate(id.to_string())),
        };
        world.saw(kind);
        world.saw_if(self.fixed, "lock: fixed lease");
        world.saw_if(!self.min_hold.is_zero(), "lock: minimum hold");
        let lock = if self.fixed { lock.fixed_lease(self.lease) } else { lock.ttl(self.lease) };
        lock.hold_at_least(self.min_hold)
    }
}

/// A lock that has been taken.
pub struct Taken<'a> {
    pub lock: Lock,
    pub guard: Guard,
    pub hold: Hold<'a>,
}

async fn take<'a>(actor: &'a Actor, wish: &Wish) -> Option<Taken<'a>> {
    let (lock, call) = (wish.lock(actor), Call::begin(actor, wish));
    let result = match wish.wait {
        Wait::No => lock.try_lock().await,
        Wait::AtMost(limit) => lock.lock_timeout(limit).await.map(Some),
        Wait::Forever => lock.lock().await.map(Some),
    };
    match &result {
        Ok(None) | Err(Error::Busy(_)) => call.busy(),
        Err(error) => call.failed(error),
        Ok(Some(_)) => {}
    }
    let guard = result.ok()??;
    let grant = |name: &usize| {
        let fence = guard.fence_of(&name.to_string()).unwrap().get();
        Grant { name: *name, client: actor.id, mode: wish.mode, fence }
    };
    let grants: Vec<_> = wish.names.iter().map(grant).collect();
    require!(actor.world, Exclusion, guard.is_held(), "{grants:?} was over when it was returned");
    grants.iter().for_each(|grant| call.granted(*grant));

    let twin = guard.scope(lock.lock()).now_or_never().and_then(Result::ok);
    let same = twin.is_some_and(|twin| twin.fence() == guard.fence());
    require!(actor.world, Reentry, same, "{grants:?} was not re-entered at once");
    let hold = Hold::begin(actor, grants, !wish.fixed, guard.loss_signal());
    Some(Taken { lock, guard, hold })
}

async fn take_and_use(actor: &Actor, operator: &Actor, wish: Wish, how: Use) {
    if let Some(taken) = take(actor, &wish).await {
        holding::use_lock(taken, how, operator).await;
    }
}

pub async fn operation(actor: &Actor, operator: &Actor) {
    let (world, plan) = (&*actor.world, &actor.world.plan.locks);
    let wish = Wish::random(world);
    if world.dice.chance(plan.bursts) {
        let wish = |name| Wish { wait: wish.wait, ..Wish::plain(world, name) };
        join_all(BURST.map(|name| take_and_use(actor, operator, wish(name), Use::Release))).await;
    } else if plan.shape(wish.names[0]) == Shape::Election && world.dice.chance(0.2) {
        let _ = timeout(secs(3), observe(actor, wish.names[0])).await;
    } else if plan.bypassed && world.dice.chance(0.3) {
        holding::bypass(actor, wish.names[0]).await;
    } else {
        let how = world.dice.pick(&plan.uses);
        let fixed = wish.fixed || (how == Use::Outside && plan.fixed > 0.0);
        take_and_use(actor, operator, Wish { fixed, ..wish }, how).await;
    }
}

async fn observe(Actor { world, client, id, .. }: &Actor, name: usize) {
    let (called, mut term) = (world.now(), 0);
    let mut leaders = client.election(name.to_string()).observe();
    while let Some(news) = leaders.next().await {
        match news {
            Ok(Some(leader)) => {
                world.saw("lock: leader observed");
                let own_value = leader.value == client_of(&leader.owner).to_string();
                require!(world, WrongResult, own_value, "{leader:?} has another's value");
                require!(
                    world,
                    RisingFences,
                    leader.fence.get() >= term,
                    "{leader:?} was seen after term {term}"
                );
                term = leader.fence.get();
            }
            Ok(None) => {}
            Err(error) => check_failure(world, *id, called, &error),
        }
    }
}

/// Has `ghosts` die in the queue of a lock that `holder` lets go a little later, in the task returned.
pub async fn haunt(holder: &Actor, ghosts: &[Actor]) -> JoinHandle<()> {
    let (world, holder) = (holder.world.clone(), holder.clone());
    let joining = world.plan.latency * 6 + ms(2);
    let held = joining * ghosts.len() as u32 + secs(1);
    let holding = spawn_local(async move {
        let taken = take(&holder, &Wish::plain(&holder.world, 0)).await;
        sleep(held).await;
        drop(taken);
    });
    sleep(joining).await;
    for ghost in ghosts {
        let wish = Wish::plain(&world, 0);
        let die = async {
            sleep(joining).await;
            nemesis::crash(ghost);
        };
        let wait = async {
            let _taken = take(ghost, &wish).await;
            std::future::pending::<()>().await;
        };
        tokio::join!(biased; ghost.store.run(wait), die);
    }
    holding
}

/// With the faults over, every lock can be had, whatever was left in its record.
pub async fn finale(actor: &Actor) {
    let world = &*actor.world;
    for name in 0..world.plan.locks.shapes.len() {
        let taken = take(actor, &Wish::plain(world, name)).await;
        require!(world, Progress, taken.is_some(), "lock {name} cannot be taken after the faults");
    }
}
