//! The stored form: what this release must still read, and what it must not touch.

use std::assert_matches;
use std::sync::Mutex;

use datastore_lock::Error;
use datastore_lock::idempotency::{IfInterrupted, State};
use datastore_lock::schedule::{IfMissed, Period, Schedule, Timetable};
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::at;
use crate::support::{Target, on_emulators};

const KIND: &str = "dslock_schedules";

on_emulators!(a_stored_record_is_still_read_and_survives_maintenance, a_bad_record_ends_the_schedule);

fn stored() -> Value {
    serde_json::from_str(include_str!("record.json")).unwrap()
}

async fn monthly(target: &Target) -> Schedule {
    target.client().await.schedule(
        "job",
        Timetable::every(Period::Months(1), "UTC").unwrap(),
        IfMissed::RunAll,
    )
}

async fn a_stored_record_is_still_read_and_survives_maintenance(target: Target) {
    target.overwrite(KIND, "job", stored()).await;
    let client = target.client().await;
    client.gc().run(|_| {}).await.unwrap();
    assert!(client.doctor().await.passed());
    let last = monthly(&target).await.last_run().await.unwrap().unwrap();
    assert_eq!((last.tick, last.state, last.attempt), (at("2025-01-01T00:00Z"), State::Completed, 2));
    assert_eq!((&*last.owner, last.completed_at), ("worker-1:4242", Some(at("2025-01-01T00:04:00.5Z"))));

    let (ran, ticks) = (Notify::new(), Mutex::new(Vec::new()));
    let serve = monthly(&target).await.run_until(ran.notified(), IfInterrupted::Refuse, async |tick| {
        ticks.lock().unwrap().push(tick.time());
        ran.notify_one();
        Ok::<_, Error>(())
    });
    serve.await.unwrap();
    assert_eq!(*ticks.lock().unwrap(), [at("2025-02-01T00:00Z")]);
}

async fn a_bad_record_ends_the_schedule(target: Target) {
    for (property, value) in
        [("dslock_format", json!({"integerValue": "99"})), ("state", json!({"stringValue": "{"}))]
    {
        let mut record = stored();
        record[property] = value;
        target.overwrite(KIND, "job", record).await;
        let job = async |_| -> Result<(), Error> { panic!("it ran") };
        let ended = monthly(&target).await.run(IfInterrupted::RunAgain, job).await;
        assert_matches!(ended, Err(Error::BadRecord { .. }));
    }
}
