//! What saving a struct keeps of the stored entity.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use crate::entity::mapping::fixtures::{
    Event, Line, One, Payment, changed, entity, fails, key, repeatable, time,
};
use crate::entity::mapping::matching::differences;
use crate::{Entity, Id, Key, Property, Timestamp, Value};

#[test]
fn what_a_struct_cannot_see_or_express_stays() {
    #[derive(Serialize, Deserialize)]
    struct Partial {
        price: f64,
        until: Timestamp,
        title: String,
        line: Line,
        place: BTreeMap<String, f64>,
    }
    let mut line = entity!(sku: "tea", count: 1);
    line.set_unindexed("memo", "theirs").key = Some(Key::new("Line", Id::Incomplete));
    let never = Value::EndOfTime(jiff::civil::date(9999, 12, 31).at(23, 0, 0, 0));
    let place = |latitude| Value::GeoPoint { latitude, longitude: 2.0 };
    let mut stored = entity!(price: 3, until: never, line: line.clone(), place: place(1.0));
    let text = Property { value: "old".into(), indexed: false, meaning: 15 };
    stored.set_unindexed("theirs", vec![1]).properties.insert("title".into(), text);

    assert_eq!(changed(&stored, |_: &mut Partial| {}).unwrap(), stored);
    let after = changed(&stored, |partial: &mut Partial| {
        (partial.title, partial.line.count) = ("new".into(), 2);
        partial.place.insert("latitude".into(), 5.0);
    });
    stored.set("title", "new").set("line", line.set("count", 2).clone()).set("place", place(5.0));
    assert_eq!(after.unwrap(), stored);
}

#[test]
fn what_a_struct_gave_up_is_removed() {
    #[derive(Serialize, Deserialize)]
    struct Cart {
        #[serde(skip_serializing_if = "Option::is_none")]
        coupon: Option<String>,
        counts: BTreeMap<String, u32>,
        payment: Payment,
        event: Event,
    }
    let event = entity!(type: "Paid", at: time(), by: key(), proof: vec![1_u8]);
    let stored =
        entity!(coupon: "c", counts: entity!(a: 1, b: 2), payment: entity!(Voucher: "v"), event: event);
    let after = changed(&stored, |cart: &mut Cart| {
        cart.counts.remove("a");
        (cart.coupon, cart.payment, cart.event) = (None, Payment::Split(1, 2), Event::Refunded { cents: 5 });
    });
    let event = entity!(type: "Refunded", cents: 5);
    assert_eq!(
        after.unwrap(),
        entity!(counts: entity!(b: 2), payment: entity!(Split: vec![1, 2]), event: event)
    );
}

fn line(sku: &str, count: u32) -> Entity {
    entity!(count: count, memo: format!("about {sku}")).set_unindexed("sku", sku).clone()
}

#[test]
fn elements_keep_their_own_properties_or_the_change_is_refused() {
    let stored = entity!(field: vec![line("b", 1), line("a", 1), line("c", 1)]);
    let edit = |change: fn(&mut Vec<Line>)| changed(&stored, |one: &mut One<_>| change(&mut one.field));
    let gives = |lines: Vec<Entity>| entity!(field: lines);
    assert_eq!(edit(|lines| lines.sort()).unwrap(), gives(vec![line("a", 1), line("b", 1), line("c", 1)]));
    assert_eq!(edit(|lines| _ = lines.remove(0)).unwrap(), gives(vec![line("a", 1), line("c", 1)]));
    let edited = edit(|lines| {
        lines[1].count = 2;
        lines.push(Line { sku: "d".into(), count: 3 });
    });
    let added = entity!(count: 3).set_unindexed("sku", "d").clone();
    assert_eq!(edited.unwrap(), gives(vec![line("b", 1), line("a", 2), line("c", 1), added]));

    let removed_and_edited = edit(|lines| {
        lines.remove(0);
        lines[0].count = 2;
    });
    fails(removed_and_edited, &["\"field[0]\"", "unclear"]);
    let moved_and_edited = edit(|lines| {
        lines.sort();
        lines.iter_mut().for_each(|line| line.count = 2);
    });
    fails(moved_and_edited, &["\"field[0]\"", "unclear"]);

    let from_set = changed(&stored, |one: &mut One<BTreeSet<Line>>| _ = one.field.pop_first());
    assert_eq!(from_set.unwrap(), gives(vec![line("b", 1), line("c", 1)]));
}

