use futures_util::future::join_all;
use tokio::time::timeout;

use super::*;
use crate::Entity;
use crate::testing::{Failure, MemoryStore};

/// No distance and no slow commits, so that only the turns take time: 75 to 125 ms each.
const STEADY: Timing = Timing::new(ms(0), ms(8), ms(100)).with_slow_share(0.0);

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn database(timing: Timing) -> TimedStore {
    TimedStore::new(MemoryStore::new(), timing, 1)
}

fn key(name: &str) -> Key {
    Key::new("things", name)
}

fn write(names: &[&str], expect: Expect) -> Vec<Write> {
    let write = |name: &&str| Write { key: key(name), expect, entity: Some(Entity::new(key(name)).into()) };
    names.iter().map(write).collect()
}

async fn exists(store: &impl Store, name: &str) -> bool {
    store.lookup(vec![key(name)]).await.unwrap()[0].stored.is_some()
}

async fn millis_of<T>(work: impl Future<Output = T>) -> u128 {
    let began = Instant::now();
    work.await;
    began.elapsed().as_millis()
}

async fn put(store: &impl Store, names: &[&str]) -> u128 {
    millis_of(async { store.commit(write(names, Expect::Any)).await.unwrap() }).await
}

async fn sample(count: usize, request: impl AsyncFn() -> u128) -> Vec<u128> {
    let mut times = Vec::new();
    for _ in 0..count {
        times.push(request().await);
    }
    times
}

