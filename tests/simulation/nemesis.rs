//! Decides what goes wrong. Every fault is set off by a request, so it strikes where there is action.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use datastore_lock::testing::{Failure, Fault, Request};
use futures_util::FutureExt;
use jiff::SignedDuration;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::actor::Actor;
use crate::dice::secs;
use crate::health::check_failure;
use crate::plan::{Weather, Workload};
use crate::world::{World, trace};

/// A lost request is given up after 5 s, and a place that it left in a queue lapses after 2 s.
const RECOVERY: Duration = secs(7);
const REQUEST_TIMEOUT: Duration = secs(5);
const LONGEST_THROTTLE: Duration = secs(16);
/// What a dead waiter gets to take its turn.
const OFFER_WINDOW: Duration = secs(2);
/// How many force-releases can be under way at once.
const FORCERS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    LostRequest,
    LostReply,
    Status,
    StatusAfterLanding,
    LateLanding,
    Slowness,
    Partition,
    Pause,
    Crash,
    ForceRelease,
    WallJump,
}

impl Trouble {
    pub const ALL: [Self; 11] = [
        Self::LostRequest,
        Self::LostReply,
        Self::Status,
        Self::StatusAfterLanding,
        Self::LateLanding,
        Self::Slowness,
        Self::Partition,
        Self::Pause,
        Self::Crash,
        Self::ForceRelease,
        Self::WallJump,
    ];
}

pub struct Nemesis {
    world: Arc<World>,
    actors: Vec<Actor>,
    requests: AtomicUsize,
    stopped: AtomicBool,
    /// Has one more owner for each fault that is still going on.
    ongoing: Arc<()>,
    /// A storm would start hundreds of force-releases at once, which only drown each other.
    forcers: Arc<Semaphore>,
}

impl Nemesis {
    pub fn start(world: &Arc<World>, actors: &[Actor]) -> Arc<Self> {
        let nemesis = Arc::new(Self {
            world: world.clone(),
            actors: actors.to_vec(),
            requests: AtomicUsize::new(0),
            stopped: AtomicBool::new(false),
            ongoing: Arc::default(),
            forcers: Arc::new(Semaphore::new(FORCERS)),
        });
        for actor in &actors[..=world.plan.breaker()] {
            let (nemesis, client) = (Arc::downgrade(&nemesis), actor.id);
            actor.store.inject_with(move |request| {
                let nemesis = nemesis.upgrade()?;
                let fault = nemesis.choose(client, request);
                if fault.is_none() {
                    nemesis.world.health.got_through(client, is_commit(request));
                }
                fault
            });
        }
        nemesis
    }

