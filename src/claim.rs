//! A renewed lease on one record.
