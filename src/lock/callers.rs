//! The callers of one name in one client: those that wait for it, and those that hold it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::queue::Action;
use super::record::{Room, Terms};
use crate::host::{Moment, ShutdownGuard};
use crate::lease::Lease;
use crate::{Error, Fence, LossReason, Mode, Result};

pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

#[derive(Default)]
pub(super) struct Callers {
    /// In order of number. Those below `told_busy_below` have found the lock busy.
    pub(super) requests: VecDeque<Request>,
    pub(super) told_busy_below: u64,
    /// Since when the first request has waited, on the store's clock.
    pub(super) since: Option<Timestamp>,
    pub(super) pending: Option<PendingGrant>,
    /// The highest serial that a commit has asked for.
    pub(super) last_serial: u64,
    pub(super) holds: Vec<Hold>,
    /// Present while something that a caller walked away from is still stored.
    pub(super) shutdown_guard: Option<ShutdownGuard>,
    /// The session's task is gone.
    pub(super) is_closed: bool,
}

pub(super) struct Request {
    pub(super) number: u64,
    pub(super) options: RequestOptions,
    /// The event at which the record was first read for it.
    pub(super) seen: Option<u64>,
    pub(super) reply: Reply<(Fence, Arc<Lease>)>,
}

#[derive(Clone)]
pub(super) struct RequestOptions {
    pub(super) terms: Arc<Terms>,
    pub(super) waits: bool,
    /// It is granted together with other names or not at all, and takes no place in the queue.
    pub(super) is_joint: bool,
    /// When it stops waiting for a store that does not answer.
    pub(super) deadline: Option<Moment>,
}

/// The serials that the last claim or ticket has asked for. The first callers get them, in order.
pub(super) struct PendingGrant {
    pub(super) serials: Range<u64>,
    pub(super) terms: Arc<Terms>,
    /// The grant cannot have landed before this.
    pub(super) not_before: Moment,
    /// An heir starts when the present hold ends, unless that is later than this.
    pub(super) heir_until: Option<Moment>,
}

pub(super) struct Hold {
    /// Of the request that it was granted to.
    pub(super) number: u64,
    pub(super) serial: u64,
    pub(super) terms: Arc<Terms>,
    pub(super) lease: Arc<Lease>,
    pub(super) granted: Moment,
    pub(super) phase: Phase,
    /// Present while the caller's data is being committed under it.
    pub(super) commit: Option<Commit>,
    /// Its share is being written beside another hold's commit.
    pub(super) is_writing_share: bool,
    /// When `extend` was called, until a renewal that was sent since then has landed.
    pub(super) extended: Option<Moment>,
    /// Its lease was made shorter, and the record does not say so yet.
    pub(super) is_shortened: bool,
    /// Callers that wait for that renewal, or for the release.
    pub(super) replies: Vec<Reply<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Held,
    Releasing,
    /// A release has landed or may have, and so explains it if the store no longer has the holder.
    MaybeReleased,
    /// A handle has it now. The client neither renews nor removes it.
    Detached,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Commit {
    Keeps,
    Releases,
}

impl Hold {
    pub(super) fn is_valid(&self) -> bool {
        self.phase == Phase::Held && self.lease.deadline().is_ok()
    }

    /// Whether a renewal has to start.
    pub(super) fn is_due(&self, now: Moment) -> bool {
        self.is_valid() && self.terms.renews && !self.is_writing_share && self.lease.renew_at() <= now
    }

    /// What its next write has to do.
    pub(super) fn action(&self, now: Moment) -> Action {
        let is_due = self.terms.renews && (self.commit.is_some() || self.lease.due_at() <= now);
        match self.phase {
            Phase::Releasing | Phase::MaybeReleased => Action::Release,
            Phase::Held if !self.is_valid() => Action::Release,
            // Two renewals at once could be answered in another order than they landed in.
            _ if self.is_writing_share && self.commit.is_some() => Action::Check,
            _ if (is_due || self.extended.is_some()) && self.is_valid() => Action::Renew(self.lease.length()),
            _ if self.commit.is_some() => Action::Check,
            _ => Action::Keep,
        }
    }