#[test]
fn elements_that_are_renumbered_or_look_alike_are_not_mixed_up() {
    let stored = entity!(field: vec![line("a", 0), line("b", 1)]);
    let edit =
        |stored, change: fn(&mut Vec<Line>)| changed(stored, |one: &mut One<_>| change(&mut one.field));
    let renumbered = edit(&stored, |lines| {
        lines.reverse();
        (lines[0].count, lines[1].count) = (0, 1);
    });
    fails(renumbered, &["\"field[0]\"", "unclear"]);

    let twin = |shipment: i64, count: u32| line("tea", count).set("shipment", shipment).clone();
    let stored = entity!(field: vec![line("a", 1), twin(1, 1), twin(2, 1)]);
    fails(edit(&stored, |lines| _ = lines.remove(1)), &["unclear"]);
    assert_eq!(
        edit(&stored, |lines| _ = lines.remove(0)).unwrap(),
        entity!(field: vec![twin(1, 1), twin(2, 1)])
    );
    assert_eq!(edit(&stored, |lines| lines.truncate(1)).unwrap(), entity!(field: vec![line("a", 1)]));
    let doubled = edit(&stored, |lines| lines.iter_mut().for_each(|line| line.count = 2));
    assert_eq!(doubled.unwrap(), entity!(field: vec![line("a", 2), twin(1, 2), twin(2, 2)]));
}

