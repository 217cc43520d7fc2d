//! Data that commits with the release.

use datastore_lock::{Client, Entity, Error, Key, Status, Transaction};
use futures_util::future::join_all;
use tokio::runtime::Handle;

use crate::support::{Action, Proxy, Request, Signal, Target, on_all_stores, on_emulators};
use crate::{LONG, add_points, points, secs, until, user};

on_all_stores!(
    reads_see_the_closures_own_writes,
    a_bypassing_writer_fails_the_commit_whether_it_was_read_or_written,
    nothing_is_written_after_an_error_a_panic_or_a_loss,
    an_insert_of_an_existing_entity_writes_nothing,
    checkpoints_commit_and_keep_the_lock,
);

/// Changes `key` as a service would that does not know the lock.
async fn bypass(client: &Client, key: &Key) {
    client.mutex("another lock").transact(async |tx| add_points(tx, key, 1000).await).await.unwrap();
}

async fn reads_see_the_closures_own_writes(target: Target) {
    let client = target.client().await;
    let child = user().child("Order", "first");
    let work = async |tx: &Transaction| {
        add_points(tx, &user(), 1).await?;
        add_points(tx, &user(), 2).await?;
        tx.insert(Entity::new(child.clone()));
        assert!(tx.get(&child).await?.is_some());
        tx.delete(&child);
        assert_eq!(
            tx.get_many(&[child.clone(), user()]).await?.iter().map(Option::is_some).collect::<Vec<_>>(),
            [false, true]
        );
        Ok::<_, Error>(())
    };
    client.mutex("x").transact(work).await.unwrap();
    assert_eq!((points(&client, &user()).await, client.get(&child).await.unwrap()), (3, None));
}

async fn a_bypassing_writer_fails_the_commit_whether_it_was_read_or_written(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    let (watched, mut runs) = (Key::new("Rate", "today"), 0);
    // In turn: only read while absent, only read while present, and written.
    for meddled in [&watched, &watched, &user()] {
        let work = async |tx: &Transaction| {
            runs += 1;
            tx.get(&watched).await?;
            add_points(tx, &user(), 1).await?;
            bypass(&other, meddled).await;
            Ok(())
        };
        let result = client.mutex("x").ttl(LONG).transact(work).await;
        assert!(matches!(&result, Err(Error::Conflict(key)) if key == meddled), "{result:?}");
        assert!(!client.status("x").await.unwrap().is_held());
    }
    assert_eq!((runs, points(&client, &user()).await), (3, 1000));
}

async fn nothing_is_written_after_an_error_a_panic_or_a_loss(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    let mutex = client.mutex("x").ttl(LONG);
    let failed = mutex
        .transact(async |tx| add_points(tx, &user(), 1).await.and(Err::<(), _>(Error::Invalid("no".into()))));
    assert!(matches!(failed.await, Err(Error::Invalid(_))));

    let panicking = mutex.clone();
    let task = tokio::spawn(async move {
        panicking.transact(async |tx| add_points(tx, &user(), 1).await.map(|()| panic!("on purpose"))).await
    });
    assert!(task.await.unwrap_err().is_panic());
    assert!(!client.status("x").await.unwrap().is_held());

    let lost =
        mutex.transact(async |tx| other.force_release("x").await.and(add_points(tx, &user(), 1).await));
    assert!(matches!(lost.await, Err(Error::Lost { .. })));
    assert_eq!(client.get(&user()).await.unwrap(), None);
}

async fn an_insert_of_an_existing_entity_writes_nothing(target: Target) {
    let client = target.client().await;
    let pay = async |tx: &Transaction| {
        tx.insert(Entity::new(Key::new("Payment", "p1")));
        add_points(tx, &user(), 10).await
    };
    client.mutex("x").transact(&pay).await.unwrap();
    assert!(
        matches!(client.mutex("x").transact(&pay).await, Err(Error::Conflict(key)) if key.kind() == "Payment")
    );
    assert_eq!(points(&client, &user()).await, 10);
}

