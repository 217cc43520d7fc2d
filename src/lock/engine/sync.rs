//! Runs the update loop for one line, or for several in one commit.

use std::ops::Range;
use std::sync::Arc;

use super::plan::{Effects, Plan};
use super::{Line, stopped};
use crate::lock::state::{Need, State};
use crate::store::{Cell, Change, Decision, Outcome, Update, View, Write};
use crate::{Error, Result};

/// What an update must achieve on all of its lines or on none. The numbers go with the lines.
pub(super) enum Goal {
    /// Whatever each line's callers want.
    Routine,
    /// Grant these requests.
    Grant(Vec<u64>),
    /// Write the caller's data, if these seats are still in their records.
    Commit(Vec<u64>, Vec<Write>),
}

enum Verdict {
    /// What each line's part of the write means; `None` for a line that had no part.
    Done(Vec<Option<Effects>>),
    /// The line at this index is busy.
    Busy(usize),
}

/// Brings the records into agreement with `lines`, whose turns the caller holds. Returns the index
/// of the line that stood in the way of a [`Goal::Grant`].
pub(super) async fn sync(lines: &[Arc<Line>], mut goal: Goal) -> Result<Option<usize>> {
    let link = &lines[0].registry.link;
    let mut how = Update { urgent: true, on_trouble: Some(tell_trouble(lines)), ..Update::default() };
    if let Goal::Commit(_, data) = &mut goal {
        how.data = std::mem::take(data);
    }
    let (mut cells, mut horizons, mut notes, mut progress) =
        (Vec::new(), Vec::new(), Vec::new(), Progress::default());
    let routine = matches!(goal, Goal::Routine) && lines.len() == 1;
    for line in lines {
        let mut local = line.local.lock();
        local.contact.epoch += 1;
        local.contact.ask(link.host.now());
        // Data can be large, and is hurried only for the sake of a lease that goes on.
        if how.data.is_empty() || local.holds() {
            how.haste = how.haste.min(local.haste(routine));
        }
        how.contended |= local.cell.state().lines().any(|other| other != local.id);
        cells.push(local.cell.clone());
        horizons.push(local.next_number);
        let (own, start) = (|| line.registry.note_key(&line.name, local.id), lines.len() + notes.len());
        let wanted = (routine && local.wants_note(&local.cell)).then(own).map(Cell::new);
        let (has_own, more) = local.notes(wanted, routine);
        notes.extend(more);
        progress.notes.push((has_own, start..lines.len() + notes.len()));
    }
    cells.extend(notes);
    let _unfinished = Unfinished(lines);

    let result = link.update(&mut cells, how, |view| progress.decide(lines, &goal, view)).await;

    let (mut effects, sent, busy, error) = match result {
        Ok(Outcome { value: Verdict::Done(effects), sent }) => (effects, sent, None, None),
        Ok(Outcome { value: Verdict::Busy(index), .. }) => (Vec::new(), None, Some(index), None),
        Err(error) => (Vec::new(), None, None, Some(error)),
    };
    for (index, line) in lines.iter().enumerate() {
        let (cell, (has_own, notes)) = (cells[index].clone(), &progress.notes[index]);
        let own_note = has_own.then(|| cells[notes.start].clone());
        line.update(|local| {
            local.contact.epoch += 1;
            if let Goal::Grant(numbers) = &goal
                && (busy.is_some() || error.is_some())
            {
                local.withdraw(numbers[index]);
            }
            if let Some(error) = &error {
                local.contact.unsure |= matches!(error, Error::OutcomeUnknown(_)) || !local.seats.is_empty();
                local.cell = cell;
                local.noted_after(error, own_note);
                // Other callers of the line have no part in a joint goal's failure.
                if matches!(goal, Goal::Routine) {
                    local.failed(error);
                }
                return;
            }
            let written = effects.get_mut(index).and_then(Option::take).zip(sent);
            let is_news = written.is_some() || progress.read;
            written
                .into_iter()
                .for_each(|(effects, sent)| local.landed(&cell, effects, sent, progress.untraceable));
            local.notice_enrolment(&cell);
            local.noted(own_note);
            if is_news {
                local.contact.unsure = false;
                local.observe(cell, horizons[index], progress.untraceable);
            }
        });
        line.has_seen_record();
    }
    error.map_or(Ok(busy), Err)
}

