//! Many clients on a database with production's timing, and waiters in an outage.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore, Request, TimedStore, Timing};
use datastore_lock::{Client, Error, Guard, Key, Lock};
use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep, timeout};

use crate::support::{Action, Target, on_emulators};
use crate::{LONG, secs, until_waiting, wait_for};

on_emulators!(a_waiter_outlasts_a_store_that_answers_503);

fn database(timing: Timing) -> TimedStore {
    TimedStore::new(MemoryStore::new(), timing, 1)
}

#[tokio::test(start_paused = true)]
async fn distant_holders_that_start_together_keep_short_leases_and_let_go_quickly() {
    let database = database(Timing::FAR);
    let hold = async |_| {
        let guard =
            database.process().client().semaphore("x", 60).ttl(secs(6.0)).try_lock().await.unwrap().unwrap();
        assert!(timeout(secs(20.0), guard.lost()).await.is_err());
        timeout(secs(3.0), guard.release()).await.unwrap().unwrap();
    };
    join_all((0..60).map(&hold)).await;
}

#[tokio::test(start_paused = true)]
async fn a_distant_waiter_is_served_by_a_client_that_it_can_never_outrace() {
    for tasks in [1, 4] {
        let database = database(Timing::REGION);
        let near = database.process();
        for mutex in vec![near.client().mutex("x"); tasks] {
            tokio::spawn(async move {
                while let Ok(guard) = mutex.lock().await {
                    sleep(secs(0.01)).await;
                    drop(guard);
                }
            });
        }
        sleep(secs(3.0)).await;
        let far = database.with_timing(Timing::REGION.with_one_way(secs(0.4))).process().client();
        drop(far.mutex("x").lock_timeout(secs(10.0)).await.unwrap());
        near.crash();
    }
}

#[tokio::test(start_paused = true)]
async fn the_winner_among_clients_that_start_together_takes_at_most_one_more_turn_before_the_others() {
    for seed in 0..40 {
        let database = TimedStore::new(MemoryStore::new(), Timing::RELAY.with_one_way(secs(0.03)), seed);
        let order = RefCell::new(Vec::new());
        let take_turns = async |index: usize| {
            let mutex = database.process().client().mutex("x");
            for _ in 0..4 {
                let guard = mutex.lock().await.unwrap();
                order.borrow_mut().push(index);
                sleep(secs(0.01)).await;
                guard.release().await.unwrap();
            }
        };
        join_all((0..8).map(&take_turns)).await;
        let order = order.into_inner();
        assert!((0..8).all(|index| order[..9].contains(&index)), "seed {seed}: {order:?}");
    }
}

