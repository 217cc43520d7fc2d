//! Requests in Datastore's JSON, written straight from the crate's own types.

use std::fmt::Display;

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::Partition;
use crate::entity::{KEY_PROPERTY, Op};
use crate::limits::MAX_NAME_BYTES;
use crate::store::{Entity, Expect, Id, Key, Property, Range, Scope, Value, Write};

const HAS_ANCESTOR: &str = "HAS_ANCESTOR";

pub(super) fn lookup<'a>(home: &'a Partition, keys: impl Iterator<Item = &'a Key>) -> Vec<u8> {
    body(home, Request::Keys { keys: keys.map(|key| Json(home, key)).collect() })
}

pub(super) fn allocate_ids(home: &Partition, keys: &[Key]) -> Vec<u8> {
    body(home, Request::Keys { keys: keys.iter().map(|key| Json(home, key)).collect() })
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
    let (mut conditions, mut namespace) = (Vec::new(), None);
    let mut order = vec![Order::by(KEY_PROPERTY, false)];
    let mut bound = |op, key: Key| conditions.push((KEY_PROPERTY, op, Value::from(key)));
    let Range { kind, scope, prefix, cursor, limit } = range;
    match scope {
        Scope::Roots => {
            // No name starts with an overlong prefix, and the caller drops those that do not.
            let prefix = &prefix[..prefix.floor_char_boundary(MAX_NAME_BYTES)];
            match prefix {
                // Names sort after all numeric ids.
                "" => bound(operator(Op::Gt), Key::new(kind, i64::MAX)),
                prefix => bound(operator(Op::Ge), Key::new(kind, prefix)),
            }
            successor(prefix).into_iter().for_each(|name| bound(operator(Op::Lt), Key::new(kind, name)));
        }
        Scope::Children => {}
        Scope::KeysUnder { parent, from } => {
            bound(HAS_ANCESTOR, parent.clone());
            if !from.is_empty() {
                bound(operator(Op::Ge), parent.child(kind, from));
            }
        }
        Scope::Query { query, .. } => {
            query.ancestor.iter().for_each(|ancestor| bound(HAS_ANCESTOR, ancestor.clone()));
            let filters = query.filters.iter();
            conditions.extend(filters.map(|it| (&*it.property, operator(it.op), it.value.clone())));
            order = query.orders.iter().map(|order| Order::by(&order.property, order.descending)).collect();
            namespace = query.namespace.as_deref();
        }
    }
    let conditions: Vec<_> =
        conditions.into_iter().map(|(name, op, value)| (name, op, Property::new(value, true))).collect();
    let filters = conditions.iter().map(|(name, op, value)| Filter::PropertyFilter {
        property: Named { name },
        op,
        value: Json(home, value),
    });
    let query = Query {
        kind: [Named { name: kind }],
        projection: range.is_keys_only().then_some([Projection { property: Named { name: KEY_PROPERTY } }]),
        filter: (!conditions.is_empty())
            .then(|| Filter::CompositeFilter { op: "AND", filters: filters.collect() }),
        order,
        start_cursor: cursor.as_deref(),
        limit: i32::try_from(*limit).unwrap_or(i32::MAX),
    };
    let partition_id =
        PartitionId { namespace_id: namespace.unwrap_or(&home.namespace), ..PartitionId::of(home, None) };
    body(home, Request::Query { partition_id, query })
}

fn operator(op: Op) -> &'static str {
    match op {
        Op::Eq => "EQUAL",
        Op::Ne => "NOT_EQUAL",
        Op::Lt => "LESS_THAN",
        Op::Le => "LESS_THAN_OR_EQUAL",
        Op::Gt => "GREATER_THAN",
        Op::Ge => "GREATER_THAN_OR_EQUAL",
        Op::In => "IN",
        Op::NotIn => "NOT_IN",
    }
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
    Keys { keys: Vec<Json<'a, Key>> },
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
    order: Vec<Order<'a>>,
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
struct Order<'a> {
    property: Named<'a>,
    direction: &'static str,
}

impl<'a> Order<'a> {
    fn by(name: &'a str, descending: bool) -> Self {
        Self { property: Named { name }, direction: if descending { "DESCENDING" } else { "ASCENDING" } }
    }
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
        map.serialize_entry("path", &List(key.path.iter().map(|(kind, id)| PathElement(kind, id))))?;
        map.end()
    }
}

struct PathElement<'a>(&'a str, &'a Id);

impl Serialize for PathElement<'_> {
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
