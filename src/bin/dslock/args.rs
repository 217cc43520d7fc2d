//! The command line. The comments here are the text of `--help` and of the man page.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use crate::{duration, exit};

/// The idempotency scope of `once`.
pub const ONCE_SCOPE: &str = "once";

const OVERVIEW: &str = "\
Examples:
  dslock run nightly-report -- ./report.sh     one host at a time
  dslock once migration-42 -- ./migrate.sh     one host, once
  dslock limit mail --rate 10/1m && ./send.sh  ten a minute across all hosts

Durations:
  30 and 0.5 are seconds; or 500ms, 90s, 1h30m, 7d

Environment:
  DATASTORE_PROJECT_ID, DATASTORE_DATASET or GOOGLE_CLOUD_PROJECT  the project
  DATASTORE_DATABASE_ID, DATASTORE_NAMESPACE, DSLOCK_KIND          as the options
  DATASTORE_EMULATOR_HOST         an emulator's host:port; no credentials are used
  GOOGLE_APPLICATION_CREDENTIALS  a credentials file
  GCE_METADATA_HOST               the metadata server's host:port, if there is no file

Exit status:
  0   done; or the command's own (128 + signal; 126, 127 if it cannot start)
  1   a doctor check failed, or output could not be written
  2   bad usage or input
  69  Datastore unreachable, or outcome unknown
  70  once: this attempt or an earlier one was interrupted
  74  lock lost, or not the holder
  75  busy, timed out or rate-limited (-E changes it)
  77  credentials or permission
  78  no project, other bad configuration, or an unreadable record";

/// Locks, run-once jobs and rate limits for a fleet, on Google Cloud Datastore
#[derive(Parser)]
#[command(mut_subcommands = accept_negative_durations)]
#[command(name = "dslock", version, after_help = OVERVIEW, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub target: Target,
    /// Report in JSON
    #[arg(long, global = true, help_heading = "Output")]
    pub json: bool,
}

/// So that `--ttl -5` is refused as negative, and not as an unknown option.
fn accept_negative_durations(command: clap::Command) -> clap::Command {
    command.mut_args(|arg| {
        let is_duration = arg.get_value_names().is_some_and(|names| names == ["D"]);
        arg.allow_hyphen_values(is_duration)
    })
}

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

#[derive(Subcommand)]
pub enum Command {
    /// Run a command under a lock
    ///
    /// The lease is renewed while the command runs. If that fails, everything the command started gets TERM
    /// and then KILL before the lease can expire. The command sees DSLOCK_NAME and DSLOCK_FENCE, and a nested
    /// run of the same name re-enters. The lock is held until background processes have ended too, except
    /// daemons in a session of their own.
    #[command(after_help = "Examples:
  dslock run backup -- ./backup.sh
  dslock run report --no-wait -E 0 --hold-at-least 5m -- ./report.sh
  dslock run encoders --permits 4 --wait 10m -- ffmpeg -i in.mov out.mp4")]
    Run(Run),

    /// Take a lock and print its handle
    ///
    /// Nothing renews the lease. The handle is the right to renew or release it, from any host.
    #[command(after_help = "Examples:
  handle=$(dslock acquire deploy --ttl 30m --wait 5m)
  dslock release deploy --handle \"$handle\"")]
    Acquire(Acquire),

    /// Start a lock's lease again
    #[command(after_help = "Examples:\n  dslock renew deploy --handle \"$handle\" --ttl 1h")]
    Renew(Renew),

    /// Release a lock
    #[command(after_help = "Examples:
  dslock release deploy --handle \"$handle\"
  dslock release deploy --force")]
    Release(Release),

    /// Show who holds a lock and who waits for it
    #[command(after_help = "Examples:\n  dslock status deploy\n  dslock status deploy --json | jq .held")]
    Status {
        /// The lock's name
        name: String,
    },

    /// List locks in order of name
    #[command(
        after_help = "Examples:\n  dslock list --prefix reports/\n  dslock list --json | jq -r '.[].name'"
    )]
    List {
        /// Only names that start with this
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        prefix: String,
    },

    /// Run a command once across all hosts
    ///
    /// The others wait for it and exit 0, now and for ever. If the command exits with an error, the next
    /// caller runs it again. If it is killed or told to end, exits 124 or 129 to 192, or its host dies, later callers
    /// exit 70 until someone resolves that. The command is supervised as by run, and sees DSLOCK_KEY and
    /// DSLOCK_ATTEMPT.
    #[command(after_help = "Examples:
  dslock once migration-42 -- ./migrate.sh
  dslock once hourly-report --every 1h -- ./report.sh")]
    Once(Once),

    /// List the attempts of once, and of services, that died half-way
    #[command(after_help = "Examples:\n  dslock interrupted\n  dslock interrupted --scope payments --json")]
    Interrupted {
        /// Only this idempotency scope
        #[arg(long)]
        scope: Option<String>,
    },

    /// Record what an interrupted attempt turned out to have done
    #[command(after_help = "Examples:
  dslock resolve migration-42 --done
  dslock resolve order-7 --scope payments --not-done")]
    Resolve(Resolve),

    /// Take a permit from a rate limit, or fail at once
    ///
    /// The window is strict: no interval of length D admits more than N, across all hosts. Each D counts
    /// separately.
    #[command(after_help = "Examples:
  dslock limit mail --rate 10/1m && ./send.sh
  dslock limit \"login:$user\" --rate 5/2m --block 3m --json")]
    Limit(Limit),

    /// Check that the database keeps the promises that locks rest on
    ///
    /// It works on scratch entities, which it removes, and touches no lock.
    #[command(after_help = "Examples:\n  dslock doctor --project my-project")]
    Doctor,

    /// Remove expired records of every kind
    ///
    /// It is safe while others work, and never removes a live, foreign or interrupted record.
    #[command(after_help = "Examples:\n  dslock gc --dry-run\n  dslock gc --namespace billing")]
    Gc {
        /// Only count
        #[arg(long)]
        dry_run: bool,
    },

    /// Print a shell's completion script
    #[command(after_help = "Examples:\n  source <(dslock completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },

    /// Print the man page
    #[command(after_help = "Examples:\n  dslock man | man -l -")]
    Man,
}

