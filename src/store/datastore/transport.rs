//! One HTTP exchange with Datastore.

use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Body, Request, Response, StatusCode, Url};
use serde::de::DeserializeOwned;

use super::credentials::Identity;
use super::endpoint::Method;
use super::printable::printable;
use super::tokens::Tokens;
use super::{Endpoint, Partition, status};
use crate::host::BootClock;
use crate::store::{Failure, StoreError};
use crate::{Error, Result};

pub(super) struct Transport {
    pub(super) endpoint: Endpoint,
    pub(super) home: Partition,
    http: reqwest::Client,
    /// In the order of [`Method`].
    urls: [Url; 4],
    headers: HeaderMap,
    tokens: Option<Tokens>,
}

impl Transport {
    pub(super) async fn new(
        endpoint: Endpoint,
        home: Partition,
        identity: Option<Identity>,
        timeout: Duration,
    ) -> Result<Self> {
        let urls = ["lookup", "runQuery", "commit", "allocateIds"].map(|method| {
            let mut url = endpoint.url.clone();
            url.set_path(&format!("/v1/projects/{}:{method}", home.project));
            url
        });
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert("x-goog-request-params", header(&routing(&home))?);
        if let Some(project) = identity.as_ref().and_then(|identity| identity.quota_project.as_ref()) {
            headers.insert("x-goog-user-project", header(project)?);
        }
        let http = endpoint.http_client(timeout)?;
        let tokens = match identity {
            Some(identity) => {
                Some(Tokens::start(identity.source, Arc::new(BootClock::new()), timeout).await?)
            }
            None => None,
        };
        Ok(Self { endpoint, home, http, urls, headers, tokens })
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        body: Vec<u8>,
    ) -> Result<T, StoreError> {
        let mut request = Request::new(reqwest::Method::POST, self.urls[method as usize].clone());
        *request.headers_mut() = self.headers.clone();
        *request.body_mut() = Some(Body::from(body));
        let (reply, bearer) = match &self.tokens {
            Some(tokens) => {
                self.send_as(tokens, request).await.map(|(reply, bearer)| (reply, Some(bearer)))?
            }
            None => (self.send(request).await?, None),
        };
        let code = reply.status();
        let body = reply.bytes().await.map_err(|error| status::breakdown(&self.endpoint, error))?;
        if code != StatusCode::OK {
            let body = without_token(&String::from_utf8_lossy(&body), bearer.as_ref());
            return Err(status::rejection(&self.endpoint, &self.home, method, code, &body));
        }
        serde_json::from_slice(&body)
            .map_err(|error| self.malformed(&printable(&without_token(&error.to_string(), bearer.as_ref()))))
    }

    /// A commit with such a reply may have applied.
    pub(super) fn malformed(&self, flaw: &str) -> StoreError {
        let message = format!(
            "{} sent an unusable reply ({flaw}); check the address and any proxy on the way",
            self.endpoint
        );
        StoreError::new(Failure::Unanswered, message)
    }

    /// A request that got a 401 was not carried out, so it is safe to send again.
    async fn send_as(
        &self,
        tokens: &Tokens,
        mut request: Request,
    ) -> Result<(Response, HeaderValue), StoreError> {
        let bearer = tokens.bearer().await?;
        request.headers_mut().insert(AUTHORIZATION, bearer.clone());
        let spare = request.try_clone();
        let reply = self.send(request).await?;
        if reply.status() == StatusCode::UNAUTHORIZED
            && let Some(mut request) = spare
            && let Some(fresh) = tokens.replace(&bearer).await?
        {
            request.headers_mut().insert(AUTHORIZATION, fresh.clone());
            return Ok((self.send(request).await?, fresh));
        }
        Ok((reply, bearer))
    }

    async fn send(&self, request: Request) -> Result<Response, StoreError> {
        self.http.execute(request).await.map_err(|error| status::breakdown(&self.endpoint, error))
    }
}

/// A proxy's error page can quote the request's headers.
fn without_token(text: &str, bearer: Option<&HeaderValue>) -> String {
    match bearer.and_then(|bearer| bearer.to_str().ok()?.strip_prefix("Bearer ")) {
        Some(token) => text.replace(token, "[token]"),
        None => text.to_owned(),
    }
}

/// Google's front end routes by this. The colon of a domain-scoped project is all that needs escaping.
fn routing(home: &Partition) -> String {
    let project = home.project.replace(':', "%3A");
    match home.database.as_str() {
        "" => format!("project_id={project}"),
        database => format!("project_id={project}&database_id={database}"),
    }
}

fn header(text: &str) -> Result<HeaderValue> {
    HeaderValue::from_str(text)
        .map_err(|_| Error::Config(format!("{text:?} cannot be sent in an HTTP header").into()))
}
