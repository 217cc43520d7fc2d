//! `dslock`: locks, run-once jobs and rate limits for shell scripts, on Cloud Datastore.
#![deny(unsafe_code)]

mod args;
mod command_line;
mod commands;
mod describe;
mod duration;
mod exit;
mod job;
mod json;
mod listing;
mod messages;
mod output;
mod progress;
mod signals;
mod slot;
#[allow(unsafe_code)]
mod sys;
mod waiting;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let cli = args::Cli::parse();
    messages::configure(&cli.output);
    let busy = cli.command.busy_code();
    exit::conclude(commands::dispatch(cli), busy)
}
