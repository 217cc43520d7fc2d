//! What must hold on every store.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::rate_limit::{Counter, Quota, RateLimiter};
use datastore_lock::{Client, Error, Redis};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::support::{Backend, Target, redis_url};
use crate::{ALGORITHMS, DAY, MINUTE, SECOND, admitted};

/// A client, and the Redis connection on which its limits are kept, if any.
#[derive(Clone)]
struct Process(Client, Option<Redis>);

impl Process {
    fn limiter(&self, name: &str, quota: Quota) -> RateLimiter {
        self.1.iter().fold(self.0.rate_limiter(name, quota), RateLimiter::on_redis)
    }

    fn counter(&self, name: &str) -> Counter {
        self.1.iter().fold(self.0.counter(name, DAY), Counter::on_redis)
    }
}

struct Fleet(Target, Option<String>);

impl Fleet {
    async fn process(&self) -> Process {
        Process(self.0.client().await, self.1.as_deref().map(|url| Redis::new(url).unwrap()))
    }

    async fn processes(&self, count: usize) -> Vec<Process> {
        join_all((0..count).map(|_| self.process())).await
    }
}

macro_rules! everywhere {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use super::*;

            async fn on(target: Target) {
                super::$test(Fleet(target, None)).await;
            }
            crate::support::on_all_stores!(on);

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[ignore = "needs Redis: make emulator-test"]
            async fn on_redis() {
                super::$test(Fleet(Target::new(Backend::Legacy), Some(redis_url()))).await;
            }
        }
    )+};
}

everywhere!(
    thirty_racing_clients_get_exactly_ten_of_a_quota_of_ten,
    many_tasks_of_several_clients_get_exactly_the_quota_each_with_its_own_remainder,
    a_cost_that_does_not_fit_takes_nothing,
    no_two_names_and_keys_share_a_quota,
    a_block_outlasts_the_window_and_binds_other_clients,
    a_waiter_is_admitted_once_the_window_has_moved,
    a_wait_that_runs_out_is_refused_and_leaves_the_permits_to_others,
    a_reset_lifts_a_days_block_at_once_here_and_within_seconds_elsewhere,
    concurrent_additions_each_count_once_and_see_their_own_total,
);

async fn thirty_racing_clients_get_exactly_ten_of_a_quota_of_ten(fleet: Fleet) {
    let processes = fleet.processes(30).await;
    for (number, algorithm) in ALGORITHMS.into_iter().enumerate() {
        let race = processes.iter().map(|process| {
            let limiter = process.limiter("race", algorithm(10, DAY));
            tokio::spawn(async move { admitted(&limiter, &number.to_string(), 1).await })
        });
        assert_eq!(join_all(race).await.into_iter().map(Result::unwrap).sum::<usize>(), 10);
    }
}

async fn many_tasks_of_several_clients_get_exactly_the_quota_each_with_its_own_remainder(fleet: Fleet) {
    let tasks = fleet.processes(3).await.into_iter().cycle().take(60).map(|process| {
        tokio::spawn(async move {
            let mut remainders = Vec::new();
            for _ in 0..10 {
                let decision =
                    process.limiter("api", Quota::sliding_window(500, DAY)).check("k").await.unwrap();
                remainders.extend(decision.is_admitted().then_some(decision.remaining()));
            }
            remainders
        })
    });
    let mut remainders: Vec<_> = join_all(tasks).await.into_iter().flat_map(Result::unwrap).collect();
    remainders.sort_unstable();
    assert_eq!(remainders, Vec::from_iter(0..500));
}

async fn a_cost_that_does_not_fit_takes_nothing(fleet: Fleet) {
    for (number, algorithm) in ALGORITHMS.into_iter().enumerate() {
        let limiter = fleet.process().await.limiter(&number.to_string(), algorithm(10, DAY));
        let mut answers = Vec::new();
        for cost in [0, 7, 4, 0, 3, 1] {
            let decision = limiter.cost(cost).check("k").await.unwrap();
            answers.push((decision.is_admitted(), decision.remaining()));
        }
        assert_eq!(answers, [(true, 10), (true, 3), (false, 3), (true, 3), (true, 0), (false, 0)]);
    }
}

