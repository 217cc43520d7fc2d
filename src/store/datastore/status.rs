//! What a failed request means for the caller, and what to tell people about it.

use reqwest::StatusCode;
use serde::Deserialize;

use super::endpoint::Method;
use super::printable::{causes, printable};
use super::{Endpoint, Partition};
use crate::Cause;
use crate::store::{Failure, StoreError};

const MAX_INDEX_CHARS: usize = 8000;

#[derive(Deserialize)]
struct ErrorReply {
    error: RpcStatus,
}

#[derive(Deserialize)]
struct RpcStatus {
    status: String,
    #[serde(default)]
    message: String,
    #[serde(default)]
    details: Vec<Detail>,
}

#[derive(Deserialize)]
struct Detail {
    reason: Option<String>,
}

impl RpcStatus {
    fn has_reason(&self, reason: &str) -> bool {
        self.details.iter().any(|detail| detail.reason.as_deref() == Some(reason))
    }

    fn mentions(&self, words: &str) -> bool {
        self.message.to_ascii_lowercase().contains(words)
    }

    fn wants_index(&self) -> bool {
        self.status == "FAILED_PRECONDITION" && self.mentions(" index")
    }

    /// Unlike [`mentions`](Self::mentions), this cannot be set off by a key that the message quotes.
    fn begins(&self, words: &str) -> bool {
        self.message.to_ascii_lowercase().starts_with(words)
    }
}

/// The meaning of a reply other than 200.
pub(super) fn rejection(
    endpoint: &Endpoint,
    home: &Partition,
    method: Method,
    code: StatusCode,
    body: &str,
) -> StoreError {
    let (said, (kind, remedy)) = match serde_json::from_str(body) {
        Ok(ErrorReply { error }) if method == Method::Query && error.wants_index() => {
            return missing_index(endpoint, &error.message);
        }
        Ok(ErrorReply { error }) => {
            (format!("{}: {}", error.status, error.message), by_status(&error, method, home))
        }
        Err(_) => (format!("HTTP {code}: {body}"), by_code(code)),
    };
    let said = printable(said.trim_end_matches([' ', ':', '.']));
    let separator = if remedy.is_empty() { "" } else { "; " };
    StoreError::new(kind, format!("{endpoint} answered {said}{separator}{remedy}"))
}

/// Google's message holds the index as YAML, or a link that creates it. Neither survives being cut
/// short or put on one line.
fn missing_index(endpoint: &Endpoint, message: &str) -> StoreError {
    let is_harmless = |character: &char| *character == '\n' || !character.is_control();
    let said: String = message.trim_end().chars().filter(is_harmless).take(MAX_INDEX_CHARS).collect();
    let remedy = "the query needs an index: add it to index.yaml, run `gcloud datastore indexes create \
                  index.yaml`, and wait until it is built";
    StoreError::new(Failure::Config, format!("{remedy}. {endpoint} answered: {said}"))
}