#[test]
fn a_set_keeps_the_elements_that_it_took_for_one() {
    let twin = |shipment: i64| line("tea", 1).set("shipment", shipment).clone();
    let stored = entity!(field: vec![twin(1), line("a", 1), twin(2)]);
    assert_eq!(changed(&stored, |_: &mut One<BTreeSet<Line>>| {}).unwrap(), stored);
    let shorter = changed(&stored, |one: &mut One<BTreeSet<Line>>| _ = one.field.pop_first());
    assert_eq!(shorter.unwrap(), entity!(field: vec![twin(1), twin(2)]));
    let letters = entity!(field: vec!["b", "a", "a"]);
    assert_eq!(changed(&letters, |_: &mut One<BTreeSet<String>>| {}).unwrap(), letters);
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Visit {
    #[serde(default)]
    room: u32,
    /// Read from a timestamp.
    at: String,
}

#[test]
fn a_set_loses_the_right_element_although_fields_are_converted_or_missing() {
    let visit = |room: u32| entity!(room: room, at: time(), theirs: room);
    let first = |one: &mut One<BTreeSet<Visit>>| _ = one.field.pop_first();
    let stored = entity!(field: vec![visit(3), visit(1), visit(2)]);
    assert_eq!(changed(&stored, first).unwrap(), entity!(field: vec![visit(2), visit(3)]));

    let (old, new) =
        (|at: &str| entity!(at: at, theirs: at), |at: &str| entity!(at: at, theirs: at, room: 0));
    let stored = entity!(field: vec![old("c"), new("b"), old("a")]);
    assert_eq!(changed(&stored, first).unwrap(), entity!(field: vec![new("b"), new("c")]));

    // Nothing that the struct has read tells these apart.
    let stored = entity!(field: vec![entity!(at: Timestamp::MAX, theirs: 1), entity!(at: time(), theirs: 2)]);
    fails(changed(&stored, first), &["\"field\"", "read back"]);

    #[derive(Serialize, Deserialize)]
    struct Searchable {
        field: BTreeSet<Visit>,
        #[serde(skip_deserializing)]
        word: u32,
    }
    let both = |it: &mut Searchable| (_, it.word) = (it.field.pop_first(), 1);
    fails(changed(&stored, both), &["\"field\"", "read back"]);
}

#[test]
fn elements_that_a_list_skips_stay_and_a_field_that_is_never_read_is_replaced() {
    #[derive(Serialize, Deserialize)]
    struct Lenient {
        #[serde(deserialize_with = "known")]
        payments: Vec<Payment>,
        #[serde(skip_deserializing)]
        words: Vec<String>,
    }
    fn known<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<Payment>, D::Error> {
        let all = Vec::<serde_json::Value>::deserialize(from)?;
        Ok(all.into_iter().filter_map(|payment| serde_json::from_value(payment).ok()).collect())
    }
    let stored = entity!(payments: vec!["Barter", "Cash"], words: vec!["old"]);
    assert_eq!(changed(&stored, |all: &mut Lenient| all.words = vec!["old".into()]).unwrap(), stored);
    let emptied = changed(&stored, |all: &mut Lenient| all.words.clear()).unwrap();
    assert_eq!(emptied, entity!(payments: vec!["Barter", "Cash"], words: Vec::<Value>::new()));
    let after =
        changed(&stored, |all: &mut Lenient| (all.payments, all.words) = (vec![], vec!["new".into()]));
    assert_eq!(after.unwrap(), entity!(payments: vec!["Barter"], words: vec!["new"]));
}

#[test]
fn nested_properties_and_keys_do_not_pass_to_another_element() {
    let sort_and_edit = |one: &mut One<Vec<One<Line>>>| {
        one.field.reverse();
        one.field.iter_mut().for_each(|one| one.field.count = 2);
    };
    let nested = entity!(field: vec![entity!(field: line("a", 1)), entity!(field: line("b", 1))]);
    fails(changed(&nested, sort_and_edit), &["\"field[0]\"", "unclear"]);
    let keyed =
        |sku: &str| Entity::new(Key::new("Line", sku)).set("field", entity!(sku: sku, count: 1)).clone();
    fails(changed(&entity!(field: vec![keyed("a"), keyed("b")]), sort_and_edit), &["unclear"]);
}

#[test]
fn the_order_of_a_hash_set_is_no_sign_that_its_element_has_moved() {
    #[derive(Serialize, Deserialize)]
    struct Tagged {
        sku: String,
        tags: HashSet<String>,
    }
    let tagged = |number: u32| entity!(sku: number.to_string(), tags: vec!["a", "b"], theirs: number);
    let stored = entity!(field: (0..50).map(tagged).collect::<Vec<_>>());
    let after = changed(&stored, |_: &mut One<Vec<Tagged>>| {}).unwrap();
    assert_eq!(differences(&after, &stored).next(), None);
    let after = changed(&stored, |one: &mut One<Vec<Tagged>>| _ = one.field.remove(0)).unwrap();
    assert_eq!(differences(&after, &entity!(field: (1..50).map(tagged).collect::<Vec<_>>())).next(), None);
}

#[test]
fn a_set_of_variants_can_be_stored_in_any_order() {
    let (card, voucher) = (entity!(Card: entity!(last: 1)), entity!(Voucher: "v"));
    let stored = entity!(field: vec![card.clone(), voucher]);
    assert_eq!(changed(&stored, |_: &mut One<BTreeSet<Payment>>| {}).unwrap(), stored);
    let after = changed(&stored, |one: &mut One<BTreeSet<Payment>>| _ = one.field.pop_first());
    assert_eq!(after.unwrap(), entity!(field: vec![card]));
}

#[test]
fn elements_of_a_set_that_differ_only_in_an_inner_order_are_not_mixed_up() {
    #[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    struct Route {
        stops: Vec<u32>,
    }
    let stored =
        entity!(field: vec![entity!(stops: vec![2, 1], theirs: 1), entity!(stops: vec![1, 2], theirs: 2)]);
    assert_eq!(changed(&stored, |_: &mut One<BTreeSet<Route>>| {}).unwrap(), stored);
    fails(changed(&stored, |one: &mut One<BTreeSet<Route>>| _ = one.field.pop_first()), &["unclear", "Vec"]);
}

