//! One call of each workload, as a worker process makes it.
//!
//! An operation on Datastore also writes a journal entity of its own name, in the same commit.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::SystemTime,
};

use datastore_lock::{
    Client, Entity, Error, Key, Result, Transaction,
    idempotency::{IfInterrupted, Operation},
};

use crate::{
    history::{Effect, Event, Outcome, Workload},
    outside::{self, Request},
    run::Flaw,
    timing::{lease, patience},
    worker::{Setup, emit, linger},
};

pub const COUNTER: &str = "counter";
pub const EDITION: &str = "edition";
pub const PERMITS: u32 = 2;
pub const ACCOUNTS: usize = 6;
pub const MERCHANTS: usize = 4;
/// Each entity of this kind has a `total`, which is 0 while it is absent.
pub const TOTALS: &str = "totals";

pub fn account(index: usize) -> String {
    format!("account-{index}")
}

pub fn merchant(index: usize) -> String {
    format!("merchant-{index}")
}

pub fn journal_kind(workload: Workload) -> String {
    format!("journal-{workload:?}")
}

pub struct Caller {
    pub client: Client,
    pub setup: Setup,
    pub workload: Workload,
}

impl Caller {
    pub async fn call(&self) {
        let call = fastrand::u64(..);
        let operation = match self.workload {
            // One of the last few ticks, so that duplicates come both during a run and after it.
            Workload::Payments | Workload::Charges => {
                let tick = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() / (lease() / 5).as_millis();
                (tick - fastrand::u128(..4)).to_string()
            }
            _ => format!("{call:016x}"),
        };
        emit(&Event::Began { call, workload: self.workload, operation: operation.clone() });
        let outcome = match self.workload {
            Workload::Counter => self.add(&operation, vec![(COUNTER.to_owned(), 1)]).await,
            Workload::Transfers => self.add(&operation, random_transfer()).await,
            Workload::Fenced => self.append(&operation).await,
            Workload::Payments => self.pay(&operation).await,
            Workload::Charges => self.charge(&operation).await,
            Workload::Editions if fastrand::u8(..3) == 0 => {
                self.add(&operation, vec![(EDITION.to_owned(), 1)]).await
            }
            Workload::Editions => self.reprint(&operation).await,
            Workload::Permits => self.visit(&operation).await,
        };
        emit(&Event::Ended { call, outcome: outcome.unwrap_or_else(|error| self.classify(error)) });
    }

    /// Adds to totals under their locks, and acknowledges the new value of the first.
    async fn add(&self, operation: &str, amounts: Vec<(String, i64)>) -> Result<Outcome> {
        let lock = match &amounts[..] {
            [(name, _)] if name == EDITION => self.client.rw_lock(name).write(),
            [(name, _)] => self.client.mutex(name),
            _ => self.client.lock_all(amounts.iter().map(|(name, _)| name)),
        };
        let guard = lock.ttl(lease()).lock_timeout(patience()).await?;
        let write = |tx: &Transaction, totals: Vec<i64>| {
            self.record(
                tx,
                operation,
                &amounts,
                &totals,
                Effect { times: 1, value: totals[0] + amounts[0].1 },
            )
        };
        let value = if self.setup.flaw == Some(Flaw::ReleaseBeforeCommit) {
            let totals = self.read(None, &amounts).await?;
            guard.release().await?;
            tokio::time::sleep(lease() / 2).await;
            self.client.mutex(operation).transact(async |tx| Ok::<_, Error>(write(tx, totals))).await?
        } else {
            let work = async |tx: &Transaction| {
                // A transaction checks its own reads. Other reads have only the lock to protect them.
                let totals = self.read(fastrand::bool().then_some(tx), &amounts).await?;
                linger(self.workload).await;
                Ok::<_, Error>(write(tx, totals))
            };
            guard.transact(work).await?
        };
        Ok(Outcome::Acknowledged(value))
    }

    /// Writes the total back as it was, which is harmless only while no writer gets in.
    async fn reprint(&self, operation: &str) -> Result<Outcome> {
        let name = if self.setup.flaw == Some(Flaw::LooseSharing) { "another" } else { EDITION };
        let guard = self.client.rw_lock(name).read().ttl(lease()).lock_timeout(patience()).await?;
        let amounts = [(EDITION.to_owned(), 0)];
        let work = async |tx: &Transaction| {
            // Outside the transaction, so that only the lock protects it.
            let totals = self.read(None, &amounts).await?;
            linger(self.workload).await;
            Ok::<_, Error>(self.record(
                tx,
                operation,
                &amounts,
                &totals,
                Effect { times: 1, value: totals[0] },
            ))
        };
        Ok(Outcome::Acknowledged(guard.transact(work).await?))
    }

    async fn visit(&self, operation: &str) -> Result<Outcome> {
        let permits = if self.setup.flaw == Some(Flaw::LooseSharing) { 100 } else { PERMITS };
        let guard = self.client.semaphore("permits", permits).ttl(lease()).lock_timeout(patience()).await?;
        let pass =
            || outside::ask(self.setup.outside, Request::Turnstile { operation: operation.to_owned() });
        let work = async |tx: &Transaction| {
            pass().await;
            // Long enough that more would be inside if they could.
            tokio::time::sleep(lease() / 5).await;
            linger(self.workload).await;
            pass().await;
            Ok::<_, Error>(self.record(tx, operation, &[], &[], Effect { times: 1, value: 1 }))
        };
        Ok(Outcome::Acknowledged(guard.transact(work).await?))
    }

