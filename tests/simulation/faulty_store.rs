//! The fault-injecting store does what it says, as users' tests and the simulation rely on it.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::testing::{Expect, Failure, Fault, FaultyStore, MemoryStore, Request, Store, Write};
use datastore_lock::{Entity, Error, Key};
use futures_util::TryStreamExt;
use tokio::time::{Instant, sleep, timeout};

use crate::dice::{ms, secs};

fn key() -> Key {
    Key::new("things", "one")
}

fn put() -> Vec<Write> {
    vec![Write { key: key(), expect: Expect::Any, entity: Some(Entity::new(key()).into()) }]
}

async fn has_landed(database: &MemoryStore) -> bool {
    database.lookup(vec![key()]).await.unwrap()[0].stored.is_some()
}

fn process() -> (MemoryStore, FaultyStore) {
    let database = MemoryStore::new();
    (database.clone(), FaultyStore::new(database))
}

#[tokio::test(start_paused = true)]
async fn each_fault_lands_and_answers_as_its_name_says() {
    use Failure::{Internal, Transient, Unanswered};
    let (never, at_once, late) = (None, Some(secs(0)), Some(secs(3)));
    let cases = [
        (Fault::LoseRequest, never, None),
        (Fault::LoseReply, at_once, None),
        (Fault::Fail(Transient), never, Some((secs(0), Err(Transient)))),
        (Fault::FailAfterLanding(Internal), at_once, Some((secs(0), Err(Internal)))),
        (Fault::LandLate(secs(3)), late, Some((secs(0), Err(Unanswered)))),
        (Fault::DelayRequest(secs(3)), late, Some((secs(3), Ok(())))),
        (Fault::DelayReply(secs(3)), at_once, Some((secs(3), Ok(())))),
        (Fault::PauseBefore(secs(3)), late, Some((secs(3), Ok(())))),
        (Fault::PauseAfter(secs(3)), at_once, Some((secs(3), Ok(())))),
        (Fault::CrashBefore, never, None),
        (Fault::CrashAfter, at_once, None),
    ];
    for (fault, lands, answer) in cases {
        let ((database, store), sent) = (process(), Instant::now());
        let start = database.now();
        store.inject_after(0, fault);
        let result = timeout(secs(10), store.commit(put())).await.ok();
        let answered = result.map(|result| (sent.elapsed(), result.map(drop).map_err(|error| error.kind)));
        sleep(secs(10)).await;
        let stored = database.lookup(vec![key()]).await.unwrap().remove(0).stored;
        let landed = stored.map(|stored| Duration::try_from(stored.updated.duration_since(start)).unwrap());
        assert_eq!((landed, answered), (lands, answer), "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_was_sent_lands_although_its_caller_has_gone() {
    let (database, store) = process();
    store.set_latency(ms(20)..=ms(30));
    assert!(timeout(ms(19), store.commit(put())).await.is_err());
    assert!(!has_landed(&database).await);
    sleep(ms(12)).await;
    assert!(has_landed(&database).await);
}

#[tokio::test(start_paused = true)]
async fn a_script_counts_from_now_and_comes_before_the_chooser() {
    let (_, store) = process();
    store.commit(put()).await.unwrap();
    store.inject_with(|request| {
        matches!(request, Request::Lookup(_)).then_some(Fault::Fail(Failure::Transient))
    });
    store.inject_after(2, Fault::Fail(Failure::Config));
    assert!(store.commit(put()).await.is_ok());
    assert_eq!(store.lookup(vec![key()]).await.unwrap_err().kind, Failure::Transient);
    assert_eq!(store.lookup(vec![key()]).await.unwrap_err().kind, Failure::Config);
}

#[tokio::test(start_paused = true)]
async fn the_same_seed_gives_the_same_faults() {
    let outcomes = async |seed| {
        let (store, mut outcomes) = (FaultyStore::with_seed(MemoryStore::new(), seed), Vec::new());
        store.inject_randomly(0.5);
        for _ in 0..200 {
            outcomes.push(timeout(ms(1), store.commit(put())).await.ok().map(|result| result.map(drop)));
        }
        outcomes
    };
    let first = outcomes(1).await;
    assert!((70..130).contains(&first.iter().filter(|outcome| **outcome == Some(Ok(()))).count()));
    assert_eq!(first, outcomes(1).await);
    assert_ne!(first, outcomes(2).await);
}

#[tokio::test(start_paused = true)]
async fn a_cut_off_client_fails_until_it_is_healed() {
    let (_, store) = process();
    let mutex = store.client().mutex("job");
    store.cut();
    assert_matches!(mutex.lock().await, Err(Error::Unavailable(_)));
    store.heal();
    assert!(mutex.lock().await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_paused_process_neither_renews_nor_works_and_learns_of_its_loss_when_it_resumes() {
    let (database, store) = process();
    let (mutex, process) = (store.client().mutex("job").ttl(secs(3)), store.clone());
    let work = async |_: &_| {
        sleep(secs(1)).await;
        Ok::<_, Error>(())
    };
    let job = tokio::spawn(async move { process.run(mutex.run(work)).await });
    sleep(ms(10)).await;
    store.pause();
    let _successor = database.client().mutex("job").lock().await.unwrap();
    assert_eq!((store.usage().requests, job.is_finished()), (1, false));
    store.resume();
    assert_matches!(job.await.unwrap(), Some(Err(Error::Lost { .. })));
}

#[tokio::test(start_paused = true)]
async fn a_crashed_process_releases_nothing_and_stays_dead() {
    let ((database, store), started) = (process(), Instant::now());
    let job = async {
        let _guard = store.client().mutex("job").ttl(secs(3)).lock().await.unwrap();
        store.crash();
        sleep(ms(1)).await;
    };
    assert_eq!(store.run(job).await, None);
    store.resume();
    let _successor = database.client().mutex("job").lock().await.unwrap();
    assert!(started.elapsed() >= secs(3));
    assert_eq!(store.run(async {}).await, None);
}

#[tokio::test(start_paused = true)]
async fn usage_counts_every_request_and_bills_what_the_store_did() {
    let (_, store) = process();
    let bill = || (store.usage().requests, store.usage().reads, store.usage().writes, store.usage().deletes);
    store.lookup(vec![key(), Key::new("things", "two")]).await.unwrap();
    assert_eq!(bill(), (1, 2, 0, 0));
    store.commit(put()).await.unwrap();
    store.commit(vec![Write { key: key(), expect: Expect::Absent, entity: None }]).await.unwrap_err();
    assert_eq!(bill(), (3, 2, 1, 0));
    store.commit(vec![Write { key: key(), expect: Expect::Any, entity: None }]).await.unwrap();
    assert_eq!(store.client().list("").try_next().await.unwrap(), None);
    assert_eq!(bill(), (5, 3, 1, 1));
}
