//! Checking and cleaning a database.
