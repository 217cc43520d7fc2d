//! An entity's properties as bytes. Text and blobs are stored as they are.
//!
//! Numbers are little-endian, a length or count is 4 bytes, and each value starts with its tag.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::store::{Entity, Id, Key, Property, Value};

const FORMAT: u8 = 1;
/// Above Datastore's 20, and low enough that damaged bytes cannot exhaust the stack.
const MAX_DEPTH: u32 = 64;

/// Hands the encoding of `entity`'s properties to `out`, piece by piece. It is never empty.
pub(super) fn encode(entity: &Entity, out: impl FnMut(&[u8])) {
    let mut writer = Writer(out);
    writer.tag(FORMAT);
    writer.properties(&entity.properties);
}

/// `None` if `bytes` are damaged or of another format.
pub(super) fn decode(bytes: &[u8]) -> Option<BTreeMap<String, Property>> {
    let mut reader = Reader(bytes.strip_prefix(&[FORMAT])?);
    reader.properties(0).filter(|_| reader.0.is_empty())
}

struct Writer<F>(F);

impl<F: FnMut(&[u8])> Writer<F> {
    fn tag(&mut self, tag: u8) -> &mut Self {
        self.raw(&[tag])
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0(bytes);
        self
    }

    fn count(&mut self, count: usize) -> &mut Self {
        self.raw(&u32::try_from(count).expect("an entity is at most a megabyte").to_le_bytes())
    }

    fn bytes(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.count(bytes.as_ref().len()).raw(bytes.as_ref())
    }

