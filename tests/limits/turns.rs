//! Clients at different distances from one key, on a database with production's timing.

use std::time::Duration;

use datastore_lock::rate_limit::Quota;
use datastore_lock::testing::{
    Failure, Fault, FaultyStore, MemoryStore, Range, Request, Store, TimedStore, Timing,
};
use datastore_lock::{Client, Error};
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, timeout};

use crate::{ALGORITHMS, DAY, MILLI, MINUTE, SECOND, admitted};

const TURNS: &str = "dslock_turns";
const PLENTY: Quota = Quota::fixed_window(1 << 40, DAY);
const DISTANT: Timing = Timing::FAR.with_one_way(Duration::from_millis(100));

/// One process with `timing`, and then `rivals` in the database's region.
fn fleet(memory: &MemoryStore, timing: Timing, rivals: usize, seed: u64) -> Vec<FaultyStore> {
    let database = TimedStore::new(memory.clone(), Timing::REGION, seed);
    [database.with_timing(timing).process()]
        .into_iter()
        .chain((0..rivals).map(|_| database.process()))
        .collect()
}

async fn check(client: &Client) {
    assert!(client.rate_limiter("api", PLENTY).check("k").await.unwrap().is_admitted());
}

async fn add(client: &Client) {
    client.counter("views", DAY).add("k", 1).await.unwrap();
}

/// Starts a `call` every `gap` for a minute. Returns how long they took, in rising order.
async fn waits(process: &FaultyStore, gap: Duration, call: impl AsyncFn(&Client)) -> Vec<Duration> {
    let client = process.client();
    let timed = async |number| {
        sleep(gap * number).await;
        let asked = Instant::now();
        call(&client).await;
        asked.elapsed()
    };
    let mut waits = join_all((0..MINUTE.div_duration_f64(gap) as u32).map(timed)).await;
    waits.sort();
    waits
}

fn p99(waits: &[Duration]) -> Duration {
    waits[waits.len() * 99 / 100]
}

async fn records(memory: &MemoryStore, kind: &str) -> usize {
    let range = Range { kind: kind.into(), limit: 100, ..Range::default() };
    memory.scan(range).await.unwrap().entities.len()
}

fn is_of_a_turn(request: Request<'_>) -> bool {
    matches!(request, Request::Commit(writes) if writes.iter().all(|write| write.key.kind() != "dslock_limits"))
}

/// Keeps the key busy from `process`, for ever.
async fn hammer(process: &FaultyStore) {
    let client = process.client();
    loop {
        check(&client).await;
    }
}

/// Runs `work` while `rival` keeps the key busy.
async fn beside<T>(rival: &FaultyStore, work: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        () = hammer(rival) => unreachable!(),
        output = sleep(SECOND * 2).then(|()| work) => output,
    }
}

