//! Records that others wrote, and force-release.

use std::assert_matches;

use datastore_lock::{Error, Mode};
use futures_util::TryStreamExt;
use serde_json::json;

use crate::support::{Action, Request, Signal, Target, on_all_stores, on_emulators};
use crate::{LONG, secs, until_waiting, wait_for};

on_all_stores!(status_shows_holders_and_waiters_and_escapes_their_text);
async fn status_shows_holders_and_waiters_and_escapes_their_text(target: Target) {
    let client = target.client().await;
    assert_eq!(client.force_release("x").await.unwrap(), None);
    let _guard =
        client.mutex("x").ttl(LONG).owner("web-1\u{1b}[2J").description("line\nbreak").lock().await.unwrap();
    let waiter = wait_for(target.client().await.rw_lock("x").read().owner("web-2"));
    until_waiting(&client, "x", 1).await;

    let status = client.status("x").await.unwrap();
    assert_eq!((&*status.waiters[0].owner, status.waiters[0].mode), ("web-2", Mode::Shared));
    assert_eq!(status.holders[0].expires_at, status.holders[0].acquired_at.map(|time| time + LONG));
    let text = status.to_string();
    assert!(text.contains("web-1") && text.contains("until") && !text.contains(char::is_control), "{text}");

    assert_eq!(client.force_release("x").await.unwrap().unwrap().holders, status.holders);
    drop(waiter.await.unwrap());
}

on_all_stores!(forcing_one_holder_out_spares_its_successor_and_those_beside_it);
async fn forcing_one_holder_out_spares_its_successor_and_those_beside_it(target: Target) {
    let client = target.client().await;
    let holders = async |name| client.status(name).await.unwrap().holders;
    for (name, lock) in [("mutex", client.mutex("mutex")), ("pair", client.semaphore("pair", 2))] {
        let take = async || lock.clone().fixed_lease(LONG).lock().await.unwrap().detach().await.unwrap();
        take().await;
        let victim = holders(name).await.remove(0);
        let neighbour = if name == "pair" { Some(take().await) } else { None };
        assert!(client.force_release_holder(name, &victim).await.unwrap());
        let successor = take().await;
        assert!(!client.force_release_holder(name, &victim).await.unwrap());
        for handle in neighbour.into_iter().chain([successor]) {
            client.release(&handle).await.unwrap();
        }
        assert_eq!(holders(name).await, []);
    }
}

#[tokio::test(start_paused = true)]
async fn holders_with_one_fence_and_one_owner_are_told_apart() {
    let store = datastore_lock::testing::MemoryStore::new();
    let client = store.client();
    let writer = client.mutex("x").lock().await.unwrap();
    let _readers = ["a", "b", "b"].map(|owner| wait_for(store.client().rw_lock("x").read().owner(owner)));
    until_waiting(&client, "x", 3).await;
    writer.release().await.unwrap();
    crate::until(&client, "x", "the readers to be admitted", |status| status.holders.len() == 3).await;
    let mut holders = client.status("x").await.unwrap().holders;
    holders.sort_by(|a, b| a.owner.cmp(&b.owner));
    assert!(holders.len() == 3 && holders.iter().all(|it| it.fence == holders[0].fence), "{holders:?}");

    assert!(client.force_release_holder("x", &holders[1]).await.unwrap());
    assert!(!client.force_release_holder("x", &holders.remove(1)).await.unwrap());
    let left = client.status("x").await.unwrap().holders;
    assert!(left.len() == 2 && holders.iter().all(|holder| left.contains(holder)), "{left:?}");
}

on_emulators!(
    a_foreign_record_is_a_lock_that_never_expires,
    damaged_and_newer_records_are_errors_and_stay_as_they_are,
    a_retried_force_release_spares_the_successor,
    the_stored_fixture_is_still_read,
);

