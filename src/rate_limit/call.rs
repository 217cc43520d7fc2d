//! One call of a limiter or a counter while it awaits its answer: its cost, its deadline and its caller.

use std::time::Duration;

use tokio::sync::oneshot;

use super::Decision;
use crate::Result;
use crate::host::Moment;

/// However short its timeout, a new waiter gets this long to win a write against other clients.
const MIN_FIRST_WAIT: Duration = Duration::from_secs(1);

/// What a call asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallKind {
    Check,
    /// Waits for its permits, and is refused only when this time is up.
    Wait(Duration),
    Reset,
}

pub(super) struct Call {
    pub(super) cost: u64,
    pub(super) kind: CallKind,
    made: Moment,
    /// Whether it has had to wait for permits, and so outlasts an outage.
    pub(super) is_waiting: bool,
    /// `None` once it has its answer.
    reply: Option<oneshot::Sender<Result<Decision>>>,
}

impl Call {
    pub(super) fn new(cost: u64, kind: CallKind, now: Moment) -> (Self, oneshot::Receiver<Result<Decision>>) {
        let (reply, answer) = oneshot::channel();
        (Self { cost, kind, made: now, is_waiting: false, reply: Some(reply) }, answer)
    }

    /// When the caller's own limit ends.
    pub(super) fn deadline(&self) -> Moment {
        if let CallKind::Wait(limit) = self.kind { self.made.saturating_add(limit) } else { Moment::MAX }
    }

    /// When it is refused, if the store is answering.
    pub(super) fn due(&self) -> Moment {
        if self.is_waiting { self.deadline() } else { self.deadline().max(self.made + MIN_FIRST_WAIT) }
    }

    /// Whether its caller still awaits an answer.
    pub(super) fn is_live(&self) -> bool {
        self.reply.as_ref().is_some_and(|reply| !reply.is_closed())
    }

    /// Completes once it is not [live](Self::is_live).
    pub(super) async fn ended(&mut self) {
        if let Some(reply) = &mut self.reply {
            reply.closed().await;
        }
    }

    /// Its cost, or 0 if its caller has gone.
    pub(super) fn live_cost(&self) -> u64 {
        if self.is_live() { self.cost } else { 0 }
    }

    pub(super) fn answer(&mut self, answer: Result<Decision>) {
        if let Some(reply) = self.reply.take() {
            let _ = reply.send(answer);
        }
    }
}
