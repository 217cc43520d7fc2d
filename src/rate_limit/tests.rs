//! Late writes and a wrong wall clock, which the public API cannot arrange.

use std::assert_matches;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{KIND, Quota};
use crate::client::Settings;
use crate::host::{Clock, TokioClock};
use crate::store::{
    Committed, EXPIRE_AT, Expect, MemoryStore, Page, Range, Reading, Store, StoreError, Timeouts, Write,
    since,
};
use crate::{Client, Error, Key};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);
const DAY: Duration = Duration::from_hours(24);

/// Holds back the next commit.
#[derive(Default)]
struct Slow {
    store: MemoryStore,
    delay: Mutex<Duration>,
}

impl Store for Slow {
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Reading>, StoreError>> {
        self.store.lookup(keys)
    }

    fn scan(&self, range: Range) -> BoxFuture<'_, Result<Page, StoreError>> {
        self.store.scan(range)
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Result<Committed, StoreError>> {
        let delay = std::mem::take(&mut *self.delay.lock());
        Box::pin(async move {
            sleep(delay).await;
            self.store.commit(writes).await
        })
    }
}

struct StuckIn1970(TokioClock);

impl Clock for StuckIn1970 {
    fn now(&self) -> Duration {
        self.0.now()
    }

    fn sleep_until(&self, moment: Duration) -> BoxFuture<'static, ()> {
        self.0.sleep_until(moment)
    }

    fn wall(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH
    }
}

fn patient_client() -> (Client, Arc<Slow>) {
    let store = Arc::new(Slow::default());
    let settings = Settings { timeouts: Timeouts { request: DAY, retrying: DAY }, ..Settings::default() };
    (Client::assemble(store.clone(), Arc::new(StuckIn1970(TokioClock::new())), settings), store)
}

fn key() -> Key {
    Key::new(KIND, "limit:3:api:k")
}

#[tokio::test(start_paused = true)]
async fn a_late_write_counts_from_when_it_lands() {
    for algorithm in [Quota::fixed_window, Quota::sliding_window, Quota::token_bucket] {
        let (client, slow) = patient_client();
        let limiter = client.rate_limiter("api", algorithm(3, MINUTE));
        assert!(limiter.check("k").await.unwrap().is_admitted());
        *slow.delay.lock() = MINUTE * 2;
        assert_eq!(limiter.cost(2).check("k").await.unwrap().remaining(), 1);
        let other = slow.store.client().rate_limiter("api", algorithm(3, MINUTE));
        assert!(!other.cost(2).check("k").await.unwrap().is_admitted());
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_lands_after_its_own_expiry_admits_nobody() {
    let (client, slow) = patient_client();
    *slow.delay.lock() = MINUTE * 10;
    let answer = client.rate_limiter("api", Quota::fixed_window(3, MINUTE)).check("k").await;
    assert_matches!(answer, Err(Error::Unavailable(_)));
}

#[tokio::test(start_paused = true)]
async fn a_record_outlives_its_usage_whatever_the_wall_clock_says_and_however_long_the_client_was_idle() {
    let (client, slow) = patient_client();
    for idle in [Duration::ZERO, MINUTE * 59, DAY] {
        sleep(idle).await;
        assert!(
            client
                .rate_limiter("api", Quota::fixed_window(3, MINUTE))
                .check("k")
                .await
                .unwrap()
                .is_admitted()
        );
        let expiry = client.get(&key()).await.unwrap().unwrap().get(EXPIRE_AT).unwrap().unwrap();
        assert!(since(slow.store.now(), expiry) > MINUTE * 4);
    }
}

#[tokio::test(start_paused = true)]
async fn deleting_a_record_lifts_a_block_within_a_minute() {
    let (client, slow) = patient_client();
    let limiter = client.rate_limiter("api", Quota::fixed_window(1, SECOND).block_for(DAY));
    assert!(limiter.check("k").await.unwrap().is_admitted());
    assert!(limiter.check("k").await.unwrap().is_blocked());
    slow.store.commit(vec![Write { key: key(), expect: Expect::Any, entity: None }]).await.unwrap();
    sleep(MINUTE).await;
    assert!(limiter.check("k").await.unwrap().is_admitted());
}
