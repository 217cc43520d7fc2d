//! The throwaway entities on which the doctor experiments. Their keys are remembered for its clean-up.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::problem::Checked;
use crate::lock::TICKET_KIND;
use crate::store::{
    EXPIRE_AT, Expect, FORMAT_PROPERTY, Link, RECEIPT_KIND, Reading, Stamp, Write, encode_state, later,
};
use crate::{Entity, Key};

/// If the doctor is killed, its entities expire as receipts do.
const SCRATCH_LIFE: Duration = Duration::from_hours(24);

pub(super) struct Scratch {
    link: Arc<Link>,
    /// How the names of this run's entities begin.
    pub(super) prefix: String,
    began: Timestamp,
    /// Every key that may have been written.
    pub(super) keys: Vec<Key>,
    writes: i64,
}

impl Scratch {
    pub(super) fn new(link: Arc<Link>) -> Self {
        let (prefix, began) = (format!("doctor-{}-", link.host.uid()), link.host.wall());
        Self { link, prefix, began, keys: Vec::new(), writes: 0 }
    }

    /// The insert of a child entity. It looks like a reader's lease, so that `gc` removes it if the
    /// doctor is killed.
    pub(super) fn new_child(&mut self, parent: &Key, name: &str) -> Write {
        let key = parent.child(TICKET_KIND, name);
        self.keys.push(key.clone());
        let mut entity = self.entity(&key);
        let lease =
            serde_json::json!({"renewed": Stamp::THIS_WRITE, "lease_ms": SCRATCH_LIFE.as_secs() * 1000});
        encode_state(&mut entity, &lease);
        Write { key, expect: Expect::Absent, entity: Some(Arc::new(entity)) }
    }

    pub(super) fn key(&mut self) -> Key {
        let key = Key::new(RECEIPT_KIND, format!("{}{}", self.prefix, self.keys.len()));
        self.keys.push(key.clone());
        key
    }

    /// An entity that differs from every earlier one, because a write that changes nothing keeps the
    /// version.
    pub(super) fn entity(&mut self, key: &Key) -> Entity {
        self.writes += 1;
        let mut entity = Entity::new(key.clone());
        entity.set_unindexed(FORMAT_PROPERTY, 1).set_unindexed("write", self.writes);
        entity.set_unindexed(EXPIRE_AT, later(self.began, SCRATCH_LIFE));
        entity
    }

    pub(super) fn change(&mut self, key: &Key, expect: Expect) -> Write {
        Write { key: key.clone(), expect, entity: Some(Arc::new(self.entity(key))) }
    }

    pub(super) async fn put(&mut self, key: &Key, expect: Expect) -> Checked<u64> {
        let write = self.change(key, expect);
        Ok(self.link.commit_raw(vec![write]).await?.results[0].0)
    }

    pub(super) async fn create(&mut self) -> Checked<(Key, u64)> {
        let key = self.key();
        let version = self.put(&key, Expect::Absent).await?;
        Ok((key, version))
    }

    /// A new entity, with a stale version of it and the current one.
    pub(super) async fn create_and_change(&mut self) -> Checked<(Key, u64, u64)> {
        let (key, stale) = self.create().await?;
        let current = self.put(&key, Expect::Version(stale)).await?;
        Ok((key, stale, current))
    }

    pub(super) async fn read(&self, key: &Key) -> Checked<Reading> {
        Ok(self.link.lookup(std::slice::from_ref(key)).await?.remove(0))
    }

    pub(super) async fn versions(&self, keys: &[Key]) -> Checked<Vec<Option<u64>>> {
        let readings = self.link.lookup(keys).await?;
        Ok(readings.into_iter().map(|reading| Some(reading.stored?.version)).collect())
    }
}
