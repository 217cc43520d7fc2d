//! What the integration tests share. Declare it as `mod support;` at the root of a test binary.
//!
//! ```ignore
//! mod support;
//! use support::{Action, Request, Target, on_emulators};
//!
//! async fn a_lost_reply_is_resolved(target: Target) {
//!     let proxy = target.proxy();
//!     let fault = proxy.once(Request::is_commit, Action::LoseReply);
//!     let client = target.through(&proxy).client().await;
//!     client.mutex("name").lock().await.unwrap();
//!     assert!(fault.has_fired());
//! }
//! on_emulators!(a_lost_reply_is_resolved);
//! ```

// Each binary uses only a part of this module.
#![allow(dead_code, unused_imports, unused_macros)]

pub mod proxy;
mod redis_server;
mod rest;
mod target;

use std::{env, path::PathBuf, time::Duration};

pub use proxy::{Action, Counts, Fault, Method, Proxy, Request, Signal};
pub use redis_server::{RedisServer, redis_url};
pub use target::{Backend, Target};

/// The Firestore emulator's INVALID_ARGUMENT to every request, when it was started without `--database-mode`.
pub const NATIVE_EMULATOR_MESSAGE: &str = "Database mode not set to Datastore Mode. If using the gCloud CLI, please specify the --database-mode flag.";

/// For a child's environment: whatever the child does, it cannot reach the machine's metadata server.
pub const NO_METADATA_SERVER: (&str, &str) = ("GCE_METADATA_HOST", "127.0.0.1:1");

/// Turns each `async fn name(target: Target)` into the tests `name::legacy` and `name::firestore`.
macro_rules! on_emulators {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::support::on_emulators!(@each $test, legacy: Legacy, firestore: Firestore);
        }
    )+};
    (@each $test:ident, $($name:ident: $backend:ident),+) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[ignore = "needs an emulator: make emulator-test"]
        async fn $name() {
            super::$test($crate::support::Target::new($crate::support::Backend::$backend)).await;
        }
    )+};
}
pub(crate) use on_emulators;

/// As `on_emulators!`, and adds `name::memory`, which needs no server and runs in paused time.
macro_rules! on_all_stores {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::support::on_emulators!(@each $test, legacy: Legacy, firestore: Firestore);

            #[tokio::test(start_paused = true)]
            async fn memory() {
                super::$test($crate::support::Target::new($crate::support::Backend::Memory)).await;
            }
        }
    )+};
}
pub(crate) use on_all_stores;

/// Polls until `condition` holds. After a minute it panics, naming `what` was awaited.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually_some(what, async || condition().await.then_some(())).await;
}

/// Polls until `probe` gives a value. After a minute it panics, naming `what` was awaited.
pub async fn eventually_some<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    const PATIENCE: Duration = Duration::from_mins(1);
    let poll = async {
        loop {
            if let Some(value) = probe().await {
                return value;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(PATIENCE, poll)
        .await
        .unwrap_or_else(|_| panic!("waited {PATIENCE:?} in vain for: {what}"))
}

/// Runs a scenario that has to outlast a short `span` of real time, such as a lease, and yet keep up with it.
///
/// It gives `Err` for an outcome that a stalled machine can explain, and is then run afresh with a span five
/// times as long. The memory store runs in paused time, so it gets no second try.
pub async fn with_short_span<E: std::fmt::Debug>(
    target: Target,
    span: Duration,
    scenario: impl AsyncFn(Target, Duration) -> Result<(), E>,
) {
    let backend = target.backend;
    match scenario(target, span).await {
        Err(missed) if backend != Backend::Memory => {
            eprintln!("{span:?} was too short ({missed:?}); trying a longer span");
            scenario(Target::new(backend), span * 5).await.unwrap();
        }
        result => result.unwrap(),
    }
}

/// The built example of this name. `cargo test` builds the examples unless it is given targets.
pub fn example_path(name: &str) -> PathBuf {
    // How deep a test lies below its profile's folder is up to cargo.
    let (test_binary, file) =
        (env::current_exe().unwrap(), format!("examples/{name}{}", env::consts::EXE_SUFFIX));
    let found = test_binary.ancestors().map(|folder| folder.join(&file)).find(|path| path.exists());
    found.unwrap_or_else(|| panic!("{file} is missing: run `cargo build --all-features --examples`"))
}

/// A variable that `emulator/run` sets. A test must fail, not pass, when its server is missing.
fn server_variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| {
        panic!("{name} is not set: run `make emulator-test`, or put `emulator/run` before the command")
    })
}
