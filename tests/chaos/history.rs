//! What the workers were told, and whether that agrees with what was applied.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Workload {
    /// A counter under `transact`.
    Counter,
    /// Money moves between accounts under `lock_all`.
    Transfers,
    /// A read and a write of the outside store, guarded only by the fence.
    Fenced,
    /// Idempotent transactions, each asked for by several processes.
    Payments,
    /// The same, with the effect in the outside store.
    Charges,
    /// Writers add to a total, and readers write back what they read: any overlap loses an update.
    Editions,
    /// Holders of a semaphore tell the outside store when they are inside, and then commit.
    Permits,
}

impl Workload {
    pub const ALL: [Self; 7] = [
        Self::Counter,
        Self::Transfers,
        Self::Fenced,
        Self::Payments,
        Self::Charges,
        Self::Editions,
        Self::Permits,
    ];
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// With the value that the operation wrote.
    Acknowledged(i64),
    /// With the reason, in a word or two.
    Refused(String),
    Unknown(String),
    /// An answer that no fault excuses.
    Wrong(String),
}

/// A line of a worker's output. Each is a JSON object, unlike the lines of the test harness.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// Several calls can ask for one operation. Each call has a number of its own.
    Began {
        call: u64,
        workload: Workload,
        operation: String,
    },
    /// The worker is in the critical section that it was asked to dawdle in.
    Dawdling {},
    Ended {
        call: u64,
        outcome: Outcome,
    },
}

pub struct Call {
    pub worker: usize,
    pub workload: Workload,
    pub operation: String,
    pub outcome: Outcome,
    pub began_after_faults: bool,
}

#[derive(Default)]
pub struct Log {
    pub calls: BTreeMap<u64, Call>,
    /// Calls that were acknowledged so far.
    pub acknowledged: BTreeMap<Workload, usize>,
    pub faults_are_over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    AcknowledgedIsApplied,
    RefusedIsNotApplied,
    NothingAppliesTwice,
    AnswersAreTrue,
    TotalsAddUp,
    PermitsAreBounded,
    ProgressResumes,
}

#[derive(Debug)]
pub struct Violation {
    pub workload: Workload,
    pub rule: Rule,
    pub detail: String,
}

/// What the stores show of one operation.
#[derive(Clone, Copy, Default)]
pub struct Effect {
    pub times: i64,
    pub value: i64,
}

pub type Effects = BTreeMap<(Workload, String), Effect>;

/// Compares the outcomes of all calls of each operation with its effect.
pub fn check<'a>(calls: impl IntoIterator<Item = &'a Call>, effects: &Effects) -> Vec<Violation> {
    let mut operations: BTreeMap<_, Vec<&Outcome>> =
        effects.keys().map(|key| (key.clone(), Vec::new())).collect();
    for call in calls {
        operations.entry((call.workload, call.operation.clone())).or_default().push(&call.outcome);
    }
    let judge = |(key, outcomes): ((Workload, String), Vec<&Outcome>)| {
        let effect @ Effect { times, value } = effects.get(&key).copied().unwrap_or_default();
        let rule = broken_rule(&outcomes, effect)?;
        let detail =
            format!("{} was applied {times} times, with {value}; its callers got {outcomes:?}", key.1);
        Some(Violation { workload: key.0, rule, detail })
    };
    operations.into_iter().filter_map(judge).collect()
}

fn broken_rule(outcomes: &[&Outcome], effect: Effect) -> Option<Rule> {
    let is_untrue = |outcome: &&Outcome| match outcome {
        Outcome::Acknowledged(value) => *value != effect.value,
        other => matches!(other, Outcome::Wrong(_)),
    };
    match effect.times {
        2.. => Some(Rule::NothingAppliesTwice),
        0 if outcomes.iter().any(|outcome| matches!(outcome, Outcome::Acknowledged(_))) => {
            Some(Rule::AcknowledgedIsApplied)
        }
        1 if outcomes.iter().all(|outcome| matches!(outcome, Outcome::Refused(_))) => {
            Some(Rule::RefusedIsNotApplied)
        }
        _ => outcomes.iter().any(is_untrue).then_some(Rule::AnswersAreTrue),
    }
}

#[test]
fn each_outcome_allows_only_its_own_number_of_effects() {
    use Rule::*;
    let (acknowledged, other) = (Outcome::Acknowledged(7), Outcome::Acknowledged(8));
    let (refused, unknown) = (Outcome::Refused("lost".into()), Outcome::Unknown("killed".into()));
    let verdicts =
        |outcomes: &[&Outcome]| [0, 1].map(|times| broken_rule(outcomes, Effect { times, value: 7 }));

    assert_eq!(verdicts(&[&acknowledged]), [Some(AcknowledgedIsApplied), None]);
    assert_eq!(verdicts(&[&refused, &acknowledged]), [Some(AcknowledgedIsApplied), None]);
    assert_eq!(verdicts(&[&refused, &refused]), [None, Some(RefusedIsNotApplied)]);
    assert_eq!(verdicts(&[&refused, &unknown]), [None, None]);
    assert_eq!(verdicts(&[&acknowledged, &other])[1], Some(AnswersAreTrue));
    assert_eq!(verdicts(&[&Outcome::Wrong("conflict".into())]), [Some(AnswersAreTrue); 2]);
    assert_eq!(broken_rule(&[&unknown], Effect { times: 2, value: 7 }), Some(NothingAppliesTwice));
}
