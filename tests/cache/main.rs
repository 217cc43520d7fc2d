//! The cache, on the memory store, both emulators and Redis.

mod fail_open;
mod faults;
mod in_process;
mod loads;
mod records;
#[path = "../support/mod.rs"]
mod support;
mod values;

use std::time::Duration;

use datastore_lock::cache::Cache;
use datastore_lock::{Client, Error, Redis};
use support::{Backend, Proxy, Target, redis_url};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

const KIND: &str = "dslock_cache";
const HOUR: Duration = Duration::from_hours(1);
const MEGABYTE: u64 = 1 << 20;

/// Where one test's cache lives.
struct Site {
    target: Target,
    redis: Option<String>,
}

impl Site {
    /// The clients are on the memory store, so nothing but Redis is shared with other tests.
    fn on_redis(url: String) -> Self {
        Self { target: Target::new(Backend::Memory), redis: Some(url) }
    }

    fn on_shared_redis() -> Self {
        Self::on_redis(redis_url())
    }

    /// The cache, as a new process would open it.
    async fn cache<T>(&self) -> Cache<T> {
        self.cache_of(&self.target.client().await)
    }

    fn cache_of<T>(&self, client: &Client) -> Cache<T> {
        let cache = client.cache(&self.target.namespace);
        match &self.redis {
            Some(url) => cache.on_redis(&Redis::new(url).unwrap()),
            None => cache,
        }
    }
}

/// Turns each `async fn name(site: Site)` into a test on each store.
macro_rules! everywhere {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use $crate::Site;
            use $crate::support::{Target, on_all_stores};

            async fn datastore(target: Target) {
                super::$test(Site { target, redis: None }).await;
            }
            on_all_stores!(datastore);

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[ignore = "needs Redis: make emulator-test"]
            async fn redis() {
                super::$test(Site::on_shared_redis()).await;
            }
        }
    )+};
}
use everywhere;

/// A cache behind a proxy of its own. It does not give up on a slow machine's first request.
async fn proxied(target: &Target) -> (Proxy, Cache<u32>) {
    let proxy = target.proxy();
    let client = target.through(&proxy).builder().request_timeout(Duration::from_secs(60)).build().await;
    (proxy, client.unwrap().cache("c"))
}

async fn load(cache: &Cache<u32>, key: &str, value: u32) -> Result<u32, Error> {
    cache.get_with(key, None, async || Ok(value)).await
}

/// A `get_with` whose loader has begun, and waits to be given its result.
struct Load {
    result: oneshot::Sender<Result<u32, Error>>,
    call: JoinHandle<Result<u32, Error>>,
}

impl Load {
    async fn begin(cache: &Cache<u32>, key: &'static str) -> Self {
        let ((began, has_begun), (result, given)) = (oneshot::channel(), oneshot::channel());
        let cache = cache.clone();
        let loader = async move || {
            began.send(()).unwrap();
            given.await.unwrap()
        };
        let call = tokio::spawn(async move { cache.get_with(key, None, loader).await });
        has_begun.await.expect("the loader to run");
        Self { result, call }
    }

    async fn finish(self, result: Result<u32, Error>) -> Result<u32, Error> {
        self.result.send(result).unwrap();
        self.call.await.unwrap()
    }
}
