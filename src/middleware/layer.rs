//! What the two tower layers share: their services' boilerplate, and finding a caller's key in a request.

use std::sync::Arc;

use http::request::Parts;

/// Declares the service that a layer wraps around another. The layer's `Debug` shows its field `$shown`.
macro_rules! service_of {
    ($layer:ident, $shown:ident, $service:ident) => {
        #[doc = concat!("A service behind [`", stringify!($layer), "`].")]
        #[derive(Clone, Debug)]
        pub struct $service<S> {
            layer: $layer,
            inner: S,
        }

        impl<S> tower::Layer<S> for $layer {
            type Service = $service<S>;

            fn layer(&self, inner: S) -> Self::Service {
                $service { layer: self.clone(), inner }
            }
        }

        impl std::fmt::Debug for $layer {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($layer)).field(&self.$shown).finish()
            }
        }
    };
}
pub(super) use service_of;

/// The items of such a service's `impl Service` besides `call`, for an inner service that answers with `$body`.
macro_rules! service_items {
    ($inner:ident, $body:ident) => {
        type Response = http::Response<$crate::middleware::ResponseBody<$body>>;
        type Error = $inner::Error;
        type Future = futures_util::future::BoxFuture<'static, Result<Self::Response, Self::Error>>;

        fn poll_ready(
            &mut self,
            cx: &mut std::task::Context<'_>,
        ) -> std::task::Poll<Result<(), Self::Error>> {
            self.inner.poll_ready(cx)
        }
    };
}
pub(super) use service_items;

/// Finds a key or an identity in a request. Empty text counts as none.
#[derive(Clone)]
pub(super) struct Extractor(Arc<Extract>);

type Extract = dyn Fn(&Parts) -> Option<String> + Send + Sync;

impl Extractor {
    pub(super) fn new(extract: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static) -> Self {
        Self(Arc::new(extract))
    }

    pub(super) fn find(&self, request: &Parts) -> Option<String> {
        self.0(request).filter(|text| !text.is_empty())
    }
}

/// The service that `poll_ready` has made ready. A clone, which may not be, takes its place.
pub(super) fn take_ready<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    std::mem::replace(service, clone)
}
