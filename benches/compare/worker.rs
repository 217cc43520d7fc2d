//! A worker process for this library. `peers/worker.js` does the same jobs with the other locks.

use std::{
    mem,
    sync::Arc,
    time::{Duration, SystemTime},
};

use datastore_lock::{Client, Entity, Error, Guard, Key, Transaction, testing::FaultyStore};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, BufReader, stdin},
    sync::Notify,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    Fallible,
    job::{Job, Order, Report, Turn, Usage, Work},
};

/// Obeys orders until its input ends. `meter` is the client's store, if no proxy counts for it.
pub async fn serve(client: Client, meter: Option<FaultyStore>) -> Fallible<()> {
    let mut orders = BufReader::new(stdin()).lines();
    let mut kept = Vec::new();
    while let Some(order) = orders.next_line().await? {
        let report = match serde_json::from_str(&order)? {
            Order::Take(job) => take(&client, job, &mut kept).await,
            Order::Idle(seconds) => {
                let used = || meter.as_ref().map(FaultyStore::usage).unwrap_or_default();
                let before = used();
                sleep(Duration::from_secs_f64(seconds)).await;
                Report { usage: Usage::between(before, used()), ..Report::default() }
            }
            Order::Release => release(&client, mem::take(&mut kept)).await?,
        };
        println!("{}", serde_json::to_string(&report)?);
    }
    Ok(())
}

async fn release(client: &Client, guards: Vec<Guard>) -> Fallible<Report> {
    let mut report = Report::default();
    for released in join_all(guards.into_iter().map(Guard::release)).await {
        match released {
            Err(Error::Lost { .. }) => report.lost += 1,
            other => other?,
        }
    }
    client.shutdown().await;
    Ok(report)
}

struct Run {
    client: Client,
    job: Job,
    progress: Mutex<Progress>,
    done: Notify,
}

#[derive(Default)]
struct Progress {
    report: Report,
    kept: Vec<Guard>,
    finished: usize,
}

async fn take(client: &Client, job: Job, kept: &mut Vec<Guard>) -> Report {
    let run = Arc::new(Run { client: client.clone(), job, progress: Mutex::default(), done: Notify::new() });
    let mut tasks: JoinSet<()> = (0..run.job.tasks.len()).map(|index| run.clone().task(index)).collect();
    let _ = timeout(Duration::from_secs_f64(run.job.seconds), run.done.notified()).await;
    tasks.shutdown().await;
    let mut progress = run.progress.lock();
    kept.append(&mut progress.kept);
    mem::take(&mut progress.report)
}

impl Run {
    async fn task(self: Arc<Self>, index: usize) {
        let names = &self.job.tasks[index];
        let turns = if self.job.work == Work::Keep { names.len() } else { usize::MAX };
        for name in names.iter().cycle().take(turns) {
            pause(fastrand::u64(..=2 * self.job.think_ms)).await;
            match self.take_turn(name).await {
                Ok(()) => {}
                Err(Error::Lost { .. }) => self.progress.lock().report.lost += 1,
                Err(error) => {
                    eprintln!("worker: {error}");
                    std::process::exit(1);
                }
            }
            let mut progress = self.progress.lock();
            progress.finished += 1;
            if progress.finished >= self.job.grants {
                return self.done.notify_one();
            }
        }
    }

    async fn take_turn(&self, name: &str) -> Result<(), Error> {
        let mut lock = self.client.mutex(name);
        if let Some(lease) = self.job.lease_ms {
            lock = lock.ttl(Duration::from_millis(lease));
        }
        let index = {
            let turns = &mut self.progress.lock().report.turns;
            turns.push(Turn { name: name.to_owned(), asked: now(), ..Turn::default() });
            turns.len() - 1
        };
        let note = |edit: &dyn Fn(&mut Turn)| edit(&mut self.progress.lock().report.turns[index]);

        let guard = lock.lock().await?;
        note(&|turn| turn.granted = Some(now()));
        match self.job.work {
            Work::Keep => {
                self.progress.lock().kept.push(guard);
                return Ok(());
            }
            Work::Hold => {
                pause(self.job.hold_ms).await;
                note(&|turn| turn.worked = Some(now()));
                guard.release().await?;
            }
            Work::Update => {
                let update = guard.transact(async |tx| {
                    let count = increment(tx, name).await?;
                    note(&|turn| (turn.count, turn.worked) = (Some(count), Some(now())));
                    Ok::<_, Error>(())
                });
                // Boxed, so that the tasks that only keep locks do not carry its size.
                Box::pin(update).await?;
            }
        }
        note(&|turn| turn.released = Some(now()));
        Ok(())
    }
}

pub async fn increment(tx: &Transaction, name: &str) -> Result<i64, Error> {
    let key = Key::new("counters", name);
    let mut counter = tx.get(&key).await?.unwrap_or_else(|| Entity::new(key));
    let count = counter.get::<i64>("count")?.unwrap_or(0) + 1;
    counter.set("count", count);
    tx.put(counter);
    Ok(count)
}

/// Tokio's timer would round a pause of zero up to a millisecond.
async fn pause(milliseconds: u64) {
    if milliseconds > 0 {
        sleep(Duration::from_millis(milliseconds)).await;
    }
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("the clock should be past 1970").as_secs_f64()
}