#[tokio::test(start_paused = true)]
async fn each_preset_answers_in_its_stated_time() {
    let everything = Range { kind: "things".into(), prefix: String::new(), limit: 1, ..Range::default() };
    for (timing, read, commit) in [(Timing::RELAY, 21, 21), (Timing::REGION, 14, 44), (Timing::FAR, 165, 230)]
    {
        assert_eq!(timing.round_trip(), ms(commit));
        let store = database(timing.with_slow_share(0.0));
        let lookups = sample(500, async || millis_of(exists(&store, "a")).await).await;
        let scans = sample(500, async || millis_of(store.scan(everything.clone())).await).await;
        let commits = sample(500, async || put(&store, &["a"]).await).await;
        for (times, figure) in [(lookups, read), (scans, read), (commits, commit)] {
            let mean = times.iter().sum::<u128>() as f64 / 500.0;
            assert!((mean / figure as f64 - 1.0).abs() < 0.02, "{mean} ms for {figure} of {timing:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn delays_spread_by_a_quarter_and_one_commit_in_a_hundred_takes_ten_times_as_long() {
    let store = database(Timing::new(ms(0), ms(8), ms(100)));
    let times = sample(10_000, async || put(&store, &["a"]).await).await;
    let (slow, usual): (Vec<u128>, Vec<u128>) = times.iter().partition(|time| **time > 125);
    assert_eq!((usual.iter().min(), usual.iter().max()), (Some(&75), Some(&125)));
    assert!((70..=130).contains(&slow.len()), "{} are slow", slow.len());
    assert!(slow.iter().all(|time| (750..=1250).contains(time)), "{slow:?}");
}

#[tokio::test(start_paused = true)]
async fn commits_to_one_entity_take_turns_in_order_and_others_go_side_by_side() {
    let store = database(STEADY);
    let shared = join_all([["a", "z"], ["z", "b"], ["c", "z"]].iter().map(|names| put(&store, names))).await;
    assert!(shared[0] + 75 <= shared[1] && shared[1] + 75 <= shared[2], "{shared:?}");
    let apart = join_all([["a"], ["b"], ["c"]].iter().map(|names| put(&store, names))).await;
    assert!(apart.iter().all(|time| *time <= 125), "{apart:?}");
}

#[tokio::test(start_paused = true)]
async fn commits_that_name_their_keys_in_opposite_orders_do_not_deadlock() {
    let store = database(STEADY);
    let commits = [["a", "b"], ["a", "b"], ["b", "a"], ["a", "a"]];
    timeout(ms(500), join_all(commits.iter().map(|names| put(&store, names)))).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_refused_commit_is_quick_once_it_has_its_turn() {
    let store = database(STEADY);
    let insert = async || {
        let began = Instant::now();
        (store.commit(write(&["a"], Expect::Absent)).await.err().map(|error| error.kind), began.elapsed())
    };
    let (won, lost) = tokio::join!(biased; insert(), insert());
    assert_eq!((won.0, lost.0, lost.1 - won.1), (None, Some(Failure::Conflict), ms(2)));
    assert_eq!(millis_of(store.commit(write(&["a"], Expect::Version(99)))).await, 2);
    assert!(millis_of(store.commit(write(&["a"], Expect::Version(1)))).await >= 75);
}

#[tokio::test(start_paused = true)]
async fn a_read_does_not_wait_for_a_commit_and_sees_it_only_when_it_ends() {
    let store = database(STEADY);
    let early = async {
        sleep(ms(50)).await;
        exists(&store, "a").await
    };
    assert!(!tokio::join!(put(&store, &["a"]), early).1);
    assert!(exists(&store, "a").await);
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_was_sent_lands_although_its_caller_gives_up() {
    let store = database(Timing::FAR.with_slow_share(0.0));
    timeout(ms(1), put(&store, &["a"])).await.unwrap_err();
    sleep(ms(200)).await;
    assert!(exists(&store, "a").await);
}

#[tokio::test(start_paused = true)]
async fn a_near_client_overtakes_a_far_one_at_the_same_database() {
    let near = database(STEADY);
    let far = near.with_timing(STEADY.with_one_way(ms(40)));
    let insert = || write(&["a"], Expect::Absent);
    let (first, second) = tokio::join!(biased; far.commit(insert()), near.commit(insert()));
    assert!(first.is_err() && second.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_store_of_one_client_sees_only_its_commits_and_they_still_take_turns() {
    let memory = MemoryStore::new();
    let (shared, watcher) = (TimedStore::new(memory.clone(), STEADY, 1), FaultyStore::new(memory));
    let watched = shared.with_store(watcher.clone());
    let (first, second) = tokio::join!(biased; put(&shared, &["a"]), put(&watched, &["a"]));
    assert!(first + 75 <= second);
    assert_eq!(watcher.usage().writes, 1);
}

#[tokio::test(start_paused = true)]
async fn a_block_holds_up_only_the_commits_that_touch_its_key() {
    let store = database(STEADY);
    store.block(key("z"), ms(5000));
    store.block(key("y"), Duration::MAX);
    let (blocked, beside, read) =
        tokio::join!(biased; put(&store, &["a", "z"]), put(&store, &["a"]), millis_of(exists(&store, "z")));
    assert!((5075..=5125).contains(&blocked) && beside <= 125 && read <= 10, "{blocked} {beside} {read}");
    assert!(put(&store, &["z"]).await <= 125);
    timeout(ms(60_000), put(&store, &["y"])).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn nothing_is_kept_for_keys_that_are_idle() {
    let store = database(STEADY);
    store.block(key("b"), ms(10));
    let commits = [["a", "b"], ["b", "c"], ["c", "d"]];
    join_all(commits.iter().map(|names| store.commit(write(names, Expect::Absent)))).await;
    let database = store.database.lock();
    assert!(database.busy.is_empty() && database.blocks.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_process_is_billed_for_what_it_asked_and_nothing_more() {
    let process = database(Timing::REGION).process();
    process.client().mutex("job").lock().await.unwrap().release().await.unwrap();
    let usage = process.usage();
    assert_eq!((usage.requests, usage.reads, usage.writes, usage.deletes), (2, 0, 1, 1));
}

#[test]
fn a_seed_replays_exactly() {
    #[tokio::main(flavor = "current_thread", start_paused = true)]
    async fn waits(seed: u64) -> Vec<u128> {
        let store = TimedStore::new(MemoryStore::new(), Timing::REGION, seed);
        let wait = async |_| millis_of(store.process().client().mutex("job").lock()).await;
        join_all((0..8).map(wait)).await
    }
    assert_eq!(waits(1), waits(1));
    assert_ne!(waits(1), waits(2));
}