async fn no_two_names_and_keys_share_a_quota(fleet: Fleet) {
    let (name, key) = ("n".repeat(1000), "k".repeat(100_000));
    let pairs = [
        ("a", "b:c"),
        ("a:b", "c"),
        ("a", "1:a:b"),
        ("a", "b"),
        ("a", "B"),
        ("__a__", "__b__"),
        ("名前", "ключ \0\n*?[]%3A"),
        (&name, &key[..400]),
        (&name, &key[..401]),
        (&name, &key),
        (&name, &key[1..]),
    ];
    for expected in [1, 0] {
        let process = fleet.process().await;
        for (name, key) in pairs {
            assert_eq!(admitted(&process.limiter(name, Quota::fixed_window(1, DAY)), key, 1).await, expected);
        }
        assert_eq!(process.counter("a").get("b").await.unwrap().value, 0);
    }
}

async fn a_block_outlasts_the_window_and_binds_other_clients(fleet: Fleet) {
    let quota = Quota::fixed_window(1, SECOND / 2).block_for(DAY);
    let limiter = fleet.process().await.limiter("login", quota);
    while limiter.check("ann").await.unwrap().is_admitted() {}
    sleep(SECOND).await;
    let refusal = fleet.process().await.limiter("login", quota).check("ann").await.unwrap();
    assert!(refusal.is_blocked() && (DAY - MINUTE..DAY).contains(&refusal.retry_after()), "{refusal:?}");
}

async fn a_waiter_is_admitted_once_the_window_has_moved(fleet: Fleet) {
    let period = Duration::from_millis(300);
    let limiter = fleet.process().await.limiter("api", Quota::sliding_window(2, period));
    let start = tokio::time::Instant::now();
    for waited in join_all((0..5).map(|_| limiter.wait("k"))).await {
        waited.unwrap();
    }
    assert!(start.elapsed() >= period * 2);
}

async fn concurrent_additions_each_count_once_and_see_their_own_total(fleet: Fleet) {
    let tasks = fleet.processes(4).await.into_iter().cycle().take(100).map(|process| {
        tokio::spawn(async move { process.counter("views").add("k", 1).await.unwrap().value })
    });
    let mut totals: Vec<_> = join_all(tasks).await.into_iter().map(Result::unwrap).collect();
    totals.sort_unstable();
    assert_eq!(totals, Vec::from_iter(1..=100));
    assert_eq!(fleet.process().await.counter("views").get("k").await.unwrap().value, 100);
}

async fn a_wait_that_runs_out_is_refused_and_leaves_the_permits_to_others(fleet: Fleet) {
    let quota = Quota::sliding_window(3, DAY).block_for(DAY);
    let (ours, theirs) =
        (fleet.process().await.limiter("api", quota), fleet.process().await.limiter("api", quota));
    ours.cost(2).wait_timeout("k", MINUTE).await.unwrap();
    let began = Instant::now();
    let waited = ours.cost(2).wait_timeout("k", SECOND).await;
    assert_matches!(waited, Err(Error::RateLimited { retry_after, .. }) if retry_after > DAY / 2);
    assert!(began.elapsed() >= SECOND);
    assert_eq!(admitted(&theirs, "k", 2).await, 1);
}

async fn a_reset_lifts_a_days_block_at_once_here_and_within_seconds_elsewhere(fleet: Fleet) {
    let (quota, processes) = (Quota::sliding_window(2, DAY).block_for(DAY), fleet.processes(2).await);
    let [here, elsewhere] = [0, 1].map(|index| processes[index].limiter("login", quota));
    for key in ["ann", "bob"] {
        assert_eq!(admitted(&here, key, 3).await, 2);
        assert!(elsewhere.check(key).await.unwrap().is_blocked());
    }
    here.reset("ann").await.unwrap();
    assert_eq!(here.check("ann").await.unwrap().remaining(), 1);
    sleep(SECOND * 5).await;
    assert_eq!(admitted(&elsewhere, "ann", 3).await, 1);
    assert!(here.check("bob").await.unwrap().is_blocked());
}
