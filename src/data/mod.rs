//! The client's own reads, writes and queries: those that are not part of a transaction.

mod fail_fast;
mod results;

use std::future::ready;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::nesting::Enclosing;
use crate::store::{Row, Write};
use crate::{Client, Entity, Error, Guard, Id, Key, Query, Result, Transaction};
use fail_fast::fail_if_down;
pub use results::Results;

const MAX_ALLOCATED_IDS: usize = 100_000;

impl Client {
    /// Reads an entity.
    pub async fn get(&self, key: &Key) -> Result<Option<Entity>> {
        Ok(self.get_many(std::slice::from_ref(key)).await?.pop().flatten())
    }

    /// Reads an entity, and [decodes](Entity::decode) it.
    pub async fn get_as<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        self.get(key).await?.as_ref().map(Entity::decode).transpose()
    }

    /// Reads any number of entities, a thousand in a request, and returns them in the order of `keys`.
    pub async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Entity>>> {
        self.check_ready(keys).await?;
        self.transaction().get_many(keys).await
    }

    /// Creates or replaces an entity, whatever it holds. For a change that depends on what was
    /// there, use [`Lock::transact`](crate::Lock::transact).
    ///
    /// Inside [`Guard::run`], `run_blocking` or `scope`, it is committed under the locks of this client that
    /// the work holds, and is [`Error::Lost`] if one of them is not held any more.
    ///
    /// After `Ok` the write has landed once, and no retry of it can land later. Dropping the future
    /// does not stop a commit that has been sent.
    ///
    /// # Errors
    ///
    /// After any error but [`Error::OutcomeUnknown`], nothing was written. Inside a transaction this is
    /// [`Error::Invalid`], as it would not be part of that commit.
    pub async fn put(&self, entity: Entity) -> Result<()> {
        self.put_many([entity]).await
    }

    /// As [`put`](Self::put), for up to 7 MiB of entities in one commit: all or none.
    pub async fn put_many(&self, entities: impl IntoIterator<Item = Entity>) -> Result<()> {
        let transaction = self.transaction();
        entities.into_iter().for_each(|entity| transaction.put(entity));
        self.commit(transaction.finish()?).await
    }

    /// Deletes an entity, if it exists, with the guarantees of [`put`](Self::put).
    pub async fn delete(&self, key: &Key) -> Result<()> {
        self.delete_many(std::slice::from_ref(key)).await
    }

    /// As [`delete`](Self::delete), in one commit: all or none.
    pub async fn delete_many(&self, keys: &[Key]) -> Result<()> {
        let transaction = self.transaction();
        keys.iter().for_each(|key| transaction.delete(key));
        self.commit(transaction.finish()?).await
    }

    /// [Merges](Entity::merge) `value` into the entity at `key`, or creates it, with the guarantees of
    /// [`put`](Self::put).
    ///
    /// Properties that a `T` lacks are never lost, also if someone writes them meanwhile. For the fields
    /// of `value`, the last writer wins.
    pub async fn save<T: Serialize + DeserializeOwned>(&self, key: &Key, value: &T) -> Result<()> {
        self.refuse_inside_transaction()?;
        self.check_ready(std::slice::from_ref(key)).await?;
        let merge = || async {
            let transaction = self.transaction();
            transaction.save(key, value).await?;
            transaction.finish()
        };
        self.write(merge).await
    }

    /// Runs a query. Each page is up to date, but two pages are not one snapshot.
    pub fn query(&self, query: &Query) -> Results<Entity> {
        Results::new(&self.link, query, false, |row| Ok(Arc::unwrap_or_clone(entity_of(row))))
    }

    /// As [`query`](Self::query), with each entity [decoded](Entity::decode).
    pub fn query_as<T: DeserializeOwned>(&self, query: &Query) -> Results<T> {
        Results::new(&self.link, query, false, |row| entity_of(row).decode())
    }

    /// As [`query`](Self::query), for the keys alone. Datastore bills one read for a page of them.
    pub fn query_keys(&self, query: &Query) -> Results<Key> {
        Results::new(&self.link, query, true, |row| Ok(row.key))
    }

    /// A key of `kind` with a numeric id that Datastore gives to nobody else. It is usable at once,
    /// also inside a transaction, and nothing is stored for it.
    pub async fn allocate_id(&self, kind: impl Into<String>) -> Result<Key> {
        Ok(self.allocate_ids(&Key::new(kind, Id::Incomplete), 1).await?.remove(0))
    }

    /// As [`allocate_id`](Self::allocate_id), for up to 100,000 keys that are like `pattern` but for its
    /// last id, as in `user.child("Order", Id::Incomplete)`.
    pub async fn allocate_ids(&self, pattern: &Key, count: usize) -> Result<Vec<Key>> {
        if *pattern.id() != Id::Incomplete {
            return Err(Error::Invalid(format!("the key {pattern} has an id; end it with `Id::Incomplete`")));
        }
        if count > MAX_ALLOCATED_IDS {
            return Err(Error::Invalid(format!(
                "cannot allocate {count} ids; the limit is {MAX_ALLOCATED_IDS}"
            )));
        }
        pattern.with_id(1).check()?;
        if count > 0 {
            fail_if_down(&self.link).await?;
        }
        self.link.allocate_ids(&pattern.seen_from(&self.link.namespace), count).await
    }

    fn transaction(&self) -> Transaction {
        Transaction::new(self.link.clone())
    }

    /// Checks `keys` first, so that an outage does not hide a mistake.
    async fn check_ready(&self, keys: &[Key]) -> Result<()> {
        keys.iter().try_for_each(Key::check)?;
        if keys.is_empty() { Ok(()) } else { fail_if_down(&self.link).await }
    }

    async fn commit(&self, writes: Vec<Write>) -> Result<()> {
        self.refuse_inside_transaction()?;
        if !writes.is_empty() {
            fail_if_down(&self.link).await?;
        }
        self.write(|| ready(Ok(writes.clone()))).await
    }

    /// Commits what `prepare` gives, under the running work's locks if it has any. Unchecked, the write of
    /// a holder that was paused would overwrite the next holder's data.
    async fn write<F: Future<Output = Result<Vec<Write>>>>(&self, prepare: impl Fn() -> F) -> Result<()> {
        match Guard::of_running_work(self) {
            Some(guard) => self.link.write_with(prepare, |writes| guard.commit_and_keep(writes)).await,
            None => self.link.write(prepare).await,
        }
    }

    fn refuse_inside_transaction(&self) -> Result<()> {
        let refusal = "a write of the client inside a transaction would commit by itself; use the transaction's \
                       own `put`, `save` or `delete`";
        Enclosing::find(&self.link).map_or(Ok(()), |_| Err(Error::Invalid(refusal.to_owned())))
    }
}

fn entity_of(Row { key, stored, .. }: Row) -> Arc<Entity> {
    stored.map_or_else(|| Arc::new(Entity::new(key)), |stored| stored.entity)
}
