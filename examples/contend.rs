//! Workers contend for one lock. One dies while it holds it, and another takes over.

mod common;

use std::time::{Duration, Instant};

use datastore_lock::Result;

const LEASE: Duration = Duration::from_secs(2);

#[tokio::main]
async fn main() -> Result<()> {
    let client = common::connect().await?;
    let started = Instant::now();
    let say = move |worker: u64, what: String| {
        println!("{:>5.2}s  worker {worker} {what}", started.elapsed().as_secs_f64())
    };

    let mut workers = tokio::task::JoinSet::new();
    for worker in 1..=4 {
        let mutex = client.mutex("examples/contend").ttl(LEASE).owner(format!("worker {worker}"));
        workers.spawn(async move {
            tokio::time::sleep(Duration::from_millis(20 * worker)).await;
            let guard = mutex.lock().await?;
            say(worker, format!("has the lock, with fence {}", guard.fence()));
            tokio::time::sleep(Duration::from_millis(200)).await;
            if worker == 2 {
                // To the store this is a crash: no more renewals, and no release.
                say(worker, format!("dies; its lease of {LEASE:?} has to run out"));
                return guard.detach().await.map(drop);
            }
            say(worker, "releases".to_owned());
            guard.release().await
        });
    }
    workers.join_all().await.into_iter().collect()
}
