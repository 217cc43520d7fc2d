use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Debug;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::matching::differences;
use crate::{Entity, Error, Id, IntoValue, Key, Property, Timestamp, Value};

fn key() -> Key {
    Key::new("Order", 7)
}

fn time() -> Timestamp {
    "2020-02-29T12:34:56.789Z".parse().unwrap()
}

macro_rules! entity {
    ($($name:ident: $value:expr),*) => {
        Entity::embedded()$(.set(stringify!($name), $value))*.clone()
    };
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct One<T> {
    field: T,
}

#[track_caller]
fn is_stored_as<T: Debug + PartialEq + Serialize + DeserializeOwned>(field: T, stored: impl IntoValue) {
    let one = One { field };
    let entity = Entity::encode(key(), &one).unwrap();
    assert_eq!(&entity, Entity::new(key()).set("field", stored));
    assert_eq!(entity.decode::<One<T>>().unwrap(), one);
}

#[track_caller]
fn fails<T: Debug>(result: Result<T, Error>, words: &[&str]) {
    let Err(Error::Invalid(message)) = result else { panic!("{result:?}") };
    assert!(words.iter().all(|word| message.contains(word)) && message.len() < 500, "{message}");
}

fn changed<T: Serialize + DeserializeOwned>(
    entity: &Entity,
    change: impl FnOnce(&mut T),
) -> Result<Entity, Error> {
    let (mut entity, mut value) = (entity.clone(), entity.decode()?);
    change(&mut value);
    entity.merge(&value).map(|()| entity)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Payment {
    Cash,
    Voucher(String),
    Split(u8, u8),
    Card { last: u16 },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Line {
    sku: String,
    count: u32,
}

#[test]
fn each_field_is_stored_as_datastores_own_type() {
    is_stored_as(u64::MAX >> 1, i64::MAX);
    is_stored_as(-3_i8, -3);
    is_stored_as(0.5_f32, 0.5);
    is_stored_as('é', "é");
    is_stored_as(time(), time());
    is_stored_as(Some(time()), time());
    is_stored_as(time().to_string(), time().to_string());
    is_stored_as(None::<bool>, Value::Null);
    is_stored_as(vec![0_u8, 255], vec![0_u8, 255]);
    is_stored_as(Vec::<u8>::new(), Value::Blob(Vec::new()));
    is_stored_as(vec![0_u16, 255], vec![0, 255]);
    is_stored_as(vec![key().in_namespace("a")], vec![key().in_namespace("a")]);
    is_stored_as((1, true), vec![Value::from(1), true.into()]);
    is_stored_as(Line { sku: "tea".into(), count: 2 }, entity!(sku: "tea", count: 2));
    is_stored_as(BTreeMap::from([(-1, true)]), Entity::embedded().set("-1", true).clone());
    is_stored_as(BTreeMap::from([(Payment::Cash, 1)]), entity!(Cash: 1));
    is_stored_as(Payment::Cash, "Cash");
    is_stored_as(Payment::Voucher("v".into()), entity!(Voucher: "v"));
    is_stored_as(Payment::Split(1, 2), entity!(Split: vec![1, 2]));
    is_stored_as(Payment::Card { last: 4242 }, entity!(Card: entity!(last: 4242)));
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Event {
    Paid { at: Timestamp, by: Key, proof: Vec<u8> },
    Refunded { cents: u32 },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Flat<T> {
    #[serde(rename = "__key__")]
    key: Key,
    #[serde(flatten)]
    rest: T,
}

#[test]
fn tagged_enums_and_flattened_fields_keep_times_keys_and_bytes() {
    let paid = || Event::Paid { at: time(), by: key(), proof: vec![1] };
    is_stored_as(paid(), entity!(type: "Paid", at: time(), by: key(), proof: vec![1_u8]));
    let flat = Flat { key: key(), rest: paid() };
    assert_eq!(Entity::encode(key(), &flat).unwrap().decode::<Flat<Event>>().unwrap(), flat);
}

#[test]
fn adjacent_and_untagged_enums_and_other_types_of_bytes_work() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "type", content = "data")]
    enum Adjacent {
        At(Timestamp),
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Number(i64),
        Text(String),
    }
    is_stored_as(Adjacent::At(time()), entity!(type: "At", data: time()));
    is_stored_as(vec![Untagged::Number(1), Untagged::Text("a".into())], vec![Value::from(1), "a".into()]);
    is_stored_as(bytes::Bytes::from_static(b"ab"), b"ab".to_vec());
}

#[test]
fn the_key_goes_only_to_a_field_that_asks_for_it_and_must_agree() {
    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Strict {}
    Entity::new(key()).decode::<Strict>().unwrap();
    let counts: BTreeMap<String, i64> = Entity::new(key()).set("a", 1).decode().unwrap();
    assert_eq!(counts, [("a".to_owned(), 1)].into());
    let other = Flat { key: Key::new("Order", 8), rest: One { field: 1 } };
    fails(Entity::encode(key(), &other), &["Order(7)", "another key, Order(8)"]);
    fails(Entity::new(key()).merge(&other), &["another key"]);
}

#[test]
fn marked_fields_and_long_text_are_not_indexed() {
    #[derive(Serialize, Deserialize)]
    struct Note {
        #[serde(serialize_with = "crate::unindexed")]
        tags: Vec<String>,
        #[serde(serialize_with = "crate::timestamp")]
        seen: Option<String>,
        longest: String,
        pages: Vec<String>,
    }
    let (longest, pages) = ("x".repeat(1500), vec!["x".repeat(1501), "short".to_owned()]);
    let seen = Some("2020-02-29T13:34:56.789000999+01:00".to_owned());
    let note = Note { tags: vec!["a".into()], seen, longest: longest.clone(), pages: pages.clone() };
    let mut expected = Entity::new(key());
    expected
        .set_unindexed("tags", vec!["a"])
        .set("seen", time())
        .set("longest", &longest)
        .set_unindexed("pages", pages);
    assert_eq!(Entity::encode(key(), &note).unwrap(), expected);
    assert_eq!(serde_json::to_value(&note).unwrap()["tags"], serde_json::json!(["a"]));

    let mut indexed = expected.clone();
    indexed.remove("tags");
    let grown = changed(indexed.set("tags", vec!["a"]), |note: &mut Note| note.longest.push('x')).unwrap();
    assert_eq!(&grown, expected.set_unindexed("longest", longest + "x"));
}

#[test]
fn set_takes_long_text_and_bytes_out_of_the_indexes() {
    let long = "é".repeat(751);
    let mut entity = entity!(grown: "short", fits: "é".repeat(750), list: vec!["short", &long]);
    entity.set("grown", &long).set("bytes", vec![0_u8; 1501]).set("inner", entity!(long: &long, short: "s"));
    let mut expected =
        entity!(fits: "é".repeat(750), inner: entity!(short: "s").set_unindexed("long", &long).clone());
    expected.set_unindexed("grown", &long).set_unindexed("bytes", vec![0_u8; 1501]);
    assert_eq!(&entity, expected.set_unindexed("list", vec!["short", &long]));
    entity.check().unwrap();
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
fn a_value_that_does_not_fit_its_field_is_named() {
    let read = |value: Value| Entity::new(key()).set("field", value).clone();
    let lines = vec![entity!(sku: "a", count: 1), entity!(sku: "b", count: -1)];
    fails(read(lines.into()).decode::<One<Vec<Line>>>(), &["\"field[1].count\" of Order(7)", "u32", "-1"]);
    fails(read(entity!(sku: "a").into()).decode::<One<Line>>(), &["\"field.count\"", "missing"]);
    fails(read(Value::Null).decode::<One<String>>(), &["\"field\"", "found null"]);
    fails(read(time().into()).decode::<One<i64>>(), &["\"field\"", "found a timestamp"]);
    fails(read(key().into()).decode::<One<String>>(), &["\"field\"", "found a key"]);
    fails(read("Order/7".into()).decode::<One<Key>>(), &["\"field\"", "expected a key"]);
    fails(read(1e300.into()).decode::<One<f32>>(), &["\"field\"", "f32"]);
    fails(read(vec![1, 2, 3].into()).decode::<One<(u8, u8)>>(), &["\"field\"", "1 more"]);
    fails(read("x\n".repeat(9000).into()).decode::<One<Payment>>(), &["\"field\"", "unknown variant"]);
    fails(read("one".into()).decode::<Flat<One<i64>>>(), &["\"field\"", "i64"]);
    fails(read(entity!(type: "Refunded", cents: "ten").into()).decode::<One<Event>>(), &["\"field.cents\""]);
}

#[test]
fn a_field_that_datastore_cannot_hold_is_named() {
    fails(
        Entity::encode(key(), &One { field: vec![1, u64::MAX] }),
        &["\"field[1]\"", "18446744073709551615"],
    );
    fails(Entity::encode(key(), &One { field: vec![vec![1]] }), &["\"field[0]\"", "array in an array"]);
    fails(Entity::encode(key(), &One { field: "x".repeat(1_000_001) }), &["\"field\"", "1000000"]);
    fails(Entity::encode(key(), &One { field: BTreeMap::from([(true, 1)]) }), &["\"field\"", "keys"]);
    fails(Entity::encode(key(), &One { field: Timestamp::MIN }), &["\"field\"", "year 1"]);
    fails(Entity::encode(key(), &5), &["a struct or a map"]);
}

#[test]
fn integers_that_overflow_are_refused() {
    let mut entity = Entity::new(key());
    entity.set("a", 1_u8).set("b", 2_usize).set("c", Some(3_u64)).set("d", vec![4_u128]);
    assert_eq!(entity.properties, entity!(a: 1, b: 2, c: 3, d: vec![4]).properties);
    entity.check().unwrap();
    fails(entity.clone().set("a", u64::MAX).check(), &["\"a\"", "18446744073709551615"]);
    fails(entity.clone().set("inner", entity!(n: vec![i128::MIN])).check(), &["\"n\"", "64-bit"]);
    fails(entity.set("user", Key::new("User", u64::MAX)).check(), &["\"user\"", "64-bit"]);
    assert_eq!(Key::new("Order", 7_u64), key());
    fails(Key::new("Order", 1_u64 << 63).child("Line", 1).check(), &["64-bit"]);
}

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
fn a_set_of_bytes_is_an_array() {
    let weekdays = Entity::encode(key(), &One { field: BTreeSet::from([1_u8, 3]) }).unwrap();
    assert_eq!(weekdays.properties, entity!(field: vec![1, 3]).properties);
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
fn a_key_is_text_in_other_formats() {
    let key = Key::new("User", 42).child("Order", "42").child("Line", "a/b").in_namespace("shop");
    assert_eq!(serde_json::to_value(&key).unwrap(), "@shop/User/42/Order/%342/Line/a%2Fb");
    for text in ["", "User", "User/1/Order", "@shop", "@a@b/User/1", "User/9223372036854775808", "User/%FF"] {
        let error = serde_json::from_value::<Key>(text.into()).unwrap_err();
        assert!(error.to_string().contains("is not a key"), "{text}: {error}");
    }
}

fn text() -> impl Strategy<Value = String> {
    let characters = proptest::sample::select(&['a', '0', '4', '-', '/', '%', '@', 'é', '\n'][..]);
    proptest::collection::vec(characters, 1..4).prop_map(String::from_iter)
}

fn lines() -> impl Strategy<Value = Vec<Line>> {
    proptest::collection::vec(
        (0..4_u8, 0..3_u32).prop_map(|(sku, count)| Line { sku: sku.to_string(), count }),
        0..5,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_key_survives_json_and_messagepack(
        path in proptest::collection::vec((text(), prop_oneof![text().prop_map(Id::Name), any::<i64>().prop_map(Id::Number)]), 1..4),
        partition in proptest::option::of((text(), proptest::option::of((text(), text())))),
    ) {
        let (namespace, elsewhere) = partition.unzip();
        let key = Key { elsewhere: elsewhere.flatten().map(Box::new), namespace, path };
        let map = BTreeMap::from([(key.clone(), key)]);
        prop_assert_eq!(&serde_json::from_str::<BTreeMap<Key, Key>>(&serde_json::to_string(&map)?)?, &map);
        prop_assert_eq!(rmp_serde::from_slice::<BTreeMap<Key, Key>>(&rmp_serde::to_vec(&map)?)?, map);
    }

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