fn by_status(status: &RpcStatus, method: Method, home: &Partition) -> (Failure, String) {
    let (project, database) = (&home.project, home.database_label());
    let plain = |kind| (kind, String::new());
    match status.status.as_str() {
        _ if status.begins("database mode not set to datastore") => (
            Failure::Config,
            "this emulator is in Native mode: start it with --database-mode=datastore-mode".to_owned(),
        ),
        _ if status.begins("the cloud datastore api is not available") => (
            Failure::Config,
            format!("the database {database:?} is in Native mode: {}", how_to_create_database(project)),
        ),
        "ALREADY_EXISTS" | "ABORTED" => plain(Failure::Conflict),
        "INVALID_ARGUMENT" if status.mentions("too many entity groups") => (
            Failure::TooManyKeys,
            "this database allows 25 entity groups in a transaction, the lock's own records included; \
             use fewer, or change its concurrency mode"
                .to_owned(),
        ),
        "PERMISSION_DENIED" | "INVALID_ARGUMENT" if status.has_reason("CONSUMER_INVALID") => {
            (Failure::Config, format!("check that the project {project:?} exists"))
        }
        "PERMISSION_DENIED" if status.has_reason("SERVICE_DISABLED") => (
            Failure::Config,
            "enable the API with `gcloud services enable datastore.googleapis.com`".to_owned(),
        ),
        "PERMISSION_DENIED" if status.has_reason("USER_PROJECT_DENIED") => (
            Failure::Credentials,
            "grant roles/serviceusage.serviceUsageConsumer on the quota project, or name another".to_owned(),
        ),
        "PERMISSION_DENIED" if status.has_reason("ACCESS_TOKEN_SCOPE_INSUFFICIENT") => (
            Failure::Credentials,
            "give the VM or the token the datastore or cloud-platform scope".to_owned(),
        ),
        "PERMISSION_DENIED" => (
            Failure::Credentials,
            format!("grant the caller roles/datastore.user on the project {project:?}"),
        ),
        "UNAUTHENTICATED" => (
            Failure::Credentials,
            "the credentials were not accepted: renew them, for example with \
             `gcloud auth application-default login`"
                .to_owned(),
        ),
        // For a commit these can mean a stale version. If not, the read that follows gets them too.
        "NOT_FOUND" | "FAILED_PRECONDITION" if method == Method::Commit => plain(Failure::Refused),
        "NOT_FOUND" | "FAILED_PRECONDITION" => (
            Failure::Config,
            format!(
                "check that the project {project:?} has a database {database:?} in Datastore mode, not Native \
                 mode; if not, {}",
                how_to_create_database(project)
            ),
        ),
        "INVALID_ARGUMENT" | "OUT_OF_RANGE" => plain(Failure::Refused),
        // The legacy emulator fails a reply of over 4 MiB, where Datastore would defer a part of it.
        "RESOURCE_EXHAUSTED" if home.on_emulator && status.mentions("exceeds maximum size") => {
            plain(if method == Method::Commit { Failure::Refused } else { Failure::TooManyKeys })
        }
        // A passing lack of capacity has this code too, and its text also speaks of quota.
        "RESOURCE_EXHAUSTED" => (
            Failure::Transient,
            format!("if this lasts, raise the quota of the project {project:?}, or enable billing"),
        ),
        "UNIMPLEMENTED" => (Failure::Config, NOT_DATASTORE.to_owned()),
        "INTERNAL" | "DATA_LOSS" => plain(Failure::Internal),
        _ => plain(Failure::Unanswered),
    }
}

fn how_to_create_database(project: &str) -> String {
    format!(
        "create one in Datastore mode with `gcloud firestore databases create --project={project} \
         --database=NAME --location=REGION --type=datastore-mode`, and set DATASTORE_DATABASE_ID to its name"
    )
}

const NOT_DATASTORE: &str = "check that this address serves Datastore's REST API";

/// For a reply that is not Datastore's own, but a proxy's or another server's.
fn by_code(code: StatusCode) -> (Failure, String) {
    let (kind, remedy) = match code.as_u16() {
        300..=399 => (Failure::Config, "redirects are not followed, so name the final address"),
        401 | 403 | 407 => (Failure::Credentials, "check the credentials, and any proxy on the way"),
        404 | 405 => (Failure::Config, NOT_DATASTORE),
        429 => (Failure::Transient, ""),
        408 | 499 => (Failure::Unanswered, ""),
        413 => (Failure::Refused, ""),
        400..=498 => (Failure::Denied, NOT_DATASTORE),
        // A gateway can fail after it has passed the request on.
        _ => (Failure::Unanswered, "check any proxy on the way"),
    };
    (kind, remedy.to_owned())
}

/// The meaning of a request that got no whole reply.
pub(super) fn breakdown(endpoint: &Endpoint, error: reqwest::Error) -> StoreError {
    let never_sent = error.is_connect();
    let error = error.without_url();
    let cause = causes(std::error::Error::source(&error).unwrap_or(&error));
    if !never_sent {
        return StoreError::new(
            Failure::Unanswered,
            Cause::new(format!("the connection to {endpoint} broke: {cause}"), error),
        );
    }
    let remedy = match endpoint.is_emulator {
        true => "start it, or correct or unset DATASTORE_EMULATOR_HOST",
        false => "check the network, the endpoint and any HTTPS_PROXY",
    };
    StoreError::new(Failure::Unsent, Cause::new(format!("cannot reach {endpoint}: {cause}; {remedy}"), error))
}
