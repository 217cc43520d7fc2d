//! What the proxies do to requests, and what signals do to processes.

use std::{
    collections::BTreeMap,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    support::Action,
    timing::{latest, lease},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Delay,
    DroppedRequest,
    LostReply,
    HungReply,
    LateDelivery,
    ErrorReply,
    Partition,
    Pause,
    Kill,
    FrozenEmulator,
}

impl Fault {
    pub const OF_REQUESTS: [Self; 6] = [
        Self::Delay,
        Self::DroppedRequest,
        Self::LostReply,
        Self::HungReply,
        Self::LateDelivery,
        Self::ErrorReply,
    ];
    pub const OF_WORKERS: [Self; 3] = [Self::Partition, Self::Pause, Self::Kill];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::OF_REQUESTS.into_iter().chain(Self::OF_WORKERS).chain([Self::FrozenEmulator])
    }
}

/// How often each fault has struck. Clones share the counts.
#[derive(Clone, Default)]
pub struct Tally(Arc<Mutex<BTreeMap<Fault, usize>>>);

impl Tally {
    pub fn add(&self, fault: Fault) {
        *self.0.lock().entry(fault).or_default() += 1;
    }

    pub fn of(&self, fault: Fault) -> usize {
        self.0.lock().get(&fault).copied().unwrap_or(0)
    }

    /// Spoils about one request in fifteen.
    pub fn random_action(&self) -> Action {
        let (fault, action) = match fastrand::u32(..300) {
            0..6 => (Fault::Delay, Action::Delay(between(Duration::ZERO, lease() / 3))),
            6..9 => (Fault::DroppedRequest, Action::DropRequest),
            9..14 => (Fault::LostReply, Action::LoseReply),
            14 => (Fault::HungReply, Action::HangReply),
            // Soon enough to race its own retry, or long after its sender has moved on.
            15..17 => (Fault::LateDelivery, Action::DeliverAfter(between(Duration::ZERO, lease() / 10))),
            17..19 => (Fault::LateDelivery, Action::DeliverAfter(between(Duration::ZERO, latest()))),
            19 => (Fault::ErrorReply, Action::error(503, "UNAVAILABLE")),
            20 => (Fault::ErrorReply, Action::error(409, "ABORTED")),
            _ => return Action::Pass,
        };
        self.add(fault);
        action
    }
}

pub fn between(shortest: Duration, longest: Duration) -> Duration {
    shortest + (longest - shortest).mul_f64(fastrand::f64())
}

/// Waits until `condition` holds, or for `limit`.
pub async fn until(limit: Duration, condition: impl Fn() -> bool) {
    let end = Instant::now() + limit;
    while Instant::now() < end && !condition() {
        sleep(Duration::from_millis(200)).await;
    }
}

/// Rests for `time`, and returns whether the faults go on.
pub async fn rest(time: Duration, is_over: &mut watch::Receiver<bool>) -> bool {
    timeout(time, is_over.wait_for(|&over| over)).await.is_err()
}

/// Makes every write of a commit unconditional.
pub fn strip_preconditions(request: &mut Value) {
    for mutation in request.get_mut("mutations").and_then(Value::as_array_mut).into_iter().flatten() {
        let mutation = mutation.as_object_mut().unwrap();
        mutation.remove("baseVersion");
        mutation.remove("conflictResolutionStrategy");
        if let Some(entity) = mutation.remove("insert").or_else(|| mutation.remove("update")) {
            mutation.insert("upsert".to_owned(), entity);
        }
    }
}

/// Stops a process, or with a negative id a group, until this is dropped.
///
/// A shell sends the SIGCONT when its input ends, so it comes even if the test is interrupted or
/// killed. The shell has a process group of its own, which Ctrl-C does not reach.
pub struct Freezer {
    target: Pid,
    thawer: Child,
}

impl Freezer {
    pub fn new(target: i32) -> Self {
        assert!(target.abs() > 1, "{target} is not one process or group");
        let thawer = Command::new("sh")
            .args(["-c", r#"trap '' HUP INT TERM; read -r _; kill -s CONT -- "$0""#, &target.to_string()])
            .stdin(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        Self { target: Pid::from_raw(target), thawer }
    }

    pub fn freeze(&self) {
        kill(self.target, Signal::SIGSTOP).unwrap();
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        // This closes the shell's input first.
        let _ = self.thawer.wait();
    }
}
