//! A worker process: this test binary, started again with a variable that says so.

use std::{env, io, net::SocketAddr, panic, process, time::Duration};

use datastore_lock::ClientBuilder;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    history::{Event, Workload},
    run::Flaw,
    timing::lease,
    workloads::Caller,
};

pub const SETUP_VARIABLE: &str = "DSLOCK_CHAOS_WORKER";

/// Long enough for a signal to arrive on a busy machine.
pub const DAWDLE: Duration = Duration::from_millis(250);

/// Each line of input names a workload, whose next critical section the test wants to strike.
static DAWDLE_IN: Mutex<Option<Workload>> = Mutex::new(None);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Setup {
    pub outside: SocketAddr,
    pub flaw: Option<Flaw>,
}

/// In a worker it never returns, and the process ends when its input does: also when the test dies.
pub async fn take_over_if_asked() {
    let Ok(setup) = env::var(SETUP_VARIABLE) else { return };
    let setup: Setup = serde_json::from_str(&setup).unwrap();
    // A panic in one of the library's background tasks must not pass unseen.
    panic::set_hook(Box::new(|panic| {
        let _ = io::Write::write_all(&mut io::stderr(), format!("a worker {panic}\n").as_bytes());
        process::exit(101);
    }));
    std::thread::spawn(|| {
        for line in io::stdin().lines().map_while(Result::ok) {
            *DAWDLE_IN.lock() = serde_json::from_str(&line).unwrap();
        }
        process::exit(0);
    });
    // Ends the line that the test harness has begun.
    println!();

    // Short patience, so that faults outlast it and calls end in every way that they can.
    let client = ClientBuilder::from_env().request_timeout(lease()).retry_for(lease()).build().await.unwrap();
    let call_forever = async |workload| {
        let caller = Caller { client: client.clone(), setup, workload };
        loop {
            caller.call().await;
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..200))).await;
        }
    };
    // A second counter makes the tasks of one process hand the lock to each other.
    join_all(Workload::ALL.into_iter().chain([Workload::Counter]).map(call_forever)).await;
}

/// Spends some time in a critical section.
pub async fn linger(workload: Workload) {
    let mut time = Duration::from_millis(fastrand::u64(..20));
    if DAWDLE_IN.lock().take_if(|wanted| *wanted == workload).is_some() {
        emit(&Event::Dawdling {});
        time = DAWDLE;
    }
    tokio::time::sleep(time).await;
}

/// The line is in the pipe when this returns, so a kill cannot lose it.
pub fn emit(event: &Event) {
    println!("{}", serde_json::to_string(event).unwrap());
}
