//! What an operator sees of a lock's life: events and metrics.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use datastore_lock::rate_limit::Quota;
use datastore_lock::testing::{Fault, MemoryStore, Request, TimedStore, Timing};
use futures_util::future::join_all;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use parking_lot::Mutex;

/// `tracing` remembers for the whole process whether an event is wanted, and asks only the thread that
/// reaches it first. So a test with no subscriber must not run beside one that has one.
static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// A grant, a renewal, a wait, a takeover and a loss.
async fn a_life() {
    let store = MemoryStore::new();
    let mutex = || store.client().mutex("secret-name").ttl(Duration::from_secs(3));
    let first = mutex().owner("first").lock().await.unwrap();
    tokio::time::sleep(Duration::from_secs(2)).await;
    first.detach().await.unwrap();
    let second = mutex().lock().await.unwrap();
    store.client().force_release("secret-name").await.unwrap();
    second.lost().await;
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Records each series that is used.
#[derive(Default)]
struct Series(Mutex<BTreeSet<String>>);

impl Series {
    fn record(&self, key: &Key) {
        let labels: Vec<_> = key.labels().map(|label| label.value()).collect();
        self.0.lock().insert(format!("{} {}", key.name(), labels.join(" ")).trim().to_owned());
    }
}

impl Recorder for Series {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        self.record(key);
        Counter::noop()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        self.record(key);
        Gauge::noop()
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        self.record(key);
        Histogram::noop()
    }
}

#[tokio::test(start_paused = true)]
async fn each_stage_is_traced_by_name_and_measured_without_it() {
    let _alone = ALONE.lock().await;
    let (log, series) = (Log::default(), Series::default());
    let writer = log.clone();
    let subscriber =
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_writer(move || writer.clone());
    let _tracing = tracing::subscriber::set_default(subscriber.finish());
    let _metrics = metrics::set_default_local_recorder(&series);
    a_life().await;

    let log = String::from_utf8(log.0.lock().clone()).unwrap();
    for event in ["acquire ended", "waiting", "renewed", "took over an expired lock", "lost"] {
        assert!(
            log.lines().any(|line| line.contains(event) && line.contains("secret-name")),
            "{event}:\n{log}"
        );
    }
    let expected = [
        "dslock_hold_seconds",
        "dslock_losses_total revoked",
        "dslock_requests_total commit error",
        "dslock_requests_total commit ok",
        "dslock_requests_total lookup ok",
        "dslock_requests_total scan ok",
        "dslock_takeovers_total",
        "dslock_wait_seconds granted",
    ];
    assert_eq!(Vec::from_iter(series.0.lock().iter()), expected);
}

#[tokio::test(start_paused = true)]
async fn a_limiters_turns_do_not_count_as_waits_holds_losses_or_takeovers() {
    let _alone = ALONE.lock().await;
    let series = Series::default();
    let _metrics = metrics::set_default_local_recorder(&series);
    let database = TimedStore::new(MemoryStore::new(), Timing::REGION, 1);
    let deletes = join_all((0..5).map(async |_| {
        let process = database.process();
        // Some writes outlast their turn, which the next client then takes over.
        let writes = AtomicU32::new(0);
        process.inject_with(move |request| {
            let is_usage =
                matches!(request, Request::Commit(writes) if writes[0].key.kind() == "dslock_limits");
            (is_usage && writes.fetch_add(1, Relaxed) % 10 == 9).then_some(Fault::LoseRequest)
        });
        let limiter =
            process.client().rate_limiter("api", Quota::fixed_window(100, Duration::from_secs(600)));
        while limiter.check("k").await.ok().is_none_or(|decision| decision.is_admitted()) {}
        process.usage().deletes
    }));
    assert!(deletes.await.iter().any(|deletes| *deletes > 0), "nobody released a turn");
    let series = series.0.lock();
    assert!(series.iter().all(|name| name.starts_with("dslock_requests_total")), "{series:?}");
}

#[tokio::test]
async fn a_loaded_value_that_cannot_be_stored_is_warned_of() {
    let _alone = ALONE.lock().await;
    let log = Log::default();
    let writer = log.clone();
    let _tracing = tracing::subscriber::set_default(
        tracing_subscriber::fmt().with_writer(move || writer.clone()).finish(),
    );
    let load = async || Ok::<_, datastore_lock::Error>("x".repeat(1_000_000));
    MemoryStore::new().client().cache("pages").get_with("home", None, load).await.unwrap();

    let log = String::from_utf8(log.0.lock().clone()).unwrap();
    assert!(["WARN", "pages", "home", "the limit is 1000000"].iter().all(|word| log.contains(word)), "{log}");
}