    /// Starts no more faults, and waits until all clients should have got over them.
    pub async fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
        while Arc::strong_count(&self.ongoing) > 1 {
            sleep(secs(1)).await;
        }
        sleep(self.world.health.recovered().saturating_sub(self.world.now())).await;
    }

    fn choose(&self, client: usize, request: Request<'_>) -> Option<Fault> {
        let World { plan, dice, .. } = &*self.world;
        self.world.health.check_pace(&self.world, client);
        if plan.is_timed() {
            trace!(self.world, client, "  sends a {}", if is_commit(request) { "commit" } else { "read" });
        }
        let strikes = match plan.weather {
            Weather::Calm => false,
            Weather::OneFault(number) => self.requests.fetch_add(1, Ordering::Relaxed) == number,
            Weather::Storm { share, until } => self.world.now() < until && dice.chance(share),
        };
        if !strikes || self.stopped.load(Ordering::Relaxed) {
            return None;
        }
        let fault = self.strike(&self.actors[client], dice.pick(&plan.troubles))?;
        trace!(
            self.world,
            client,
            "FAULT {fault:?} on a {}",
            if is_commit(request) { "commit" } else { "read" }
        );
        self.account_for(client, request, fault);
        Some(fault)
    }

    /// Returns the fault for this request, or starts one that is not tied to it.
    fn strike(&self, actor: &Actor, trouble: Trouble) -> Option<Fault> {
        let World { plan, dice, .. } = &*self.world;
        let span = dice.up_to(dice.pick(&[plan.latency * 8, plan.lease, plan.lease * 3, secs(8), secs(45)]));
        let statuses = [Failure::Unanswered, Failure::Internal, Failure::Transient, Failure::Conflict];
        let (mortal, at_once) = (actor.id < plan.clients, dice.chance(0.5));
        match trouble {
            Trouble::LostRequest => return Some(Fault::LoseRequest),
            Trouble::LostReply => return Some(Fault::LoseReply),
            Trouble::Status => return Some(Fault::Fail(dice.pick(&statuses))),
            Trouble::StatusAfterLanding => return Some(Fault::FailAfterLanding(dice.pick(&statuses[..2]))),
            Trouble::LateLanding => return Some(Fault::LandLate(span)),
            Trouble::Slowness => {
                return Some(dice.pick(&[Fault::DelayRequest(span), Fault::DelayReply(span)]));
            }
            Trouble::Pause | Trouble::Crash if !mortal => {}
            Trouble::Pause if at_once => {
                return Some(dice.pick(&[Fault::PauseBefore(span), Fault::PauseAfter(span)]));
            }
            Trouble::Crash if at_once => return Some(dice.pick(&[Fault::CrashBefore, Fault::CrashAfter])),
            Trouble::Pause => self.soon(pause(actor.clone(), span)),
            Trouble::Crash => {
                let actor = actor.clone();
                self.soon(async move { crash(&actor) });
            }
            Trouble::Partition => self.soon(partition(actor.clone(), span)),
            Trouble::ForceRelease if mortal && plan.workloads.contains(&Workload::Locks) => {
                let forcer = self.forcers.clone().try_acquire_owned().ok()?;
                self.soon(force_release(self.actors[plan.breaker()].clone()).map(|()| drop(forcer)))
            }
            Trouble::ForceRelease => {}
            Trouble::WallJump => {
                self.world.saw("fault: wall clock jump");
                let error =
                    SignedDuration::from_secs(dice.pick(&[-86_400 * 400, -60, -2, 2, 60, 86_400 * 400]));
                self.world.clocks[actor.id].set_wall_error(error);
            }
        }
        None
    }

    fn soon(&self, fault: impl Future<Output = ()> + Send + 'static) {
        let World { plan, dice, .. } = &*self.world;
        let delay = dice.up_to(plan.latency * 2 + dice.pick(&plan.work));
        let ongoing = self.ongoing.clone();
        tokio::spawn(async move {
            sleep(delay).await;
            fault.await;
            drop(ongoing);
        });
    }

    fn account_for(&self, client: usize, request: Request<'_>, fault: Fault) {
        let (name, lasts) = match fault {
            Fault::LoseRequest => ("fault: lost request", REQUEST_TIMEOUT),
            Fault::LoseReply => ("fault: lost reply", REQUEST_TIMEOUT),
            Fault::Fail(Failure::Conflict) => ("fault: status aborted", Duration::ZERO),
            Fault::Fail(Failure::Transient) => ("fault: status shed", Duration::ZERO),
            Fault::Fail(Failure::Internal) => ("fault: status internal", Duration::ZERO),
            Fault::Fail(_) => ("fault: status unavailable", Duration::ZERO),
            Fault::FailAfterLanding(_) => ("fault: status after landing", Duration::ZERO),
            Fault::LandLate(span) => ("fault: late landing", span),
            Fault::DelayRequest(span) | Fault::DelayReply(span) => ("fault: slow request", span),
            Fault::PauseBefore(span) | Fault::PauseAfter(span) => return paused(&self.world, client, span),
            _ => return crashed(&self.world, client),
        };
        self.world.saw(name);
        let now = self.world.now();
        // Until a request succeeds, a client that has been shed waits between its tries.
        let is_shed = fault == Fault::Fail(Failure::Transient);
        let shed_since = self.world.health.of(client).shed_since[usize::from(is_commit(request))]
            .or(is_shed.then_some(now));
        let lasts =
            lasts + shed_since.map_or(Duration::ZERO, |since| ((now - since) * 2).min(LONGEST_THROTTLE));
        let held_back = if shed_since.is_some() { REQUEST_TIMEOUT } else { lasts.min(REQUEST_TIMEOUT) };
        let noticed = Some(now + held_back + self.world.plan.latency * 2);
        self.world.health.harm(client, now + lasts + RECOVERY, |harm| {
            harm.shed_since[usize::from(is_commit(request))] = shed_since;
            if is_commit(request) {
                harm.failed_commits = [noticed, harm.failed_commits[0], harm.failed_commits[1]];
            } else {
                harm.unreadable_until = harm.unreadable_until.max(noticed);
            }
        });
    }
}

fn is_commit(request: Request<'_>) -> bool {
    matches!(request, Request::Commit(_))
}

fn paused(world: &World, client: usize, span: Duration) {
    world.saw(if span > world.plan.lease { "fault: pause past the lease" } else { "fault: short pause" });
    world.health.harm(client, world.now() + span + RECOVERY, |harm| {
        harm.paused_until = harm.paused_until.max(Some(world.now() + span));
    });
}

fn crashed(world: &World, client: usize) {
    world.saw("fault: crash");
    world.health.harm(client, world.now() + OFFER_WINDOW, |harm| harm.crashed = true);
}

pub fn crash(actor: &Actor) {
    trace!(actor.world, actor.id, "FAULT crash");
    crashed(&actor.world, actor.id);
    actor.store.crash();
}

async fn pause(actor: Actor, span: Duration) {
    trace!(actor.world, actor.id, "FAULT pause for {span:?}");
    paused(&actor.world, actor.id, span);
    actor.store.pause();
    sleep(span).await;
    actor.store.resume();
}

async fn partition(Actor { world, id, store, .. }: Actor, span: Duration) {
    trace!(world, id, "FAULT cut for {span:?}");
    world.saw("fault: partition");
    let healed = world.now() + span;
    world.health.harm(id, healed + RECOVERY, |harm| {
        harm.faults += 1;
        harm.unreadable_until = harm.unreadable_until.max(Some(healed + REQUEST_TIMEOUT));
    });
    store.cut();
    sleep(span).await;
    store.heal();
}

async fn force_release(Actor { world, id, client, .. }: Actor) {
    let (name, called) = (world.plan.locks.any_name(&world.dice), world.now());
    trace!(world, id, "FAULT force-release of {name}");
    if let Err(error) = client.force_release(&name.to_string()).await {
        check_failure(&world, id, called, &error);
    }
}
