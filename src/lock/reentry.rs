//! What the running future holds already.
//!
//! The scope belongs to a future, not to a task or a thread, so neither a future beside it nor a
//! task spawned from it inherits anything.

use std::sync::Arc;

use super::engine::{Registry, Seated};
use super::guard::{Part, Turn};
use super::state::Mode;
use crate::{Error, Result, Transaction};

tokio::task_local! {
    static SCOPE: Arc<Scope>;
}

struct Scope {
    outer: Option<Arc<Scope>>,
    seats: Vec<(Seated, Turn)>,
    transaction: Option<Transaction>,
}

impl Scope {
    fn seat(&self, registry: &Arc<Registry>, name: &str) -> Option<&(Seated, Turn)> {
        self.seats
            .iter()
            .find(|(seat, _)| Arc::ptr_eq(&seat.line.registry, registry) && *seat.line.name == *name)
    }
}

/// The first answer that `ask` gives, from the innermost scope outwards.
fn search<T>(ask: impl Fn(&Scope) -> Option<T>) -> Option<T> {
    let find = |innermost: &Arc<Scope>| {
        std::iter::successors(Some(&**innermost), |scope| scope.outer.as_deref()).find_map(ask)
    };
    SCOPE.try_with(find).ok().flatten()
}

/// Runs `work` as the holder of `parts`.
pub(super) async fn within<T>(
    parts: &[Part],
    transaction: Option<Transaction>,
    work: impl Future<Output = T>,
) -> T {
    let seats = parts.iter().map(|part| (part.seat.clone(), part.turn.clone())).collect();
    SCOPE.scope(Arc::new(Scope { outer: SCOPE.try_with(Arc::clone).ok(), seats, transaction }), work).await
}

/// Re-enters `name`, if the running future holds it.
pub(super) fn enter(registry: &Arc<Registry>, name: &str, wanted: Mode) -> Result<Option<Part>> {
    let Some((seat, turn)) = search(|scope| scope.seat(registry, name).cloned()) else { return Ok(None) };
    seat.lease.check()?;
    match (seat.mode, wanted) {
        (Mode::Shared, Mode::Exclusive) => Err(Error::Invalid(format!(
            "the write side of {name:?} was asked for inside its read side, which would wait for ever"
        ))),
        (held, wanted) if held.clashes_with(wanted) => Err(super::engine::mismatch(name, held, wanted)),
        _ => Ok(Some(Part::reentering(seat, turn))),
    }
}

/// The enclosing transaction that runs under all of `parts`, if there is one.
pub(super) fn transaction_covering(parts: &[Part]) -> Option<Transaction> {
    search(|scope| {
        let covers = |Part { seat, .. }: &Part| {
            scope.seats.iter().any(|(held, _)| Arc::ptr_eq(&held.lease, &seat.lease))
        };
        scope.transaction.as_ref().filter(|_| parts.iter().all(covers)).map(Transaction::share)
    })
}
