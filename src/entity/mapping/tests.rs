//! How each type of field is stored and read.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use proptest::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::fixtures::{Event, Line, One, Payment, changed, entity, fails, key, repeatable, time};
use crate::{Entity, Id, IntoValue, Key, Timestamp, Value};

#[track_caller]
fn is_stored_as<T: Debug + PartialEq + Serialize + DeserializeOwned>(field: T, stored: impl IntoValue) {
    let one = One { field };
    let entity = Entity::encode(key(), &one).unwrap();
    assert_eq!(&entity, Entity::new(key()).set("field", stored));
    assert_eq!(entity.decode::<One<T>>().unwrap(), one);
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
fn a_set_of_bytes_is_an_array() {
    let weekdays = Entity::encode(key(), &One { field: BTreeSet::from([1_u8, 3]) }).unwrap();
    assert_eq!(weekdays.properties, entity!(field: vec![1, 3]).properties);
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

proptest! {
    #![proptest_config(repeatable())]

    #[test]
    fn every_key_survives_json_and_messagepack(
        path in proptest::collection::vec((text(), prop_oneof![text().prop_map(Id::Name), any::<i64>().prop_map(Id::Number)]), 1..4),
        partition in proptest::option::of((text(), proptest::option::of((text(), text())))),
    ) {
        let (namespace, elsewhere) = partition.unzip();
        let key = Key { elsewhere: elsewhere.flatten().map(Box::new), namespace, path: path.into() };
        let map = BTreeMap::from([(key.clone(), key)]);
        prop_assert_eq!(&serde_json::from_str::<BTreeMap<Key, Key>>(&serde_json::to_string(&map)?)?, &map);
        prop_assert_eq!(rmp_serde::from_slice::<BTreeMap<Key, Key>>(&rmp_serde::to_vec(&map)?)?, map);
    }
}
