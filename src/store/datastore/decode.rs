//! Replies in Datastore's JSON, and the keys and entities in them.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use serde::de::{self, IgnoredAny, Visitor};
use serde::{Deserialize, Deserializer};

use super::Partition;
use crate::store::{Entity, Id, Key, Property, Value};

/// What is wrong with a reply.
pub(super) type Flaw = &'static str;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct LookupReply {
    pub(super) found: Vec<EntityResult>,
    pub(super) missing: Vec<EntityResult>,
    pub(super) deferred: Vec<IgnoredAny>,
    pub(super) read_time: Option<Timestamp>,
}

#[derive(Deserialize)]
pub(super) struct AllocateReply {
    pub(super) keys: Vec<KeyJson>,
}

#[derive(Deserialize)]
pub(super) struct QueryReply {
    pub(super) batch: QueryBatch,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct QueryBatch {
    #[serde(default)]
    pub(super) entity_results: Vec<EntityResult>,
    pub(super) end_cursor: Option<String>,
    pub(super) more_results: More,
    pub(super) read_time: Option<Timestamp>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub(super) enum More {
    #[serde(rename = "NOT_FINISHED")]
    Certainly,
    #[serde(rename = "MORE_RESULTS_AFTER_LIMIT", alias = "MORE_RESULTS_AFTER_CURSOR")]
    Perhaps,
    #[serde(rename = "NO_MORE_RESULTS")]
    No,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct CommitReply {
    pub(super) mutation_results: Vec<MutationResult>,
    pub(super) commit_time: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct MutationResult {
    pub(super) version: Version,
    pub(super) update_time: Option<Timestamp>,
    pub(super) conflict_detected: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct EntityResult {
    pub(super) entity: EntityJson,
    #[serde(default)]
    pub(super) version: Version,
    pub(super) update_time: Option<Timestamp>,
    pub(super) cursor: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Version(Option<Scalar<i64>>);

impl Version {
    /// Datastore's versions are strictly positive.
    pub(super) fn get(self) -> Result<u64, Flaw> {
        let version = self.0.and_then(|Scalar(version)| u64::try_from(version).ok());
        version.filter(|version| *version > 0).ok_or("an entity has no version")
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct KeyJson {
    #[serde(default)]
    partition_id: PartitionId,
    path: Vec<PathElement>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PartitionId {
    project_id: String,
    database_id: String,
    namespace_id: String,
}

#[derive(Deserialize)]
struct PathElement {
    kind: String,
    id: Option<Scalar<i64>>,
    name: Option<String>,
}

impl KeyJson {
    /// The key of a result. It is in the database that was asked, however the reply spells that.
    pub(super) fn into_own(mut self, home: &Partition) -> Result<Key, Flaw> {
        self.partition_id.project_id.clear();
        self.partition_id.database_id.clone_from(&home.database);
        self.into_key(home)
    }

    fn into_key(self, home: &Partition) -> Result<Key, Flaw> {
        if self.path.is_empty() {
            return Err("a key has no path");
        }
        let PartitionId { project_id, database_id, namespace_id } = self.partition_id;
        let is_here = (project_id.is_empty() || project_id == home.project) && database_id == home.database;
        let step = |PathElement { kind, id, name }| match (name, id) {
            (Some(name), _) => (kind, Id::Name(name)),
            (None, Some(Scalar(number))) => (kind, Id::Number(number)),
            (None, None) => (kind, Id::Incomplete),
        };
        Ok(Key {
            elsewhere: (!is_here).then(|| Box::new((project_id, database_id))),
            namespace: (!is_here || namespace_id != home.namespace).then_some(namespace_id),
            path: self.path.into_iter().map(step).collect(),
        })
    }
}

#[derive(Deserialize)]
pub(super) struct EntityJson {
    key: Option<KeyJson>,
    #[serde(default)]
    properties: BTreeMap<String, Box<ValueJson>>,
}

impl EntityJson {
    pub(super) fn take_own_key(&mut self, home: &Partition) -> Result<Key, Flaw> {
        self.key.take().ok_or("an entity has no key")?.into_own(home)
    }

    pub(super) fn into_entity(self, home: &Partition) -> Result<Entity, Flaw> {
        let properties =
            self.properties.into_iter().map(|(name, value)| Ok((name, value.into_property(home)?)));
        Ok(Entity::from_parts(
            self.key.map(|key| key.into_key(home)).transpose()?,
            properties.collect::<Result<_, Flaw>>()?,
        ))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ValueJson {
    #[serde(deserialize_with = "is_present")]
    null_value: bool,
    boolean_value: Option<bool>,
    integer_value: Option<Scalar<i64>>,
    double_value: Option<Scalar<f64>>,
    timestamp_value: Option<Scalar<Time>>,
    key_value: Option<Box<KeyJson>>,
    string_value: Option<String>,
    blob_value: Option<Scalar<Vec<u8>>>,
    geo_point_value: Option<GeoPoint>,
    entity_value: Option<Box<EntityJson>>,
    array_value: Option<Array>,
    meaning: i32,
    exclude_from_indexes: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GeoPoint {
    latitude: Scalar<f64>,
    longitude: Scalar<f64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Array {
    values: Vec<ValueJson>,
}

impl ValueJson {
    fn into_property(self, home: &Partition) -> Result<Property, Flaw> {
        let (indexed, meaning) = (!self.exclude_from_indexes, self.meaning);
        let value = match self {
            Self { string_value: Some(text), .. } => Value::String(text),
            Self { integer_value: Some(Scalar(number)), .. } => Value::Integer(number),
            Self { timestamp_value: Some(Scalar(Time::Usual(time))), .. } => Value::Timestamp(time),
            Self { timestamp_value: Some(Scalar(Time::Last(time))), .. } => Value::EndOfTime(time),
            Self { blob_value: Some(Scalar(bytes)), .. } => Value::Blob(bytes),
            Self { boolean_value: Some(truth), .. } => Value::Bool(truth),
            Self { double_value: Some(Scalar(number)), .. } => Value::Double(number),
            Self { key_value: Some(key), .. } => Value::Key(key.into_key(home)?),
            Self { entity_value: Some(entity), .. } => Value::Entity(entity.into_entity(home)?),
            Self { geo_point_value: Some(point), .. } => {
                Value::GeoPoint { latitude: point.latitude.0, longitude: point.longitude.0 }
            }
            Self { array_value: Some(Array { values }), .. } => Value::Array(
                values.into_iter().map(|value| value.into_property(home)).collect::<Result<_, _>>()?,
            ),
            Self { null_value: true, .. } => Value::Null,
            // Taking it for null would destroy it in a read-modify-write.
            _ => return Err("a value is of a type that this release does not know"),
        };
        Ok(Property { value, indexed, meaning })
    }
}

fn is_present<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    IgnoredAny::deserialize(from).map(|_| true)
}

/// A value that protobuf's JSON may write as a string. It is parsed in place, with no copy of the text.
#[derive(Clone, Copy, Default)]
struct Scalar<T>(T);

trait FromText: Sized {
    const EXPECTED: &str;

    fn from_text(text: &str) -> Option<Self>;
}

impl FromText for i64 {
    const EXPECTED: &str = "a 64-bit integer";

    fn from_text(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl FromText for f64 {
    const EXPECTED: &str = "a double";

    fn from_text(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl FromText for Vec<u8> {
    const EXPECTED: &str = "base64";

    fn from_text(text: &str) -> Option<Self> {
        STANDARD.decode(text).ok()
    }
}

enum Time {
    Usual(Timestamp),
    Last(jiff::civil::DateTime),
}

impl FromText for Time {
    const EXPECTED: &str = "a time in UTC";

    fn from_text(text: &str) -> Option<Self> {
        text.parse().map(Self::Usual).ok().or_else(|| text.strip_suffix('Z')?.parse().map(Self::Last).ok())
    }
}

impl<'de, T: FromText> Deserialize<'de> for Scalar<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(ScalarVisitor(PhantomData))
    }
}

struct ScalarVisitor<T>(PhantomData<T>);

impl<T: FromText> Visitor<'_> for ScalarVisitor<T> {
    type Value = Scalar<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        T::from_text(text).map(Scalar).ok_or_else(|| E::custom(format_args!("expected {}", T::EXPECTED)))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self::Value, E> {
        self.visit_str(&format!("{number:e}"))
    }
}