#[tokio::test(start_paused = true)]
async fn a_near_client_does_not_starve_a_farther_one() {
    for (timing, most) in [(Timing::REGION, MILLI * 1500), (DISTANT, SECOND * 3)] {
        for (seed, (rivals, gap)) in (0..).zip([(1, 40), (1, 150), (3, 300), (5, 60)]) {
            let processes = fleet(&MemoryStore::new(), timing, rivals, seed);
            let waits = join_all(processes.iter().map(|process| waits(process, MILLI * gap, check))).await;
            assert!(p99(&waits[0]) <= most, "{timing:?}, {rivals} rivals, {gap} ms: {:?}", p99(&waits[0]));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_distant_client_adds_to_a_busy_counter_in_good_time_and_each_addition_counts_once() {
    let memory = MemoryStore::new();
    let processes = fleet(&memory, DISTANT, 2, 1);
    let waits = join_all(processes.iter().map(|process| waits(process, MILLI * 40, add))).await;
    assert!(p99(&waits[0]) <= SECOND * 3, "{:?}", p99(&waits[0]));
    let count = memory.client().counter("views", DAY).get("k").await.unwrap();
    assert_eq!(count.value, waits.concat().len() as u64);
}

#[tokio::test(start_paused = true)]
async fn a_distant_client_that_calls_rarely_gets_past_one_that_never_stops() {
    let processes = fleet(&MemoryStore::new(), DISTANT, 1, 1);
    let waits = beside(&processes[1], waits(&processes[0], SECOND * 6, check)).await;
    assert!(p99(&waits) <= SECOND * 3, "{waits:?}");
}

#[tokio::test(start_paused = true)]
async fn clients_that_take_turns_get_exactly_the_quota_and_leave_no_mutex_behind() {
    for (seed, algorithm) in (0..).zip(ALGORITHMS) {
        let memory = MemoryStore::new();
        let clients: Vec<_> = fleet(&memory, DISTANT, 5, seed).iter().map(FaultyStore::client).collect();
        let shares = join_all(clients.iter().map(async |client| {
            admitted(&client.rate_limiter("api", algorithm(100, DAY * 365)), "k", 100).await
        }));
        let shares = shares.await;
        assert!(shares.iter().sum::<usize>() == 100 && shares[0] >= 3, "{shares:?}");
        join_all(clients.iter().map(Client::shutdown)).await;
        assert_eq!(records(&memory, TURNS).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_whose_rivals_have_gone_is_back_to_one_write_a_check() {
    let processes = fleet(&MemoryStore::new(), Timing::REGION, 1, 1);
    let limiter = processes[0].client().rate_limiter("api", PLENTY);
    beside(&processes[1], admitted(&limiter, "k", 20)).await;
    admitted(&limiter, "k", 50).await;
    let (before, start) = (processes[0].usage(), Instant::now());
    admitted(&limiter, "k", 100).await;
    let after = processes[0].usage();
    assert_eq!((after.writes - before.writes, after.deletes - before.deletes), (100, 0));
    let looks = after.requests - before.requests - 100;
    assert!(looks as f64 <= 1.0 + 4.0 * start.elapsed().as_secs_f64(), "{looks}");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_breaks_never_looks_for_rivals() {
    let process = fleet(&MemoryStore::new(), Timing::REGION, 0, 1).remove(0);
    let calls = waits(&process, SECOND * 2, check).await.len();
    assert_eq!(process.usage().requests, 1 + calls as u64);
}

#[tokio::test(start_paused = true)]
async fn a_mutex_that_fails_or_never_answers_fails_no_check() {
    for fault in [Fault::Fail(Failure::Credentials), Fault::Fail(Failure::Unsent), Fault::LoseRequest] {
        let processes = fleet(&MemoryStore::new(), Timing::REGION, 5, 1);
        for process in &processes {
            process.inject_with(move |request| is_of_a_turn(request).then_some(fault));
        }
        let waits = join_all(processes.iter().map(|process| waits(process, MILLI * 500, check))).await;
        let longest = waits.concat().into_iter().max().unwrap();
        assert!(longest < SECOND * 15, "{fault:?}: {longest:?}");
    }
}

/// Has a distant process die as it takes the mutex of a key that a near one keeps busy.
async fn die_with_the_mutex(process: &FaultyStore) {
    process.inject_with(|request| is_of_a_turn(request).then_some(Fault::CrashAfter));
    assert_eq!(process.run(check(&process.client())).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_dies_in_its_turn_holds_the_others_up_for_seconds() {
    let memory = MemoryStore::new();
    let processes = fleet(&memory, DISTANT, 1, 1);
    let death = sleep(SECOND * 2).then(|()| die_with_the_mutex(&processes[0]));
    let (waits, ()) = tokio::join!(waits(&processes[1], MILLI * 40, check), death);
    assert!(*waits.last().unwrap() < SECOND * 5, "{:?}", waits.last());
    assert_eq!(records(&memory, TURNS).await, 0);
}

#[tokio::test(start_paused = true)]
async fn the_mutex_of_a_dead_client_is_not_listed_and_gc_removes_it() {
    let memory = MemoryStore::new();
    let processes = fleet(&memory, DISTANT, 1, 1);
    beside(&processes[1], die_with_the_mutex(&processes[0])).await;
    processes[1].crash();
    sleep(SECOND).await;
    assert_eq!((records(&memory, TURNS).await, memory.client().list("").count().await), (1, 0));
    sleep(MINUTE * 10).await;
    memory.client().gc().run(|_| {}).await.unwrap();
    assert_eq!(records(&memory, TURNS).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_check_that_awaits_its_turn_fails_within_seconds_of_an_outage() {
    let processes = fleet(&MemoryStore::new(), Timing::REGION, 9, 1);
    let failures = join_all(processes.iter().map(async |process| {
        let limiter = process.client().rate_limiter("api", PLENTY);
        loop {
            if let Err(error) = limiter.check("k").await {
                return error;
            }
        }
    }));
    let outage = sleep(SECOND * 10).map(|()| processes.iter().for_each(FaultyStore::cut));
    let (failures, ()) = tokio::join!(timeout(SECOND * 25, failures), outage);
    assert!(failures.unwrap().iter().all(|error| matches!(error, Error::Unavailable(_))));
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_runs_out_in_a_long_queue_is_refused_on_time_and_takes_nothing() {
    // Without a mutex, clients race as they do on Redis.
    for (limit, has_mutex) in [(Duration::ZERO, true), (SECOND * 2, true), (SECOND, false)] {
        let memory = MemoryStore::new();
        let (processes, start) = (fleet(&memory, DISTANT, 60, 1), Instant::now());
        let counts = join_all(processes.iter().map(async |process| {
            let broken = Fault::Fail(Failure::Credentials);
            process.inject_with(move |request| (!has_mutex && is_of_a_turn(request)).then_some(broken));
            let (limiter, mut admitted, mut refused) = (process.client().rate_limiter("api", PLENTY), 0, 0);
            while start.elapsed() < SECOND * 20 {
                let called = Instant::now();
                match limiter.wait_timeout("k", limit).await {
                    Ok(()) => admitted += 1,
                    Err(Error::RateLimited { .. }) if called.elapsed() >= limit.max(SECOND) => refused += 1,
                    Err(error) => panic!("{limit:?}, after {:?}: {error}", called.elapsed()),
                }
            }
            (admitted, refused)
        }));
        let (admitted, refused) =
            counts.await.into_iter().fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        assert!(admitted > 50 && refused > 50, "{limit:?}: {admitted} admitted, {refused} refused");
        sleep(MINUTE).await;
        let left = memory.client().rate_limiter("api", PLENTY).cost(0).check("k").await.unwrap().remaining();
        assert_eq!(PLENTY.permits() - left, admitted, "{limit:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_an_outage_overtakes_in_the_queue_reports_the_outage() {
    let (processes, start) = (fleet(&MemoryStore::new(), Timing::REGION, 60, 1), Instant::now());
    let ends = join_all(processes.iter().map(async |process| {
        let limiter = process.client().rate_limiter("api", PLENTY);
        loop {
            let waited = limiter.wait_timeout("k", SECOND * 2).await;
            if start.elapsed() > SECOND * 11 {
                return waited;
            }
        }
    }));
    let outage = sleep(SECOND * 10).map(|()| processes.iter().for_each(FaultyStore::cut));
    let (ends, ()) = tokio::join!(ends, outage);
    assert!(ends.iter().all(|end| matches!(end, Err(Error::Unavailable(_)))), "{ends:?}");
}