async fn a_foreign_record_is_a_lock_that_never_expires(target: Target) {
    let client = target.client().await;
    let theirs = json!({"dateCreated": {"stringValue": "2001-02-03T04:05:06Z"}, "description": {"stringValue": "nightly import"}});
    assert!(target.insert("locks", "x", theirs.clone()).await);
    let before = target.lookup("locks", "x").await;
    assert_matches!(client.mutex("x").lock_timeout(secs(1.0)).await, Err(Error::Busy(status)) if status.foreign);
    let holder = client.status("x").await.unwrap().holders.remove(0);
    assert_eq!((&*holder.description, holder.expires_at), ("nightly import", None));
    client.shutdown().await;
    assert_eq!(target.lookup("locks", "x").await.unwrap()["version"], before.unwrap()["version"]);

    let waiter = wait_for(client.mutex("x"));
    target.delete("locks", "x").await;
    let guard = waiter.await.unwrap();
    assert!(!target.insert("locks", "x", theirs.clone()).await);
    guard.release().await.unwrap();

    assert!(target.insert("locks", "x", theirs.clone()).await);
    assert!(!client.force_release_holder("x", &holder).await.unwrap());
    let holder = client.status("x").await.unwrap().holders.remove(0);
    assert!(client.force_release_holder("x", &holder).await.unwrap());

    assert!(target.insert("locks", "x", theirs).await);
    assert!(client.force_release("x").await.unwrap().unwrap().foreign);
    assert_eq!(target.read("locks", "x").await, None);
}

async fn damaged_and_newer_records_are_errors_and_stay_as_they_are(target: Target) {
    let client = target.client().await;
    let record = |format: i64, state: &str| json!({"dslock_format": {"integerValue": format.to_string()}, "state": {"stringValue": state}});
    target.overwrite("locks", "damaged", record(1, "{\"holders\": [")).await;
    target.overwrite("locks", "newer", record(3, r#"{"holders":[],"waiters":[]}"#)).await;
    for (name, cause) in [("damaged", "damaged"), ("newer", "upgrade")] {
        let error = client.mutex(name).lock().await.unwrap_err();
        assert_matches!(&error, Error::BadRecord { problem, .. } if problem.contains(cause));
    }
    let listed: Vec<_> = client.list("").try_collect().await.unwrap();
    assert!(listed.len() == 2 && listed.iter().all(|status| status.is_held() && status.problem.is_some()));

    assert_matches!(client.force_release("newer").await, Err(Error::BadRecord { .. }));
    client.force_release("damaged").await.unwrap().unwrap();
    assert!(target.read("locks", "newer").await.is_some() && target.read("locks", "damaged").await.is_none());
}

async fn a_retried_force_release_spares_the_successor(target: Target) {
    let (client, proxy, resume) = (target.client().await, target.proxy(), Signal::new());
    let _victim = client.mutex("x").ttl(LONG).lock().await.unwrap();
    let forcer = target.through(&proxy).client().await;
    proxy.once(Request::is_lookup, Action::Pass);
    proxy.once(Request::is_commit, Action::LoseReply);
    let reread = proxy.once(Request::is_lookup, Action::HoldUntil(resume.clone()));
    let succeed = async {
        reread.fired().await;
        let guard = target.client().await.mutex("x").ttl(LONG).lock().await.unwrap();
        resume.send();
        guard
    };
    let (forced, successor) = tokio::join!(forcer.force_release("x"), succeed);
    assert!(forced.unwrap().is_some());
    successor.release().await.unwrap();
}

async fn the_stored_fixture_is_still_read(target: Target) {
    target.overwrite("locks", "x", serde_json::from_str(include_str!("format-1.json")).unwrap()).await;
    let status = target.client().await.status("x").await.unwrap();
    let owners: Vec<_> =
        status.holders.iter().map(|holder| (&*holder.owner, holder.mode, holder.released)).collect();
    assert_eq!(owners, [("web-1:4711", Mode::Permit(2), false), ("web-2:815", Mode::Permit(2), true)]);
    assert_eq!((status.holders[1].fence.get(), &*status.holders[0].description), (17, "export"));
    assert_eq!(status.holders[1].expires_at, Some("2999-01-01T00:05:00Z".parse().unwrap()));
    assert_eq!(status.waiters[0].owner, "web-3:42");
}