#[test]
fn a_new_element_takes_index_settings_from_whichever_element_has_its_fields() {
    let voucher = |code: &str| Value::from(Entity::embedded().set_unindexed("Voucher", code).clone());
    let others = || [Value::from("Cash"), entity!(Card: entity!(last: 1)).into()].into_iter();
    let stored = entity!(field: others().chain([voucher("a")]).collect::<Vec<_>>());
    let after = changed(&stored, |one: &mut One<Vec<Payment>>| one.field.push(Payment::Voucher("b".into())));
    assert_eq!(
        after.unwrap(),
        entity!(field: others().chain([voucher("a"), voucher("b")]).collect::<Vec<_>>())
    );
}

#[test]
fn a_struct_with_half_of_a_geo_point_keeps_the_other_half() {
    #[derive(Serialize, Deserialize)]
    struct North {
        latitude: f64,
    }
    let place = |latitude| entity!(field: Value::GeoPoint { latitude, longitude: 2.0 });
    assert_eq!(changed(&place(1.0), |one: &mut One<North>| one.field.latitude = 5.0).unwrap(), place(5.0));
}

/// Comparing each pair of elements would take minutes.
#[test]
fn every_element_of_the_longest_list_can_be_edited_or_read_as_a_set() {
    #[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    struct Row {
        a: u32,
        b: u32,
        n: u32,
    }
    fn rows(ids: impl Iterator<Item = u32>, more: u32) -> Entity {
        let row = |id: u32| entity!(a: id, b: id, n: id % 3 + more, x: id);
        entity!(field: ids.map(row).collect::<Vec<_>>())
    }
    let stored = rows((0..14_000).rev(), 0);
    let edited = changed(&stored, |one: &mut One<Vec<Row>>| one.field.iter_mut().for_each(|row| row.n += 1));
    assert!(edited.unwrap() == rows((0..14_000).rev(), 1));
    let shorter = changed(&stored, |one: &mut One<BTreeSet<Row>>| _ = one.field.pop_first());
    assert!(shorter.unwrap() == rows(1..14_000, 0));
}

#[test]
fn numbers_that_were_not_changed_keep_their_type_and_precision_however_many() {
    let numbers =
        |count| (0..count).flat_map(|number| [Value::Integer(number), Value::Double(number as f64 + 0.1)]);
    let (mut stored, mut expected) = (Entity::new(key()), Entity::new(key()));
    stored.set_unindexed("field", numbers(20_000).collect::<Vec<_>>());
    expected.set_unindexed("field", numbers(20_000).chain([Value::Double(0.5)]).collect::<Vec<_>>());
    assert!(changed(&stored, |one: &mut One<Vec<f32>>| one.field.push(0.5)).unwrap() == expected);
}

#[test]
fn a_new_or_skipped_field_costs_no_other_its_hidden_properties() {
    #[derive(Default, Serialize, Deserialize)]
    struct Account {
        #[serde(default, skip_serializing_if = "is_zero")]
        level: Option<One<u32>>,
        line: Option<Line>,
        counts: BTreeMap<String, u32>,
        added: u32,
    }
    fn is_zero(level: &Option<One<u32>>) -> bool {
        level.as_ref().is_none_or(|level| level.field == 0)
    }
    let mut stored = entity!(line: line("a", 1), counts: entity!(a: 1, b: 2), level: entity!(field: 7));
    let (own, counts) = (Some(Line { sku: "a".into(), count: 2 }), [("a".to_owned(), 1)].into());
    stored.merge(&Account { line: own, counts, ..Account::default() }).unwrap();
    assert_eq!(stored, entity!(line: line("a", 2), counts: entity!(a: 1), added: 0));

    stored.set("level", entity!(field: 0, theirs: 1));
    let raised = changed(&stored, |account: &mut Account| account.level = Some(One { field: 1 }));
    assert_eq!(&raised.unwrap(), stored.set("level", entity!(field: 1, theirs: 1)));
}

