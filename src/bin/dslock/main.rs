//! `dslock`: locks, run-once jobs and rate limits for shell scripts, on Cloud Datastore.
#![deny(unsafe_code)]

mod args;
mod command_line;
mod commands;
mod describe;
mod duration;
mod exit;
mod job;
mod listing;
mod lock_report;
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
use nix::sys::signal::Signal;

use exit::{Failure, Outcome, after_signal};
use job::terminal;
use messages::{note, routine};

fn main() -> ExitCode {
    let cli = args::Cli::parse();
    messages::configure(&cli.output);
    let busy = cli.command.busy_code();
    conclude(commands::dispatch(cli), busy)
}

/// Reports the `outcome`, and turns it into an exit code. `busy` is the one for a busy lock.
fn conclude(outcome: Outcome, busy: u8) -> ExitCode {
    ExitCode::from(match outcome {
        Ok(code) => code,
        Err(Failure::Error(code, message)) => {
            note(message);
            code
        }
        Err(Failure::Busy(message)) => {
            routine(message);
            busy
        }
        Err(Failure::Signal(signal)) => {
            // After Ctrl-C, a shell carries on with its script unless its child died of the signal.
            if signal == Signal::SIGINT && terminal::controlling().is_some() {
                signals::take_default_action(signal);
            }
            after_signal(signal as i32)
        }
    })
}
