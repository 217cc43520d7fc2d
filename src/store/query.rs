//! Runs users' queries page by page, and allocates ids.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::{Stream, TryStreamExt, stream};

use super::{Link, Reads, Urgency};
use crate::entity::Query;
use crate::store::{Failure, Key, Page, Range, Scope, StoreError, Stored};
use crate::{Error, Result};

/// A caller who stops early pays for the whole page, so pages start small and double.
const FIRST_PAGE: usize = 500;
/// Datastore cuts a page short where it sees fit.
const LARGEST_PAGE: usize = 16_000;
const IDS_IN_A_REQUEST: usize = 500;

/// One result of a query.
pub(crate) struct Row {
    pub(crate) key: Key,
    /// Unless only keys were asked for.
    pub(crate) stored: Option<Stored>,
    /// The position after it.
    pub(crate) cursor: String,
}

/// How to fetch a query's results.
#[derive(Clone, Copy, Default)]
pub(crate) struct Paging {
    pub(crate) keys_only: bool,
    /// The caller will take all of them, so small pages would save nothing.
    pub(crate) to_the_end: bool,
}

/// How far a query has come.
struct Pager {
    query: Arc<Query>,
    /// The next request, or `None` at the end.
    range: Option<Range>,
    wanted: usize,
    /// The keys so far of those results that Datastore may send again on a later page.
    seen: HashSet<Key>,
}

impl Pager {
    fn advance(&mut self, range: Range, Page { entities, keys, cursors, next, .. }: Page) -> Vec<Row> {
        let whole =
            entities.into_iter().filter_map(|stored| Some((stored.entity.key()?.clone(), Some(stored))));
        let found = whole.chain(keys.into_iter().map(|key| (key, None)));
        let rows = found.zip(cursors).map(|((key, stored), cursor)| Row { key, stored, cursor });
        let is_new = |Row { key, stored, .. }: &Row| {
            !self.query.may_repeat(stored.as_ref().map(|stored| &*stored.entity))
                || self.seen.insert(key.clone())
        };
        let rows: Vec<_> = rows.filter(is_new).take(self.wanted).collect();
        self.wanted -= rows.len();
        let limit = (range.limit * 2).min(LARGEST_PAGE).min(self.wanted);
        self.range = next.filter(|_| limit > 0).map(|cursor| Range { cursor: Some(cursor), limit, ..range });
        rows
    }
}

impl Link {
    /// The results of a [checked](Query::checked) query. A page is asked for when the last is used up.
    pub(crate) fn query(
        self: &Arc<Self>,
        query: Query,
        Paging { keys_only, to_the_end }: Paging,
    ) -> impl Stream<Item = Result<Row>> + Send + use<> {
        let (wanted, query) = (query.limit.unwrap_or(usize::MAX), Arc::new(query));
        let first = Range {
            kind: query.kind.clone(),
            scope: Scope::Query { query: query.clone(), keys_only },
            cursor: query.cursor.clone(),
            limit: if to_the_end || query.limit.is_some() { wanted.min(LARGEST_PAGE) } else { FIRST_PAGE },
            ..Range::default()
        };
        let pager = Pager { query, range: (wanted > 0).then_some(first), wanted, seen: HashSet::new() };
        let pages = stream::try_unfold((self.clone(), pager), |(link, mut pager)| async move {
            let Some(range) = pager.range.take() else { return Result::<_>::Ok(None) };
            let (range, page) = link.query_page(range).await?;
            let rows = pager.advance(range, page);
            Ok(Some((stream::iter(rows.into_iter().map(Ok)), (link, pager))))
        });
        pages.try_flatten()
    }

    /// A page, and the range that it answers. One that gets no answer may be too large to arrive in time.
    async fn query_page(&self, range: Range) -> Result<(Range, Page)> {
        let limit = AtomicUsize::new(range.limit);
        let scan = || async {
            let range = Range { limit: limit.load(Ordering::Relaxed), ..range.clone() };
            let answer = self.batcher.scan(range.clone()).await;
            if answer.as_ref().is_err_and(|error| error.kind == Failure::Unanswered) {
                limit.store(range.limit.div_ceil(16), Ordering::Relaxed);
            }
            answer.map(|page| (range, page))
        };
        self.ask(scan).await
    }

    /// `count` completions of `key`. A repeated request only wastes ids, of which there are plenty.
    pub(crate) async fn allocate_ids(&self, key: &Key, count: usize) -> Result<Vec<Key>> {
        let mut keys = Vec::with_capacity(count);
        for done in (0..count).step_by(IDS_IN_A_REQUEST) {
            let part = vec![key.clone(); IDS_IN_A_REQUEST.min(count - done)];
            keys.extend(self.ask(|| self.batcher.allocate_ids(part.clone())).await?);
        }
        Ok(keys)
    }

    /// Retries a request whose content is the caller's, so that a refusal is the caller's mistake.
    async fn ask<T, F>(&self, send: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        let attempt = || async {
            self.admit_read(Urgency::None).await?;
            match send().await {
                Err(error) if error.kind == Failure::Refused => Ok(Err(Error::Invalid(error.to_string()))),
                answer => answer.map(Ok),
            }
        };
        self.retrying(&Reads::default(), attempt).await?
    }
}
