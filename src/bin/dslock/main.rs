//! `dslock`: locks, run-once jobs and rate limits for shell scripts, on Cloud Datastore.
#![deny(unsafe_code)]

mod args;
mod commands;
mod duration;
mod exit;
mod job;
mod output;
mod progress;
mod signals;
#[allow(unsafe_code)]
mod sys;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let cli = args::Cli::parse();
    let busy = cli.command.busy_code();
    exit::conclude(commands::dispatch(cli), busy)
}