impl Command {
    pub fn busy_code(&self) -> u8 {
        match self {
            Self::Run(Run { wait, .. })
            | Self::Acquire(Acquire { wait, .. })
            | Self::Once(Once { wait, .. }) => wait.busy.code,
            Self::Limit(Limit { busy, .. }) => busy.code,
            _ => exit::BUSY,
        }
    }
}

#[derive(Args)]
pub struct Run {
    /// The lock's name
    pub name: String,
    /// The lease: how long a crashed host delays the others
    #[arg(long, value_name = "D", default_value = "30s", value_parser = duration::parse)]
    pub ttl: Duration,
    #[command(flatten)]
    pub wait: Wait,
    #[command(flatten)]
    pub hold: Hold,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Acquire {
    /// The lock's name
    pub name: String,
    /// The lease: the lock expires after this time
    #[arg(long, value_name = "D", default_value = "15m", value_parser = duration::parse)]
    pub ttl: Duration,
    #[command(flatten)]
    pub wait: Wait,
    #[command(flatten)]
    pub hold: Hold,
}

#[derive(Args)]
pub struct Renew {
    /// The lock's name
    pub name: String,
    /// What acquire printed
    #[arg(long, value_name = "H")]
    pub handle: String,
    /// The new lease, from now [default: as long as before]
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    pub ttl: Option<Duration>,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("right").args(["handle", "force"]).required(true))]
pub struct Release {
    /// The lock's name
    pub name: String,
    /// What acquire printed
    #[arg(long, value_name = "H")]
    pub handle: Option<String>,
    /// Remove any holder, who works on until its next renewal
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Once {
    /// What is to happen once
    pub key: String,
    /// The lease: how long a crashed host delays the others
    #[arg(long, value_name = "D", default_value = "30s", value_parser = duration::parse)]
    pub ttl: Duration,
    #[command(flatten)]
    pub wait: Wait,
    /// Run once in each slot of this length on the server's clock
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    pub every: Option<Duration>,
    /// Run even if an earlier attempt died half-way
    #[arg(long)]
    pub retry_interrupted: bool,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("finding").args(["done", "not_done"]).required(true))]
pub struct Resolve {
    /// The key, as interrupted lists it
    pub key: String,
    /// Its scope
    #[arg(long, default_value = ONCE_SCOPE)]
    pub scope: String,
    /// It took effect, and is never to run again
    #[arg(long)]
    pub done: bool,
    /// It had no effect, and the next caller runs it
    #[arg(long)]
    not_done: bool,
}

#[derive(Args)]
pub struct Limit {
    /// What is limited
    pub key: String,
    /// N permits in any interval of length D, such as 10/1m or 100/hour
    #[arg(long, value_name = "N/D", value_parser = duration::parse_rate)]
    pub rate: duration::Rate,
    /// After a refusal, refuse everything for this long
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    pub block: Option<Duration>,
    /// The permits to take; 0 only looks
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub cost: u64,
    #[command(flatten)]
    busy: BusyCode,
}

#[derive(Args)]
pub struct Wait {
    /// Fail at once instead of waiting
    #[arg(short, long, conflicts_with = "wait")]
    no_wait: bool,
    /// Wait at most this long [default: for ever]
    #[arg(short, long, value_name = "D", value_parser = duration::parse)]
    wait: Option<Duration>,
    #[command(flatten)]
    busy: BusyCode,
}

impl Wait {
    /// `None` is for ever.
    pub fn limit(&self) -> Option<Duration> {
        if self.no_wait { Some(Duration::ZERO) } else { self.wait }
    }
}

#[derive(Args)]
pub struct BusyCode {
    /// The exit status when busy
    #[arg(short = 'E', long = "conflict-exit-code", value_name = "CODE", default_value_t = exit::BUSY)]
    code: u8,
}

#[derive(Args)]
pub struct Hold {
    /// Share the lock with other --shared holders
    #[arg(short, long, conflicts_with = "permits")]
    pub shared: bool,
    /// Take one of N permits
    #[arg(long, value_name = "N")]
    pub permits: Option<u32>,
    /// Keep others out for this long after taking the lock, without waiting for it
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    pub hold_at_least: Option<Duration>,
    /// How others see this holder [default: HOST:PID]
    #[arg(long, value_name = "TEXT")]
    pub owner: Option<String>,
    /// What the lock is held for
    #[arg(long, value_name = "TEXT")]
    pub description: Option<String>,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_definition_is_consistent() {
        super::Cli::command().debug_assert();
    }
}
