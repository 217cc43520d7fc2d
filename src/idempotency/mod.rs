//! Running an operation once.
