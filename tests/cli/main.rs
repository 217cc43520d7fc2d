//! `dslock` as its users meet it: real processes, on both emulators.
#![cfg(all(unix, feature = "cli"))]

#[path = "../support/mod.rs"]
mod support;

mod failures;
mod handles;
mod host;
mod inspect;
mod limit;
mod maintain;
mod manual;
mod nesting;
mod once;
mod run;
#[cfg(target_os = "linux")]
mod supervision;
mod terminal;
