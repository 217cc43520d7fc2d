//! What a client takes from the machine it runs on: clocks, randomness and background work.
//!
//! Nothing else in the crate reads a clock, sleeps or draws a random number, so a simulation
//! that supplies the clock and the seed decides everything that happens.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Either, select};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::thread::{Thread, join};

/// A reading of a [`Clock`]: the time since its own arbitrary start.
pub(crate) type Moment = Duration;

/// Monotonic clocks are assumed to keep within one part in this many of the store's rate.
const DRIFT_DIVISOR: u32 = 100;

/// What is certain to have passed on one clock while `span` passed on the other.
pub(crate) fn less_drift(span: Duration) -> Duration {
    span - span / DRIFT_DIVISOR
}

/// A client's clocks.
pub trait Clock: Send + Sync + 'static {
    /// Monotonic time since an arbitrary start. Leases are measured with it.
    fn now(&self) -> Duration;

    /// Completes once [`now`](Self::now) has reached `moment`.
    fn sleep_until(&self, moment: Duration) -> BoxFuture<'static, ()>;

    /// The wall clock. It labels records for people to read, and decides nothing.
    fn wall(&self) -> Timestamp {
        Timestamp::now()
    }
}

/// Counts the time that the machine spends suspended, as the store's clock does.
pub(crate) struct BootClock(boot_time::Instant);

impl BootClock {
    pub(crate) fn new() -> Self {
        Self(boot_time::Instant::now())
    }
}

impl Clock for BootClock {
    fn now(&self) -> Moment {
        self.0.elapsed()
    }

    fn sleep_until(&self, moment: Moment) -> BoxFuture<'static, ()> {
        let start = self.0;
        Box::pin(async move {
            // Tokio's timers stand still during a suspend; short naps notice one soon after.
            while let Some(left) = moment.checked_sub(start.elapsed()) {
                tokio::time::sleep(left.min(Duration::from_secs(1))).await;
            }
        })
    }
}

/// Follows tokio's time, which tests can pause.
pub(crate) struct TokioClock(tokio::time::Instant);

impl TokioClock {
    pub(crate) fn new() -> Self {
        Self(tokio::time::Instant::now())
    }
}

impl Clock for TokioClock {
    fn now(&self) -> Moment {
        self.0.elapsed()
    }

    fn sleep_until(&self, moment: Moment) -> BoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep(moment.saturating_sub(self.now())))
    }
}

/// Identifies a write, a claim or a client's place in a lock. Stored as 16 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Uid(pub(crate) u64);

impl fmt::Display for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl From<Uid> for String {
    fn from(id: Uid) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for Uid {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl std::str::FromStr for Uid {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u64::from_str_radix(text, 16).map(Self)
    }
}

pub(crate) struct Host {
    clock: Arc<dyn Clock>,
    /// Without one, background work runs on the caller's runtime, and follows its paused time.
    thread: Option<Thread>,
    random: Mutex<fastrand::Rng>,
    /// Has one receiver for each [`ShutdownGuard`].
    shutdown_guards: watch::Sender<()>,
}

/// Keeps `Client::shutdown` waiting, for as long as some background work holds it.
pub(crate) struct ShutdownGuard {
    _counted: watch::Receiver<()>,
}

impl Host {
    pub(crate) fn new(clock: Arc<dyn Clock>, thread: Option<Thread>, seed: u64) -> Arc<Self> {
        Arc::new(Self {
            clock,
            thread,
            random: Mutex::new(fastrand::Rng::with_seed(seed)),
            shutdown_guards: watch::Sender::new(()),
        })
    }

    pub(crate) fn now(&self) -> Moment {
        self.clock.now()
    }

    /// The moment `delay` from now.
    pub(crate) fn after(&self, delay: Duration) -> Moment {
        self.now().saturating_add(delay)
    }

    pub(crate) fn wall(&self) -> Timestamp {
        self.clock.wall()
    }

    /// Never completes for [`Moment::MAX`], not even under paused time.
    pub(crate) fn sleep_until(&self, moment: Moment) -> BoxFuture<'static, ()> {
        if moment == Moment::MAX {
            return Box::pin(std::future::pending());
        }
        let sleep = self.clock.sleep_until(moment);
        match &self.thread {
            Some(thread) => thread.drive(sleep),
            None => sleep,
        }
    }

    pub(crate) async fn sleep(&self, delay: Duration) {
        if !delay.is_zero() {
            self.sleep_until(self.after(delay)).await;
        }
    }

    /// The output of `work`, or `None` if `moment` comes first.
    pub(crate) async fn before<T>(&self, moment: Moment, work: impl Future<Output = T>) -> Option<T> {
        match select(pin!(work), self.sleep_until(moment)).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        }
    }

    pub(crate) fn uid(&self) -> Uid {
        Uid(self.random.lock().u64(..))
    }

    /// A random duration of up to `most`.
    pub(crate) fn jitter(&self, most: Duration) -> Duration {
        most.mul_f64(self.random.lock().f64())
    }

    pub(crate) fn delay_shutdown(&self) -> ShutdownGuard {
        ShutdownGuard { _counted: self.shutdown_guards.subscribe() }
    }

    pub(crate) async fn background_work_done(&self) {
        self.shutdown_guards.closed().await;
    }

    /// Runs `work` in the background. It must not block, nor call the caller's code.
    pub(crate) fn spawn<F>(&self, work: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        match &self.thread {
            Some(thread) => thread.spawn(work),
            None => tokio::spawn(work),
        }
    }

    /// Runs `work` on a task of its own, so that it ends even if the caller is dropped. A shutdown waits for it.
    /// `None` means that the runtime shut down under it.
    pub(crate) fn finish<T, F>(&self, work: F) -> impl Future<Output = Option<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        let shutdown_guard = self.delay_shutdown();
        join(self.spawn(async move {
            let _shutdown_guard = shutdown_guard;
            work.await
        }))
    }
}
