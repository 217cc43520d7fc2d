//! Every entity that Datastore can hold comes back as it went in: through the JSON, and through the emulators.

use jiff::Timestamp;
use jiff::civil::date;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use proptest::{collection, option, sample};

use super::decode::EntityJson;
use super::{Partition, encode};
use crate::store::conformance::{emulator, put};
use crate::store::{Entity, Expect, Id, Key, Property, Value};

fn text() -> impl Strategy<Value = String> {
    collection::vec(any::<char>(), 0..8).prop_map(String::from_iter)
}

fn name() -> impl Strategy<Value = String> {
    text().prop_map(|text| format!("n{text}"))
}

fn key() -> impl Strategy<Value = Key> {
    let id = prop_oneof![
        name().prop_map(Id::Name),
        (1..=i64::MAX).prop_map(Id::Number),
        (i64::MIN..0).prop_map(Id::Number)
    ];
    let partition = sample::select(vec![
        (None, None),
        (None, Some("")),
        (None, Some("other")),
        (Some(("other-project", "")), Some("")),
        (Some(("dslock-test", "other-database")), Some("other")),
    ]);
    (partition, collection::vec((name(), id), 1..4)).prop_map(|((elsewhere, namespace), path)| Key {
        elsewhere: elsewhere.map(|(project, database)| Box::new((project.to_owned(), database.to_owned()))),
        namespace: namespace.map(str::to_owned),
        path: path.into(),
    })
}

fn edge_values() -> Vec<Value> {
    let doubles = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 0.0, 5e-324, f64::MAX, 0.1 + 0.2];
    let times = ["0001-01-01T00:00:00Z", "1969-12-31T23:59:59.999999Z", "9999-12-30T22:00:00.999999Z"];
    let mut values = vec![
        Value::Null,
        Value::Integer(i64::MIN),
        Value::Integer(i64::MAX),
        Value::Integer(0),
        Value::EndOfTime(date(9999, 12, 30).at(22, 0, 1, 0)),
        Value::EndOfTime(date(9999, 12, 31).at(23, 59, 59, 999_999_000)),
        Value::GeoPoint { latitude: 0.0, longitude: 0.0 },
        Value::GeoPoint { latitude: -90.0, longitude: 180.0 },
        Value::String(String::new()),
        Value::Blob(Vec::new()),
        Value::Entity(Entity::embedded()),
    ];
    values.extend(doubles.map(Value::Double));
    values.extend(times.map(|time| Value::Timestamp(time.parse().unwrap())));
    values
}

fn plain(value: Value, indexed: bool) -> Property {
    Property { value, indexed, meaning: 0 }
}

fn scalar() -> impl Strategy<Value = Property> {
    let micros = -62_135_596_800_000_000..253_402_207_200_000_000_i64;
    let value = prop_oneof![
        sample::select(edge_values()),
        any::<bool>().prop_map(Value::Bool),
        any::<i64>().prop_map(Value::Integer),
        any::<u64>().prop_map(|bits| Value::Double(f64::from_bits(bits))),
        micros.prop_map(|micros| Value::Timestamp(Timestamp::from_microsecond(micros).unwrap())),
        key().prop_map(Value::Key),
        text().prop_map(Value::String),
        collection::vec(any::<u8>(), 0..20).prop_map(Value::Blob),
        (-90.0..90.0, -180.0..180.0)
            .prop_map(|(latitude, longitude)| Value::GeoPoint { latitude, longitude }),
    ];
    prop_oneof![
        8 => (value, any::<bool>()).prop_map(|(value, indexed)| plain(value, indexed)),
        // App Engine's long text, and its compressed bytes.
        1 => text().prop_map(|text| Property { value: text.into(), indexed: false, meaning: 15 }),
        1 => Just(Property { value: vec![120_u8, 156].into(), indexed: false, meaning: 22 }),
    ]
}

fn entity_of(element: BoxedStrategy<Property>) -> impl Strategy<Value = Entity> {
    let array = collection::vec(element.clone(), 0..4).prop_map(|mut elements| {
        // Datastore does not promise to keep the order between indexed and unindexed elements.
        elements.sort_by_key(|element| !element.indexed);
        plain(Value::Array(elements), true)
    });
    // Datastore takes a dot in a name for a step into an embedded entity.
    let name = name().prop_map(|name| name.replace('.', "-"));
    let properties = collection::btree_map(name, prop_oneof![3 => element, 1 => array], 0..6);
    let incomplete = key().prop_map(|key| key.child("Part", Id::Incomplete));
    (option::of(prop_oneof![key(), incomplete]), properties)
        .prop_map(|(key, properties)| Entity::from_parts(key, properties))
}

/// The same entities on every run, the first with every edge value.
fn entities(count: i64) -> Vec<Entity> {
    let element = scalar().prop_recursive(3, 24, 4, |inner| {
        (entity_of(inner), any::<bool>()).prop_map(|(entity, indexed)| plain(entity.into(), indexed))
    });
    let strategy = entity_of(element.boxed());
    let mut runner =
        TestRunner::new(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() });
    let mut edges = Entity::new(Key::new("Edges", "all").in_namespace(format!("edges-{count}")));
    edges.set("values", edge_values()).set("empty", Vec::<Value>::new());
    let random = (1..count).map(|id| {
        Entity::from_parts(
            Some(Key::new("Parent", "p").child("Random", id)),
            strategy.new_tree(&mut runner).unwrap().current().properties,
        )
    });
    [edges].into_iter().chain(random).collect()
}

/// Unlike `==`, this tells the zeros apart and finds NaN equal to itself.
fn assert_same(after: &Entity, before: &Entity) {
    assert_eq!(format!("{after:?}"), format!("{before:?}"));
}

#[test]
fn an_entity_survives_its_json() {
    let home = Partition::new("dslock-test", "", "home");
    for entity in entities(1000) {
        let body = encode::commit(&home, &[put(entity.clone(), Expect::Any)]);
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap();
        let json: EntityJson = serde_json::from_str(&body["mutations"][0]["upsert"].to_string()).unwrap();
        assert_same(&json.into_entity(&home).unwrap(), &entity);
    }
}

#[test]
fn the_end_of_time_reads_as_the_latest_timestamp_and_stays_when_set_back() {
    let never = Value::EndOfTime(date(9999, 12, 31).at(0, 0, 0, 0));
    let mut entity = Entity::embedded();
    entity.set("until", never.clone());
    let read = entity.get::<Timestamp>("until").unwrap();
    assert_eq!(read, Some(Timestamp::MAX));
    assert_eq!(entity.set("until", read).get("until").unwrap(), Some(never));
}

async fn entities_survive(variable: &str) {
    let (store, entities) = (emulator(variable, "").await, entities(200));
    store.commit(entities.iter().map(|entity| put(entity.clone(), Expect::Any)).collect()).await.unwrap();
    let readings =
        store.lookup(entities.iter().map(|entity| entity.key().unwrap().clone()).collect()).await.unwrap();
    assert_eq!(readings.len(), entities.len());
    for (reading, entity) in readings.into_iter().zip(&entities) {
        assert_same(&reading.stored.unwrap().entity, entity);
    }
}

#[tokio::test]
#[ignore = "needs an emulator: make emulator-test"]
async fn entities_survive_the_legacy_emulator() {
    entities_survive("DSLOCK_TEST_LEGACY").await;
}

#[tokio::test]
#[ignore = "needs an emulator: make emulator-test"]
async fn entities_survive_the_firestore_emulator() {
    entities_survive("DSLOCK_TEST_FIRESTORE").await;
}
