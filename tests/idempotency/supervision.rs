//! Work that is stopped with its lease, and work that outlives its caller.

use std::assert_matches;
use std::future::pending;

use datastore_lock::testing::{FaultyStore, MemoryStore};
use datastore_lock::{Client, Error};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};

use crate::{HOUR, SHORT_LEASE, begin, replay};

#[tokio::test(start_paused = true)]
async fn supervised_work_gives_its_output_or_ends_at_its_limit_and_the_attempt_goes_on() {
    let running = begin(Client::in_memory().idempotency("pay").key("a")).await;
    assert_eq!(running.supervise(HOUR, sleep(HOUR / 2).map(|()| 7)).await.unwrap(), Some(7));

    let began = Instant::now();
    assert_eq!(running.supervise(HOUR, pending::<u32>()).await.unwrap(), None);
    assert_eq!(began.elapsed().as_secs(), HOUR.as_secs());
    running.complete(7).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn supervised_work_ends_with_its_lease() {
    let process = FaultyStore::new(MemoryStore::new());
    let running = begin(process.client().idempotency("pay").lease(SHORT_LEASE).key("a")).await;
    process.cut();
    let began = Instant::now();
    let result = running.supervise(HOUR, pending::<()>()).await;
    assert_matches!(result, Err(Error::Lost { .. }));
    assert!((SHORT_LEASE / 2..=SHORT_LEASE).contains(&began.elapsed()), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn work_that_is_run_to_its_end_outlives_its_caller_and_shutdown_waits_for_it() {
    let client = Client::in_memory();
    let pay = client.idempotency("pay");
    assert_eq!(pay.run_to_end(async { 1 }).await.unwrap(), 1);

    let operation = pay.key("a");
    let work = async move {
        sleep(SHORT_LEASE).await;
        begin(operation).await.complete(7).await.unwrap();
    };
    timeout(SHORT_LEASE / 2, pay.run_to_end(work)).await.unwrap_err();
    client.shutdown().await;
    assert_eq!(replay(pay.key("a").no_wait()).await.unwrap(), 7);
}

#[test]
fn work_that_is_run_to_its_end_needs_no_runtime() {
    let pay = Client::in_memory().idempotency("pay");
    assert_eq!(pay.run_to_end(async { 7 }).now_or_never().unwrap().unwrap(), 7);
}