    /// A commit of data can stall on a blocked key, so the other shares are written beside it.
    pub(super) fn can_write_share(&self) -> bool {
        self.terms.mode != Mode::Exclusive && self.commit.is_none()
    }

    /// Whether a commit of data that keeps it may be tried. No renewal gets past one that `has_stalled`, as on an
    /// entity that another program has locked, so that is given up while half of the lease is left.
    pub(super) fn check_checkpoint(&self, has_stalled: bool) -> Result<()> {
        self.lease.check()?;
        if has_stalled && self.terms.renews && self.lease.time_left() < self.lease.length() / 2 {
            let name = self.lease.name();
            return Err(Error::Unavailable(
                format!("nothing was written: the commit stalled, and held up the renewal of {name:?}")
                    .into(),
            ));
        }
        Ok(())
    }

    /// Takes in that a commit which was sent at `sent` has carried out `action`.
    pub(super) fn done(&mut self, action: Action, sent: Moment) {
        if action == Action::Release {
            self.phase = Phase::MaybeReleased;
        } else if let Action::Renew(length) = action {
            self.lease.renewed(sent, length);
            tracing::trace!(name = self.lease.name(), "renewed");
            // An extension that was asked for meanwhile needs a write of its own.
            let is_done = self.phase == Phase::Held && length == self.lease.length();
            if self.extended.take_if(|asked| is_done && *asked <= sent).is_some() {
                self.answer(&self.lease.check());
            }
        }
    }

    /// The store no longer has it.
    pub(super) fn end(&mut self) {
        self.lease.end(LossReason::Revoked);
        self.answer(&match self.phase {
            Phase::MaybeReleased => Ok(()),
            // It may have expired since it was let go.
            Phase::Releasing if self.lease.is_past_deadline() => Ok(()),
            Phase::Releasing => Err(self.lease.error(LossReason::Revoked)),
            _ => self.lease.check(),
        });
    }

    pub(super) fn answer(&mut self, result: &Result<()>) {
        self.replies.drain(..).for_each(|reply| drop(reply.send(result.clone())));
    }
}

impl Callers {
    pub(super) fn valid_holds(&self) -> impl Iterator<Item = &Hold> {
        self.holds.iter().filter(|hold| hold.is_valid())
    }

    pub(super) fn hold(&mut self, number: u64) -> Option<&mut Hold> {
        self.holds.iter_mut().find(|hold| hold.number == number)
    }

    pub(super) fn committing(&self) -> Option<&Hold> {
        self.holds.iter().find(|hold| hold.commit.is_some())
    }

    /// When the first lease ends, of the valid holds that `counts`.
    pub(super) fn first_lease_end(&self, counts: impl Fn(&Hold) -> bool) -> Option<Moment> {
        let held = self.holds.iter().filter(|hold| hold.phase == Phase::Held && counts(hold));
        held.filter_map(|hold| hold.lease.deadline().ok()).min()
    }

    /// When the first lease ends whose renewal has to wait for the commit under way.
    pub(super) fn held_up_lease_end(&self) -> Option<Moment> {
        let is_committing = self.committing().is_some();
        self.first_lease_end(|hold| hold.terms.renews && !(is_committing && hold.can_write_share()))
    }

    pub(super) fn has_shares(&self) -> bool {
        self.valid_holds().any(|hold| hold.terms.mode != Mode::Exclusive)
    }

    /// Whether a share ends sooner than waiters think. They read it only when the record says that it has ended.
    pub(super) fn has_shortened_share(&self) -> bool {
        self.holds.iter().any(|hold| hold.is_shortened && hold.extended.is_none())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.valid_holds().next().is_none()
    }

    /// The first request, if it has yet to find out whether the lock is busy.
    pub(super) fn first_untold(&self) -> Option<&Request> {
        self.requests.front().filter(|first| first.number >= self.told_busy_below)
    }

    /// Whether the first request has to wait for this client's own guards, whatever the store says.
    pub(super) fn is_blocked(&self) -> bool {
        let room = Room::holding(self.valid_holds().map(|hold| hold.terms.mode));
        self.requests.front().is_some_and(|first| !room.has_space(first.options.terms.mode))
    }

    pub(super) fn index_of(&self, number: u64) -> Option<usize> {
        self.requests.binary_search_by_key(&number, |request| request.number).ok()
    }
}
