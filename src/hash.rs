//! Hashes: one to store, and a quick one for use within a process.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use sha2::{Digest, Sha256};

/// SHA-256, as 64 lowercase hex digits. Stored keys and fingerprints are made of it.
pub(crate) fn sha256_hex(content: impl AsRef<[u8]>) -> String {
    base16ct::lower::encode_string(&Sha256::digest(content))
}

/// The same in every run of one build, so it suits a simulation but not a stored record.
pub(crate) fn hash(content: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(content)
}
