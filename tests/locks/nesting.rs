//! A transaction that is started inside another joins it, or is refused before it runs.

use std::assert_matches;

use datastore_lock::idempotency::IfInterrupted;
use datastore_lock::{Client, Error, Guard, Transaction};
use tokio::sync::oneshot;
use tokio::try_join;

use crate::support::{Target, on_all_stores};
use crate::{add_points, points, user};

on_all_stores!(
    a_nested_transact_joins_the_outer_one,
    nested_siblings_take_turns,
    a_nested_transact_beside_the_outer_work_loses_no_update,
    a_write_from_before_a_nested_transact_fails_the_commit,
    a_nested_transact_that_the_outer_work_overtook_fails,
    a_transaction_that_cannot_join_is_refused_before_it_runs,
    a_guard_that_is_passed_to_a_task_joins_too,
);

fn declined() -> Error {
    Error::Invalid("declined".to_owned())
}

async fn a_nested_transact_joins_the_outer_one(target: Target) {
    let client = target.client().await;
    let (mutex, key) = (client.mutex("x"), user());
    for (outer_succeeds, total) in [(false, 0), (true, 111)] {
        let outer = mutex.transact(async |tx| {
            add_points(tx, &key, 1).await?;
            mutex.transact(async |tx| add_points(tx, &key, 10).await).await?;
            let failed = mutex
                .transact(async |tx| add_points(tx, &key, 5000).await.and(Err::<(), _>(declined())))
                .await;
            assert!(failed.is_err() && points(&client, &key).await == 0);
            add_points(tx, &key, 100).await?;
            if outer_succeeds { Ok(()) } else { Err(declined()) }
        });
        assert_eq!(outer.await.is_ok(), outer_succeeds);
        assert_eq!(points(&client, &key).await, total);
    }
}

async fn nested_siblings_take_turns(target: Target) {
    let client = target.client().await;
    let mutex = client.mutex("x");
    let add = async |_| mutex.transact(async |tx| add_points(tx, &user(), 1).await).await.unwrap();
    let five = || futures_util::future::join_all((0..5).map(&add));
    mutex.run(async |_| Ok::<_, Error>(five().await)).await.unwrap();
    mutex.transact(async |_| Ok::<_, Error>(five().await)).await.unwrap();
    assert_eq!(points(&client, &user()).await, 10);
}

async fn a_nested_transact_beside_the_outer_work_loses_no_update(target: Target) {
    let client = target.client().await;
    let (mutex, key) = (client.mutex("x"), user());
    let nested = || mutex.transact(async |inner| add_points(inner, &key, 10).await);
    mutex.transact(async |tx| try_join!(add_points(tx, &key, 1), nested())).await.unwrap();
    mutex.transact(async |tx| try_join!(nested(), add_points(tx, &key, 1))).await.unwrap();
    assert_eq!(points(&client, &key).await, 22);
}

async fn a_write_from_before_a_nested_transact_fails_the_commit(target: Target) {
    let client = target.client().await;
    let (mutex, key) = (client.mutex("x"), user());
    mutex.transact(async |tx| add_points(tx, &key, 1).await).await.unwrap();
    let stale = mutex.transact(async |tx| {
        let before = tx.get(&key).await?.unwrap();
        mutex.transact(async |inner| add_points(inner, &key, 10).await).await?;
        tx.put(before);
        Ok::<_, Error>(())
    });
    let error = stale.await.unwrap_err();
    assert_matches!(&error, Error::Invalid(text) if text.contains("User(42)"));
    assert_eq!(points(&client, &key).await, 1);
}

async fn a_nested_transact_that_the_outer_work_overtook_fails(target: Target) {
    let client = target.client().await;
    let (mutex, key) = (client.mutex("x"), user());
    let ((read, has_read), (wrote, has_written)) = (oneshot::channel(), oneshot::channel());
    let nested = mutex.transact(async |inner| {
        add_points(inner, &key, 10).await?;
        read.send(()).unwrap();
        has_written.await.map_err(|_| declined())
    });
    let outer = mutex.transact(async |tx| {
        let beside = async {
            has_read.await.unwrap();
            add_points(tx, &key, 1).await.map(|()| wrote.send(()))
        };
        try_join!(nested, beside)
    });
    assert_matches!(outer.await, Err(Error::Invalid(_)));
    assert_eq!(points(&client, &key).await, 0);
}

async fn never(_: &Transaction) -> Result<(), Error> {
    panic!("it ran")
}

fn assert_refused<T>(result: Result<T, Error>) -> Result<(), Error> {
    let Err(Error::Invalid(text)) = result else { panic!("it was not refused") };
    assert!(text.contains("lock_all") && text.contains("transact_under"), "{text}");
    Ok(())
}

async fn a_transaction_that_cannot_join_is_refused_before_it_runs(target: Target) {
    let client = target.client().await;
    let (a, pay) = (client.mutex("a"), client.idempotency("pay"));
    // A refusal does not wait for a lock.
    let _busy = target.client().await.mutex("b").lock().await.unwrap();

    pay.key("k").transact(async |_| assert_refused(a.transact(never).await)).await.unwrap();
    pay.key("l").transact(async |_| assert_refused(pay.key("m").transact(never).await)).await.unwrap();
    let inside_a = async |_: &Transaction| {
        assert_refused(pay.key("n").transact(never).await)?;
        assert_refused(client.lock_all(["a", "b"]).transact(never).await)?;
        assert_refused(client.mutex("c").lock().await?.transact(never).await)?;
        assert_refused(a.lock().await?.checkpoint(never).await)?;
        // Joined, its writes could be discarded after the operation has been recorded as done.
        let once = pay.key("o").run(IfInterrupted::Refuse, async |_| assert_refused(a.transact(never).await));
        once.await.map(drop)
    };
    a.transact(inside_a).await.unwrap();
    let held_but_not_checked = async |_: &Guard| {
        pay.key("p").transact(async |_| assert_refused(a.transact(never).await)).await.map(drop)
    };
    a.run(held_but_not_checked).await.unwrap();
    assert_eq!((pay.status("m").await.unwrap(), pay.status("n").await.unwrap()), (None, None));
}

async fn a_guard_that_is_passed_to_a_task_joins_too(target: Target) {
    let client = target.client().await;
    let mutex = client.mutex("x");
    let outer = mutex.transact(async |_| {
        let guard = mutex.lock().await?;
        tokio::spawn(add_ten(guard)).await.unwrap()?;
        Err::<(), _>(declined())
    });
    outer.await.unwrap_err();
    assert_eq!(points(&client, &user()).await, 0);
}

async fn add_ten(guard: Guard) -> Result<(), Error> {
    guard.transact(async |tx| add_points(tx, &user(), 10).await).await
}

#[tokio::test(start_paused = true)]
async fn a_nested_transact_that_outlives_the_outer_one_is_not_acknowledged() {
    let client = Client::in_memory();
    let (mutex, (ended, has_ended)) = (client.mutex("x"), oneshot::channel::<()>());
    let guard = mutex.lock().await.unwrap();
    let outer = guard.checkpoint(async |_| {
        let slow = async |tx: &Transaction| {
            has_ended.await.unwrap();
            add_points(tx, &user(), 10).await
        };
        let mut nested = Box::pin(mutex.lock().await?.transact(slow));
        assert!(futures_util::FutureExt::now_or_never(&mut nested).is_none());
        Ok::<_, Error>(nested)
    });
    let nested = outer.await.unwrap();
    ended.send(()).unwrap();
    assert_matches!(nested.await, Err(Error::Invalid(_)));
    assert_eq!(points(&client, &user()).await, 0);
}