#[test]
fn a_struct_can_replace_properties_that_it_cannot_read() {
    let mut stored = entity!(field: entity!(sku: "tea", memo: "theirs"), other: 1);
    stored.merge(&One { field: Line { sku: "tea".into(), count: 2 } }).unwrap();
    assert_eq!(stored, entity!(field: entity!(sku: "tea", memo: "theirs", count: 2), other: 1));
    let mut stored = entity!(field: entity!(Voucher: 5), other: 1);
    stored.merge(&One { field: Payment::Split(1, 2) }).unwrap();
    assert_eq!(stored, entity!(field: entity!(Split: vec![1, 2]), other: 1));
}

#[test]
fn a_merge_that_the_struct_could_not_read_back_is_refused() {
    #[derive(Serialize, Deserialize)]
    struct Renamed {
        #[serde(alias = "old")]
        new: i64,
    }
    fails(changed(&entity!(old: 1), |renamed: &mut Renamed| renamed.new = 2), &["read back", "`new`"]);
}

#[test]
fn a_list_that_is_indexed_in_part_stays_so() {
    let element = |text: &str| Property { value: text.into(), indexed: text.len() < 1500, meaning: 0 };
    let list = |texts: &[&str]| entity!(field: Value::Array(texts.iter().copied().map(element).collect()));
    let long = "x".repeat(2000);
    let stored = list(&["a", &long]);
    assert!(stored.properties["field"].value == Value::Array(vec![element("a"), element(&long)]));
    assert!(changed(&stored, |_: &mut One<Vec<String>>| {}).unwrap() == stored);
    let longer = changed(&stored, |one: &mut One<Vec<String>>| one.field.push("b".into()));
    assert!(longer.unwrap() == list(&["a", &long, "b"]));
}

#[test]
fn the_examples_in_the_manual_hold() {
    #[derive(Serialize, Deserialize)]
    struct Sku {
        sku: String,
    }
    let list = |pairs: [(&str, &str); 2]| entity!(field: pairs.map(|(sku, memo)| entity!(sku: sku, memo: memo)).to_vec());
    let stored = list([("a", "x"), ("b", "y")]);
    let edit = |change: fn(&mut Vec<Sku>)| changed(&stored, |one: &mut One<_>| change(&mut one.field));
    assert_eq!(edit(|skus| skus.reverse()).unwrap(), list([("b", "y"), ("a", "x")]));
    assert_eq!(edit(|skus| skus[1].sku = "c".into()).unwrap(), list([("a", "x"), ("c", "y")]));
    fails(edit(|skus| *skus = vec![Sku { sku: "c".into() }]), &["unclear"]);
    let cleared = changed(&entity!(field: line("a", 1)), |one: &mut One<Option<Line>>| one.field = None);
    assert_eq!(cleared.unwrap(), entity!(field: Value::Null));
}

