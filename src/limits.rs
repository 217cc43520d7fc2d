//! Checks of callers' input, made before any request.

use std::time::Duration;

use crate::{Error, Result};

/// Datastore's limit for a kind, a key name and a property name.
pub(crate) const MAX_NAME_BYTES: usize = 1500;
const MAX_NAMESPACE_BYTES: usize = 100;
pub(crate) const MAX_OWNER_BYTES: usize = 256;
pub(crate) const MIN_LEASE: Duration = Duration::from_millis(100);
pub(crate) const MAX_LEASE: Duration = Duration::from_hours(30 * 24);

/// Checks what Datastore asks of every identifier. `what` names it in the message.
pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    if name.is_empty() {
        return Err(Error::Invalid(format!("the {what} is empty; it must be 1 to {MAX_NAME_BYTES} bytes")));
    }
    if name.len() >= 4 && name.starts_with("__") && name.ends_with("__") {
        return Err(Error::Invalid(format!(
            "the {what} {} is reserved: Datastore keeps names of the form __x__ for itself",
            excerpt(name)
        )));
    }
    check_size(what, name, MAX_NAME_BYTES)
}

pub(crate) fn check_size(what: &str, text: &str, limit: usize) -> Result<()> {
    if text.len() <= limit {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the {what} {} is {} bytes long; the limit is {limit}",
        excerpt(text),
        text.len()
    )))
}

/// The empty namespace is Datastore's default one.
pub(crate) fn check_namespace(namespace: &str) -> Result<()> {
    if namespace.is_empty() {
        return Ok(());
    }
    check_size("namespace", namespace, MAX_NAMESPACE_BYTES)?;
    if !namespace.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
        return Err(Error::Invalid(format!(
            "the namespace {namespace:?} may only contain A-Z, a-z, 0-9, '.', '_' and '-'"
        )));
    }
    check_name("namespace", namespace)
}

pub(crate) fn check_lease(lease: Duration) -> Result<()> {
    if (MIN_LEASE..=MAX_LEASE).contains(&lease) {
        return Ok(());
    }
    Err(Error::Invalid(format!("a lease of {lease:?} is out of range; it must be from 100ms to 30 days")))
}

/// The start of `text`, quoted and escaped, for a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
