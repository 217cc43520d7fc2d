//! One seed, from the first request until all is quiet.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};
use std::time::Duration;

use datastore_lock::testing::{MemoryStore, Range, Store};
use futures_util::future::join_all;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use crate::actor::Actor;
use crate::dice::secs;
use crate::ledger::{Database, RECEIPTS};
use crate::locks;
use crate::nemesis::Nemesis;
use crate::plan::Plan;
use crate::world::{Check, Report, World, require};

/// Far more than all the faults and all the work of a run add up to.
const DEADLINE: Duration = secs(1800);
/// Work scales with the lease, which is long where clients are far.
const DEADLINE_IN_LEASES: u32 = 180;
/// Once the store answers again, in the worst case after a back-off of 30 s.
const WIND_DOWN: Duration = secs(45);

thread_local! {
    /// Panics of the run on this thread. The runtime would swallow those of background tasks.
    static PANICS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

pub fn run(plan: Plan, traced: bool) -> Report {
    collect_panics();
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let world = runtime.block_on(async { Arc::new(World::new(plan, traced)) });
    let _ =
        panic::catch_unwind(AssertUnwindSafe(|| runtime.block_on(LocalSet::new().run_until(phases(&world)))));
    let mut report = std::mem::take(&mut *world.report.lock());
    drop(runtime);
    report.violations.extend(PANICS.take().into_iter().flatten().map(|panic| (Check::Panic, panic)));
    report
}

fn collect_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            PANICS.with_borrow_mut(|panics| match panics {
                Some(panics) => panics.push(info.to_string()),
                None => usual(info),
            });
        }));
    });
    PANICS.set(Some(Vec::new()));
}

async fn phases(world: &Arc<World>) {
    let (plan, database) = (&world.plan, Database::new(&world.plan));
    world.saw_if(plan.is_timed(), "seeds with production's timing");
    world.saw_if(plan.clients >= 12, "seeds with a dozen clients");
    let deadline = DEADLINE.max(plan.lease * DEADLINE_IN_LEASES);
    let actors: Vec<_> = (0..plan.processes()).map(|id| Actor::new(world, &database, id)).collect();
    let operator = &actors[plan.operator()];

    let mut tasks = Vec::new();
    if plan.ghosts > 0 {
        tasks.push(locks::haunt(operator, &actors[plan.ghosts()]).await);
    }
    let nemesis = Nemesis::start(world, &actors);
    for actor in actors[..plan.clients].iter().cycle().take(plan.clients * plan.tasks) {
        tasks.push(spawn_local(actor.clone().task(operator.clone())));
    }
    let finished = timeout(deadline, join_all(tasks)).await.is_ok();
    require!(world, Progress, finished, "some operation never ended");
    if !finished {
        return;
    }

    if !world.health.is_calm() {
        nemesis.stop().await;
    }
    shut_down(world, &actors).await;
    if world.health.is_calm() {
        locks::check_nothing_is_left(world);
        check_no_receipts(world, &database.memory).await;
    }
    nemesis.stop().await;

    let served = timeout(deadline, operator.finale()).await.is_ok();
    require!(world, Progress, served, "the last operations, without faults, never ended");
    shut_down(world, &actors).await;
    drop(nemesis);
    check_silence(world, actors).await;
}

async fn shut_down(world: &World, actors: &[Actor]) {
    let shutdowns = actors.iter().map(|actor| actor.store.run(actor.client.shutdown()));
    require!(
        world,
        Progress,
        timeout(WIND_DOWN, join_all(shutdowns)).await.is_ok(),
        "a shutdown did not return"
    );
}

async fn check_no_receipts(world: &World, memory: &MemoryStore) {
    let receipts = Range { kind: RECEIPTS.into(), prefix: String::new(), limit: 1, ..Range::default() };
    let left = memory.scan(receipts).await.unwrap().entities;
    require!(
        world,
        Leftovers,
        left.is_empty(),
        "{:?} is left after shutdown",
        left.first().and_then(|left| left.entity.key())
    );
}

/// Nothing renews, polls or lingers once no caller wants anything.
async fn check_silence(world: &World, actors: Vec<Actor>) {
    let stores: Vec<_> = actors.into_iter().map(|actor| actor.store).collect();
    let requests = || stores.iter().map(|store| store.usage().requests).sum::<u64>();
    // Even without faults, a read that was meant for a cancelled caller may still go out.
    sleep(if world.health.is_calm() { secs(2) } else { WIND_DOWN }).await;
    let before = requests();
    sleep(secs(120)).await;
    require!(world, Leftovers, requests() == before, "{} requests after the end", requests() - before);
    world.report.lock().seen.insert("requests", before);

    // The tasks of a dead process never end.
    if !(0..stores.len()).any(|client| world.health.of(client).crashed) {
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        require!(world, Leftovers, tasks == 0, "{tasks} background tasks outlive their clients");
    }
}
