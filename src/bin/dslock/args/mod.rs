//! The command line. The comments here are the text of `--help` and of the man page.

mod options;
mod rate;

use std::time::Duration;

use clap::{Args, Parser, Subcommand};

pub use self::options::{BusyCode, CommandLine, Hold, Output, Target, TimeLimits, Wait};
use self::rate::Rate;
use crate::slot::Every;
use crate::{duration, exit};

const OVERVIEW: &str = "\
Examples:
  dslock run backup ./backup.sh                          # one host at a time
  dslock once migration-42 ./migrate.sh                  # one host, once
  dslock once report --every 1d --tz UTC -q ./report.sh  # one host, once a day
  dslock limit mail --rate 10/1m && ./send.sh            # ten a minute across all hosts

Durations:
  30 and 0.5 are seconds; or 500ms, 90s, 1h30m, 7d

Environment:
  DATASTORE_PROJECT_ID, DATASTORE_DATASET or GOOGLE_CLOUD_PROJECT  the project
  DATASTORE_DATABASE_ID, DATASTORE_NAMESPACE, DSLOCK_KIND          as the options
  DATASTORE_EMULATOR_HOST         an emulator's host:port; no credentials are used
  GOOGLE_APPLICATION_CREDENTIALS  a credentials file
  GCE_METADATA_HOST               the metadata server's host:port, if there is no file

Exit status:
  0     done, or done before; run and once also pass on their command's own status
  1     a doctor check failed, output could not be written, or another error
  2     bad usage or input
  69    Datastore unreachable, or outcome unknown
  70    this attempt at a run-once job, or an earlier one, was interrupted
  74    lock lost, not the holder, or the holder has gone
  75    busy, the wait timed out, or rate-limited (-E changes it)
  77    credentials or permission
  78    no project, other bad configuration, or an unreadable record
  124   the job reached --max-time
  126   the command cannot be executed
  127   the command was not found
  128+N signal N ended the command, or dslock (130 INT, 137 KILL, 141 a closed pipe, 143 TERM)";

/// Locks, run-once jobs and rate limits for a fleet, on Google Cloud Datastore
#[derive(Parser)]
#[command(mut_subcommands = accept_negative_durations)]
#[command(name = "dslock", version, after_help = OVERVIEW, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub target: Target,
    #[command(flatten)]
    pub output: Output,
}

/// So that `--ttl -5` is refused as negative, and not as an unknown option.
fn accept_negative_durations(command: clap::Command) -> clap::Command {
    command.mut_args(|arg| {
        let is_duration = arg.get_value_names().is_some_and(|names| names == ["D"]);
        arg.allow_hyphen_values(is_duration)
    })
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command under a lock
    ///
    /// The lease is renewed while the command runs. If that fails, everything the command started gets TERM
    /// and then KILL before the lease can expire. The command sees DSLOCK_NAME and DSLOCK_FENCE, and a nested
    /// run of the same name re-enters. The lock is held until background processes have ended too, except
    /// daemons in a session of their own. A signal to stop reaches each process of the job once, and nothing
    /// is killed under a healthy lease unless --kill-after says so.
    #[command(after_help = "Examples:
  dslock run backup ./backup.sh
  dslock run backup -n -c './backup.sh && ./report.sh'
  dslock run encoders --permits 4 --wait 10m --max-time 2h --kill-after 1m ./encode.sh
  handle=$(dslock acquire deploy)
  dslock run deploy --handle \"$handle\" ./deploy.sh
  dslock release deploy --handle \"$handle\"")]
    Run(Run),

    /// Take a lock and print its handle
    ///
    /// Nothing renews the lease. The handle is the right to renew or release it, from any host.
    #[command(after_help = "Examples:
  handle=$(dslock acquire deploy --ttl 30m --wait 5m)
  dslock release deploy --handle \"$handle\"")]
    Acquire(Acquire),

    /// Start a lock's lease again
    #[command(after_help = "Examples:
  handle=$(dslock acquire deploy)
  dslock renew deploy --handle \"$handle\" --ttl 1h")]
    Renew(Renew),

    /// Release a lock
    #[command(after_help = "Examples:
  handle=$(dslock acquire deploy)
  dslock release deploy --handle \"$handle\"
  dslock release deploy --force
  dslock release deploy --force --fence 1798963200000000 || echo 'that holder has gone'")]
    Release(Release),

    /// Show who holds a lock and who waits for it, and a run-once job of that name
    #[command(after_help = "Examples:
  dslock status deploy
  dslock status deploy --check >/dev/null && echo 'nobody is deploying'
  dslock status deploy --watch")]
    Status(Status),

    /// List locks in order of name
    #[command(after_help = "Examples:\n  dslock list --prefix reports/\n  dslock list --json")]
    List {
        /// Only names that start with this
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        prefix: String,
    },

    /// Run a command once across all hosts
    ///
    /// The others wait for it and exit 0, now and for ever. If the command exits with an error, the next
    /// caller runs it again. If it is killed or told to stop, exits 124 or 129 to 192, or its host dies, later
    /// callers exit 70 until someone resolves that. The command is supervised as by run, and sees DSLOCK_KEY,
    /// DSLOCK_ATTEMPT and, with --every, DSLOCK_SLOT.
    #[command(after_help = "Examples:
  dslock once migration-42 ./migrate.sh
  dslock once hourly-report --every 1h ./report.sh
  dslock once nightly-report --every 1d --tz Europe/Berlin -q -n -E 0 ./report.sh")]
    Once(Once),

    /// List the jobs of once: running, completed and interrupted
    #[command(after_help = "Examples:\n  dslock jobs\n  dslock jobs --prefix migration- --json")]
    Jobs {
        /// Only keys that start with this
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        prefix: String,
        /// A service's idempotency scope instead
        #[arg(long)]
        scope: Option<String>,
    },

    /// Let a completed job run again
    #[command(after_help = "Examples:\n  dslock forget migration-42")]
    Forget(JobKey),

    /// List the attempts of once, and of services, that died half-way
    #[command(after_help = "Examples:\n  dslock interrupted\n  dslock interrupted --scope payments --json")]
    Interrupted {
        /// Only this idempotency scope
        #[arg(long)]
        scope: Option<String>,
    },

    /// Record what an interrupted attempt turned out to have done, or that a job was done by hand
    #[command(after_help = "Examples:
  dslock resolve migration-41 --done
  dslock resolve order-7 --scope payments --not-done")]
    Resolve(Resolve),

    /// Take a permit from a rate limit
    ///
    /// The window is strict: no interval of length D admits more than N, across all hosts. Each D counts
    /// separately.
    #[command(after_help = "Examples:
  dslock limit mail --rate 10/1m && ./send.sh
  dslock limit mail --rate 10/1m --wait 5m && ./send.sh
  dslock limit login:ann --rate 5/2m --block 3m --json
  dslock limit login:ann --rate 5/2m --reset")]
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
    #[command(after_help = "Examples:\n  dslock completions bash > dslock.bash")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },

    /// Print the man page
    #[command(after_help = "Examples:\n  dslock man > dslock.1")]
    Man,
}

