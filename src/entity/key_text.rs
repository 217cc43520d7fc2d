//! A key as serde sees it: `User/42/Order/a-1`, after `@NAMESPACE/` if it names one.
//!
//! Text can be the key of a JSON object, and JavaScript does not round the ids in it.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Id, Key};
use crate::limits::excerpt;

/// The name of the newtype by which the mapping to entities tells a key from other text.
pub(super) const KEY_MARK: &str = "$datastore_lock::Key";
const RESERVED: &AsciiSet = &CONTROLS.add(b'%').add(b'/').add(b'@');

impl Key {
    pub(crate) fn to_text(&self) -> String {
        let escape = |text| utf8_percent_encode(text, RESERVED).to_string();
        let mut parts = Vec::with_capacity(self.path.len() * 2 + 1);
        if let Some(namespace) = self.namespace().map(escape) {
            parts.push(match self.elsewhere.as_deref() {
                Some((project, database)) => format!("@{}@{}@{namespace}", escape(project), escape(database)),
                None => format!("@{namespace}"),
            });
        }
        for (kind, id) in self.path.iter() {
            let id = match id {
                Id::Incomplete => String::new(),
                Id::Number(number) => number.to_string(),
                // Escaping its first character tells the name "42" from the id 42.
                Id::Name(name) if is_number(name) => format!("%{:02X}{}", name.as_bytes()[0], &name[1..]),
                Id::Name(name) => escape(name),
            };
            parts.extend([escape(kind), id]);
        }
        parts.join("/")
    }

    pub(crate) fn from_text(text: &str) -> Result<Self, String> {
        parse(text).ok_or_else(|| format!("{} is not a key such as \"User/42/Order/a-1\"", excerpt(text)))
    }
}

fn is_number(text: &str) -> bool {
    let digits = text.strip_prefix('-').unwrap_or(text);
    !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())
}

fn parse(text: &str) -> Option<Key> {
    let unescape = |text| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    let mut parts = text.split('/').peekable();
    let (mut elsewhere, mut namespace, mut path) = (None, None, Vec::new());
    if let Some(partition) = parts.next_if(|part| part.starts_with('@')) {
        let mut names = partition[1..].split('@').map(unescape).collect::<Option<Vec<_>>>()?;
        namespace = names.pop();
        if !names.is_empty() {
            elsewhere = Some(Box::new(<[String; 2]>::try_from(names).ok()?.into()));
        }
    }
    while let Some(kind) = parts.next() {
        let id = match parts.next()? {
            "" => Id::Incomplete,
            number if is_number(number) => Id::Number(number.parse().ok()?),
            name => Id::Name(unescape(name)?),
        };
        path.push((unescape(kind)?, id));
    }
    (!path.is_empty()).then(|| Key { elsewhere, namespace, path: path.into() })
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_newtype_struct(KEY_MARK, &self.to_text())
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_newtype_struct(KEY_MARK, KeyVisitor)
    }
}

struct KeyVisitor;

impl<'de> Visitor<'de> for KeyVisitor {
    type Value = Key;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, from: D) -> Result<Key, D::Error> {
        from.deserialize_str(self)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Key, E> {
        Key::from_text(text).map_err(E::custom)
    }
}