    /// It never asks whether it still holds the lock before it writes: that is the fence's job.
    async fn append(&self, operation: &str) -> Result<Outcome> {
        let guard = self.client.mutex("outside").ttl(lease()).lock_timeout(patience()).await?;
        let fence = (self.setup.flaw != Some(Flaw::NoFence)).then(|| guard.fence().get());
        let mut version = outside::ask(self.setup.outside, Request::Read { fence }).await;
        if let Some(base) = version {
            linger(self.workload).await;
            let write = Request::Write { fence, base, operation: operation.to_owned() };
            version = outside::ask(self.setup.outside, write).await;
        }
        Ok(match version {
            Some(version) => Outcome::Acknowledged(version as i64),
            None if guard.is_held() => Outcome::Wrong("a higher fence than a valid guard's".to_owned()),
            None => Outcome::Refused("stale fence".to_owned()),
        })
    }

    async fn pay(&self, operation: &str) -> Result<Outcome> {
        let amounts = [(merchant(fastrand::usize(..MERCHANTS)), fastrand::i64(1..100))];
        let work = async |tx: &Transaction| {
            let earlier = tx.get(&Key::new(journal_kind(self.workload), operation)).await?;
            let effect = Effect { times: number(earlier, "times")? + 1, value: fastrand::i64(1..) };
            let totals = self.read(Some(tx), &amounts).await?;
            linger(self.workload).await;
            Ok::<_, Error>(self.record(tx, operation, &amounts, &totals, effect))
        };
        Ok(Outcome::Acknowledged(self.idempotent(operation).transact(work).await?.into_value()))
    }

    async fn charge(&self, operation: &str) -> Result<Outcome> {
        let started = AtomicBool::new(false);
        let work = async |_: &_| {
            started.store(true, Ordering::Relaxed);
            let receipt = fastrand::i64(1..);
            outside::ask(self.setup.outside, Request::Charge { operation: operation.to_owned(), receipt })
                .await;
            linger(self.workload).await;
            Ok::<_, Error>(receipt)
        };
        match self.idempotent(operation).run(IfInterrupted::Refuse, work).await {
            Err(Error::Lost { .. }) if started.into_inner() => Ok(Outcome::Unknown("interrupted".to_owned())),
            result => Ok(Outcome::Acknowledged(result?.into_value())),
        }
    }

    fn idempotent(&self, operation: &str) -> Operation<i64> {
        let scope = self.client.idempotency(format!("{:?}", self.workload)).lease(lease());
        scope.key(operation).wait_at_most(patience())
    }

    async fn read(&self, tx: Option<&Transaction>, amounts: &[(String, i64)]) -> Result<Vec<i64>> {
        let mut totals = Vec::new();
        for (name, _) in amounts {
            let key = Key::new(TOTALS, name);
            let found = match tx {
                Some(tx) => tx.get(&key).await?,
                None => self.client.get(&key).await?,
            };
            totals.push(number(found, "total")?);
        }
        Ok(totals)
    }

    /// Writes the new totals, and the journal entity, which has a property for each amount.
    fn record(
        &self,
        tx: &Transaction,
        operation: &str,
        amounts: &[(String, i64)],
        totals: &[i64],
        effect: Effect,
    ) -> i64 {
        let mut journal = Entity::new(Key::new(journal_kind(self.workload), operation));
        journal.set_unindexed("times", effect.times).set_unindexed("value", effect.value);
        for ((name, amount), total) in amounts.iter().zip(totals) {
            journal.set_unindexed(name, *amount);
            let mut entity = Entity::new(Key::new(TOTALS, name));
            entity.set_unindexed("total", total + amount);
            tx.put(entity);
        }
        tx.put(journal);
        effect.value
    }

    fn classify(&self, error: Error) -> Outcome {
        let reason = match error {
            Error::OutcomeUnknown(_) => return Outcome::Unknown("no answer".to_owned()),
            Error::Busy(_) | Error::InProgress { .. } => "busy",
            Error::Lost { .. } => "lost",
            Error::Unavailable(_) => "unavailable",
            // Merchants' totals have no lock. Under a lock, a conflict means a second writer.
            Error::Conflict(_) if self.workload == Workload::Payments => "conflict",
            Error::Interrupted { .. } if self.workload == Workload::Charges => "interrupted earlier",
            other => return Outcome::Wrong(other.to_string()),
        };
        Outcome::Refused(reason.to_owned())
    }
}

/// Between two accounts in either order, so that naive locking would deadlock.
fn random_transfer() -> Vec<(String, i64)> {
    let (from, amount) = (fastrand::usize(..ACCOUNTS), fastrand::i64(1..1000));
    let to = (from + fastrand::usize(1..ACCOUNTS)) % ACCOUNTS;
    vec![(account(from), -amount), (account(to), amount)]
}

fn number(entity: Option<Entity>, property: &str) -> Result<i64> {
    Ok(entity.map(|entity| entity.get(property)).transpose()?.flatten().unwrap_or(0))
}