async fn checkpoints_commit_and_keep_the_lock(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    let guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
    for step in 1..=3 {
        guard.checkpoint(async |tx| add_points(tx, &user(), 1).await).await.unwrap();
        assert_eq!(points(&other, &user()).await, step);
        assert_eq!(other.status("x").await.unwrap().holders[0].fence, guard.fence());
    }
    other.force_release("x").await.unwrap();
    assert!(matches!(
        guard.checkpoint(async |tx| add_points(tx, &user(), 1).await).await,
        Err(Error::Lost { .. })
    ));
    assert!(!guard.is_held());
    assert_eq!(points(&other, &user()).await, 3);
}

on_emulators!(
    a_locked_read_modify_write_is_three_requests,
    a_lost_reply_is_resolved_as_applied_even_after_a_force_release,
    a_lost_request_is_resolved_as_not_applied_after_the_record_was_removed,
    a_commit_that_lands_after_its_retry_is_not_applied_twice,
    a_commit_reported_as_failed_cannot_land_later,
    only_an_unreadable_outcome_is_unknown,
    data_that_datastore_rejects_is_invalid_and_a_quota_is_a_store_failure,
    a_thousand_updates_add_up_while_holders_are_paused_past_their_lease,
);

async fn a_locked_read_modify_write_is_three_requests(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    let update = |name| client.mutex(name).ttl(LONG).transact(async |tx| add_points(tx, &user(), 1).await);
    for name in ["x", "y", "z"] {
        update(name).await.unwrap();
        assert_eq!(proxy.take_counts().requests(), 3);
    }
    // A name that is taken again and again is also listed in the background, in case others wait for it.
    update("z").await.unwrap();
    let counts = proxy.take_counts();
    assert!(
        (counts.lookups, counts.commits, counts.others) == (1, 2, 0) && counts.queries <= 1,
        "{counts:?}"
    );
    let receipts = async || {
        let query = serde_json::json!({"partitionId": {"namespaceId": target.namespace}, "query": {"kind": [{"name": "dslock_receipts"}]}});
        target.call("runQuery", &query).await.1["batch"]["entityResults"].as_array().map_or(0, Vec::len)
    };
    assert_eq!(receipts().await, 1);
    client.shutdown().await;
    assert_eq!(receipts().await, 0);
}

/// Commits 10 points, with `fault` on the commit; `meanwhile` runs before the client can re-read.
async fn commit_with(
    target: &Target,
    proxy: &Proxy,
    fault: Action,
    meanwhile: impl AsyncFnOnce(),
) -> Result<(), Error> {
    let resume = Signal::new();
    let guard = target.through(proxy).client().await.mutex("x").ttl(LONG).lock().await.unwrap();
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let commit = guard.transact(async |tx| {
        add_points(tx, &user(), 10).await?;
        proxy.once(Request::is_commit, fault);
        let _ = sender.send(proxy.once(Request::is_lookup, Action::HoldUntil(resume.clone())));
        Ok(())
    });
    let interfere = async {
        receiver.await.unwrap().fired().await;
        meanwhile().await;
        resume.send();
    };
    tokio::join!(commit, interfere).0
}

async fn a_lost_reply_is_resolved_as_applied_even_after_a_force_release(target: Target) {
    let other = target.client().await;
    let meanwhile = async || {
        let _successor = other.mutex("x").lock().await.unwrap();
        other.force_release("x").await.unwrap();
    };
    commit_with(&target, &target.proxy(), Action::LoseReply, meanwhile).await.unwrap();
    assert_eq!(points(&other, &user()).await, 10);
}

async fn a_lost_request_is_resolved_as_not_applied_after_the_record_was_removed(target: Target) {
    let other = target.client().await;
    let forced = commit_with(&target, &target.proxy(), Action::DropRequest, async || {
        drop(other.force_release("x").await)
    })
    .await;
    let deleted_in_the_console = commit_with(&target, &target.proxy(), Action::DropRequest, async || {
        target.delete("locks", "x").await
    })
    .await;
    assert!(matches!((&forced, &deleted_in_the_console), (Err(Error::Lost { .. }), Err(Error::Lost { .. }))));
    assert_eq!(points(&other, &user()).await, 0);
}

async fn a_commit_that_lands_after_its_retry_is_not_applied_twice(target: Target) {
    let (proxy, late) = (target.proxy(), Signal::new());
    commit_with(&target, &proxy, Action::DeliverOn(late.clone()), async || {}).await.unwrap();
    let other = target.client().await;
    other.mutex("x").transact(async |tx| add_points(tx, &user(), 1).await).await.unwrap();
    late.deliver().await;
    assert_eq!(points(&other, &user()).await, 11);
}

