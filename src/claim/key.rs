//! The key names of records that are kept in scopes, as operations and cached values are.

use crate::limits::{MAX_NAME_BYTES, check_name, check_size, excerpt};
use crate::{Error, Key, Result};

/// The start of the key names in `scope`. Its slashes are escaped, so no two scopes share a name.
pub(crate) fn scope_prefix(what: &str, scope: &str) -> Result<String> {
    if scope.is_empty() {
        return Err(Error::Invalid(format!("the {what} is empty")));
    }
    let prefix = format!("{}/", scope.replace('%', "%25").replace('/', "%2F"));
    check_size(what, &prefix, MAX_NAME_BYTES - 1).map(|()| prefix)
}

/// The key of the record for `key`, after the [`scope_prefix`] of its scope.
pub(crate) fn scoped_key(kind: &str, what: &str, prefix: &str, key: &str) -> Result<Key> {
    if key.is_empty() {
        return Err(Error::Invalid(format!("the {what} in {} is empty", excerpt(prefix))));
    }
    check_size(what, key, MAX_NAME_BYTES - prefix.len())?;
    let name = format!("{prefix}{key}");
    check_name(what, &name)?;
    Ok(Key::new(kind, name))
}

/// The scope and the caller's key that a [`scoped_key`] was made of.
pub(crate) fn split_key(key: &Key) -> (String, String) {
    let name = key.name().unwrap_or_default();
    let (scope, key) = name.split_once('/').unwrap_or(("", name));
    (scope.replace("%2F", "/").replace("%25", "%"), key.to_owned())
}
