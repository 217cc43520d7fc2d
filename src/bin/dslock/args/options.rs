//! The groups of options that several commands share.

use std::ffi::OsString;
use std::time::Duration;

use clap::Args;

use crate::{duration, exit};

#[derive(Args)]
#[command(next_help_heading = "Target")]
pub struct Target {
    /// The Google Cloud project
    #[arg(long, global = true, value_name = "ID")]
    pub project: Option<String>,
    /// A named database
    #[arg(long, global = true, value_name = "ID")]
    pub database: Option<String>,
    /// The namespace of the records
    #[arg(long, global = true)]
    pub namespace: Option<String>,
    /// The kind of lock records [default: locks]
    #[arg(long, global = true)]
    pub kind: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Report in JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// No routine messages, such as that a lock is busy or a job was done; errors remain
    #[arg(short, long, global = true)]
    pub quiet: bool,
    /// Also show the library's events
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Args)]
pub struct Wait {
    /// Fail at once instead of waiting
    #[arg(short, long, visible_alias = "nonblock", aliases = ["nb", "nonblocking"], conflicts_with = "wait")]
    no_wait: bool,
    /// Wait at most this long [default: for ever]
    #[arg(short, long, visible_alias = "timeout", value_name = "D", value_parser = duration::parse)]
    wait: Option<Duration>,
    #[command(flatten)]
    pub busy: BusyCode,
}

impl Wait {
    /// `Duration::MAX` is for ever.
    pub fn limit(&self) -> Duration {
        if self.no_wait { Duration::ZERO } else { self.wait.unwrap_or(Duration::MAX) }
    }
}

#[derive(Args)]
pub struct BusyCode {
    /// The exit status when busy
    #[arg(short = 'E', long = "conflict-exit-code", value_name = "CODE", default_value_t = exit::BUSY)]
    pub code: u8,
}

#[derive(Args)]
pub struct Hold {
    /// Share the lock with other --shared holders
    #[arg(short, long, conflicts_with = "permits")]
    pub shared: bool,
    /// Share it with nobody, which is the default
    #[arg(short = 'x', short_alias = 'e', long, conflicts_with = "permits", overrides_with = "shared")]
    exclusive: bool,
    /// Take one of N permits
    #[arg(long, value_name = "N")]
    pub permits: Option<u32>,
    /// Keep others out for this long after taking the lock; under cron, less than the period
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    pub hold_at_least: Option<Duration>,
    /// How others see this holder [default: HOST:PID]
    #[arg(long, value_name = "TEXT")]
    pub owner: Option<String>,
    /// What the lock is held for [default for run: the command's name]
    #[arg(long, value_name = "TEXT")]
    pub description: Option<String>,
}

#[derive(Args, Clone, Copy)]
pub struct TimeLimits {
    /// Send TERM to the job after this long, and exit 124
    #[arg(long, value_name = "D", value_parser = duration::parse_positive)]
    pub max_time: Option<Duration>,
    /// Send KILL this long after the job was told to stop [default: never]
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    pub kill_after: Option<Duration>,
}

#[derive(Args)]
pub struct CommandLine {
    /// Run this with $SHELL -c, in place of COMMAND
    #[arg(short = 'c', long = "command", value_name = "STRING", conflicts_with = "command")]
    pub script: Option<OsString>,
    /// The command and its arguments; dslock's own options go before it
    #[arg(trailing_var_arg = true, required_unless_present = "script")]
    pub command: Vec<OsString>,
}
