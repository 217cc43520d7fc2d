//! `get_with`: one loader for a key, and what overtakes it.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use axum::extract::State;
use datastore_lock::cache::Cache;
use datastore_lock::{Client, Error};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use crate::support::{Backend, Target};
use crate::{HOUR, Load, MEGABYTE, Site, everywhere, load};

everywhere!(
    fifty_callers_in_five_clients_run_one_loader,
    after_a_failed_or_cancelled_loader_the_next_runs_at_once,
    an_invalidation_beats_a_load_in_flight,
    a_put_beats_a_load_in_flight,
    a_loaded_value_that_cannot_be_stored_is_returned_and_frees_the_key,
);

async fn fifty_callers_in_five_clients_run_one_loader(site: Site) {
    let caches = join_all((0..5).map(|_| site.cache::<usize>())).await;
    let loads = AtomicU32::new(0);
    let call = async |number: usize| {
        let loader = async || {
            loads.fetch_add(1, SeqCst);
            sleep(Duration::from_millis(200)).await;
            Ok::<_, Error>(number)
        };
        caches[number % 5].get_with("a", HOUR, loader).await.unwrap()
    };
    let values = join_all((0..50).map(call)).await;
    assert_eq!(loads.load(SeqCst), 1);
    assert!(values.iter().all(|value| *value == values[0]));
}

async fn after_a_failed_or_cancelled_loader_the_next_runs_at_once(site: Site) {
    let (ours, theirs) = (site.cache().await.lease(HOUR), site.cache().await);
    let failing = Load::begin(&ours, "failed").await;
    let (next, failed) =
        tokio::join!(load(&theirs, "failed", 2), failing.finish(Err(Error::Invalid("no".into()))));
    assert_eq!((next.unwrap(), failed.unwrap_err().to_string()), (2, "no".to_owned()));

    let cancelled = Load::begin(&ours, "cancelled").await;
    cancelled.call.abort();
    assert_eq!(timeout(Duration::from_secs(60), load(&theirs, "cancelled", 2)).await.unwrap().unwrap(), 2);
}

async fn an_invalidation_beats_a_load_in_flight(site: Site) {
    let ours = site.cache().await.in_process(MEGABYTE, HOUR);
    for (key, invalidator) in [("here", ours.clone()), ("elsewhere", site.cache().await)] {
        let stale = Load::begin(&ours, key).await;
        assert_eq!(ours.get(key).await.unwrap(), None);
        invalidator.invalidate(key).await.unwrap();
        let fresh = Load::begin(&ours, key).await;
        assert_eq!(stale.finish(Ok(1)).await.unwrap(), 1);
        assert_eq!(ours.get(key).await.unwrap(), None);
        fresh.finish(Ok(2)).await.unwrap();
        assert_eq!((ours.get(key).await.unwrap(), invalidator.get(key).await.unwrap()), (Some(2), Some(2)));
    }
}

async fn a_put_beats_a_load_in_flight(site: Site) {
    let ours = site.cache().await.in_process(MEGABYTE, HOUR);
    for (key, writer) in [("here", ours.clone()), ("elsewhere", site.cache().await)] {
        let stale = Load::begin(&ours, key).await;
        writer.put(key, &2, None).await.unwrap();
        assert_eq!(load(&ours, key, 3).await.unwrap(), 2);
        stale.finish(Ok(1)).await.unwrap();
        assert_eq!((ours.get(key).await.unwrap(), writer.get(key).await.unwrap()), (Some(2), Some(2)));
    }
}

async fn a_loaded_value_that_cannot_be_stored_is_returned_and_frees_the_key(site: Site) {
    type Value = Option<Option<String>>;
    let ours = site.cache::<Value>().await.lease(HOUR).in_process(8 * MEGABYTE, HOUR);
    let theirs = site.cache::<Value>().await;
    for (key, value) in [("too large", Some(Some("x".repeat(1_000_000)))), ("would change", Some(None))] {
        let loaded = ours.get_with(key, None, async || Ok::<_, Error>(value.clone())).await;
        assert!(loaded.unwrap() == value, "{key}");
        assert_eq!(ours.get(key).await.unwrap(), None);
        let next = theirs.get_with(key, None, async || Ok::<_, Error>(None));
        assert_eq!(timeout(Duration::from_secs(60), next).await.unwrap().unwrap(), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_loader_that_outlasts_its_lease_is_still_the_only_one() {
    let site = Site { target: Target::new(Backend::Memory), redis: None };
    let (ours, theirs) = (site.cache().await.lease(Duration::from_secs(1)), site.cache().await);
    let slow = Load::begin(&ours, "a").await;
    let finish = async {
        sleep(Duration::from_secs(60)).await;
        slow.finish(Ok(1)).await
    };
    let (here, elsewhere, _) = tokio::join!(load(&ours, "a", 2), load(&theirs, "a", 3), finish);
    assert_eq!((here.unwrap(), elsewhere.unwrap()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_write_by_this_client_frees_the_waiters_of_a_stuck_loader_at_once() {
    let cache = Client::in_memory().cache("c");
    let _stuck = Load::begin(&cache, "a").await;
    let put = async {
        sleep(Duration::from_secs(1)).await;
        cache.put("a", &2, None).await.unwrap();
    };
    let (waited, ()) = tokio::join!(timeout(Duration::from_secs(2), load(&cache, "a", 3)), put);
    assert_eq!(waited.unwrap().unwrap(), 2);
}

#[tokio::test]
async fn a_loader_borrows_and_carries_its_own_error_in_a_task_and_in_an_axum_handler() {
    type AppError = Box<dyn std::error::Error + Send + Sync>;
    async fn handler(State(cache): State<Cache<u32>>, body: String) -> String {
        cache.put_many(&[(&body, 0)], None).await.unwrap();
        cache.invalidate_many(&[&body]).await.unwrap();
        let parsed = cache.get_with(&body, HOUR, async || {
            tokio::task::yield_now().await;
            Ok::<_, AppError>(body.parse()?)
        });
        let parsed = parsed.await.map_err(|error| error.to_string());
        format!("{parsed:?} {:?}", cache.get_many(&[&body]).await.unwrap())
    }
    let cache = Client::in_memory().cache("c");
    assert_eq!(tokio::spawn(handler(State(cache.clone()), "7".to_owned())).await.unwrap(), "Ok(7) [Some(7)]");

    let app = axum::Router::new().route("/", axum::routing::post(handler)).with_state(cache);
    let response = app.oneshot(http::Request::post("/").body("x".to_owned()).unwrap()).await.unwrap();
    let body = axum::body::to_bytes(response.into_body(), 100).await.unwrap();
    assert_eq!(body, "Err(\"invalid digit found in string\") [None]");
}
