//! A connected client does not depend on the runtime of its callers.

use std::assert_matches;
use std::thread;
use std::time::Duration;

use datastore_lock::idempotency::IfInterrupted;
use datastore_lock::rate_limit::Quota;
use datastore_lock::{Error, Guard};
use futures_executor::block_on;
use futures_util::TryStreamExt;
use tokio::runtime::{Builder, Runtime};

use crate::support::{Target, eventually, on_emulators};
use crate::{LONG, add_points, points, secs, user};

on_emulators!(
    work_that_blocks_its_thread_keeps_its_lease,
    a_client_serves_one_runtime_while_another_stands_still,
    a_guard_that_is_dropped_as_its_runtime_ends_is_released,
    every_primitive_works_without_tokio,
);

const LEASE: Duration = Duration::from_secs(2);

/// Runs `test` on a thread that is in no runtime.
async fn off_tokio(test: impl FnOnce() + Send + 'static) {
    let thread = thread::spawn(test);
    eventually("the test's thread", async || thread.is_finished()).await;
    thread.join().unwrap();
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

async fn block(guard: &Guard) -> Result<(), Error> {
    tokio::time::sleep(secs(0.01)).await;
    thread::sleep(LEASE * 3 / 2);
    assert!(guard.is_held());
    Ok(())
}

async fn work_that_blocks_its_thread_keeps_its_lease(target: Target) {
    off_tokio(move || {
        let workers = Builder::new_multi_thread().worker_threads(4).enable_all().build().unwrap();
        for runtime in [workers, runtime()] {
            let mutex = runtime.block_on(target.client()).mutex("x").ttl(LEASE);
            runtime.block_on(runtime.spawn(async move { mutex.run(block).await })).unwrap().unwrap();
        }
    })
    .await;
}

async fn a_client_serves_one_runtime_while_another_stands_still(target: Target) {
    off_tokio(move || {
        let (first, second) = (runtime(), runtime());
        let mutex = first.block_on(target.client()).mutex("x");
        for runtime in [&first, &second, &first] {
            runtime.block_on(async { mutex.lock_timeout(secs(10.0)).await?.release().await }).unwrap();
        }
    })
    .await;
}

async fn a_guard_that_is_dropped_as_its_runtime_ends_is_released(target: Target) {
    off_tokio(move || {
        let mutex = runtime().block_on(target.client()).mutex("x").ttl(LONG);
        for _ in 0..3 {
            runtime().block_on(async { drop(mutex.lock_timeout(secs(10.0)).await.unwrap()) });
        }
    })
    .await;
}

async fn use_everything(target: Target) -> Result<(), Error> {
    let client = target.client().await;
    let (mutex, rival) = (client.mutex("x"), target.client().await.mutex("x"));
    mutex.transact(async |tx| add_points(tx, &user(), 1).await).await?;
    let guard = mutex.clone().fixed_lease(LONG).lock().await?;
    assert_matches!(rival.lock_timeout(secs(0.01)).await, Err(Error::Busy(_)));
    assert_eq!(client.list("").try_collect::<Vec<_>>().await?.len(), 1);
    assert_matches!(guard.extend(secs(1.0)).await, Ok(_) | Err(Error::Lost { .. }));
    guard.lost().await;
    client.lock_all(["x", "y"]).lock().await?.release().await?;

    let once = client.idempotency("pay").key("a").run(IfInterrupted::Refuse, async |_| Ok::<_, Error>(7));
    assert_eq!(once.await?.into_value(), 7);
    client.rate_limiter("limit", Quota::token_bucket(1, secs(1.0))).wait("key").await?;
    assert_eq!(client.cache("cache").get_with("key", None, async || Ok::<_, Error>(3)).await?, 3);
    assert_eq!(points(&client, &user()).await, 1);
    client.gc().run(|_| {}).await?;
    assert!(client.doctor().await.passed());
    client.shutdown().await;
    Ok(())
}

async fn every_primitive_works_without_tokio(target: Target) {
    off_tokio(move || block_on(use_everything(target)).unwrap()).await;
}