    fn list<T>(
        &mut self,
        items: impl ExactSizeIterator<Item = T>,
        write: impl Fn(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        let writer = self.count(items.len());
        items.fold(writer, write)
    }

    fn properties(&mut self, properties: &BTreeMap<String, Property>) -> &mut Self {
        self.list(properties.iter(), |writer, (name, property)| writer.bytes(name).property(property))
    }

    fn property(&mut self, property: &Property) -> &mut Self {
        self.tag(property.indexed.into()).raw(&property.meaning.to_le_bytes());
        match &property.value {
            Value::Null => self.tag(b'0'),
            Value::Bool(truth) => self.tag(b'?').tag((*truth).into()),
            Value::Integer(integer) => self.tag(b'i').raw(&integer.to_le_bytes()),
            Value::Double(double) => self.tag(b'd').raw(&double.to_le_bytes()),
            Value::Timestamp(time) => self.tag(b't').raw(&time.as_microsecond().to_le_bytes()),
            Value::EndOfTime(time) => self.tag(b'z').bytes(time.to_string()),
            Value::Key(key) => self.tag(b'k').key(key),
            Value::String(text) => self.tag(b's').bytes(text),
            Value::Blob(bytes) => self.tag(b'b').bytes(bytes),
            Value::GeoPoint { latitude, longitude } => {
                self.tag(b'g').raw(&latitude.to_le_bytes()).raw(&longitude.to_le_bytes())
            }
            Value::Entity(inner) => {
                self.tag(b'e').list(inner.key.iter(), Self::key).properties(&inner.properties)
            }
            Value::Array(elements) => self.tag(b'a').list(elements.iter(), Self::property),
        }
    }

    fn key(&mut self, key: &Key) -> &mut Self {
        self.list(key.elsewhere.iter(), |writer, place| writer.bytes(&place.0).bytes(&place.1))
            .list(key.namespace.iter(), Self::bytes)
            .list(key.path.iter(), |writer, (kind, id)| match id {
                Id::Incomplete => writer.bytes(kind).tag(b'0'),
                Id::Number(number) => writer.bytes(kind).tag(b'i').raw(&number.to_le_bytes()),
                Id::Name(name) => writer.bytes(kind).tag(b's').bytes(name),
            })
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn raw<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn tag(&mut self) -> Option<u8> {
        self.raw().map(u8::from_le_bytes)
    }

    fn count(&mut self) -> Option<usize> {
        u32::from_le_bytes(self.raw()?).try_into().ok()
    }

    fn bytes(&mut self) -> Option<Vec<u8>> {
        let length = self.count()?;
        self.0.split_off(..length).map(<[u8]>::to_vec)
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.bytes()?).ok()
    }

    fn list<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.count()?).map(|_| read(self)).collect()
    }

    fn properties(&mut self, depth: u32) -> Option<BTreeMap<String, Property>> {
        self.list(|reader| Some((reader.text()?, reader.property(depth)?))).map(BTreeMap::from_iter)
    }

    fn property(&mut self, depth: u32) -> Option<Property> {
        let depth = (depth < MAX_DEPTH).then_some(depth + 1)?;
        let (indexed, meaning) = (self.tag()? != 0, i32::from_le_bytes(self.raw()?));
        let value = match self.tag()? {
            b'0' => Value::Null,
            b'?' => Value::Bool(self.tag()? != 0),
            b'i' => Value::Integer(i64::from_le_bytes(self.raw()?)),
            b'd' => Value::Double(f64::from_le_bytes(self.raw()?)),
            b't' => Value::Timestamp(Timestamp::from_microsecond(i64::from_le_bytes(self.raw()?)).ok()?),
            b'z' => Value::EndOfTime(self.text()?.parse().ok()?),
            b'k' => Value::Key(self.key()?),
            b's' => Value::String(self.text()?),
            b'b' => Value::Blob(self.bytes()?),
            b'g' => Value::GeoPoint {
                latitude: f64::from_le_bytes(self.raw()?),
                longitude: f64::from_le_bytes(self.raw()?),
            },
            b'e' => Value::Entity(Entity::from_parts(self.list(Self::key)?.pop(), self.properties(depth)?)),
            b'a' => Value::Array(self.list(|reader| reader.property(depth))?),
            _ => return None,
        };
        Some(Property { value, indexed, meaning })
    }

    fn key(&mut self) -> Option<Key> {
        let elsewhere = self.list(|reader| Some(Box::new((reader.text()?, reader.text()?))))?.pop();
        let namespace = self.list(Self::text)?.pop();
        let path = self.list(|reader| Some((reader.text()?, reader.id()?)))?;
        (!path.is_empty()).then_some(Key { elsewhere, namespace, path: path.into() })
    }

    fn id(&mut self) -> Option<Id> {
        match self.tag()? {
            b'0' => Some(Id::Incomplete),
            b'i' => Some(Id::Number(i64::from_le_bytes(self.raw()?))),
            b's' => self.text().map(Id::Name),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(entity: &Entity) -> Vec<u8> {
        let mut bytes = Vec::new();
        encode(entity, |piece| bytes.extend(piece));
        bytes
    }

    fn one_of_everything() -> Entity {
        let mut key = Key::new("User", 7).child("Order", "é").child("Line", Id::Incomplete).in_namespace("n");
        key.elsewhere = Some(Box::new(("project".into(), "database".into())));
        let mut entity = Entity::new(key.clone());
        entity.set("null", Value::Null).set("bool", true).set("integer", i64::MIN).set("double", -0.5);
        entity.set("time", Timestamp::from_microsecond(-1).unwrap()).set("key", key).set("text", "a\0b");
        entity.set("never", Value::EndOfTime(jiff::civil::date(9999, 12, 31).at(23, 59, 59, 0)));
        entity.set("place", Value::GeoPoint { latitude: 1.5, longitude: -2.0 });
        entity
            .set_unindexed("blob", vec![0_u8, 255])
            .set("array", vec![Value::from(1), Entity::embedded().into()]);
        entity.properties.get_mut("blob").unwrap().meaning = 22;
        let inner = entity.clone();
        entity.set("inner", inner);
        entity
    }

    #[test]
    fn every_type_of_value_comes_back_as_it_was() {
        let entity = one_of_everything();
        assert_eq!(decode(&encoded(&entity)), Some(entity.properties));
    }

    #[test]
    fn the_bytes_of_this_format_stay_readable() {
        let mut entity = Entity::embedded();
        entity.set_unindexed("a", "hi");
        assert_eq!(decode(b"\x01\x01\0\0\0\x01\0\0\0a\0\0\0\0\0s\x02\0\0\0hi"), Some(entity.properties));
    }

    #[test]
    fn cut_or_damaged_bytes_never_panic() {
        let bytes = encoded(&one_of_everything());
        for position in 0..bytes.len() {
            assert_eq!(decode(&bytes[..position]), None);
            let mut damaged = bytes.clone();
            damaged[position] ^= 0xff;
            decode(&damaged);
        }
    }

    #[test]
    fn endless_nesting_is_refused() {
        let bytes = [&b"\x01\x01\0\0\0\0\0\0\0"[..], &b"\0\0\0\0\0a\x01\0\0\0".repeat(100_000)].concat();
        assert_eq!(decode(&bytes), None);
    }
}
