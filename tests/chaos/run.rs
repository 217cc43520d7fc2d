//! One run: start the workers, harass them, let them recover, and check what they did.

use std::{
    collections::BTreeSet,
    env,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::sleep};

use crate::{
    audit::audit,
    faults::{Fault, Freezer, Tally, between, rest, until},
    history::{self, Call, Log, Outcome, Rule, Violation, Workload},
    outside::Outside,
    post::Post,
    report::{Report, gaps},
    support::{Backend, Target},
    timing::{latest, lease},
    worker::Setup,
};

const WORKERS: usize = 5;

/// A deliberate mistake in the test's own proxy or workers, which the checks have to notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Flaw {
    IgnoredPreconditions,
    ReleaseBeforeCommit,
    NoFence,
    /// Readers ignore the writers, and there is a permit for everyone.
    LooseSharing,
}

pub struct Plan {
    pub flaw: Option<Flaw>,
    pub faults_for: Duration,
    /// The faults go on for up to this much longer while the run still has [`gaps`].
    pub overtime: Duration,
    /// How soon after the faults each worker must complete each workload, if that is checked.
    pub recovery: Option<Duration>,
}

pub async fn run(target: &Target, plan: Plan) -> Report {
    // A run freezes its emulator, so it must have it to itself.
    static TURNS: [tokio::sync::Mutex<()>; 2] = [const { tokio::sync::Mutex::const_new(()) }; 2];
    let _turn = TURNS[usize::from(target.backend == Backend::Legacy)].lock().await;
    let emulator = emulator_group(target.backend);

    let (outside, log, tally) = (Outside::start().await, Arc::<Mutex<Log>>::default(), Tally::default());
    let setup = Setup { outside: outside.address, flaw: plan.flaw };
    let post = |index| Post::new(index, target, setup, log.clone(), tally.clone());
    let mut posts: Vec<_> = (0..WORKERS).map(post).collect();
    let mut workers: Vec<_> = posts.iter().map(Post::start_worker).collect();

    let started = Instant::now();
    let (over, is_over) = watch::channel(false);
    let keep_time = async {
        sleep(plan.faults_for).await;
        until(plan.overtime, || gaps(log.lock().calls.values(), &tally).is_empty()).await;
        over.send_replace(true);
    };
    let harassed = posts.iter().zip(&mut workers).map(|(post, worker)| post.harass(worker, is_over.clone()));
    tokio::join!(keep_time, join_all(harassed), freeze_now_and_then(emulator, &tally, is_over.clone()));
    posts.iter().for_each(Post::heal);
    log.lock().faults_are_over = true;
    let (faults_lasted, healed) = (started.elapsed(), Instant::now());

    let mut violations = Vec::new();
    if let Some(limit) = plan.recovery {
        until(limit, || stalled(&log.lock()).is_empty()).await;
        violations = stalled(&log.lock());
    }
    let recovered_in = healed.elapsed();
    for worker in &mut workers {
        worker.kill().await;
    }
    // Late requests get their chance to do harm, and all that is under way ends before the audit.
    let latest = if tally.of(Fault::LateDelivery) > 0 { latest() } else { Duration::ZERO };
    sleep(latest.saturating_sub(healed.elapsed()) + lease() / 2).await;
    posts.clear();

    let calls: Vec<_> = std::mem::take(&mut log.lock().calls).into_values().collect();
    let (mut effects, discrepancies) = audit(target, &calls).await;
    effects.extend(outside.effects());
    violations.extend(outside.crowds(&effects));
    violations.extend(discrepancies.into_iter().chain(history::check(&calls, &effects)));
    let gaps = gaps(&calls, &tally);
    Report { backend: target.backend, faults_lasted, recovered_in, calls, effects, tally, violations, gaps }
}

/// The workloads that some worker has not completed since the faults ended.
fn stalled(log: &Log) -> Vec<Violation> {
    let is_progress =
        |call: &&Call| call.began_after_faults && matches!(call.outcome, Outcome::Acknowledged(_));
    let done: BTreeSet<_> =
        log.calls.values().filter(is_progress).map(|call| (call.worker, call.workload)).collect();
    let all = (0..WORKERS).flat_map(|worker| Workload::ALL.map(|workload| (worker, workload)));
    let violation = |(worker, workload)| Violation {
        workload,
        rule: Rule::ProgressResumes,
        detail: format!("worker {worker} completed none"),
    };
    all.filter(|pair| !done.contains(pair)).map(violation).collect()
}

fn emulator_group(backend: Backend) -> i32 {
    let name = format!("DSLOCK_TEST_{backend:?}_PGID").to_uppercase();
    let group = env::var(&name).ok().and_then(|text| text.parse().ok()).filter(|&group| group > 1);
    group.unwrap_or_else(|| panic!("{name} names no process group: put `emulator/run` before the command"))
}

async fn freeze_now_and_then(group: i32, tally: &Tally, mut is_over: watch::Receiver<bool>) {
    while rest(between(lease() * 8, lease() * 14), &mut is_over).await {
        let freezer = Freezer::new(-group);
        freezer.freeze();
        tally.add(Fault::FrozenEmulator);
        sleep(between(lease() / 2, lease() * 4)).await;
    }
}
