//! Many writes under a lock, or one that stalls, cost no lease and no waiter's place. All at production's timing.

use std::assert_matches;
use std::cell::RefCell;
use std::time::Duration;

use datastore_lock::testing::{Failure, Fault, MemoryStore, Request, TimedStore, Timing};
use datastore_lock::{Client, Error, Guard};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use crate::{item, key, price};

const SECOND: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Progress {
    done: u32,
}

fn database(seed: u64) -> TimedStore {
    TimedStore::new(MemoryStore::new(), Timing::REGION, seed)
}

async fn put_for_ever(client: &Client) -> Result<(), Error> {
    let puts = stream::iter(0..).map(|number: u32| client.put(item(&number.to_string(), number)));
    puts.buffer_unordered(16).try_collect().await
}

#[tokio::test(start_paused = true)]
async fn writes_under_two_busy_locks_get_their_turn_and_keep_both_leases() {
    let client = database(1).process().client();
    let [a, b] = ["a", "b"].map(|name| client.rw_lock(name).read().ttl(SECOND * 5));
    let busy = async |_: &Guard| put_for_ever(&client).await;
    let puts = async |_: &Guard| try_join_all((0..20).map(|number| client.put(item("both", number)))).await;
    let under_both = async {
        sleep(SECOND).await;
        timeout(SECOND * 60, a.run(async |_| b.run(&puts).await)).await
    };
    tokio::select! {
        ended = a.run(&busy) => panic!("{ended:?}"),
        ended = b.run(&busy) => panic!("{ended:?}"),
        done = under_both => assert_eq!(done.unwrap().unwrap().len(), 20),
    }
}

#[tokio::test(start_paused = true)]
async fn a_hundred_saves_of_one_entity_all_land_and_keep_a_short_lease() {
    for seed in 0..5 {
        let (client, key) = (database(seed).process().client(), key("job"));
        let save = async |done| client.save(&key, &Progress { done }).await;
        let saves = async |_: &Guard| try_join_all((0..100).map(&save)).await;
        assert_eq!(client.mutex("x").ttl(SECOND * 3).run(saves).await.unwrap().len(), 100);
    }
}

/// The stream's saves are not polled while the loop's body runs, so they must hold nothing that it needs.
#[tokio::test(start_paused = true)]
async fn a_save_in_a_loop_over_buffered_saves_of_the_same_entity_ends() {
    let (client, key) = (database(1).process().client(), key("job"));
    let save = async |done| client.save(&key, &Progress { done }).await;
    let work = async |_: &Guard| {
        let mut saves = stream::iter(0..20).map(&save).buffer_unordered(4);
        while let Some(saved) = saves.next().await {
            saved.and(save(20).await)?;
        }
        Ok::<_, Error>(())
    };
    timeout(SECOND * 60, client.mutex("x").run(work)).await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_write_that_is_aborted_again_and_again_is_given_up_before_it_costs_the_lease() {
    let process = database(1).process();
    let client = process.client();
    process.inject_with(|request| match request {
        Request::Commit(writes) if writes.iter().any(|write| write.key == key("hot")) => {
            Some(Fault::Fail(Failure::Conflict))
        }
        _ => None,
    });
    let work = async |_: &Guard| {
        let aborted = client.put(item("hot", 1)).await;
        assert_matches!(aborted, Err(Error::Unavailable(_)));
        sleep(SECOND * 30).await;
        client.put(item("other", 2)).await
    };
    client.mutex("x").ttl(SECOND * 10).run(work).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_write_that_stalls_is_given_up_before_it_costs_the_lease_and_never_lands() {
    let database = database(1);
    let client = database.process().client();
    let work = async |_: &Guard| {
        database.block(key("hot"), SECOND * 12);
        let stalled = client.put(item("hot", 1)).await;
        assert_matches!(stalled, Err(Error::Unavailable(_)));
        sleep(SECOND * 30).await;
        client.put(item("other", 2)).await
    };
    client.mutex("x").ttl(SECOND * 10).run(work).await.unwrap();
    assert_eq!((price(&client, "hot").await, price(&client, "other").await), (None, Some(2)));
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_does_not_pass_the_waiter_of_a_holder_that_writes_all_the_time() {
    for seed in 0..10 {
        let database = database(seed);
        let [holder, newcomer] = [(); 2].map(|()| database.process().client());
        let waiter = database.with_timing(Timing::REGION.with_one_way(SECOND / 15)).process().client();
        let order = RefCell::new(Vec::new());
        let take_turn = async |client: &Client, who| {
            let _guard = client.mutex("x").lock().await.unwrap();
            order.borrow_mut().push(who);
        };
        let write = async |_: &Guard| {
            for number in 0..60 {
                holder.put(item("a", number)).await?;
            }
            Ok::<_, Error>(())
        };
        let hold = async {
            holder.mutex("x").run(write).await.unwrap();
            take_turn(&newcomer, "newcomer").await;
        };
        let wait = async {
            sleep(SECOND / 2).await;
            take_turn(&waiter, "waiter").await;
        };
        tokio::join!(hold, wait);
        assert_eq!(order.into_inner(), ["waiter", "newcomer"], "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_stalls_keeps_the_lease_when_a_local_waiter_times_out_meanwhile() {
    for (lease, wait) in [3, 5, 8].into_iter().flat_map(|lease| [(lease, SECOND / 10), (lease, SECOND)]) {
        let database = database(1);
        let client = database.process().client();
        let guard = client.mutex("x").ttl(SECOND * lease).lock().await.unwrap();
        database.block(key("hot"), SECOND * 20);
        let write = guard.scope(async {
            sleep(SECOND / 20).await;
            client.put(item("hot", 1)).await
        });
        let (stalled, waited) = tokio::join!(write, client.mutex("x").lock_timeout(wait));
        assert_matches!(stalled, Err(Error::Unavailable(_)), "{lease} s, {wait:?}");
        assert!(waited.is_err());
        assert!(timeout(SECOND * 30, guard.lost()).await.is_err(), "{lease} s, {wait:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_lost_read_after_a_conflicting_save_keeps_the_lease() {
    let (process, job) = (database(1).process(), key("job"));
    let (client, mut commits, mut fault) = (process.client(), 0, Some(Fault::LoseRequest));
    process.inject_with(move |request| match request {
        Request::Commit(writes) if writes.iter().any(|write| write.key == key("job")) => {
            commits += 1;
            None
        }
        Request::Lookup(keys) if commits == 2 && keys.contains(&key("job")) => fault.take(),
        _ => None,
    });
    let save = async |done| client.save(&job, &Progress { done }).await;
    let saves = async |_: &Guard| try_join_all((0..2).map(&save)).await;
    assert_eq!(client.mutex("x").ttl(SECOND * 5).run(saves).await.unwrap().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_save_does_not_pause_for_longer_because_it_was_not_polled() {
    for seed in 0..6 {
        let (client, key) = (database(seed).process().client(), key("job"));
        let save = async |done| client.save(&key, &Progress { done }).await;
        let work = async |_: &Guard| {
            let (mut saves, began) = (stream::iter(0..4).map(&save).buffer_unordered(4), Instant::now());
            while saves.try_next().await?.is_some() {
                sleep(SECOND * 10).await;
            }
            Ok::<_, Error>(began.elapsed())
        };
        let took = client.mutex("x").run(work).await.unwrap();
        assert!(took < SECOND * 45, "seed {seed}: {took:?}");
    }
}
