//! What the clients of each workload do.

use std::sync::Arc;
use std::time::Duration;

use datastore_lock::rate_limit::Quota;
use datastore_lock::testing::{FaultyStore, MemoryStore, TimedStore, Timing};
use datastore_lock::{Client, Key, Lock, Timestamp};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::case::{Case, Workload};
use crate::figures::{Call, Figures, Log};

/// For how long clients go on asking.
const SPAN: Duration = Duration::from_mins(1);
const GIVE_UP: Duration = Duration::from_mins(10);
/// Paused time moves only while every task sleeps, so no loop may go round in less.
const TICK: Duration = Duration::from_millis(1);
/// Fixed, so that the time of day changes no figure.
const EPOCH: Timestamp = Timestamp::constant(1_800_000_000, 0);
const NAME: &str = "a";

#[tokio::main(flavor = "current_thread", start_paused = true)]
pub async fn run(case: &Case) -> Figures {
    let database = TimedStore::new(MemoryStore::starting_at(EPOCH), case.timing, case.seed);
    let (log, began) = (Arc::<Mutex<Log>>::default(), Instant::now());
    let (mut processes, mut work) = (Vec::new(), JoinSet::new());
    for index in 0..case.clients {
        let is_rival = matches!(case.workload, Workload::Distant | Workload::DistantLimit) && index > 0;
        let process = database.with_timing(if is_rival { Timing::REGION } else { case.timing }).process();
        let caller =
            Caller { client: process.client(), log: log.clone(), began, hold: case.hold, counts: !is_rival };
        work.spawn(caller.play(*case, index, process.clone(), database.clone()));
        processes.push(process);
    }
    let unfinished = timeout(GIVE_UP, work.join_all()).await.is_err();

    let mut log = log.lock();
    log.errors += u32::from(unfinished);
    let span = if case.workload == Workload::Herd { began.elapsed() } else { SPAN };
    let usages: Vec<_> = processes.iter().map(FaultyStore::usage).collect();
    Figures::new(&log, &usages, span, case.timing.round_trip())
}

#[derive(Clone)]
struct Caller {
    client: Client,
    log: Arc<Mutex<Log>>,
    began: Instant,
    hold: Duration,
    /// Whether its grants count. Its errors, releases and bill always do.
    counts: bool,
}

impl Caller {
    async fn play(self, case: Case, index: u32, process: FaultyStore, database: TimedStore) {
        let (client, clients) = (&self.client, case.clients);
        match case.workload {
            Workload::Loop | Workload::Distant => self.turns(client.mutex(NAME), 1).await,
            Workload::Herd => self.turn(client.mutex(NAME), 1).await,
            Workload::Readers => self.turns(client.rw_lock(NAME).read(), clients).await,
            Workload::Permits => self.turns(client.semaphore(NAME, clients / 2), clients / 2).await,
            Workload::Holders => {
                sleep(Duration::from_millis(500) * index).await;
                self.turn(client.semaphore(NAME, clients), clients).await;
            }
            Workload::Outage if index == 0 => {
                Self { hold: SPAN, ..self.clone() }.turn(client.mutex(NAME), 1).await;
            }
            Workload::Outage => self.wait_through_an_outage(&process).await,
            Workload::Blocked => self.hold_beside_a_blocked_name(index, &database).await,
            Workload::DistantLimit => self.check_a_limit().await,
        }
    }

    /// Takes, holds and releases `lock`, which has `room` for so many holders.
    async fn turn(&self, lock: Lock, room: u32) {
        let asked = self.began.elapsed();
        let Ok(guard) = lock.lock().await else { return self.failed() };
        self.granted(asked);
        {
            let mut log = self.log.lock();
            log.holders += 1;
            assert!(log.holders <= room, "{} holders at once", log.holders);
        }
        let lost = timeout(self.hold, guard.lost()).await.is_ok();
        self.log.lock().holders -= 1;
        let ended = Instant::now();
        if guard.release().await.is_err() || lost {
            self.failed();
        }
        self.log.lock().releases.push(ended.elapsed());
    }

    async fn turns(&self, lock: Lock, room: u32) {
        while self.began.elapsed() < SPAN {
            let asked = Instant::now();
            self.turn(lock.clone(), room).await;
            if asked.elapsed().is_zero() {
                sleep(TICK).await;
            }
        }
    }

    async fn wait_through_an_outage(&self, process: &FaultyStore) {
        sleep(Duration::from_secs(2)).await;
        let outage = async {
            sleep(Duration::from_secs(5)).await;
            process.cut();
            sleep(SPAN).await;
            process.heal();
        };
        tokio::join!(self.turn(self.client.mutex(NAME), 1), outage);
    }

    async fn hold_beside_a_blocked_name(&self, index: u32, database: &TimedStore) {
        let mutex = |name: u32| self.client.mutex(format!("{index}/{name}"));
        let others = join_all((1..100).map(|name| self.turn(mutex(name), u32::MAX)));
        let first = async {
            let _guard = mutex(0).lock().await;
            database.block(Key::new("locks", "0/0"), Duration::from_secs(35));
            sleep(self.hold).await;
        };
        tokio::join!(others, first);
    }

    async fn check_a_limit(&self) {
        let limiter = self.client.rate_limiter(NAME, Quota::token_bucket(1_000_000, Duration::from_secs(1)));
        let mut calls = JoinSet::new();
        while self.began.elapsed() < SPAN {
            let (caller, limiter, asked) = (self.clone(), limiter.clone(), self.began.elapsed());
            calls.spawn(async move {
                match limiter.check("key").await {
                    Ok(decision) if decision.is_admitted() => caller.granted(asked),
                    _ => caller.failed(),
                }
            });
            sleep(self.hold.max(TICK)).await;
        }
        calls.join_all().await;
    }

    fn granted(&self, asked: Duration) {
        if self.counts {
            self.log.lock().calls.push(Call { asked, granted: self.began.elapsed() });
        }
    }

    fn failed(&self) {
        self.log.lock().errors += 1;
    }
}
