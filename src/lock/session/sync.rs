//! One commit for one or more sessions, and what each of them learns from it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Session, stopped, tell_trouble};
use crate::host::Moment;
use crate::lock::local::{Asked, Effects, Local, Phase};
use crate::lock::plan::{Commit, Plan};
use crate::lock::queue::Edit;
use crate::lock::record::{Entry, Place};
use crate::store::{Cell, Change, Decision, Key, Outcome, Update, View, Write};
use crate::{Error, LossReason, Result};

/// What one commit must achieve in all of its sessions, or in none. The lists go with the sessions.
pub(in crate::lock) enum Goal {
    /// Whatever the callers want.
    Routine,
    /// Grant these requests.
    Grant(Vec<u64>),
    /// Write the caller's data, if the store still has these holds.
    Commit(Vec<Commit>, Vec<Write>),
}

/// How an update ended.
enum Verdict {
    /// For each session, what it wrote and what that means.
    Written(Vec<(Vec<Key>, Effects)>),
    /// There is nothing to write, or the next plan has other entities.
    Replan,
    /// The session at this index cannot be granted just now.
    Blocked(usize),
}

/// Commits the plans of `sessions`, whose turns the caller holds. Returns the index of the one that
/// stood in the way of a [`Goal::Grant`].
pub(in crate::lock) async fn sync(sessions: &[Arc<Session>], mut goal: Goal) -> Result<Option<usize>> {
    let data = if let Goal::Commit(_, data) = &mut goal { std::mem::take(data) } else { Vec::new() };
    let mut run = Run {
        sessions,
        goal,
        asked: Vec::new(),
        cells: Vec::new(),
        new_shares: BTreeSet::new(),
        races: 0,
        raced: Vec::new(),
    };
    loop {
        let (mut cells, how) = run.prepare(data.clone());
        let updated = sessions[0].registry.link.update(&mut cells, how, |view| run.decide(view)).await;
        match updated {
            Ok(Outcome { value: Verdict::Written(effects), sent }) => {
                run.landed(&cells, effects, sent.unwrap_or_default())
            }
            Ok(Outcome { value: Verdict::Blocked(index), .. }) => return Ok(Some(index)),
            Ok(_) if !matches!(run.goal, Goal::Routine) => continue,
            Ok(_) => {}
            Err(error) => return Err(run.failed(&cells, error)),
        }
        return Ok(None);
    }
}

/// The updates of one [`sync`]. The lists go with the sessions.
struct Run<'a> {
    sessions: &'a [Arc<Session>],
    goal: Goal,
    asked: Vec<Asked>,
    /// Where each session's entities are among the cells. Its record comes first.
    cells: Vec<std::ops::Range<usize>>,
    /// The shares that the plans insert. That one is absent does not say that it has been released.
    new_shares: BTreeSet<Key>,
    /// How often the update has been refused, and whose records the last commit was to change.
    races: u32,
    raced: Vec<bool>,
}