/// Their tickets land after the busy client's first look, and they can win no race against it.
#[tokio::test(start_paused = true)]
async fn rivals_that_are_slower_to_queue_are_noticed_at_the_next_grant() {
    let database = MemoryStore::new();
    let process = |one_way| {
        let process = FaultyStore::new(database.clone());
        process.set_latency(secs(one_way)..=secs(one_way));
        process
    };
    let (busy, slow) = (process(0.01).client().mutex("x"), process(0.028));
    let rival = slow.client().mutex("x");
    slow.inject_with(|request| match request {
        Request::Commit(writes) if writes.iter().any(|write| write.key.parent().is_none()) => {
            Some(Fault::Fail(Failure::Conflict))
        }
        _ => None,
    });
    let waiter = wait_for(rival);
    let mut turns = 0;
    while let Ok(guard) = timeout(secs(0.5), busy.lock()).await {
        sleep(secs(0.01)).await;
        guard.unwrap().release().await.unwrap();
        turns += 1;
        assert!(turns <= 5);
    }
    slow.inject_with(|_| None);
    assert!(timeout(secs(5.0), waiter).await.unwrap().unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_waits_for_a_slow_look_reads_nothing_meanwhile() {
    let process = FaultyStore::new(MemoryStore::new());
    process.set_latency(secs(0.01)..=secs(0.01));
    process.inject_with(|request| matches!(request, Request::Scan(_)).then_some(Fault::LoseRequest));
    let (mutex, began) = (process.client().mutex("x"), Instant::now());
    for _ in 0..8 {
        mutex.lock().await.unwrap().release().await.unwrap();
    }
    assert!((secs(0.33)..secs(0.5)).contains(&began.elapsed()), "{:?}", began.elapsed());
    assert_eq!(process.usage().reads, 0);
}

/// The winner may have been another program, whose next plain insert a leftover mark would refuse.
#[tokio::test(start_paused = true)]
async fn a_lost_race_whose_winner_has_gone_leaves_no_mark_behind() {
    let database = MemoryStore::new();
    let process = FaultyStore::new(database.clone());
    process.set_latency(secs(0.01)..=secs(0.01));
    let mut refusal = Some(Fault::Fail(Failure::Conflict));
    process.inject_with(move |_| refusal.take());
    process.client().mutex("x").lock().await.unwrap().release().await.unwrap();
    assert!(database.client().get(&Key::new("locks", "x")).await.unwrap().is_none());
}

/// Takes all of 40 permits, each for a process of its own, which is idle afterwards.
async fn crowd_of_holders(database: &TimedStore) -> (Vec<FaultyStore>, Vec<Guard>) {
    let (mut processes, mut guards) = (Vec::new(), Vec::new());
    for process in (0..40).map(|_| database.process()) {
        guards.push(process.client().semaphore("x", 40).ttl(LONG).lock().await.unwrap());
        processes.push(process);
    }
    sleep(secs(1.0)).await;
    (processes, guards)
}

#[tokio::test(start_paused = true)]
async fn a_crowd_that_leaves_at_once_does_not_race_for_the_record() {
    let database = database(Timing::REGION);
    let (processes, guards) = crowd_of_holders(&database).await;
    let commits = Arc::new(AtomicUsize::new(0));
    for process in &processes {
        let commits = commits.clone();
        process.inject_with(move |request| {
            commits.fetch_add(usize::from(matches!(request, Request::Commit(_))), Ordering::Relaxed);
            None
        });
    }
    try_join_all(guards.into_iter().map(Guard::release)).await.unwrap();
    sleep(secs(3.0)).await;
    assert!((41..=55).contains(&commits.load(Ordering::Relaxed)), "{commits:?}");
    assert!(database.process().client().get(&Key::new("locks", "x")).await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_crowd_is_cleared_away_even_if_the_first_of_it_die_as_they_leave() {
    let database = database(Timing::REGION);
    let (processes, guards) = crowd_of_holders(&database).await;
    let leave = async |(index, guard): (usize, Guard)| {
        guard.release().await.unwrap();
        if index < 10 {
            processes[index].crash();
        }
    };
    join_all(guards.into_iter().enumerate().map(&leave)).await;
    sleep(secs(3.0)).await;
    assert!(database.process().client().get(&Key::new("locks", "x")).await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_a_dead_one_gets_a_permit_whose_holders_left_without_tidying() {
    let database = database(Timing::REGION);
    let [first, second, dead] = [(); 3].map(|()| database.process());
    let semaphore = |process: &FaultyStore| process.client().semaphore("x", 2).ttl(secs(10.0));
    let guards = [semaphore(&first).lock().await.unwrap(), semaphore(&second).lock().await.unwrap()];
    let _dead = wait_for(semaphore(&dead));
    sleep(secs(0.5)).await;
    let live = wait_for(semaphore(&database.process()));
    sleep(secs(0.5)).await;
    dead.crash();
    sleep(secs(5.0)).await;
    let leave = async |(guard, process): (Guard, FaultyStore)| {
        guard.release().await.unwrap();
        process.crash();
    };
    join_all(guards.into_iter().zip([first, second]).map(&leave)).await;
    assert!(timeout(secs(15.0), live).await.unwrap().unwrap().is_held());
}

/// Those behind it renew their tickets meanwhile, and so spoil a commit that would let them in too.
#[tokio::test(start_paused = true)]
async fn a_distant_reader_at_the_front_is_not_taken_for_dead_while_its_claims_fail() {
    for seed in 0..20 {
        let database = TimedStore::new(MemoryStore::new(), Timing::REGION, seed);
        let writer = database.process().client().mutex("x").fixed_lease(secs(20.0)).lock().await.unwrap();
        let far = database.with_timing(Timing::REGION.with_one_way(secs(0.3))).process().client();
        let mut readers = vec![wait_for(far.rw_lock("x").read())];
        sleep(secs(3.0)).await;
        for _ in 0..8 {
            readers.push(wait_for(database.process().client().rw_lock("x").read()));
            sleep(secs(0.17)).await;
        }
        writer.lost().await;
        let readers = timeout(secs(10.0), join_all(readers)).await.unwrap();
        let fences: Vec<_> = readers.iter().map(|reader| reader.as_ref().unwrap().fence()).collect();
        assert_eq!(fences.iter().min(), Some(&fences[0]), "seed {seed}");
    }
}

/// Their shared commit is refused and sifted, so the first read is answered only after three round trips.
#[tokio::test(start_paused = true)]
async fn the_first_calls_of_a_distant_client_find_a_lock_busy_and_not_unavailable() {
    let database = database(Timing::REGION);
    let _held = database.process().client().lock_all(["x", "y"]).lock().await.unwrap();
    let far = database.with_timing(Timing::REGION.with_one_way(secs(0.4))).process().client();
    for result in join_all(["x", "y"].map(|name| far.mutex(name).lock_timeout(secs(0.1)))).await {
        assert!(matches!(result, Err(Error::Busy(_))), "{result:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_of_every_sort_outlast_an_outage_and_keep_their_places() {
    let ways: [fn(&Client) -> Lock; 4] = [
        |client| client.mutex("x"),
        |client| client.rw_lock("x").read(),
        |client| client.lock_all(["w", "x"]),
        |client| client.election("x").candidate("me"),
    ];
    for (way, fault) in ways.into_iter().zip([Fault::LoseRequest, Fault::Fail(Failure::Unanswered)].repeat(2))
    {
        let database = database(Timing::REGION);
        let (holder, process) =
            (database.process().client().mutex("x").lock().await.unwrap(), database.process());
        let first = wait_for(way(&process.client()));
        sleep(secs(2.0)).await;
        let second = wait_for(database.process().client().mutex("x"));
        process.inject_with(move |_| Some(fault));
        sleep(secs(900.0)).await;
        process.inject_with(|_| None);
        sleep(secs(15.0)).await;
        drop(holder);
        assert!(timeout(secs(2.0), first).await.unwrap().unwrap().is_held() && !second.is_finished());
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_was_dropped_as_dead_comes_back_at_the_front() {
    let database = database(Timing::REGION);
    let (holder, process) =
        (database.process().client().mutex("x").lock().await.unwrap(), database.process());
    let first = wait_for(process.client().mutex("x"));
    sleep(secs(60.0)).await;
    let second = wait_for(database.process().client().mutex("x"));
    sleep(secs(1.0)).await;
    let third = wait_for(database.process().client().mutex("x"));
    sleep(secs(5.0)).await;
    process.cut();
    drop(holder);
    let released = Instant::now();
    let second: Guard = second.await.unwrap();
    assert!(released.elapsed() < secs(3.5));
    process.heal();
    sleep(secs(15.0)).await;
    drop(second);
    assert!(timeout(secs(2.0), first).await.unwrap().unwrap().is_held() && !third.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_ends_in_an_outage_reports_that_at_its_deadline() {
    let database = database(Timing::REGION);
    let (_holder, process) =
        (database.process().client().mutex("x").lock().await.unwrap(), database.process());
    let (mutex, began) = (process.client().mutex("x"), Instant::now());
    let cut = async { (sleep(secs(1.0)).await, process.cut()) };
    let (result, _) = tokio::join!(mutex.lock_timeout(secs(60.0)), cut);
    assert!(matches!(result, Err(Error::Unavailable(_))), "{result:?}");
    assert!((secs(60.0)..secs(61.0)).contains(&began.elapsed()));
}

async fn a_waiter_outlasts_a_store_that_answers_503(target: Target) {
    let (client, proxy) = (target.client().await, target.proxy());
    let guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
    let impatient = target.through(&proxy).builder().retry_for(Duration::ZERO).build().await.unwrap();
    let waiter = wait_for(impatient.mutex("x"));
    until_waiting(&client, "x", 1).await;
    proxy.set_rule(|_| Action::error(503, "UNAVAILABLE"));
    proxy.take_counts();
    crate::support::eventually("several failed operations", async || proxy.counts().requests() > 8).await;
    guard.release().await.unwrap();
    proxy.heal();
    assert!(waiter.await.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn lock_all_refuses_a_fixed_lease_that_two_commits_use_up() {
    let client = database(Timing::FAR.with_slow_share(0.0)).process().client();
    let both = client.lock_all(["x", "y"]).fixed_lease(secs(0.4));
    let error = timeout(secs(20.0), both.lock_timeout(secs(0.0))).await.unwrap().unwrap_err();
    assert!(matches!(&error, Error::Unavailable(cause) if cause.contains("use a longer lease")), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_reader_whose_reads_outlast_the_leases_of_the_others_gets_in() {
    // The age of the second lease decides which of the two look overdue at each read.
    for delay in 0..40 {
        let database = database(Timing::RELAY);
        let near = || database.process().client().rw_lock("x").read().ttl(secs(0.3)).lock();
        let far = database.with_timing(Timing::RELAY.with_one_way(secs(0.2))).process().client();
        let _old = near().await.unwrap();
        sleep(secs(1.0)).await;
        let young = async {
            sleep(secs(0.025) * delay).await;
            near().await.unwrap()
        };
        let (distant, _young) = tokio::join!(timeout(secs(10.0), far.rw_lock("x").read().try_lock()), young);
        assert!(distant.unwrap().unwrap().is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_try_does_not_take_its_own_late_grant_for_another_holder() {
    for lease in [0.25, 0.3, 0.4] {
        let client = database(Timing::FAR.with_slow_share(0.0)).process().client();
        assert!(client.mutex("x").fixed_lease(secs(lease)).try_lock().await.unwrap().is_some(), "{lease}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_refuses_a_lease_that_is_shorter_than_a_commit() {
    for lock in
        [|it: Client| it.mutex("x"), |it: Client| it.lock_all(["x", "y"]), |it: Client| it.lock_any(["x"])]
    {
        let database = database(Timing::FAR.with_slow_share(0.0));
        let _first = database.process().client().mutex("x").fixed_lease(secs(3.0)).lock().await.unwrap();
        let locking = lock(database.process().client()).ttl(secs(0.1)).lock();
        let error = timeout(secs(30.0), locking).await.unwrap().unwrap_err();
        assert!(
            matches!(&error, Error::Unavailable(cause) if cause.contains("use a longer lease")),
            "{error}"
        );
    }
}
