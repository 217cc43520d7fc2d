//! The stream of a query's results, which fetches pages on demand and keeps a cursor.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryFutureExt, TryStreamExt};

use super::fail_fast::fail_if_down;
use crate::store::{Link, Paging, Row};
use crate::{Query, Result};

/// The results of a query, as a [`Stream`] that fetches a page whenever it runs out.
///
/// An entity that cannot be decoded is an error in its place, and the stream goes on. Any other error ends it.
#[must_use = "a query runs only when its results are asked for"]
pub struct Results<T> {
    link: Arc<Link>,
    /// Its cursor follows the results.
    query: Query,
    keys_only: bool,
    convert: fn(Row) -> Result<T>,
    /// `None` until a result is asked for.
    rows: Option<BoxStream<'static, Result<Row>>>,
}

impl<T> Results<T> {
    pub(super) fn new(
        link: &Arc<Link>,
        query: &Query,
        keys_only: bool,
        convert: fn(Row) -> Result<T>,
    ) -> Self {
        Self { link: link.clone(), query: query.clone(), keys_only, convert, rows: None }
    }

    fn rows(&mut self, to_the_end: bool) -> &mut BoxStream<'static, Result<Row>> {
        let paging = Paging { keys_only: self.keys_only, to_the_end };
        self.rows.get_or_insert_with(|| {
            let (link, query) = (self.link.clone(), self.query.checked(&self.link.namespace));
            let begin = async move {
                let query = query?;
                fail_if_down(&link).await?;
                Ok(link.query(query, paging))
            };
            begin.try_flatten_stream().fuse().boxed()
        })
    }

    /// Collects the remaining results. After an error, or if it is cancelled, the stream has ended and
    /// the [`cursor`](Self::cursor) has not moved.
    pub async fn fetch_all(&mut self) -> Result<Vec<T>> {
        let mut rows = std::mem::replace(self.rows(true), stream::empty().boxed());
        let (mut all, mut cursor) = (Vec::new(), self.query.cursor.clone());
        while let Some(mut row) = rows.try_next().await? {
            cursor = Some(std::mem::take(&mut row.cursor));
            all.push((self.convert)(row)?);
        }
        self.query.cursor = cursor;
        Ok(all)
    }

    /// The position after the last result so far, for [`Query::start_after`]; `None` at the very start.
    /// It is safe in a URL, but not secret: it can reveal keys and values.
    pub fn cursor(&self) -> Option<&str> {
        self.query.cursor.as_deref()
    }
}

impl<T> Stream for Results<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let row = ready!(self.rows(false).poll_next_unpin(context));
        Poll::Ready(row.map(|row| {
            let mut row = row?;
            self.query.cursor = Some(std::mem::take(&mut row.cursor));
            (self.convert)(row)
        }))
    }
}

impl<T> fmt::Debug for Results<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Results").field("query", &self.query).finish_non_exhaustive()
    }
}
