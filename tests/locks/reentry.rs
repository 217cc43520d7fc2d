//! Taking a lock that the running future holds already.

use std::assert_matches;
use std::cell::Cell;

use datastore_lock::{Client, Error, Guard, LossReason};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use crate::support::{Target, eventually, on_all_stores, on_emulators};
use crate::{LONG, add_points, points, secs, user};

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
    runs_side_by_side_inside_a_semaphore_use_its_permits_and_no_more,
    guards_side_by_side_inside_a_mutex_exclude_each_other,
    readers_inside_the_write_side_share_and_keep_a_writer_out,
    lock_all_takes_only_the_names_it_lacks
);

/// Counts the calls that are inside a lock, and remembers the most at once.
#[derive(Default)]
struct Room(Cell<(u32, u32)>);

impl Room {
    /// Stays until `company` calls have been inside at once, and a little longer.
    async fn visit(&self, company: u32) -> Result<(), Error> {
        self.0.update(|(inside, most)| (inside + 1, most.max(inside + 1)));
        eventually("company", async || self.most() >= company).await;
        sleep(secs(0.02)).await;
        self.0.update(|(inside, most)| (inside - 1, most));
        Ok(())
    }

    fn most(&self) -> u32 {
        self.0.get().1
    }
}

async fn runs_side_by_side_inside_a_semaphore_use_its_permits_and_no_more(target: Target) {
    let client = target.client().await;
    for permits in [1, 3] {
        let (semaphore, room) = (client.semaphore(format!("s{permits}"), permits), Room::default());
        let nine = || try_join_all((0..9).map(|_| semaphore.run(async |_| room.visit(permits).await)));
        semaphore.run(async |_| nine().await).await.unwrap();
        assert_eq!(room.most(), permits);
    }
}

async fn guards_side_by_side_inside_a_mutex_exclude_each_other(target: Target) {
    let (mutex, room) = (target.client().await.mutex("x"), Room::default());
    let visit = async |_| {
        let _guard = mutex.lock().await?;
        room.visit(1).await
    };
    let inside = async |_: &Guard| {
        try_join_all((0..2).map(&visit)).await?;
        let _first = mutex.lock().await?;
        assert!(mutex.try_lock().await?.is_none());
        assert_matches!(mutex.lock_timeout(secs(0.05)).await, Err(Error::Busy(status)) if status.is_held());
        Ok::<_, Error>(())
    };
    mutex.run(inside).await.unwrap();
    assert_eq!(room.most(), 1);
}

async fn readers_inside_the_write_side_share_and_keep_a_writer_out(target: Target) {
    let (lock, room) = (target.client().await.rw_lock("x"), Room::default());
    let (read, write) = (lock.read(), lock.write());
    let inside = async |_: &Guard| {
        try_join_all((0..3).map(|_| read.run(async |_| room.visit(3).await))).await?;
        assert_matches!(read.run(async |_| write.lock().await).await, Err(Error::Invalid(_)));
        let _reader = read.lock().await?;
        assert!(write.try_lock().await?.is_none());
        Ok::<_, Error>(())
    };
    write.run(inside).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_guard_that_outlives_the_nested_call_that_took_it_still_excludes() {
    let mutex = Client::in_memory().mutex("x");
    let inside = async |_: &Guard| {
        let escaped = mutex.run(async |_| mutex.lock().await).await?;
        assert!(escaped.is_held() && mutex.try_lock().await?.is_none());
        drop(escaped);
        mutex.try_lock().await
    };
    assert!(mutex.run(inside).await.unwrap().is_some());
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
    assert_matches!(&error, Error::Invalid(text) if text.contains("inside its read side"));
}
