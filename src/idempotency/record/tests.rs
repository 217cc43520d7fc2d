use super::*;
use crate::store::fixtures::{at, claim, key, reading, stored};

const KEPT: Retention = Retention::For(std::time::Duration::from_secs(5));

fn run(transactional: bool) -> AttemptRecord {
    AttemptRecord {
        attempt: 3,
        fingerprint: Some("same".into()),
        transactional,
        claim: claim(1),
        undated: false,
    }
}

fn completed(retention: Retention) -> OperationRecord {
    OperationRecord::Completed(Completion::new(run(false), retention, Ok([7, 8].into())))
}

fn intent(fingerprint: Option<&str>, if_interrupted: IfInterrupted) -> Intent {
    Intent { fingerprint: fingerprint.map(Into::into), transactional: false, if_interrupted }
}

/// What a record that was written at 100 ms means at `millis`.
fn stage(record: &OperationRecord, millis: u64) -> &'static str {
    match stored(record, 100).stage(at(millis)) {
        Stage::Free => "free",
        Stage::Running(_) => "running",
        Stage::Interrupted(_) => "interrupted",
        Stage::Completed(_) => "completed",
    }
}

#[test]
fn an_attempt_that_stops_is_interrupted_unless_it_can_have_had_no_effects() {
    for (transactional, stopped) in [(false, "interrupted"), (true, "free")] {
        let running = OperationRecord::Running(run(transactional));
        assert_eq!([1099, 1100].map(|millis| stage(&running, millis)), ["running", stopped]);
        assert_eq!(stage(&OperationRecord::Interrupted(run(transactional)), 100), stopped);
    }
}

#[test]
fn a_completion_counts_for_exactly_its_retention() {
    let standings = [5099, 5100, 5101].map(|millis| stage(&completed(KEPT), millis));
    assert_eq!(standings, ["completed", "free", "free"]);
    assert_eq!(stage(&completed(Retention::Forever), u64::MAX), "completed");
}

#[test]
fn a_completion_reads_back_with_its_result_or_the_reason_for_having_none() {
    let read_back = |result| {
        let record = stored(&OperationRecord::Completed(Completion::new(run(false), KEPT, result)), 0);
        let OperationRecord::Completed(completion) = record else { panic!("it is no longer completed") };
        (completion.result.to_vec(), completion.not_stored)
    };
    assert_eq!(read_back(Ok([7, 8].into())), (vec![7, 8], None));
    assert_eq!(read_back(Err("too large".into())), (vec![], Some("too large".into())));
}

#[test]
fn only_a_record_that_has_long_ceased_to_matter_is_garbage() {
    let garbage = |record: &OperationRecord, millis| is_garbage(key(), &reading(record, 100, millis));
    assert_eq!([600_100, 600_101].map(|millis| garbage(&OperationRecord::Free, millis)), [false, true]);
    assert_eq!([605_100, 605_101].map(|millis| garbage(&completed(KEPT), millis)), [false, true]);
    for record in [
        OperationRecord::Running(run(false)),
        OperationRecord::Interrupted(run(false)),
        completed(Retention::Forever),
    ] {
        assert!(!garbage(&record, u64::MAX));
    }
}

#[test]
fn a_dead_transaction_is_garbage_ten_minutes_after_its_lease_with_or_without_an_expiry() {
    for undated in [false, true] {
        let record = OperationRecord::Running(AttemptRecord { undated, ..run(true) });
        let entity = reading(&record, 100, 100).stored.unwrap().entity;
        assert_eq!(entity.get(EXPIRE_AT).unwrap(), (!undated).then(|| at(601_100)));
        let garbage = [601_100, 601_101].map(|millis| is_garbage(key(), &reading(&record, 100, millis)));
        assert_eq!(garbage, [false, true]);
    }
}

#[test]
fn a_claim_is_open_only_while_running_and_a_completion_knows_whose_it_was() {
    for (mut record, open, completed) in [
        (OperationRecord::Free, None, false),
        (OperationRecord::Running(run(false)), Some(Uid(1)), false),
        (OperationRecord::Interrupted(run(false)), None, false),
        (completed(KEPT), None, true),
    ] {
        assert_eq!(record.claim().map(|claim| claim.id), open);
        assert_eq!(record.claim_mut().map(|claim| claim.id), open);
        assert_eq!([1, 2].map(|id| record.was_completed_by(Uid(id))), [completed, false]);
    }
}

#[test]
fn a_caller_is_answered_by_a_result_another_fingerprint_or_an_interruption_that_it_refuses() {
    let callers = [
        intent(Some("same"), IfInterrupted::RunAgain),
        intent(Some("same"), IfInterrupted::Refuse),
        intent(Some("other"), IfInterrupted::RunAgain),
        intent(None, IfInterrupted::RunAgain),
    ];
    let answered = |record| callers.each_ref().map(|caller| caller.is_answered_by(&record, at(0)));
    assert_eq!(answered(OperationRecord::Free), [false; 4]);
    assert_eq!(answered(OperationRecord::Running(run(false))), [false, false, true, true]);
    assert_eq!(answered(OperationRecord::Interrupted(run(false))), [false, true, true, true]);
    assert_eq!(answered(completed(KEPT)), [true; 4]);
}

#[test]
fn a_claim_counts_on_from_an_interrupted_attempt_and_puts_it_back_if_undone() {
    let writes = |record: Option<OperationRecord>| {
        let caller = intent(Some("same"), IfInterrupted::RunAgain);
        let ClaimWrites { claimed, undone } = caller.claim_on(record.as_ref(), claim(2));
        let OperationRecord::Running(run) = claimed else { panic!("it is not running") };
        assert!(caller.matches(&run) && run.claim.id == Uid(2));
        (run.attempt, stage(&undone, 10_000))
    };
    for record in [OperationRecord::Running(run(false)), OperationRecord::Interrupted(run(false))] {
        assert_eq!(writes(Some(record)), (4, "interrupted"));
    }
    for record in
        [None, Some(OperationRecord::Free), Some(OperationRecord::Running(run(true))), Some(completed(KEPT))]
    {
        assert_eq!(writes(record), (1, "free"));
    }
}