impl Command {
    pub fn busy_code(&self) -> u8 {
        match self {
            Self::Run(Run { wait, .. })
            | Self::Acquire(Acquire { wait, .. })
            | Self::Once(Once { wait, .. }) => wait.busy.code,
            Self::Limit(Limit { busy, .. }) | Self::Status(Status { busy, .. }) => busy.code,
            _ => exit::BUSY,
        }
    }
}

#[derive(Args)]
pub struct Run {
    /// The lock's name
    pub name: String,
    /// The lease: how long a crashed host delays the others [default: 30s, or the handle's]
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    pub ttl: Option<Duration>,
    /// Renew the lock that acquire took, and leave it held afterwards
    #[arg(long, value_name = "H")]
    #[arg(conflicts_with_all = ["shared", "exclusive", "permits", "hold_at_least", "owner", "description"])]
    pub handle: Option<String>,
    #[command(flatten)]
    pub wait: Wait,
    #[command(flatten)]
    pub hold: Hold,
    #[command(flatten)]
    pub limits: TimeLimits,
    #[command(flatten)]
    pub command: CommandLine,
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
    /// Only the holder with this fence, as status shows it; exit 74 if it has gone
    #[arg(long, value_name = "N", conflicts_with = "handle")]
    pub fence: Option<u64>,
    /// Which one, where readers or permits have the same fence
    #[arg(long, value_name = "TEXT", requires = "fence", conflicts_with = "handle")]
    pub owner: Option<String>,
}

#[derive(Args)]
#[command(mut_arg("code", |arg| arg.requires("check")))]
pub struct Status {
    /// The lock's name, or the job's key
    pub name: String,
    /// Exit 75 if the lock is held or the job is running
    #[arg(long, conflicts_with = "watch")]
    pub check: bool,
    /// Keep looking, and report again after each change
    #[arg(long)]
    pub watch: bool,
    #[command(flatten)]
    pub busy: BusyCode,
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
    /// Run once in each slot: calendar days, weeks or months (1d, 1w, 3months), or a fixed length (15m)
    #[arg(long, value_name = "D", value_parser = Every::parse)]
    pub every: Option<Every>,
    /// The time zone of the calendar, such as Europe/Berlin [default: UTC]
    #[arg(long, value_name = "ZONE", requires = "every")]
    pub tz: Option<String>,
    /// Run even if an earlier attempt died half-way
    #[arg(long)]
    pub retry_interrupted: bool,
    #[command(flatten)]
    pub limits: TimeLimits,
    #[command(flatten)]
    pub command: CommandLine,
}

#[derive(Args)]
pub struct JobKey {
    /// The key, as jobs or interrupted lists it
    pub key: String,
    /// Its scope [default: that of once]
    #[arg(long)]
    pub scope: Option<String>,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("finding").args(["done", "not_done"]).required(true))]
pub struct Resolve {
    #[command(flatten)]
    pub job: JobKey,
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
    #[arg(long, value_name = "N/D", value_parser = Rate::parse)]
    pub rate: Rate,
    /// After a refusal, refuse everything for this long
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    pub block: Option<Duration>,
    /// The permits to take; 0 only looks whether any is left
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub cost: u64,
    /// Wait at most this long for the permits, which starts no block [default: fail at once]
    #[arg(short, long, visible_alias = "timeout", value_name = "D", value_parser = duration::parse)]
    pub wait: Option<Duration>,
    /// Give the key its whole quota back, and lift its block
    #[arg(long, conflicts_with_all = ["cost", "wait"])]
    pub reset: bool,
    #[command(flatten)]
    pub busy: BusyCode,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_definition_is_consistent() {
        super::Cli::command().debug_assert();
    }
}
