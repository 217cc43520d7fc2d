//! What the library reports can be stored and sent on, as any serde type.

use std::fmt::Debug;
use std::time::Duration;

use datastore_lock::idempotency::IfInterrupted;
use datastore_lock::schedule::{IfMissed, Timetable};
use datastore_lock::{Client, Error};
use serde::Serialize;
use serde::de::DeserializeOwned;

#[track_caller]
fn survives_json<T: Debug + PartialEq + Serialize + DeserializeOwned>(status: Option<T>) {
    let status = status.unwrap();
    assert_eq!(serde_json::from_value::<T>(serde_json::to_value(&status).unwrap()).unwrap(), status);
}

#[tokio::test(start_paused = true)]
async fn a_leader_an_operation_and_a_last_run_survive_json() {
    let client = Client::in_memory();
    let _leadership = client.election("e").campaign("here").await.unwrap();
    survives_json(client.election("e").leader().await.unwrap());

    let operations = client.idempotency("s");
    operations.key("k").transact(async |_| Ok::<_, Error>(())).await.unwrap();
    survives_json(operations.status("k").await.unwrap());

    let schedule = client.schedule("s", Timetable::cron("* * * * *", "UTC").unwrap(), IfMissed::Skip);
    let stop = tokio::time::sleep(Duration::from_secs(90));
    schedule.clone().run_until(stop, IfInterrupted::Refuse, async |_| Ok::<_, Error>(())).await.unwrap();
    survives_json(schedule.last_run().await.unwrap());
}