async fn a_commit_reported_as_failed_cannot_land_later(target: Target) {
    let (other, proxy, late) = (target.client().await, target.proxy(), Signal::new());
    let result =
        commit_with(&target, &proxy, Action::DeliverOn(late.clone()), async || bypass(&other, &user()).await)
            .await;
    assert!(matches!(result, Err(Error::Conflict(_))), "{result:?}");
    // The entity is absent again, as the held-back commit expects.
    other
        .mutex("another lock")
        .transact(async |tx| {
            tx.delete(&user());
            Ok::<_, Error>(())
        })
        .await
        .unwrap();
    late.deliver().await;
    assert_eq!(other.get(&user()).await.unwrap(), None);
}

async fn data_that_datastore_rejects_is_invalid_and_a_quota_is_a_store_failure(target: Target) {
    let proxy = target.proxy();
    let mutex = target.through(&proxy).client().await.mutex("x").ttl(LONG);
    let refuse = async |code, status: &str, message: &str| {
        let error = serde_json::json!({"error": {"status": status, "message": message}});
        let guard = mutex.lock().await.unwrap();
        let answer = Action::Answer(code, error.to_string());
        let has_data = |request: &Request| request.is_commit() && request.body.to_string().contains("User");
        proxy.set_rule(move |request| if has_data(request) { answer.clone() } else { Action::Pass });
        guard.transact(async |tx| add_points(tx, &user(), 1).await).await.unwrap_err()
    };
    assert!(matches!(
        refuse(400, "INVALID_ARGUMENT", "Too many indexed properties").await,
        Error::Invalid(_)
    ));
    assert!(matches!(refuse(429, "RESOURCE_EXHAUSTED", "Quota exceeded").await, Error::Unavailable(_)));
    assert_eq!(target.client().await.get(&user()).await.unwrap(), None);
}

async fn only_an_unreadable_outcome_is_unknown(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).builder().retry_for(secs(0.1)).build().await.unwrap();
    let result = client
        .mutex("x")
        .ttl(LONG)
        .transact(async |tx| {
            add_points(tx, &user(), 1).await?;
            proxy.set_rule(
                |request| if request.is_commit() { Action::LoseReply } else { Action::DropRequest },
            );
            Ok(())
        })
        .await;
    assert!(matches!(result, Err(Error::OutcomeUnknown(_))), "{result:?}");
}

/// Blocks this thread until the store no longer counts `owner` as a holder of `name`.
fn block_past_lease(runtime: &Handle, observer: &Client, name: &str, owner: &str) {
    let has_ended = |status: &Status| status.holders.iter().all(|holder| holder.owner != owner);
    std::thread::scope(|scope| {
        scope.spawn(|| runtime.block_on(until(observer, name, "the lease to run out", has_ended)));
    });
}

async fn a_thousand_updates_add_up_while_holders_are_paused_past_their_lease(target: Target) {
    let observer = target.client().await;
    let worker = |number: usize| {
        let (target, observer, runtime) = (target.clone(), observer.clone(), Handle::current());
        let owner = format!("worker {number}");
        let updates = async move {
            // Nothing renews a fixed lease, so work that blocks its thread is as good as paused.
            let mutex = target.client().await.mutex("user:42").owner(&owner).fixed_lease(secs(1.0));
            let (mut done, mut lost, mut pause) = (0, 0, true);
            while done < 125 {
                let update = mutex.transact(async |tx| {
                    add_points(tx, &user(), 1).await?;
                    if done == number * 15 && std::mem::take(&mut pause) {
                        block_past_lease(&runtime, &observer, "user:42", &owner);
                    }
                    Ok(())
                });
                match update.await {
                    Ok(()) => done += 1,
                    Err(Error::Lost { .. }) => lost += 1,
                    // On a stalled machine, several grants in a row can be over before they arrive.
                    Err(Error::Unavailable(cause)) if cause.contains("use a longer lease") => {}
                    Err(error) => panic!("{error}"),
                }
            }
            lost
        };
        tokio::task::spawn_blocking(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(updates)
        })
    };
    assert!(join_all((0..8).map(worker)).await.into_iter().all(|lost| lost.unwrap() >= 1));
    assert_eq!(points(&observer, &user()).await, 1000);
}
