//! Taking a lock that the running future holds already.

use datastore_lock::{Client, Error, Guard, LossReason};
use futures_util::future::join_all;

use crate::support::{Target, on_all_stores, on_emulators};
use crate::{LONG, add_points, points, user};

on_emulators!(reentering_needs_no_request_and_keeps_the_fence);
async fn reentering_needs_no_request_and_keeps_the_fence(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    let outer = async |outer: &Guard| {
        client
            .mutex("x")
            .run(async |inner| {
                assert_eq!(inner.fence(), outer.fence());
                Ok::<_, Error>(())
            })
            .await?;
        client.rw_lock("x").read().lock().await?.release().await?;
        assert!(outer.is_held() && target.read("locks", "x").await.is_some());
        Ok::<_, Error>(())
    };
    client.mutex("x").ttl(LONG).run(outer).await.unwrap();
    assert_eq!(proxy.counts().requests(), 2);
}

on_all_stores!(
    a_nested_transact_joins_the_outer_one,
    nested_siblings_take_turns,
    lock_all_takes_only_the_names_it_lacks
);

async fn a_nested_transact_joins_the_outer_one(target: Target) {
    let client = target.client().await;
    let (mutex, key) = (client.mutex("x"), user());
    let refused = || Error::Invalid("refused".to_owned());
    for (outer_succeeds, total) in [(false, 0), (true, 111)] {
        let outer = mutex.transact(async |tx| {
            add_points(tx, &key, 1).await?;
            mutex.transact(async |tx| add_points(tx, &key, 10).await).await?;
            let failed = mutex
                .transact(async |tx| add_points(tx, &key, 5000).await.and(Err::<(), _>(refused())))
                .await;
            assert!(failed.is_err() && points(&client, &key).await == 0);
            add_points(tx, &key, 100).await?;
            if outer_succeeds { Ok(()) } else { Err(refused()) }
        });
        assert_eq!(outer.await.is_ok(), outer_succeeds);
        assert_eq!(points(&client, &key).await, total);
    }
}

async fn nested_siblings_take_turns(target: Target) {
    let client = target.client().await;
    let mutex = client.mutex("x");
    let add = async |_| mutex.transact(async |tx| add_points(tx, &user(), 1).await).await.unwrap();
    mutex.run(async |_| Ok::<_, Error>(join_all((0..5).map(&add)).await)).await.unwrap();
    mutex.transact(async |_| Ok::<_, Error>(join_all((0..5).map(&add)).await)).await.unwrap();
    assert_eq!(points(&client, &user()).await, 10);
}

async fn lock_all_takes_only_the_names_it_lacks(target: Target) {
    let client = target.client().await;
    let outer = async |_: &Guard| {
        client.lock_all(["a", "b"]).transact(async |tx| add_points(tx, &user(), 1).await).await?;
        assert!(client.status("a").await?.is_held() && !client.status("b").await?.is_held());
        Ok::<_, Error>(())
    };
    client.mutex("a").run(outer).await.unwrap();
    assert_eq!(points(&client, &user()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn siblings_and_spawned_tasks_inherit_nothing() {
    let mutex = Client::in_memory().mutex("x");
    let (entered, tried) = (tokio::sync::Notify::new(), tokio::sync::Notify::new());
    let holder = mutex.run(async |_| {
        let spawned = mutex.clone();
        assert!(tokio::spawn(async move { spawned.try_lock().await }).await.unwrap()?.is_none());
        entered.notify_one();
        tried.notified().await;
        Ok::<_, Error>(())
    });
    let sibling = async {
        entered.notified().await;
        assert!(mutex.try_lock().await.unwrap().is_none());
        tried.notify_one();
    };
    tokio::join!(holder, sibling).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_guard_can_be_passed_on_purpose_but_ends_with_the_outermost() {
    let mutex = Client::in_memory().mutex("x");
    let escaped = mutex.run(async |outer| {
        let (passed, inner) = (mutex.lock().await?, mutex.clone());
        let task = tokio::spawn(async move { passed.scope(inner.try_lock()).await });
        let reentered = task.await.unwrap()?.unwrap();
        assert_eq!(reentered.fence(), outer.fence());
        Ok::<_, Error>(reentered)
    });
    assert_eq!(escaped.await.unwrap().lost().await, LossReason::Released);
    assert!(mutex.try_lock().await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn writing_inside_reading_is_an_error() {
    let lock = Client::in_memory().rw_lock("x");
    let error = lock.read().run(async |_| lock.write().lock().await).await.unwrap_err();
    assert!(matches!(&error, Error::Invalid(text) if text.contains("inside its read side")), "{error}");
}
