//! The stored formats. The files in `records/` were captured from runs of `dslock` on the Firestore
//! emulator, `handles-0.1.json` with version 0.1. They stand for live databases, so never edit one.

use std::assert_matches;

use datastore_lock::{Error, Handle, Mode, Timestamp};
use serde_json::{Value, json};

use crate::support::{Target, on_emulators};
use crate::{LONG, secs, until_free};

on_emulators!(
    a_marked_record_and_its_ticket_are_still_read,
    a_format_2_record_and_its_share_are_still_read,
    handles_of_version_0_1_still_renew_and_release,
);

fn parse(text: &str) -> Vec<Value> {
    serde_json::from_str(text).unwrap()
}

fn key(target: &Target, entity: &Value) -> Value {
    json!({"partitionId": target.key("locks", "any")["partitionId"], "path": entity["path"]})
}

async fn commit(target: &Target, mutations: Vec<Value>) {
    let (status, reply) =
        target.call("commit", &json!({"mode": "NON_TRANSACTIONAL", "mutations": mutations})).await;
    assert_eq!(status, 200, "{reply}");
}

/// Stores captured entities as if they had just been written, so that their leases start now.
async fn restore(target: &Target, entities: &[Value]) {
    let now = Timestamp::from_millisecond(Timestamp::now().as_millisecond()).unwrap();
    let upsert = |entity: &Value| {
        let mut properties = entity["properties"].clone();
        // The legacy emulator has no other time of a write.
        properties["written_at"]["timestampValue"] = json!(now);
        json!({"upsert": {"key": key(target, entity), "properties": properties}})
    };
    commit(target, entities.iter().map(upsert).collect()).await;
}

async fn a_marked_record_and_its_ticket_are_still_read(target: Target) {
    restore(&target, &parse(include_str!("records/queued.json"))).await;
    let client = target.client().await;
    let status = client.status("queued").await.unwrap();
    let ([holder], [waiter]) = (&status.holders[..], &status.waiters[..]) else { panic!("{status:?}") };
    assert_eq!((&*holder.owner, holder.mode), ("web-1", Mode::Exclusive));
    assert_eq!(holder.expires_at, holder.acquired_at.map(|time| time + secs(900.0)));
    assert_eq!((&*waiter.owner, waiter.mode), ("web-2", Mode::Exclusive));
    assert_eq!(waiter.since, "2027-01-02T14:11:23.517968Z".parse().unwrap());
    assert!(client.mutex("queued").try_lock().await.unwrap().is_none());
}

async fn a_format_2_record_and_its_share_are_still_read(target: Target) {
    let entities = parse(include_str!("records/shared.json"));
    restore(&target, &entities).await;
    let client = target.client().await;
    let status = client.status("shared").await.unwrap();
    let [holder] = &status.holders[..] else { panic!("{status:?}") };
    assert_eq!((&*holder.owner, &*holder.description, holder.mode), ("web-1", "export", Mode::Shared));
    assert!((status.as_of + secs(840.0)..status.as_of + secs(901.0)).contains(&holder.expires_at.unwrap()));

    let lock = client.rw_lock("shared");
    lock.read().try_lock().await.unwrap().unwrap().release().await.unwrap();
    assert!(lock.write().try_lock().await.unwrap().is_none());
    // This is how its holder releases.
    commit(&target, vec![json!({"delete": key(&target, &entities[1])})]).await;
    until_free(&client, "shared").await;
    lock.write().lock_timeout(secs(30.0)).await.unwrap().release().await.unwrap();
}

async fn handles_of_version_0_1_still_renew_and_release(mut target: Target) {
    // A handle works only in the project and namespace where it was made, which only an emulator has.
    (target.project, target.namespace) = ("dslock-fixture".to_owned(), String::new());
    let client = target.builder().emulator(target.host()).build().await.unwrap();
    for captured in parse(include_str!("records/handles-0.1.json")) {
        let handle: Handle = captured["handle"].as_str().unwrap().parse().unwrap();
        let name = handle.name();
        for renews in [true, false] {
            restore(&target, captured["entities"].as_array().unwrap()).await;
            if renews {
                let renewed = client.renew(&handle, Some(LONG * 12)).await.unwrap();
                let status = client.status(name).await.unwrap();
                assert_eq!(status.holders[0].expires_at, Some(renewed.expires_at()), "{name}");
                assert!(renewed.expires_at() > status.as_of + LONG * 11, "{name}");
            }
            client.release(&handle).await.unwrap();
            let holders = client.status(name).await.unwrap().holders;
            let resting: &[bool] = if name.ends_with("min-hold") { &[true] } else { &[] };
            assert_eq!(holders.iter().map(|holder| holder.released).collect::<Vec<_>>(), resting, "{name}");
            assert_matches!(client.release(&handle).await, Err(Error::Lost { .. }), "{name}");
        }
    }
}
