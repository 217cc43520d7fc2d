//! Requests in Datastore's JSON, written straight from the crate's own types.

use std::fmt::Display;

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::Partition;
use crate::limits::MAX_NAME_BYTES;
use crate::store::{Entity, Expect, Id, Key, Property, Range, Scope, Value, Write};

pub(super) fn lookup<'a>(home: &'a Partition, keys: impl Iterator<Item = &'a Key>) -> Vec<u8> {
    body(home, Request::Lookup { keys: keys.map(|key| Json(home, key)).collect() })
}

pub(super) fn commit(home: &Partition, writes: &[Write]) -> Vec<u8> {
    let mut mutations = Vec::with_capacity(writes.len());
    for Write { key, expect, entity } in writes {
        let whole = EntityJson { home, key: Some(key), entity: entity.as_deref() };
        if is_absence_check(*expect, entity.as_deref()) {
            mutations.push(Mutation { operation: Operation::Insert(whole), condition: None });
        }
        let operation = match (entity, expect) {
            (None, _) => Operation::Delete(Json(home, key)),
            (Some(_), Expect::Absent) => Operation::Insert(whole),
            (Some(_), Expect::Version(_)) => Operation::Update(whole),
            (Some(_), Expect::Any) => Operation::Upsert(whole),
        };
        // Under the default strategy one emulator skips a stale mutation and the other applies it.
        let condition = match *expect {
            Expect::Version(version) => {
                Some(Condition { base_version: Text(version), conflict_resolution_strategy: "FAIL" })
            }
            Expect::Absent | Expect::Any => None,
        };
        mutations.push(Mutation { operation, condition });
    }
    let single_use_transaction = TransactionOptions { read_write: Empty {} };
    body(home, Request::Commit { mode: "TRANSACTIONAL", single_use_transaction, mutations })
}

/// Whether a write takes two mutations. Only an insert can require absence, so a delete undoes it.
pub(super) fn is_absence_check(expect: Expect, entity: Option<&Entity>) -> bool {
    expect == Expect::Absent && entity.is_none()
}

pub(super) fn query(home: &Partition, range: &Range) -> Vec<u8> {
    let Range { kind, scope, prefix, cursor, limit } = range;
    let mut bounds = Vec::new();
    match scope {
        Scope::Roots => {
            // No name starts with an overlong prefix, and the caller drops those that do not.
            let prefix = &prefix[..prefix.floor_char_boundary(MAX_NAME_BYTES)];
            bounds.push(match prefix {
                // Names sort after all numeric ids.
                "" => ("GREATER_THAN", Key::new(kind, i64::MAX)),
                prefix => ("GREATER_THAN_OR_EQUAL", Key::new(kind, prefix)),
            });
            bounds.extend(successor(prefix).map(|name| ("LESS_THAN", Key::new(kind, name))));
        }
        Scope::Children => {}
        Scope::KeysUnder { parent, from } => {
            bounds.push(("HAS_ANCESTOR", parent.clone()));
            bounds.extend((!from.is_empty()).then(|| ("GREATER_THAN_OR_EQUAL", parent.child(kind, from))));
        }
    }
    let bounds: Vec<_> = bounds.into_iter().map(|(op, key)| (op, Property::new(key.into(), true))).collect();
    let key = || Named { name: "__key__" };
    let filters = bounds.iter().map(|(op, bound)| Filter::PropertyFilter {
        property: key(),
        op,
        value: Json(home, bound),
    });
    let query = Query {
        kind: [Named { name: kind }],
        projection: matches!(scope, Scope::KeysUnder { .. }).then(|| [Projection { property: key() }]),
        filter: (!bounds.is_empty())
            .then(|| Filter::CompositeFilter { op: "AND", filters: filters.collect() }),
        order: [Order { property: key(), direction: "ASCENDING" }],
        start_cursor: cursor.as_deref(),
        limit: i32::try_from(*limit).unwrap_or(i32::MAX),
    };
    body(home, Request::Query { partition_id: PartitionId::of(home, None), query })
}

/// A name after all those that start with `prefix`, if there is one, and nearly always the first such.
fn successor(prefix: &str) -> Option<String> {
    // What follows these is longer in UTF-8, which could pass the limit for a name, or is out of
    // order in UTF-16, by which the legacy emulator sorts.
    let mut name =
        prefix.trim_end_matches(['\u{7f}', '\u{7ff}', '\u{d7ff}', '\u{ffff}', char::MAX]).to_owned();
    let last = name.pop()?;
    name.extend((last..=char::MAX).nth(1));
    Some(name)
}

