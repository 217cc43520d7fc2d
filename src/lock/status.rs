//! Describes a lock for people, from what a client has read of it.

use std::collections::BTreeSet;

use super::queue::Queue;
use super::record::{self, Place};
use crate::store::Stamp;
use crate::{Fence, Holder, Status, Waiter};

impl Status {
    pub(super) fn of(queue: &Queue) -> Self {
        let (cell, now, foreign) = (&queue.record, queue.now(), queue.record.lock().foreign);
        let holder = |holder: &record::Holder| Holder {
            owner: holder.terms.owner.to_string(),
            description: holder.terms.description.to_string(),
            mode: holder.terms.mode,
            fence: Fence(holder.fence.or(cell.version()).unwrap_or_default()),
            acquired_at: (holder.acquired != Stamp::THIS_WRITE).then(|| holder.acquired.or(now)),
            expires_at: (!foreign).then(|| holder.expires(now)),
            released: holder.released,
            grant: holder.label(),
        };
        let waiter = |place: Place| {
            let ticket = queue.tickets.get(&place).and_then(|cell| cell.ticket());
            let stored = || cell.lock().waiters.iter().find(|waiter| waiter.session == place.session);
            let owner =
                ticket.map(|ticket| &ticket.terms.owner).or_else(|| stored().map(|waiter| &waiter.owner));
            Waiter {
                owner: owner.map_or_else(String::new, ToString::to_string),
                mode: place.mode,
                since: place.since,
            }
        };
        // An heir is not a holder yet, and tickets that have let their turn pass are as good as gone.
        let mut room = record::Room::default();
        let holders = queue.holders().filter(|holder| room.admit(holder.terms.mode));
        let silent: BTreeSet<_> = queue.silent().map(|(place, _)| place).collect();
        Self {
            name: queue.name().to_owned(),
            holders: holders.map(|one| holder(&one)).collect(),
            waiters: queue
                .waiting()
                .into_iter()
                .filter(|place| !silent.contains(place))
                .map(waiter)
                .collect(),
            foreign,
            problem: None,
            as_of: now,
        }
    }
}
