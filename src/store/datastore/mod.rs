//! The REST store.
