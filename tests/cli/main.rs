//! `dslock` as its users meet it: real processes, on both emulators.
#![cfg(all(unix, feature = "cli"))]

#[path = "../support/mod.rs"]
mod support;

/// As `on_emulators!`, for tests of processes and text, in which the kind of store plays no part.
macro_rules! on_one_emulator {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::support::on_emulators!(@each $test, legacy: Legacy);
        }
    )+};
}

mod calendar;
mod examples;
mod failures;
#[cfg(target_os = "linux")]
mod flock;
mod handles;
mod host;
mod inspect;
mod jobs;
mod limit;
mod maintain;
mod manual;
mod messages;
mod nesting;
mod once;
mod pty;
mod run;
#[cfg(target_os = "linux")]
mod stopping;
#[cfg(target_os = "linux")]
mod supervision;
mod terminal;