fn body(home: &Partition, request: Request<'_>) -> Vec<u8> {
    let body = Body { database_id: &home.database, request };
    serde_json::to_vec(&body).expect("requests have only string keys and plain fields")
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Body<'a> {
    #[serde(skip_serializing_if = "str::is_empty")]
    database_id: &'a str,
    #[serde(flatten)]
    request: Request<'a>,
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Request<'a> {
    Lookup { keys: Vec<Json<'a, Key>> },
    Commit { mode: &'static str, single_use_transaction: TransactionOptions, mutations: Vec<Mutation<'a>> },
    Query { partition_id: PartitionId<'a>, query: Query<'a> },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TransactionOptions {
    read_write: Empty,
}

#[derive(Serialize)]
struct Empty {}

#[derive(Serialize)]
struct Mutation<'a> {
    #[serde(flatten)]
    operation: Operation<'a>,
    #[serde(flatten)]
    condition: Option<Condition>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Operation<'a> {
    Insert(EntityJson<'a>),
    Update(EntityJson<'a>),
    Upsert(EntityJson<'a>),
    Delete(Json<'a, Key>),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    base_version: Text<u64>,
    conflict_resolution_strategy: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Query<'a> {
    kind: [Named<'a>; 1],
    #[serde(skip_serializing_if = "Option::is_none")]
    projection: Option<[Projection; 1]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    filter: Option<Filter<'a>>,
    order: [Order; 1],
    #[serde(skip_serializing_if = "Option::is_none")]
    start_cursor: Option<&'a str>,
    limit: i32,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Filter<'a> {
    CompositeFilter { op: &'static str, filters: Vec<Filter<'a>> },
    PropertyFilter { property: Named<'a>, op: &'static str, value: Json<'a, Property> },
}

#[derive(Serialize)]
struct Projection {
    property: Named<'static>,
}

#[derive(Serialize)]
struct Order {
    property: Named<'static>,
    direction: &'static str,
}

#[derive(Serialize)]
struct Named<'a> {
    name: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PartitionId<'a> {
    project_id: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    database_id: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    namespace_id: &'a str,
}

impl<'a> PartitionId<'a> {
    fn of(home: &'a Partition, key: Option<&'a Key>) -> Self {
        let (project_id, database_id) = match key.and_then(|key| key.elsewhere.as_deref()) {
            Some((project, database)) => (project, database),
            None => (&home.project, &home.database),
        };
        Self {
            project_id,
            database_id,
            namespace_id: key.and_then(Key::namespace).unwrap_or(&home.namespace),
        }
    }
}

/// A part of an entity, with the partition that it is written to.
struct Json<'a, T>(&'a Partition, &'a T);

impl Serialize for Json<'_, Key> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Self(home, key) = *self;
        let mut map = to.serialize_map(None)?;
        map.serialize_entry("partitionId", &PartitionId::of(home, Some(key)))?;
        map.serialize_entry("path", &List(key.path.iter().map(|(kind, id)| Step(kind, id))))?;
        map.end()
    }
}

struct Step<'a>(&'a str, &'a Id);

impl Serialize for Step<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut map = to.serialize_map(None)?;
        map.serialize_entry("kind", self.0)?;
        match self.1 {
            Id::Incomplete => {}
            Id::Number(number) => map.serialize_entry("id", &Text(number))?,
            Id::Name(name) => map.serialize_entry("name", name)?,
        }
        map.end()
    }
}

#[derive(Clone, Copy)]
struct EntityJson<'a> {
    home: &'a Partition,
    key: Option<&'a Key>,
    entity: Option<&'a Entity>,
}

impl Serialize for EntityJson<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut map = to.serialize_map(None)?;
        if let Some(key) = self.key {
            map.serialize_entry("key", &Json(self.home, key))?;
        }
        if let Some(entity) = self.entity {
            let properties = entity.properties.iter().map(|(name, value)| (name, Json(self.home, value)));
            map.serialize_entry("properties", &Object(properties))?;
        }
        map.end()
    }
}

impl Serialize for Json<'_, Property> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Self(home, Property { value, indexed, meaning }) = *self;
        let mut map = to.serialize_map(None)?;
        match value {
            Value::Null => map.serialize_entry("nullValue", &()),
            Value::Bool(truth) => map.serialize_entry("booleanValue", truth),
            Value::Integer(number) => map.serialize_entry("integerValue", &Text(number)),
            Value::Double(number) => map.serialize_entry("doubleValue", &Json(home, number)),
            Value::Timestamp(time) => map.serialize_entry("timestampValue", time),
            Value::EndOfTime(time) => map.serialize_entry("timestampValue", &format_args!("{time}Z")),
            Value::Key(key) => map.serialize_entry("keyValue", &Json(home, key)),
            Value::String(text) => map.serialize_entry("stringValue", text),
            Value::Blob(bytes) => {
                map.serialize_entry("blobValue", &Text(Base64Display::new(bytes, &STANDARD)))
            }
            Value::GeoPoint { latitude, longitude } => {
                let point = [("latitude", &Json(home, latitude)), ("longitude", &Json(home, longitude))];
                map.serialize_entry("geoPointValue", &Object(point))
            }
            Value::Entity(entity) => map.serialize_entry(
                "entityValue",
                &EntityJson { home, key: entity.key(), entity: Some(entity) },
            ),
            Value::Array(elements) => {
                let values = List(elements.iter().map(|element| Json(home, element)));
                map.serialize_entry("arrayValue", &Object([("values", &values)]))
            }
        }?;
        if !indexed {
            map.serialize_entry("excludeFromIndexes", &true)?;
        }
        if *meaning != 0 {
            map.serialize_entry("meaning", meaning)?;
        }
        map.end()
    }
}

/// JSON has no numbers for what is not finite; serde would write `null`.
impl Serialize for Json<'_, f64> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match *self.1 {
            f64::INFINITY => to.serialize_str("Infinity"),
            f64::NEG_INFINITY => to.serialize_str("-Infinity"),
            number if number.is_nan() => to.serialize_str("NaN"),
            // The emulators parse `-0.0` as a decimal, which has no sign at zero. This underflows to it.
            0.0 if self.0.on_emulator && self.1.is_sign_negative() => to.serialize_str("-1e-400"),
            number => to.serialize_f64(number),
        }
    }
}

struct Text<T>(T);

impl<T: Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&self.0)
    }
}

struct List<I>(I);

impl<I: Clone + IntoIterator<Item: Serialize>> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.0.clone())
    }
}

struct Object<I>(I);

impl<K: Serialize, V: Serialize, I: Clone + IntoIterator<Item = (K, V)>> Serialize for Object<I> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.0.clone())
    }
}
