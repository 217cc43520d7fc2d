//! One worker as the test sees it, and the faults that strike it.

use std::{env, os::unix::process::ExitStatusExt, process::Stdio, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::{Notify, watch},
    task::JoinHandle,
    time::sleep,
};

use crate::{
    WORKER_ENTRY,
    faults::{Fault, Freezer, Tally, between, rest, strip_preconditions, until},
    history::{Call, Event, Log, Outcome, Workload},
    run::Flaw,
    support::{Action, Backend, Method, Proxy, Target},
    timing::{lease, round_trip},
    worker::{DAWDLE, SETUP_VARIABLE, Setup},
};

/// A worker's place, with its own way to the emulator. It outlasts the processes that fill it.
pub struct Post {
    index: usize,
    proxy: Proxy,
    /// Behind `proxy`, so that it also sees the requests that a fault strikes.
    _leak_stopper: Option<Proxy>,
    target: Target,
    setup: Setup,
    log: Arc<Mutex<Log>>,
    tally: Tally,
}

impl Post {
    pub fn new(index: usize, target: &Target, setup: Setup, log: Arc<Mutex<Log>>, tally: Tally) -> Self {
        let stopper = (target.backend == Backend::Legacy).then(|| leak_stopper(target));
        let proxy = stopper.as_ref().map_or_else(|| target.proxy(), |next| target.through(next).proxy());
        proxy.set_delay(round_trip() / 2);
        let target = target.through(&proxy);
        let post = Self { index, target, proxy, _leak_stopper: stopper, setup, log, tally };
        post.spoil_requests();
        post
    }

    pub fn heal(&self) {
        self.proxy.heal();
    }

    fn spoil_requests(&self) {
        let (tally, flaw) = (self.tally.clone(), self.setup.flaw);
        self.proxy.heal();
        self.proxy.set_rule(move |_| match flaw {
            Some(Flaw::IgnoredPreconditions) => Action::rewrite_request(strip_preconditions),
            Some(_) => Action::Pass,
            None => tally.random_action(),
        });
    }

    pub fn start_worker(&self) -> Worker {
        let mut process = Command::from(self.target.command(env::current_exe().unwrap()))
            .args([WORKER_ENTRY, "--exact", "--ignored", "--nocapture"])
            .env(SETUP_VARIABLE, serde_json::to_string(&self.setup).unwrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let (input, output) = (process.stdin.take().unwrap(), process.stdout.take().unwrap());
        let dawdling = Arc::new(Notify::new());
        let listener = tokio::spawn(listen(output, self.index, self.log.clone(), dawdling.clone()));
        Worker { process, input, listener, dawdling }
    }

    /// Strikes the worker again and again, each time inside a critical section.
    pub async fn harass(&self, worker: &mut Worker, mut is_over: watch::Receiver<bool>) {
        // The posts share these out, so that even a short run has them all.
        let openings = [
            (Fault::Pause, Workload::Fenced),
            (Fault::Pause, Workload::Counter),
            (Fault::Kill, Workload::Payments),
            (Fault::Partition, Workload::Transfers),
            (Fault::Pause, Workload::Fenced),
        ];
        let (mut fault, mut aim) = openings[self.index % openings.len()];
        let mut second = Some((Fault::Pause, [Workload::Editions, Workload::Permits][self.index % 2]));
        let mut pause = lease() * (self.index as u32 + 1);
        while rest(pause, &mut is_over).await {
            let freezer = (fault == Fault::Pause).then(|| Freezer::new(worker.process.id().unwrap() as i32));
            tokio::select! {
                () = worker.catch_in(aim) => {}
                _ = is_over.wait_for(|&over| over) => return,
            }
            self.tally.add(fault);
            if let Some(freezer) = freezer {
                freezer.freeze();
                self.outlast_lease(aim).await;
            } else if fault == Fault::Kill {
                // About when the section ends, so that some kills fall into its commit.
                sleep(DAWDLE.mul_f64(0.9 + fastrand::f64() / 5.0) + between(Duration::ZERO, round_trip()))
                    .await;
                worker.kill().await;
                *worker = self.start_worker();
            } else {
                sleep(between(Duration::ZERO, DAWDLE * 2)).await;
                self.proxy.cut();
                sleep(between(lease() / 2, lease() * 4)).await;
                self.spoil_requests();
            }
            let random = fastrand::choice(Fault::OF_WORKERS).zip(fastrand::choice(Workload::ALL));
            (fault, aim) = second.take().or(random).unwrap();
            pause = between(lease() * 2, lease() * 10);
        }
    }

    /// Waits until the lease has run out, and if possible until someone else has used the lock.
    async fn outlast_lease(&self, workload: Workload) {
        let acknowledged = || self.log.lock().acknowledged.get(&workload).copied();
        sleep(lease()).await;
        let before = acknowledged();
        until(lease() * 5, || acknowledged() > before).await;
    }
}

/// A proxy that keeps the legacy emulator's heap from filling.
///
/// That emulator opens a transaction for each ancestor query and leaves it open, and the next write
/// to the group copies the project's entities for it. It opens none for an `EVENTUAL` query, whose
/// answer is just as current, because in Datastore mode it applies each commit at once.
fn leak_stopper(target: &Target) -> Proxy {
    let proxy = target.proxy();
    proxy.set_rule(|request| match request.method {
        Method::RunQuery if request.body.get("readOptions").is_none() => {
            Action::rewrite_request(|query| query["readOptions"] = json!({"readConsistency": "EVENTUAL"}))
        }
        _ => Action::Pass,
    });
    proxy
}

pub struct Worker {
    process: Child,
    input: ChildStdin,
    listener: JoinHandle<()>,
    dawdling: Arc<Notify>,
}

impl Worker {
    /// Returns once the worker is in a critical section of `workload`, where it will stay for a moment.
    async fn catch_in(&mut self, workload: Workload) {
        let wish = serde_json::to_string(&workload).unwrap() + "\n";
        self.input.write_all(wish.as_bytes()).await.expect("the worker should be running");
        self.dawdling.notified().await;
    }

    /// Returns once all that it printed is in the log.
    pub async fn kill(&mut self) {
        self.process.start_kill().unwrap();
        let status = self.process.wait().await.unwrap();
        assert_eq!(status.signal(), Some(nix::libc::SIGKILL), "a worker had ended by itself: {status}");
        (&mut self.listener).await.unwrap();
    }
}

async fn listen(output: ChildStdout, worker: usize, log: Arc<Mutex<Log>>, dawdling: Arc<Notify>) {
    let mut lines = BufReader::new(output).lines();
    while let Some(line) = lines.next_line().await.unwrap() {
        if !line.starts_with('{') {
            continue;
        }
        let Log { calls, acknowledged, faults_are_over } = &mut *log.lock();
        match serde_json::from_str(&line).unwrap() {
            Event::Began { call, workload, operation } => {
                let outcome = Outcome::Unknown("killed".to_owned());
                calls.insert(
                    call,
                    Call { worker, workload, operation, outcome, began_after_faults: *faults_are_over },
                );
            }
            Event::Dawdling {} => dawdling.notify_one(),
            Event::Ended { call, outcome } => {
                let call = calls.get_mut(&call).unwrap();
                if matches!(outcome, Outcome::Acknowledged(_)) {
                    *acknowledged.entry(call.workload).or_default() += 1;
                }
                call.outcome = outcome;
            }
        }
    }
}
