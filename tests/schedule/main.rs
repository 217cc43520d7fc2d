//! Schedules, in paused time on the memory store, and on both emulators.

mod faults;
mod fleet;
mod interruptions;
mod missed;
mod records;
#[path = "../support/mod.rs"]
mod support;
mod timetables;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use datastore_lock::idempotency::IfInterrupted;
use datastore_lock::schedule::{IfMissed, Schedule, Timetable};
use datastore_lock::testing::{FaultyStore, MemoryStore};
use datastore_lock::{Client, Error, Timestamp};
use tokio::task::JoinHandle;
use tokio::time::sleep;

const SCOPE: &str = "dslock-schedule";
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);

fn at(time: &str) -> Timestamp {
    time.parse().unwrap()
}

fn hourly(client: &Client, if_missed: IfMissed) -> Schedule {
    client.schedule("job", Timetable::cron("@hourly", "UTC").unwrap(), if_missed)
}

#[derive(Clone, Debug)]
struct Run {
    tick: Timestamp,
    attempt: u32,
    started: Timestamp,
    /// When it returned or was dropped.
    ended: Option<Timestamp>,
}

/// A store, and every run that its processes began.
#[derive(Clone)]
struct World {
    store: MemoryStore,
    runs: Arc<Mutex<Vec<Run>>>,
}

struct Ending(World, usize);

impl Drop for Ending {
    fn drop(&mut self) {
        self.0.runs.lock().unwrap()[self.1].ended = Some(self.0.store.now());
    }
}

impl World {
    /// It starts at half past midnight.
    fn new() -> Self {
        Self::starting_at("2027-01-04T00:30:00Z")
    }

    fn starting_at(time: &str) -> Self {
        Self { store: MemoryStore::starting_at(at(time)), runs: Arc::default() }
    }

    /// Records a run that lasts for `length`.
    async fn work(&self, tick: Timestamp, attempt: u32, length: Duration) {
        let _ending = {
            let mut runs = self.runs.lock().unwrap();
            runs.push(Run { tick, attempt, started: self.store.now(), ended: None });
            Ending(self.clone(), runs.len() - 1)
        };
        sleep(length).await;
    }

    async fn serve(self, schedule: Schedule, choice: IfInterrupted, length: Duration) -> Result<(), Error> {
        let job = schedule.run(choice, async |tick| {
            self.work(tick.time(), tick.attempt(), length).await;
            Ok::<_, Error>(())
        });
        job.await
    }

    fn spawn(&self, schedule: Schedule, length: Duration) -> JoinHandle<Result<(), Error>> {
        tokio::spawn(self.clone().serve(schedule, IfInterrupted::RunAgain, length))
    }

    /// A process that runs the hourly job, and can be cut off, paused or killed.
    fn process(&self, if_missed: IfMissed, choice: IfInterrupted, length: Duration) -> FaultyStore {
        let process = FaultyStore::new(self.store.clone());
        self.start(&process, if_missed, choice, length);
        process
    }

    fn start(&self, process: &FaultyStore, if_missed: IfMissed, choice: IfInterrupted, length: Duration) {
        let serve = self.clone().serve(hourly(&process.client(), if_missed), choice, length);
        let process = process.clone();
        tokio::spawn(async move { process.run(serve).await });
    }

    fn runs(&self) -> Vec<Run> {
        self.runs.lock().unwrap().clone()
    }

    /// The hour of each run's tick, and its attempt.
    fn attempts(&self) -> Vec<(i64, u32)> {
        self.runs().iter().map(|run| (run.tick.as_second() / 3600 % 24, run.attempt)).collect()
    }

    fn hours(&self) -> Vec<i64> {
        self.attempts().into_iter().map(|(hour, _)| hour).collect()
    }

    fn assert_no_overlap(&self) {
        for pair in self.runs().windows(2) {
            assert!(pair[0].ended.is_some_and(|end| end <= pair[1].started), "{pair:?}");
        }
    }

    fn assert_punctual(&self, within: Duration) {
        for run in self.runs() {
            assert!((run.tick..run.tick + within).contains(&run.started), "{run:?}");
        }
    }
}
