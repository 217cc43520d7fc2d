//! One simulated process, and what its tasks do.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use datastore_lock::testing::{self, FaultyStore};
use datastore_lock::{Client, Error};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use crate::ledger::Database;
use crate::plan::Workload;
use crate::world::{World, trace};
use crate::{cache, idempotency, limits, locks};

/// A client's seed ends in its number, and its owner in its seed.
const MOST_CLIENTS: u64 = 1000;

pub fn client_of(owner: &str) -> usize {
    (owner.trim_start_matches("client-").parse::<u64>().unwrap() % MOST_CLIENTS) as usize
}

#[derive(Clone)]
pub struct Actor {
    pub world: Arc<World>,
    pub id: usize,
    pub store: FaultyStore,
    pub client: Client,
}

/// How a caller's own work ends badly.
#[derive(Debug)]
pub enum Failed {
    OnPurpose,
    Library(Error),
}

impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

impl Actor {
    pub fn new(world: &Arc<World>, database: &Database, id: usize) -> Self {
        let store = database.connect(world, id);
        let seed = (world.dice.seed() >> 32) * MOST_CLIENTS + id as u64;
        let client = testing::client(store.clone(), store.clock(world.clocks[id].clone()), seed);
        Self { world: world.clone(), id, store, client }
    }

    /// One task's operations. `operator` is another process.
    pub async fn task(self, operator: Self) {
        let World { plan, dice, .. } = &*self.world;
        let rounds = async {
            for _ in 0..plan.rounds {
                self.spend(plan.rest).await;
                let operation = match dice.pick(&plan.workloads) {
                    Workload::Locks => locks::operation(&self, &operator).boxed_local(),
                    Workload::Idempotency => idempotency::operation(&self).boxed_local(),
                    Workload::Limiter => limits::operation(&self).boxed_local(),
                    Workload::Counter => limits::add(&self).boxed_local(),
                    Workload::Cache => cache::operation(&self).boxed_local(),
                };
                if dice.chance(plan.cancel) { self.cancel(operation).await } else { operation.await }
            }
        };
        self.store.run(rounds).await;
    }

    /// The last operations, once the faults are over.
    pub async fn finale(&self) {
        for workload in &self.world.plan.workloads {
            match workload {
                Workload::Locks => locks::finale(self).await,
                Workload::Idempotency => idempotency::finale(self).await,
                Workload::Limiter => limits::operation(self).await,
                Workload::Counter => limits::finale(self).await,
                Workload::Cache => cache::finale(self).await,
            }
        }
    }

    pub async fn work(&self) {
        self.spend(self.world.dice.pick(&self.world.plan.work)).await;
    }

    /// Lets up to `most` pass. If that is no time at all, other tasks may still get a turn.
    pub async fn spend(&self, most: Duration) {
        match self.world.dice.up_to(most) {
            Duration::ZERO if self.world.dice.chance(0.5) => {}
            Duration::ZERO => tokio::task::yield_now().await,
            span => tokio::time::sleep(span).await,
        }
    }

    /// Drops `operation` when it has been woken some number of times, or after some time.
    async fn cancel(&self, mut operation: LocalBoxFuture<'_, ()>) {
        let World { plan, dice, .. } = &*self.world;
        let mut polls = dice.number(1..=8);
        let limited = poll_fn(|context| match polls.checked_sub(1) {
            Some(left) => {
                polls = left;
                operation.poll_unpin(context).map(|()| true)
            }
            None => Poll::Ready(false),
        });
        let finished = tokio::select! {
            biased;
            finished = limited => finished,
            () = self.spend(dice.pick(&[plan.latency * 6, plan.lease, plan.lease * 10])) => false,
        };
        if !finished {
            trace!(self.world, self.id, "cancels");
            self.world.saw("fault: cancellation");
        }
    }
}
