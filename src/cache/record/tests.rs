use super::*;
use crate::host::Uid;
use crate::store::fixtures::{at, claim, key, ms, reading, stored};

fn filled(ttl: Option<u64>) -> CacheRecord {
    CacheRecord::Filled(CachedValue::new([7, 8].into(), ttl.map(ms)))
}

fn loading() -> CacheRecord {
    CacheRecord::Loading { claim: claim(1) }
}

fn damaged() -> CacheRecord {
    CacheRecord::Damaged { problem: "torn".into() }
}

#[test]
fn a_value_is_served_for_exactly_its_ttl() {
    let value = |ttl, millis| {
        stored(&filled(ttl), 100).value(&key(), at(millis)).unwrap().map(|cached| cached.bytes.to_vec())
    };
    assert_eq!([5099, 5100, 5101].map(|millis| value(Some(5000), millis)), [Some(vec![7, 8]), None, None]);
    assert_eq!(value(None, u64::MAX), Some(vec![7, 8]));
}

#[test]
fn a_record_that_has_lost_its_value_is_an_error_and_not_a_miss() {
    let mut entity = Entity::embedded();
    encode_state(&mut entity, &filled(None));
    let entry = CacheRecord::decode(&entity, Written { version: 1, time: at(0) }).unwrap();
    assert!(matches!(entry.value(&key(), at(0)), Err(Error::BadRecord { .. })));
}

#[test]
fn a_loader_is_needed_unless_there_is_a_current_value_or_damage() {
    let entries = [CacheRecord::Empty, loading(), filled(Some(100)), filled(Some(101)), damaged()];
    let answered = entries.map(|entry| AnyValue.is_answered_by(&stored(&entry, 0), at(100)));
    assert_eq!(answered, [false, false, false, true, true]);
}

#[test]
fn a_load_claims_the_record_and_leaves_it_empty_if_undone() {
    let ClaimWrites { claimed, undone } = AnyValue.claim_on(Some(&filled(Some(1))), claim(2));
    assert!(matches!(undone, CacheRecord::Empty));
    for (mut entry, open) in [(claimed, Some(Uid(2))), (undone, None), (filled(None), None)] {
        assert_eq!(entry.claim().map(|claim| claim.id), open);
        assert_eq!(entry.claim_mut().map(|claim| claim.id), open);
    }
}

#[test]
fn only_a_value_has_a_size() {
    assert_eq!([CacheRecord::Empty, loading(), filled(None)].map(|entry| entry.size()), [0, 0, 2]);
}

/// What becomes of writing `new` over `found`, which is at version 5.
fn overwrite(
    new: &CacheRecord,
    found: CacheRecord,
    first: u64,
    overtaken: bool,
    untraceable: bool,
) -> &'static str {
    let view = View {
        cells: &[Cell::supposing(key(), found, 5)],
        fresh: true,
        conflicts: 0,
        stalls: 0,
        untraceable,
    };
    match new.overwrite(&view, Some(first), overtaken) {
        Ok(Decision::Keep(())) => "keep",
        Ok(Decision::Put(..)) => "write",
        Err(Error::OutcomeUnknown(_)) => "unknown",
        _ => "something else",
    }
}

#[test]
fn a_write_gives_way_to_a_call_that_began_later() {
    for new in [CacheRecord::Empty, filled(None)] {
        let verdicts = [false, true].map(|overtaken| overwrite(&new, filled(None), 4, overtaken, false));
        assert_eq!(verdicts, ["write", "keep"]);
    }
}

#[test]
fn an_invalidation_is_written_unless_another_has_landed_since_it_began() {
    assert_eq!(
        [5, 4].map(|first| overwrite(&CacheRecord::Empty, CacheRecord::Empty, first, false, false)),
        ["write", "keep"]
    );
    assert_eq!(overwrite(&CacheRecord::Empty, loading(), 4, false, false), "write");
}

#[test]
fn an_untraceable_write_is_repeated_only_if_it_is_an_invalidation() {
    assert_eq!(overwrite(&filled(None), CacheRecord::Empty, 4, false, true), "unknown");
    assert_eq!(overwrite(&CacheRecord::Empty, filled(None), 4, false, true), "write");
}

#[test]
fn only_a_sound_record_that_has_long_ceased_to_matter_is_garbage() {
    let garbage = |entry: &CacheRecord, millis| is_garbage(key(), &reading(entry, 100, millis));
    for (entry, end) in [(CacheRecord::Empty, 600_100), (loading(), 601_100), (filled(Some(5000)), 605_100)] {
        assert_eq!([end, end + 1].map(|millis| garbage(&entry, millis)), [false, true]);
    }
    assert!(!garbage(&filled(None), u64::MAX) && !garbage(&damaged(), u64::MAX));
}