impl Run<'_> {
    fn plan(&self, index: usize, local: &mut Local) -> Plan {
        local.conclude();
        local.plan(if let Goal::Commit(commits, _) = &self.goal { Some(commits[index]) } else { None })
    }

    fn prepare(&mut self, data: Vec<Write>) -> (Vec<Cell<Entry>>, Update) {
        let mut how =
            Update { data, urgent: true, on_trouble: Some(tell_trouble(self.sessions)), ..Update::default() };
        let mut cells = Vec::new();
        (self.cells, self.asked, self.new_shares, self.races) = Default::default();
        for (index, session) in self.sessions.iter().enumerate() {
            let (mut local, start) = (session.local.lock(), cells.len());
            let Plan { edits, unread, .. } = self.plan(index, &mut local);
            let is_new_share = |(cell, change): &&Edit| {
                cell.version().is_none() && matches!(change, Change::Put(Entry::Share(_)))
            };
            self.new_shares.extend(edits.iter().filter(is_new_share).map(|(cell, _)| cell.key().clone()));
            let children = edits.into_iter().map(|(cell, _)| cell).filter(|cell| cell.key().path.len() > 1);
            cells.extend(
                [local.queue.record.clone()]
                    .into_iter()
                    .chain(children)
                    .chain(unread.into_iter().map(Cell::new)),
            );
            self.cells.push(start..cells.len());
            self.asked.push(local.ask());
            how.contended |= local.queue.record.lock().mark().is_some() || local.races_lost > 0;
            how.haste = how.haste.min(if matches!(self.goal, Goal::Routine) {
                local.haste()
            } else {
                local.haste().awaited()
            });
        }
        (cells, how)
    }

    fn decide(&mut self, view: &View<'_, Entry>) -> Result<Decision<Entry, Verdict>> {
        let was_refused = view.conflicts > std::mem::replace(&mut self.races, view.conflicts);
        for (index, session) in self.sessions.iter().enumerate().filter(|_| view.fresh) {
            let (mut local, cells) = (session.local.lock(), &view.cells[self.cells[index].clone()]);
            if was_refused {
                local.commits.answered();
            }
            // Of several records, only one that has changed is known to have been raced for.
            let is_culprit = self.sessions.len() == 1 || cells[0].version() != local.queue.record.version();
            if was_refused && self.raced.get(index) == Some(&true) && is_culprit {
                local.lost_race();
            }
            cells
                .iter()
                .filter(|cell| !self.new_shares.contains(cell.key()))
                .for_each(|cell| local.learn(cell.clone(), self.asked[index]));
            for hold in local
                .holds
                .iter_mut()
                .filter(|hold| view.untraceable && matches!(hold.phase, Phase::Leaving { .. }))
            {
                hold.phase = Phase::Leaving { maybe_gone: true };
            }
        }
        let give_up = |verdict| Ok(if view.fresh { Decision::Keep(verdict) } else { Decision::Read });
        let (mut changes, mut written): (Vec<_>, _) =
            (view.cells.iter().map(|_| Change::Leave).collect(), Vec::new());
        self.raced.clear();
        for (index, session) in self.sessions.iter().enumerate() {
            let (mut local, range) = (session.local.lock(), self.cells[index].clone());
            // A closed session has forgotten its holds, and would remove them all.
            if local.is_closed {
                return Err(stopped());
            }
            let Plan { edits, effects, unread } = self.plan(index, &mut local);
            self.asked[index] = Asked { event: local.event(), at: session.registry.link.host.now() };
            match &self.goal {
                _ if !unread.is_empty() => return give_up(Verdict::Replan),
                Goal::Grant(numbers) if !effects.grants(numbers[index]) => {
                    return give_up(Verdict::Blocked(index));
                }
                Goal::Commit(commits, _) => check_holder(&mut local, commits[index])?,
                _ => {}
            }
            let places: BTreeMap<_, _> =
                range.clone().map(|place| (view.cells[place].key(), place)).collect();
            let mut keys = Vec::new();
            for (cell, change) in edits {
                // The commit must be conditional on what the plan was made from.
                match places.get(cell.key()).filter(|place| view.cells[**place].version() == cell.version()) {
                    Some(place) => changes[*place] = change,
                    None => return Ok(Decision::Keep(Verdict::Replan)),
                }
                keys.push(cell.key().clone());
            }
            self.raced.push(!matches!(changes[range.start], Change::Leave));
            written.push((keys, effects));
        }
        if written.iter().all(|(keys, _)| keys.is_empty()) {
            return Ok(Decision::Keep(Verdict::Replan));
        }
        for (session, (_, effects)) in self.sessions.iter().zip(&written) {
            let mut local = session.local.lock();
            let heir = local.pending_heir().map(|(seat, _)| seat);
            local.begin_write(effects.seats, heir);
        }
        Ok(Decision::Write(changes, Verdict::Written(written)))
    }

    fn landed(&self, cells: &[Cell<Entry>], written: Vec<(Vec<Key>, Effects)>, sent: Moment) {
        for (index, (session, (keys, effects))) in self.sessions.iter().zip(written).enumerate() {
            let (mut local, cells) = (session.local.lock(), &cells[self.cells[index].clone()]);
            let places: BTreeMap<_, _> = cells.iter().map(|cell| (cell.key(), cell)).collect();
            let wrote_record = keys.first() == Some(cells[0].key());
            let known: Vec<_> = local.own_tickets().map(|(place, _)| *place).collect();
            keys.iter().for_each(|key| local.learn(places[key].clone(), self.asked[index]));
            let removed = |key: &Key| key.path.len() > 1 && places[key].version().is_none();
            let is_others_ticket = |key: &Key| {
                key.name()
                    .and_then(|name| name.parse::<Place>().ok())
                    .is_some_and(|place| place.session != local.id)
            };
            let swept = !wrote_record && keys.iter().any(is_others_ticket);
            let left = !wrote_record && !swept && keys.iter().any(removed);
            local.landed(effects, sent);
            let joined = local.own_tickets().any(|(place, _)| !known.contains(place));
            local.follow_write(wrote_record, joined, swept, left);
        }
    }

    fn failed(&self, cells: &[Cell<Entry>], error: Error) -> Error {
        for (index, session) in self.sessions.iter().enumerate() {
            let mut local = session.local.lock();
            if matches!(error, Error::OutcomeUnknown(_)) {
                local.doubt(cells[self.cells[index].clone()].iter().map(Cell::key));
            }
            if local.is_writing {
                local.commits.troubled(&error.to_string());
            }
            // Other callers of the session have no part in a joint goal's failure.
            if matches!(self.goal, Goal::Routine) {
                local.failed(&error);
            }
        }
        error
    }
}

impl Drop for Run<'_> {
    /// Also if the update is dropped, as it is when its runtime shuts down.
    fn drop(&mut self) {
        for (index, session) in self.sessions.iter().enumerate() {
            session.update(|local| {
                local.is_writing = false;
                local.conclude();
                // Such a request has no place in the queue.
                if let Goal::Grant(numbers) = &self.goal {
                    local.drop_request(numbers[index]);
                }
            });
            session.answered.notify_waiters();
        }
    }
}

/// Checks that a commit of data would be made by a holder.
fn check_holder(local: &mut Local, commit: Commit) -> Result<()> {
    let lost = Error::Lost { name: local.name().to_owned(), reason: LossReason::Revoked };
    let Some(hold) = local.hold(commit.number) else { return Err(lost) };
    // A release that has begun goes through for as long as the store still has the holder.
    if commit.releases { Ok(()) } else { hold.lease.check() }
}
