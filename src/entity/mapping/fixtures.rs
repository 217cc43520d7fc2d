//! The types and helpers that the tests of encoding and of merging share.

use std::fmt::Debug;

use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Entity, Error, Key, Timestamp};

pub(super) fn key() -> Key {
    Key::new("Order", 7)
}

pub(super) fn time() -> Timestamp {
    "2020-02-29T12:34:56.789Z".parse().unwrap()
}

macro_rules! entity {
    ($($name:ident: $value:expr),*) => {
        Entity::embedded()$(.set(stringify!($name), $value))*.clone()
    };
}
pub(super) use entity;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct One<T> {
    pub(super) field: T,
}

#[track_caller]
pub(super) fn fails<T: Debug>(result: Result<T, Error>, words: &[&str]) {
    let Err(Error::Invalid(message)) = result else { panic!("{result:?}") };
    assert!(words.iter().all(|word| message.contains(word)) && message.len() < 500, "{message}");
}

/// `entity` after it has been read as a `T`, changed and saved.
pub(super) fn changed<T: Serialize + DeserializeOwned>(
    entity: &Entity,
    change: impl FnOnce(&mut T),
) -> Result<Entity, Error> {
    let (mut entity, mut value) = (entity.clone(), entity.decode()?);
    change(&mut value);
    entity.merge(&value).map(|()| entity)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Payment {
    Cash,
    Voucher(String),
    Split(u8, u8),
    Card { last: u16 },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Line {
    pub(super) sku: String,
    pub(super) count: u32,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
pub(super) enum Event {
    Paid { at: Timestamp, by: Key, proof: Vec<u8> },
    Refunded { cents: u32 },
}

pub(super) fn repeatable() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
