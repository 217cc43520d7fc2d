//! Holds of one client do not harm each other.

use std::assert_matches;

use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore, Request, TimedStore, Timing};
use datastore_lock::{Entity, Error, Key};
use tokio::time::{Instant, sleep, timeout};

use crate::{LONG, add_points, points, secs, user, wait_for};

fn database() -> TimedStore {
    TimedStore::new(MemoryStore::new(), Timing::REGION, 1)
}

#[tokio::test(start_paused = true)]
async fn permits_are_renewed_extended_and_released_while_anothers_data_is_blocked() {
    let database = database();
    let client = database.process().client();
    let permit = client.semaphore("x", 9).ttl(secs(3.0));
    let mut guards = Vec::new();
    for permit in [
        permit.clone(),
        permit.clone(),
        permit.clone().fixed_lease(secs(3.0)),
        permit.clone(),
        permit.ttl(LONG),
    ] {
        guards.push(permit.lock().await.unwrap());
    }
    let [renewed, released, extended, quick, blocked] = guards.try_into().unwrap();
    database.block(user(), secs(20.0));
    // The blocked commit has to queue for the session's turn, as does the release.
    let other = Key::new("User", 1);
    let siblings = async {
        sleep(secs(0.03)).await;
        timeout(secs(0.5), released.release()).await.unwrap().unwrap();
        timeout(secs(0.5), extended.extend(LONG)).await.unwrap().unwrap();
    };
    let (first, second, ()) = tokio::join!(
        quick.transact(async |tx| add_points(tx, &other, 1).await),
        blocked.transact(async |tx| add_points(tx, &user(), 1).await),
        siblings
    );
    first.and(second).and(renewed.release().await).and(extended.release().await).unwrap();
    assert_eq!(points(&client, &user()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_permit_whose_renewal_is_under_way_commits_only_as_a_holder() {
    for is_evicted in [false, true] {
        let database = database();
        let process = database.process();
        let (client, key) = (process.client(), Key::new("User", 1));
        let permit = client.semaphore("x", 2).ttl(secs(9.0));
        let (blocked, queued) = (permit.lock().await.unwrap(), permit.lock().await.unwrap());
        database.block(user(), secs(3.3));
        // The renewal of the second is the only commit of one entity.
        let mut fault = Some(Fault::LoseRequest);
        process.inject_with(move |request| {
            matches!(request, Request::Commit([share]) if share.key.parent().is_some())
                .then(|| fault.take())?
        });
        let second = async {
            sleep(secs(0.1)).await;
            queued.transact(async |tx| add_points(tx, &key, 1).await).await
        };
        let evict = async {
            sleep(secs(3.1)).await;
            if is_evicted {
                database.process().client().force_release("x").await.unwrap();
            }
        };
        let (_, second, ()) =
            tokio::join!(blocked.transact(async |tx| add_points(tx, &user(), 1).await), second, evict);
        assert!(
            if is_evicted { matches!(second, Err(Error::Lost { .. })) } else { second.is_ok() },
            "{second:?}"
        );
        assert_eq!(points(&client, &key).await, i64::from(!is_evicted));
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_whose_caller_is_not_polled_holds_up_no_renewal() {
    let client = database().process().client();
    let guard = client.mutex("x").ttl(secs(3.0)).lock().await.unwrap();
    // It writes without reading, so one poll takes it to the queue behind the extension.
    let (mut extension, mut checkpoint) = (
        Box::pin(guard.extend(secs(3.0))),
        Box::pin(guard.checkpoint(async |tx| {
            tx.put(Entity::new(user()));
            Ok::<_, Error>(())
        })),
    );
    timeout(secs(0.01), &mut extension).await.unwrap_err();
    timeout(secs(0.01), &mut checkpoint).await.unwrap_err();
    sleep(secs(10.0)).await;
    assert!(guard.is_held() && checkpoint.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_renewal_that_is_still_being_retried_does_not_shorten_a_handles_lease() {
    let database = database();
    let process = database.process();
    let (client, other) = (process.client(), database.process().client());
    let sibling = client.semaphore("x", 2).ttl(secs(9.0)).lock().await.unwrap();
    database.block(user(), secs(3.3));
    // The sibling's renewal is the only commit of one entity.
    let mut fault = Some(Fault::LoseRequest);
    process.inject_with(move |request| {
        matches!(request, Request::Commit([share]) if share.key.parent().is_some()).then(|| fault.take())?
    });
    client.semaphore("x", 2).ttl(LONG).transact(async |tx| add_points(tx, &user(), 1).await).await.unwrap();
    other.renew(&sibling.detach().await.unwrap(), Some(LONG)).await.unwrap();
    sleep(secs(60.0)).await;
    assert!(other.status("x").await.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn permits_that_commit_without_a_break_leave_their_clients_next_caller_room() {
    for permits in [2, 3] {
        let semaphore = database().process().client().semaphore("x", permits);
        for number in 1..=2 {
            let (guard, key) = (semaphore.lock().await.unwrap(), Key::new("User", number));
            tokio::spawn(async move {
                while guard.checkpoint(async |tx| add_points(tx, &key, 1).await).await.is_ok() {}
            });
        }
        sleep(secs(1.0)).await;
        let third = timeout(secs(2.0), semaphore.try_lock()).await.unwrap().unwrap();
        assert_eq!(third.is_some(), permits == 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_guard_that_has_lost_one_name_releases_the_others() {
    let database = database();
    let (client, other) = (database.process().client(), database.process().client());
    let guard = client.lock_all(["a", "b"]).lock().await.unwrap();
    other.force_release("a").await.unwrap();
    guard.lost().await;
    sleep(secs(1.0)).await;
    assert_matches!(guard.release().await, Err(Error::Lost { .. }));
    assert!(!other.status("b").await.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn a_timed_lock_all_ends_on_time_while_a_release_of_one_name_is_stuck() {
    let process = FaultyStore::new(MemoryStore::new());
    let client = process.client();
    let guard = client.mutex("b").lock().await.unwrap();
    process.inject_with(|_| Some(Fault::LoseRequest));
    drop(guard);
    sleep(secs(0.1)).await;
    let began = Instant::now();
    let result = client.lock_all(["a", "b"]).lock_timeout(secs(1.0)).await;
    assert!(matches!(result, Err(Error::Unavailable(_))) && began.elapsed() < secs(2.5), "{result:?}");
}

/// Holds the only permit while a sibling waits for `wait` seconds, and commits meet `fault` for `tenths` of one.
async fn assert_lease_survives(database: TimedStore, fault: Fault, tenths: u32, wait: f64) {
    let process = database.process();
    let permit = process.client().semaphore("x", 1).ttl(secs(5.0));
    let guard = permit.lock().await.unwrap();
    let mended = Instant::now() + secs(f64::from(tenths) / 10.0);
    process.inject_with(move |request| {
        (matches!(request, Request::Commit(_)) && Instant::now() < mended).then_some(fault)
    });
    assert!(permit.lock_timeout(secs(wait)).await.is_err());
    assert!(timeout(secs(20.0), guard.lost()).await.is_err(), "after {tenths} tenths of a second");
}

#[tokio::test(start_paused = true)]
async fn commits_that_are_lost_around_a_waiters_deadline_do_not_cost_its_siblings_lease() {
    for tenths in 18..43 {
        assert_lease_survives(database(), Fault::LoseRequest, tenths, 2.0).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_whose_ticket_is_shed_does_not_cost_its_siblings_lease() {
    for (seed, tenths) in (0..).zip(20..36) {
        let database = TimedStore::new(MemoryStore::new(), Timing::REGION, seed);
        assert_lease_survives(database, Fault::Fail(Failure::Transient), tenths, 10.0).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_commit_that_releases_is_not_cut_short_by_a_local_waiter_and_is_no_outage() {
    for (comes_after, wait, delay) in [(0.0, 1.0, 2.0), (0.0, 3.0, 4.0), (0.5, 3.0, 4.0)] {
        let process = database().process();
        let client = process.client();
        let mutex = client.mutex("x");
        let guard = mutex.lock().await.unwrap();
        let (tries, counted) = tokio::sync::watch::channel(0);
        process.inject_with(move |request| match request {
            Request::Commit(writes) if writes.iter().any(|write| write.key == user()) => {
                tries.send_modify(|tries| *tries += 1);
                Some(Fault::DelayRequest(secs(delay)))
            }
            _ => None,
        });
        let waiter = async {
            sleep(secs(comes_after)).await;
            mutex.lock_timeout(secs(wait)).await
        };
        let (committed, waited) =
            tokio::join!(guard.transact(async |tx| add_points(tx, &user(), 1).await), waiter);
        committed.unwrap();
        assert_matches!(waited, Err(Error::Busy(_)));
        assert_eq!((*counted.borrow(), points(&client, &user()).await), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_timed_wait_behind_a_permits_stalled_commit_ends_on_time_and_tells_busy_from_an_outage() {
    for is_cut in [false, true] {
        let database = database();
        let (process, other) = (database.process(), database.process().client());
        let permit = process.client().semaphore("x", 2);
        let (guard, _other) = (permit.lock().await.unwrap(), other.semaphore("x", 2).lock().await.unwrap());
        database.block(user(), secs(9.0));
        let waiter = async {
            sleep(secs(0.5)).await;
            process.inject_with(move |_| is_cut.then_some(Fault::LoseRequest));
            timeout(secs(2.5), permit.lock_timeout(secs(1.0))).await.unwrap()
        };
        let (_, waited) = tokio::join!(guard.checkpoint(async |tx| add_points(tx, &user(), 1).await), waiter);
        assert_matches!((is_cut, waited), (false, Err(Error::Busy(_))) | (true, Err(Error::Unavailable(_))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_local_waiter_reports_the_outage_once_the_commit_ahead_has_failed_or_outlasted_its_lease() {
    for (lease, wait) in [(30.0, 8.0), (0.5, 3.0)] {
        let process = database().process();
        let mutex = process.client().mutex("x");
        let guard = mutex.clone().ttl(secs(lease)).lock().await.unwrap();
        let commit = guard.transact(async |tx| {
            process.inject_with(|_| Some(Fault::LoseRequest));
            tx.put(Entity::new(user()));
            Ok::<_, Error>(())
        });
        let (waited, committed) = tokio::join!(mutex.lock_timeout(secs(wait)), commit);
        assert_matches!(committed, Err(Error::OutcomeUnknown(_)));
        assert_matches!(waited, Err(Error::Unavailable(_)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_release_of_several_names_is_repeated_in_time_for_a_waiter_on_one() {
    let process = database().process();
    let client = process.client();
    let both = client.lock_all(["a", "b"]).lock().await.unwrap();
    let release = async {
        sleep(secs(0.5)).await;
        let mut fault = Some(Fault::LoseRequest);
        process.inject_with(move |request| fault.take_if(|_| matches!(request, Request::Commit(_))));
        both.release().await
    };
    let (released, patient, hurried) = tokio::join!(
        release,
        client.mutex("a").ttl(secs(10.0)).lock(),
        client.mutex("b").lock_timeout(secs(2.5))
    );
    drop(released.and(patient).and(hurried).unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_is_handed_over_between_two_lost_commits_keeps_its_lease() {
    for tenths in 22..36 {
        let database = database();
        let (process, rival) = (database.process(), || database.process().client().semaphore("x", 2).lock());
        let (held, _kept) = (rival().await.unwrap(), rival().await.unwrap());
        let permit = process.client().semaphore("x", 2);
        let (began, mut commits) = (Instant::now(), 0);
        // From the mark on, which follows the refused insert and the ticket. Reads come back when a renewal is due.
        process.inject_with(move |request| {
            let is_commit = matches!(request, Request::Commit(_));
            commits += u32::from(is_commit);
            let mended = secs(if is_commit { f64::from(tenths) / 10.0 } else { 1.7 });
            (commits > 2 && began.elapsed() < mended).then_some(Fault::LoseRequest)
        });
        let release = async {
            sleep(secs(0.3)).await;
            held.release().await.unwrap();
        };
        let (first, second, ()) =
            tokio::join!(permit.clone().ttl(secs(5.0)).lock(), permit.lock_timeout(secs(2.0)), release);
        assert!(second.is_err());
        assert!(
            timeout(secs(20.0), first.unwrap().lost()).await.is_err(),
            "after {tenths} tenths of a second"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_commit_that_a_local_waiters_read_has_seen_is_not_repeated() {
    for tenths in 45..80 {
        let database = database();
        let (process, other) = (database.process(), database.process().client());
        let permit = process.client().semaphore("x", 2).ttl(secs(9.0));
        // Its lease in the record soon looks overdue, so the waiter keeps reading both shares.
        let _rival = other.semaphore("x", 2).ttl(secs(1.0)).lock().await.unwrap();
        let (guard, _waiter) = (permit.lock().await.unwrap(), wait_for(permit));
        sleep(secs(0.5)).await;
        let (mut first, mended) = (Some(Fault::DelayRequest(secs(3.2))), Instant::now() + secs(0.1) * tenths);
        process.inject_with(move |request| {
            let shed = (Instant::now() < mended).then_some(Fault::Fail(Failure::Transient));
            matches!(request, Request::Commit(_)).then(|| first.take().or(shed))?
        });
        let write = guard.checkpoint(async |tx| {
            tx.put(Entity::new(user()));
            Ok::<_, Error>(())
        });
        let overwrite = async {
            sleep(secs(3.6)).await;
            other.delete(&user()).await.unwrap();
        };
        tokio::join!(write, overwrite).0.unwrap();
        assert!(other.get(&user()).await.unwrap().is_none(), "after {tenths} tenths of a second");
    }
}
