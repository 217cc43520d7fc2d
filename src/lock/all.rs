//! Taking one name, or several at once.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::engine::{FIRST_ANSWER, Grant, Registry, Wait, Watcher, try_together};
use super::state::Terms;
use crate::{Error, Result};

/// For this many rounds nothing is held while waiting. That could go on for ever if the names are
/// never free together, so later rounds keep the names that sort before the busy one. Nobody ever
/// waits for a name while holding a later one, so there is no deadlock.
const POLITE_ROUNDS: u32 = 3;

/// Takes all of `names`, which are sorted and distinct.
pub(super) async fn acquire(
    registry: &Arc<Registry>,
    names: &[Arc<str>],
    terms: &Arc<Terms>,
    wait: Wait,
    watcher: Option<&Watcher>,
) -> Result<Vec<Grant>> {
    let host = &registry.link.host;
    let mut held: Vec<Grant> = Vec::new();
    let mut wait_for = names.first().filter(|_| names.len() == 1).cloned();
    let mut rounds = 0;
    // Even a fixed lease is renewed while others are still to come, or it could run out each time.
    let stopgap =
        (!terms.renews && names.len() > 1).then(|| Arc::new(Terms { renews: true, ..Terms::clone(terms) }));
    loop {
        if let Some(name) = wait_for.take() {
            held.retain(|grant| rounds > POLITE_ROUNDS && grant.seat.line.name < name);
            held.push(
                Grant::acquire(
                    registry.line(&name),
                    stopgap.as_ref().unwrap_or(terms).clone(),
                    wait,
                    watcher,
                )
                .await?,
            );
        }
        // The process may have been paused since a grant was made.
        held.retain(|grant| grant.seat.lease.deadline().is_ok());
        let is_missing = |name: &&Arc<str>| held.iter().all(|grant| grant.seat.line.name != **name);
        let missing: Vec<_> = names.iter().filter(is_missing).map(|name| registry.line(name)).collect();
        let Some(first) = missing.first().map(|line| Arc::clone(line)) else {
            if stopgap.is_some() && rounds > 1 {
                match try_join_all(held.iter().map(|grant| grant.seat.restart(terms))).await {
                    Ok(_) | Err(Error::Lost { .. }) => {}
                    Err(error) => return Err(error.into_failure()),
                }
                // The caller has not had the lock yet, so a name that is lost is only missing again.
                if held.iter().any(|grant| grant.seat.lease.deadline().is_err()) {
                    continue;
                }
            }
            return Ok(held);
        };

        let attempt =
            Box::pin(try_together(missing, stopgap.as_ref().filter(|_| rounds > 0).unwrap_or(terms), wait));
        let answer = match wait {
            Wait::Until { deadline } => {
                let limit = deadline.max(host.after(FIRST_ANSWER));
                host.before(limit, attempt).await.ok_or_else(|| first.outage())?
            }
            _ => attempt.await,
        };
        match answer {
            Ok(grants) => held.extend(grants),
            Err(Error::Busy(status)) if !wait.is_over(host) => wait_for = Some(status.name.into()),
            Err(error) => return Err(error),
        }
        rounds += 1;
    }
}
