//! Queries in a transaction: the store's results, with the transaction's own writes in their places.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;

use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;

use super::{MAX_BYTES, Transaction};
use crate::entity::{Entity, Key, Query};
use crate::store::{Paging, Stored};
use crate::{Error, Result};

impl Transaction {
    /// Runs a query, as if the transaction's writes so far had been committed.
    ///
    /// The commit checks each entity that is returned, as it does after [`get`](Self::get). It does not
    /// notice an entity that begins to match meanwhile: only the lock keeps those out.
    ///
    /// # Errors
    ///
    /// [`Error::Conflict`] if a result has changed since the transaction read it. [`Error::Invalid`] if
    /// the results exceed what a transaction can read, or if the query starts at a cursor and the
    /// transaction has written entities of its kind.
    pub async fn query(&self, query: &Query) -> Result<Vec<Entity>> {
        let query = query.checked(&self.link.namespace)?;
        let (stored, written) = loop {
            let written = self.written(&query);
            if query.cursor.is_some() && !written.is_empty() {
                return Err(query
                    .invalid("starts at a cursor, so it must run before the transaction writes that kind"));
            }
            let stored = self.fetch(&query, &written).await?;
            // A future that runs beside this one may have written more.
            if self.written(&query) == written {
                break (stored, written);
            }
        };

        let changes = &mut *self.changes.lock();
        let own =
            written.iter().filter_map(|key| self.entity(key, &self.revision_in(changes, key)).flatten());
        let position = |entity: &Arc<Entity>| query.position(entity, &self.link.namespace);
        let own = own.filter(|entity| position(entity).is_some()).map(|entity| (entity, None));
        let mut results: Vec<_> =
            stored.into_iter().map(|stored| (stored.entity.clone(), Some(stored))).collect();
        let from_store = results.len();
        results.extend(own);
        if results.len() > from_store {
            results.sort_by_cached_key(|(entity, _)| position(entity));
        }
        results.truncate(query.limit.unwrap_or(usize::MAX));

        for (key, stored) in results.iter().filter_map(|(entity, stored)| Some((entity.key()?, stored))) {
            if let Some(stored) = stored {
                let reads = &mut *self.reads.lock();
                let first = reads.entry(key.clone()).or_insert_with(|| Some(stored.clone()));
                if first.as_ref().is_none_or(|first| first.version != stored.version) {
                    return Err(Error::Conflict(key.clone()));
                }
            }
            self.observe(changes, key);
        }
        Ok(results.into_iter().map(|(entity, _)| Arc::unwrap_or_clone(entity)).collect())
    }

    /// As [`query`](Self::query), with each entity [decoded](Entity::decode).
    pub async fn query_as<T: DeserializeOwned>(&self, query: &Query) -> Result<Vec<T>> {
        self.query(query).await?.iter().map(Entity::decode).collect()
    }

    /// The keys within the query's reach that this transaction, or one round it, has put or deleted.
    fn written(&self, query: &Query) -> BTreeSet<Key> {
        let mut keys = self.outer.as_ref().map(|outer| outer.written(query)).unwrap_or_default();
        keys.extend(self.changes.lock().buffered.keys().filter(|key| query.covers(key)).cloned());
        keys
    }

    /// The store's results without those that are `written`, and enough of them to make up for that.
    async fn fetch(&self, query: &Query, written: &BTreeSet<Key>) -> Result<Vec<Stored>> {
        let mut wider = query.clone();
        wider.limit = query.limit.map(|limit| limit.saturating_add(written.len()));
        let mut rows = pin!(self.link.query(wider, Paging::default()));
        let (mut found, mut bytes) = (Vec::new(), 0);
        while query.limit != Some(found.len())
            && let Some(row) = rows.try_next().await?
        {
            let Some(stored) = row.stored.filter(|_| !written.contains(&row.key)) else { continue };
            bytes += stored.entity.size();
            if bytes > MAX_BYTES {
                let problem =
                    format!("finds more than the {MAX_BYTES} bytes that a transaction can read; limit it");
                return Err(query.invalid(&problem));
            }
            found.push(stored);
        }
        Ok(found)
    }
}
