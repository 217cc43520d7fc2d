//! A shared cache.
