//! Stops and starts a simulated process.
//!
//! A client wakes only for its clock and for the store's replies. Holding back both freezes it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Clock;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum RunState {
    #[default]
    Running,
    Paused,
    Crashed,
}

/// Not a `watch` channel: that wakes its receivers in a random order, which no seed could replay.
#[derive(Debug, Default)]
pub(super) struct Process {
    state: Mutex<RunState>,
    changed: Notify,
}

impl Process {
    /// A crash is final.
    pub(super) fn set(&self, next: RunState) {
        let mut state = self.state.lock();
        if *state != RunState::Crashed {
            *state = next;
            self.changed.notify_waiters();
        }
    }

    pub(super) fn pause_for(self: &Arc<Self>, span: Duration) {
        self.set(RunState::Paused);
        let process = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(span).await;
            process.set(RunState::Running);
        });
    }

    pub(super) async fn running(&self) {
        self.until(|state| state == RunState::Running).await;
    }

    /// Polls `work` only while the process runs, and drops it at a crash.
    pub(super) async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        while self.until(|state| state != RunState::Paused).await == RunState::Running {
            tokio::select! {
                biased;
                _ = self.until(|state| state != RunState::Running) => {}
                output = &mut work => return Some(output),
            }
        }
        None
    }

    async fn until(&self, wanted: impl Fn(RunState) -> bool) -> RunState {
        loop {
            let changed = self.changed.notified();
            let state = *self.state.lock();
            if wanted(state) {
                return state;
            }
            changed.await;
        }
    }
}

/// Time passes for a stopped process, but wakes nothing in it.
pub(super) struct ProcessClock<C> {
    pub(super) process: Arc<Process>,
    pub(super) clock: C,
}

impl<C: Clock> Clock for ProcessClock<C> {
    fn now(&self) -> Duration {
        self.clock.now()
    }

    fn sleep_until(&self, moment: Duration) -> BoxFuture<'static, ()> {
        let (process, sleep) = (self.process.clone(), self.clock.sleep_until(moment));
        Box::pin(async move {
            sleep.await;
            process.running().await;
        })
    }

    fn wall(&self) -> Timestamp {
        self.clock.wall()
    }
}