#[test]
fn a_nested_field_that_is_never_read_is_replaced_also_by_its_default() {
    #[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    struct Page {
        title: String,
        #[serde(skip_deserializing)]
        words: Vec<String>,
    }
    #[derive(Serialize, Deserialize)]
    enum Block {
        Text {
            #[serde(skip_deserializing)]
            length: u32,
        },
    }
    let page = |title: &str, words: &[&str]| entity!(title: title, words: words.to_vec(), theirs: title);
    let stored = entity!(field: page("a", &["old"]));
    assert_eq!(changed(&stored, |_: &mut One<Page>| {}).unwrap(), entity!(field: page("a", &[])));
    let renewed = changed(&stored, |one: &mut One<Page>| one.field.words = vec!["new".into()]);
    assert_eq!(renewed.unwrap(), entity!(field: page("a", &["new"])));

    let stored = entity!(field: vec![page("b", &["old"]), page("a", &[]), page("c", &["older"])]);
    let emptied = entity!(field: vec![page("b", &[]), page("a", &[]), page("c", &[])]);
    assert_eq!(changed(&stored, |_: &mut One<Vec<Page>>| {}).unwrap(), emptied);
    assert_eq!(changed(&stored, |_: &mut One<BTreeSet<Page>>| {}).unwrap(), emptied);

    let text = |length: u32| entity!(field: entity!(Text: entity!(length: length, theirs: 1)));
    assert_eq!(changed(&text(5), |_: &mut One<Block>| {}).unwrap(), text(0));
}

#[test]
fn edits_of_a_long_list_whose_elements_all_resemble_each_other_are_refused_unless_they_have_ids() {
    #[derive(Serialize, Deserialize)]
    struct Row {
        bits: BTreeMap<String, bool>,
        done: bool,
    }
    // Any two rows differ in two bits, so none could be taken for another, but each bit is in half of them.
    let rows = |width: u32, has_id: bool, flipped: bool| {
        let row = |number: u32| {
            let mut bits = entity!(parity: number.count_ones() & 1 == 1);
            (0..width).for_each(|bit| _ = bits.set(bit.to_string(), number >> bit & 1 == 1));
            let ids = [format!("id {number}"), format!("name {number}")];
            ids.iter().filter(|_| has_id).for_each(|id| _ = bits.set(id, true));
            entity!(bits: bits, done: (number & 1 == 1) != flipped, theirs: number)
        };
        entity!(field: (0..1 << width).map(row).collect::<Vec<_>>())
    };
    let flip = |one: &mut One<Vec<Row>>| one.field.iter_mut().for_each(|row| row.done ^= true);
    assert!(changed(&rows(7, false, false), flip).unwrap() == rows(7, false, true));
    fails(changed(&rows(11, false, false), flip).map(drop), &["unclear", "tells elements apart"]);
    assert!(changed(&rows(11, true, false), flip).unwrap() == rows(11, true, true));
}

fn lines() -> impl Strategy<Value = Vec<Line>> {
    proptest::collection::vec(
        (0..4_u8, 0..3_u32).prop_map(|(sku, count)| Line { sku: sku.to_string(), count }),
        0..5,
    )
}

proptest! {
    #![proptest_config(repeatable())]

    #[test]
    fn a_merged_list_reads_back_as_it_was_written(old in lines(), new in lines(), has_memos: bool) {
        let mut stored = Entity::encode(key(), &One { field: &old })?;
        if has_memos {
            stored.set("field", old.iter().map(|old| line(&old.sku, old.count)).collect::<Vec<_>>());
        }
        let (before, new) = (stored.clone(), One { field: new });
        match stored.merge(&new) {
            Ok(()) => prop_assert_eq!(stored.decode::<One<Vec<Line>>>()?, new),
            Err(_) => prop_assert!(has_memos && stored == before),
        }
    }

    #[test]
    fn elements_of_a_set_keep_their_memos_however_they_are_stored(old in lines(), kept in 0..32_u8) {
        let stored = entity!(field: old.iter().map(|old| line(&old.sku, old.count)).collect::<Vec<_>>());
        let keeps = |line: &Line| kept >> line.sku.parse::<u8>().unwrap() & 1 == 1;
        let after = changed(&stored, |one: &mut One<BTreeSet<Line>>| one.field.retain(keeps))?;
        let expected: Vec<_> = old.iter().filter(|old| keeps(old)).map(|old| line(&old.sku, old.count)).collect();
        let expected = entity!(field: expected);
        prop_assert_eq!(differences(&after, &expected).next(), None);
    }
}
