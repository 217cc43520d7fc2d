//! Taking one name, or several at once.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::grant::{Grant, Watcher};
use super::record::Terms;
use super::session::Registry;
use crate::host::Moment;
use crate::lease::lease_too_short;
use crate::outage::Outage;
use crate::{Error, Result};

/// For this many waits nothing is held. That could go on for ever if the names are never free
/// together, so later ones keep the names that sort before the busy one. Nobody ever waits for a
/// name while holding a later one, so there is no deadlock.
const POLITE_WAITS: u32 = 3;
/// If grants run out this often, with no rival and no outage to explain it, the lease is too short.
const MAX_LOSSES: u32 = 6;

/// Takes all of `names`, which are sorted and distinct.
pub(super) async fn acquire(
    registry: &Arc<Registry>,
    names: &[Arc<str>],
    terms: &Arc<Terms>,
    deadline: Moment,
    watcher: Option<&Watcher>,
) -> Result<Vec<Grant>> {
    let (host, mut held) = (&registry.link.host, Vec::<Grant>::new());
    let (mut wait_for, mut waits) = (names.first().filter(|_| names.len() == 1).cloned(), 0);
    // Even a fixed lease is renewed while others are still to come, or it could run out each time.
    let needs_stopgap = !terms.renews && names.len() > 1;
    let stopgap =
        if needs_stopgap { Arc::new(Terms { renews: true, ..Terms::clone(terms) }) } else { terms.clone() };
    let (mut is_first_try, mut losses, mut outage) = (true, 0, Outage::default());
    loop {
        if let Some(name) = wait_for.take() {
            waits += 1;
            held.retain(|grant| waits > POLITE_WAITS && grant.hold.session.name < name);
            match Grant::acquire(registry, &name, &stopgap, (deadline, true), watcher).await {
                Err(Error::Lost { .. }) if names.len() == 1 => {
                    return Err(lease_too_short(&name, terms.lease));
                }
                Err(Error::Lost { .. }) => losses += 1,
                Err(error) if names.len() > 1 && Outage::explains(&error) && host.now() < deadline => {}
                grant => held.push(grant?),
            }
        }
        // The process may have been paused since a grant was made.
        losses += u32::from(held.extract_if(.., |grant| grant.hold.lease.deadline().is_err()).count() > 0);
        if losses >= MAX_LOSSES {
            return Err(lease_too_short(&names[0], terms.lease));
        }
        let held_names: BTreeSet<_> = held.iter().map(|grant| grant.hold.session.name.clone()).collect();
        let missing: Vec<_> = names.iter().filter(|name| !held_names.contains(*name)).collect();
        let round = async {
            if names.len() == 1 && !missing.is_empty() {
                wait_for = names.first().cloned();
            } else if !missing.is_empty() {
                let terms = if std::mem::take(&mut is_first_try) { terms } else { &stopgap };
                match Box::pin(Grant::acquire_together(registry, &missing, terms, deadline)).await? {
                    Ok(grants) => held.extend(grants),
                    Err(name) => {
                        held.push(Grant::acquire(registry, &name, &stopgap, (deadline, false), None).await?)
                    }
                }
            } else if held.iter().any(|grant| grant.hold.renews() != terms.renews) {
                try_join_all(held.iter().map(|grant| grant.hold.restart(terms))).await?;
            } else {
                return Ok(true);
            }
            Ok(false)
        };
        match round.await {
            Ok(true) => return Ok(held),
            Ok(false) => {}
            // The caller has not had the lock yet, so a name that is lost is only missing again.
            Err(Error::Lost { .. }) => losses += 1,
            Err(Error::Busy(status)) if host.now() < deadline => {
                (wait_for, losses) = (Some(status.name.into()), 0)
            }
            Err(error) if waits > 0 => {
                (held, losses) = (Vec::new(), 0);
                outage.sit_out(host, error.into_failure(), deadline).await?;
            }
            Err(error) => return Err(error.into_failure()),
        }
    }
}
