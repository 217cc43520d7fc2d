//! Many processes on one key, over a simulated network.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::Error;
use datastore_lock::rate_limit::Quota;
use datastore_lock::testing::{FaultyStore, MemoryStore};
use futures_util::future::join_all;
use tokio::time::Instant;

use crate::{ALGORITHMS, DAY, MINUTE, SECOND};

/// Processes with a round trip of about 20 ms, and this share of faulty requests.
fn processes(store: &MemoryStore, count: u64, faults: f64, seed: u64) -> Vec<FaultyStore> {
    let process = |number| {
        let process = FaultyStore::with_seed(store.clone(), seed * 1000 + number);
        process.set_latency(Duration::from_millis(8)..=Duration::from_millis(12));
        process.inject_randomly(faults);
        process
    };
    (0..count).map(process).collect()
}

#[tokio::test(start_paused = true)]
async fn processes_that_saturate_one_key_are_all_served_without_an_error() {
    for count in [2, 8, 30] {
        let (processes, start) = (processes(&MemoryStore::new(), count, 0.0, 1), Instant::now());
        let served = join_all(processes.iter().map(async |process| {
            let limiter = process.client().rate_limiter("api", Quota::fixed_window(1 << 40, DAY));
            let mut served = 0;
            while start.elapsed() < MINUTE {
                served += u64::from(limiter.check("k").await.unwrap().is_admitted());
            }
            served
        }));
        let served = served.await;
        assert!(served.iter().all(|served| *served >= 30), "{served:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn faults_never_add_a_permit() {
    for (seed, algorithm) in (0..60).zip(ALGORITHMS.into_iter().cycle()) {
        let processes = processes(&MemoryStore::new(), 4, 0.2, seed);
        let clients: Vec<_> = processes.iter().map(FaultyStore::client).collect();
        let admitted = join_all(clients.iter().cycle().take(12).map(async |client| {
            let (limiter, mut admitted) = (client.rate_limiter("api", algorithm(40, DAY * 365)), 0);
            loop {
                match limiter.check("k").await {
                    Ok(decision) if decision.is_admitted() => admitted += 1,
                    Ok(_) => return admitted,
                    Err(error) => assert_matches!(error, Error::Unavailable(_), "seed {seed}: {error}"),
                }
            }
        }));
        let admitted: u64 = admitted.await.into_iter().sum();
        assert!((20..=40).contains(&admitted), "seed {seed}: {admitted}");
    }
}

#[tokio::test(start_paused = true)]
async fn under_faults_an_addition_counts_as_its_answer_says() {
    for seed in 0..60 {
        let store = MemoryStore::new();
        // Each call has two bits of the count to itself, so a second application would show.
        let calls = join_all((0..).zip(processes(&store, 4, 0.3, seed)).map(async |(number, process)| {
            let (counter, mut answers) = (process.client().counter("views", DAY), Vec::new());
            for place in number * 6..number * 6 + 6 {
                answers.push((place, counter.add("k", 1 << (2 * place)).await));
            }
            answers
        }));
        let answers = calls.await;
        tokio::time::sleep(SECOND * 30).await;
        let total = store.client().counter("views", DAY).get("k").await.unwrap().value;
        for (place, answer) in answers.into_iter().flatten() {
            let allowed = match answer {
                Ok(_) => 1..=1,
                Err(Error::OutcomeUnknown(_)) => 0..=1,
                Err(_) => 0..=0,
            };
            assert!(allowed.contains(&(total >> (2 * place) & 3)), "seed {seed}: {answer:?}");
        }
    }
}