/// Frees the lines if their update is dropped, as it is when its runtime shuts down.
struct Unfinished<'a>(&'a [Arc<Line>]);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        for line in self.0 {
            line.update(|local| {
                if local.contact.is_updating() {
                    local.contact.epoch += 1;
                    local.distrust();
                }
            });
        }
    }
}

pub(super) fn tell_trouble(lines: &[Arc<Line>]) -> Box<dyn Fn(&str) + Send + Sync> {
    let lines = lines.to_vec();
    Box::new(move |cause| lines.iter().for_each(|line| line.local.lock().troubled(cause)))
}

/// What one update has been through.
#[derive(Default)]
struct Progress {
    /// For each line, where its notes are among the cells, and whether the first is its own.
    notes: Vec<(bool, Range<usize>)>,
    read: bool,
    untraceable: bool,
    conflicts: u32,
    /// Whether the latest write was for more than a place in the queue.
    for_seats: bool,
}

impl Progress {
    fn decide(
        &mut self,
        lines: &[Arc<Line>],
        goal: &Goal,
        view: &View<'_, State>,
    ) -> Result<Decision<State, Verdict>> {
        self.read |= view.fresh;
        self.untraceable |= view.untraceable;
        let lost_race = view.conflicts > std::mem::replace(&mut self.conflicts, view.conflicts);
        let mut changes: Vec<_> = view.cells.iter().map(|_| Change::Leave).collect();
        let mut effects = Vec::new();
        let mut for_seats = !matches!(goal, Goal::Routine);

        for (index, (line, cell)) in lines.iter().zip(view.cells).enumerate() {
            if lost_race {
                line.local.lock().lost_race(&line.registry, &line.name, self.for_seats, cell.state());
                line.listen();
            }
            let mut local = line.local.lock();
            // A closed line has forgotten its seats, and would remove them all.
            if local.closed {
                return Err(stopped());
            }
            let plan = local.plan(cell);
            let need = plan.need;
            let writes = match goal {
                Goal::Grant(numbers)
                    if !plan.effects.granted.iter().any(|(number, _)| *number == numbers[index]) =>
                {
                    return Ok(if view.fresh {
                        Decision::Keep(Verdict::Busy(index))
                    } else {
                        Decision::Read
                    });
                }
                Goal::Grant(_) => true,
                Goal::Commit(numbers, _) => local.may_commit(numbers[index], cell).map(|()| true)?,
                Goal::Routine => {
                    // A place is not worth a write that an old record dooms.
                    let age = local.link.host.now().saturating_sub(local.contact.answered);
                    let recent = view.fresh || age <= local.link.round_trip() || local.blocked_locally();
                    let queues = need == Need::Queue && recent && local.may_queue(cell);
                    need == Need::Seats || queues
                }
            };
            for_seats |= need == Need::Seats;
            let (has_own, range) = self.notes[index].clone();
            let notes = &view.cells[range.clone()];
            if writes {
                let Plan { next, effects: meaning, .. } =
                    if notes.is_empty() { plan } else { local.plan_with(cell, notes) };
                changes[index] = next.into_change();
                range
                    .filter(|note| view.cells[*note].record().is_some())
                    .for_each(|note| changes[note] = Change::Delete);
                effects.push(Some(meaning));
            } else {
                if has_own {
                    changes[range.start] = local.note_change(cell, &notes[0]);
                }
                effects.push(None);
            }
        }

        if changes.iter().any(|change| !matches!(change, Change::Leave)) {
            self.for_seats = for_seats;
            return Ok(Decision::Write(changes, Verdict::Done(effects)));
        }
        Ok(if view.fresh { Decision::Keep(Verdict::Done(effects)) } else { Decision::Read })
    }
}
