//! Cached values and stored results as bytes: MessagePack, with field and variant names.

mod digest;

use std::sync::Arc;

use rmp_serde::config::BytesMode;
use serde::Serialize;
use serde::de::DeserializeOwned;

use digest::digest;
pub(crate) use digest::is_finite;

/// Datastore's limit for an unindexed value.
const MAX_BYTES: usize = 1_000_000;
/// Bounds the stack that damaged bytes can ask for.
const MAX_DEPTH: usize = 128;

/// The bytes of `value`, or why it cannot be stored. They are known to read back as `value`.
pub(crate) fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<Arc<[u8]>, String> {
    // Untagged and flattened types cannot read a `Vec<u8>` that was written as one run of bytes.
    encode_as(value, BytesMode::ForceIterables)
        .or_else(|flaw| match flaw {
            EncodeError::TooLarge(size) => Err(EncodeError::TooLarge(size)),
            _ => encode_as(value, BytesMode::Normal),
        })
        .map_err(|flaw| flaw.to_string())
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes).with_human_readable();
    reader.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut reader).map_err(|error| {
        // The message can quote a megabyte of stored text.
        let cause: String = error.to_string().chars().take(200).collect();
        format!("it cannot be read as {}: {}", std::any::type_name::<T>(), cause.escape_debug())
    })
}

#[derive(Debug, thiserror::Error)]
enum EncodeError {
    #[error("it cannot be serialized: {0}")]
    Unwritable(String),
    #[error("it is {0} bytes when encoded; the limit is {MAX_BYTES}")]
    TooLarge(usize),
    #[error("once written, {0}")]
    Unreadable(String),
    #[error("it would read back as another value, as `Some(None)` and ambiguous untagged variants do")]
    Changed,
}

fn encode_as<T: Serialize + DeserializeOwned>(value: &T, mode: BytesMode) -> Result<Arc<[u8]>, EncodeError> {
    let mut bytes = Vec::new();
    let mut writer =
        rmp_serde::Serializer::new(&mut bytes).with_struct_map().with_human_readable().with_bytes(mode);
    value.serialize(&mut writer).map_err(|error| EncodeError::Unwritable(error.to_string()))?;
    if bytes.len() > MAX_BYTES {
        return Err(EncodeError::TooLarge(bytes.len()));
    }
    let read: T = decode(&bytes).map_err(EncodeError::Unreadable)?;
    match (digest(value), digest(&read)) {
        (Ok(written), Ok(read)) if written == read => Ok(bytes.into()),
        _ => Err(EncodeError::Changed),
    }
}
