//! What a run did and found.

use std::{collections::BTreeMap, fmt, time::Duration};

use crate::{
    faults::{Fault, Tally},
    history::{Call, Effects, Outcome, Rule, Violation, Workload},
    support::Backend,
    timing::round_trip,
};

pub struct Report {
    pub backend: Backend,
    pub faults_lasted: Duration,
    pub recovered_in: Duration,
    pub calls: Vec<Call>,
    pub effects: Effects,
    pub tally: Tally,
    pub violations: Vec<Violation>,
    pub gaps: Vec<String>,
}

impl Report {
    pub fn broken(&self) -> impl Iterator<Item = (Workload, Rule)> {
        self.violations.iter().map(|violation| (violation.workload, violation.rule))
    }
}

/// What has not happened during the faults, and must for a run without violations to mean anything.
pub fn gaps<'a>(calls: impl IntoIterator<Item = &'a Call>, tally: &Tally) -> Vec<String> {
    const ENOUGH: usize = 10;
    let counts = count(calls.into_iter().filter(|call| !call.began_after_faults));
    let seen = |workloads: &[Workload], label: &str| {
        workloads.iter().filter_map(|workload| counts.get(workload)?.get(label)).sum::<usize>()
    };
    let idle = Workload::ALL.into_iter().filter(|&workload| seen(&[workload], "acknowledged") < ENOUGH);
    let mut gaps: Vec<_> = idle.map(|workload| format!("acknowledged {workload:?}")).collect();
    gaps.extend(Fault::all().filter(|&fault| tally.of(fault) == 0).map(|fault| format!("{fault:?}")));
    let stale_holders = [
        (&[Workload::Counter, Workload::Transfers][..], "refused: lost"),
        (&[Workload::Editions, Workload::Permits], "refused: lost"),
        (&[Workload::Fenced], "refused: stale fence"),
    ];
    let unmet = stale_holders.into_iter().filter(|(workloads, label)| seen(workloads, label) == 0);
    gaps.extend(unmet.map(|(workloads, label)| format!("call of {workloads:?} {label}")));
    gaps
}

fn count<'a>(calls: impl IntoIterator<Item = &'a Call>) -> BTreeMap<Workload, BTreeMap<String, usize>> {
    let mut counts = BTreeMap::<_, BTreeMap<_, _>>::new();
    for call in calls {
        let label = match &call.outcome {
            Outcome::Acknowledged(_) => "acknowledged".to_owned(),
            Outcome::Refused(reason) => format!("refused: {reason}"),
            Outcome::Unknown(reason) => format!("unknown: {reason}"),
            Outcome::Wrong(_) => "wrong".to_owned(),
        };
        *counts.entry(call.workload).or_default().entry(label).or_default() += 1;
    }
    counts
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { backend, faults_lasted, recovered_in, .. } = self;
        writeln!(
            f,
            "{backend:?}, {:?} away: {faults_lasted:.0?} of faults, then {recovered_in:.1?} to recover",
            round_trip()
        )?;
        for (workload, outcomes) in count(&self.calls) {
            let applied = self.effects.keys().filter(|(of, _)| *of == workload).count();
            let outcomes: Vec<_> = outcomes.iter().map(|(label, count)| format!("{count} {label}")).collect();
            writeln!(f, "  {workload:?}: {applied} operations applied; calls: {}", outcomes.join(", "))?;
        }
        let faults: Vec<_> =
            Fault::all().map(|fault| format!("{} {fault:?}", self.tally.of(fault))).collect();
        writeln!(f, "  Faults: {}", faults.join(", "))?;
        writeln!(f, "  Violations: {}", self.violations.len())?;
        for Violation { workload, rule, detail } in self.violations.iter().take(20) {
            writeln!(f, "    {workload:?} breaks {rule:?}: {detail}")?;
        }
        Ok(())
    }
}
