//! The body type of the layers' responses. It lets a layer read the start of a body, to store it, and
//! still pass all of it on.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;

/// The body of a layer's response: the inner service's, a stored one, or the layer's own.
pub struct ResponseBody<B: Body> {
    /// The data that has been read already.
    start: Bytes,
    /// The trailers or the error that followed it.
    end: Option<Result<Frame<Bytes>, B::Error>>,
    /// What has not been read.
    rest: Option<B>,
}

impl<B: Body> ResponseBody<B> {
    pub(super) fn full(bytes: Bytes) -> Self {
        Self { start: bytes, end: None, rest: None }
    }

    pub(super) fn unread(body: B) -> Self {
        Self { start: Bytes::new(), end: None, rest: Some(body) }
    }

    /// Whether reading stopped at its limit.
    pub(super) fn is_over_limit(&self) -> bool {
        self.rest.is_some()
    }

    /// All the data, if it has all been read.
    pub(super) fn whole(&self) -> Option<&Bytes> {
        (self.rest.is_none() && !matches!(self.end, Some(Err(_)))).then_some(&self.start)
    }
}

impl<B: Body<Data = Bytes> + Unpin> ResponseBody<B> {
    /// Reads `body` until it ends or has passed `limit` bytes. Nothing of it is lost.
    pub(super) async fn read(mut body: B, limit: usize) -> Self {
        let mut data = Vec::new();
        while data.len() <= limit {
            let end = match body.frame().await.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(more))) => {
                    data.extend_from_slice(&more);
                    continue;
                }
                Some(Ok(Err(trailers))) => Some(Ok(trailers)),
                Some(Err(error)) => Some(Err(error)),
                None => None,
            };
            return Self { start: data.into(), end, rest: None };
        }
        Self { start: data.into(), end: None, rest: Some(body) }
    }
}

// Nothing in it is pinned but `B`.
impl<B: Body + Unpin> Unpin for ResponseBody<B> {}

impl<B: Body<Data = Bytes> + Unpin> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))));
        }
        match &mut self.rest {
            Some(rest) => Pin::new(rest).poll_frame(cx),
            None => Poll::Ready(self.end.take()),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.start.is_empty() && self.end.is_none() && self.rest.as_ref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        // An exact size would make a body that broke off look complete, and leave no room for trailers.
        let rest = match (&self.rest, &self.end) {
            (Some(rest), _) => rest.size_hint(),
            (None, Some(_)) => SizeHint::new(),
            (None, None) => SizeHint::with_exact(0),
        };
        let (mut hint, start) = (SizeHint::new(), self.start.len() as u64);
        hint.set_lower(rest.lower().saturating_add(start));
        rest.upper().into_iter().for_each(|upper| hint.set_upper(upper.saturating_add(start)));
        hint
    }
}

impl<B: Body> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
