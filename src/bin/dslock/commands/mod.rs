//! The subcommands, and the dispatch from the parsed command line to each.

mod connect;
mod doctor;
mod every;
mod gc;
mod handle;
mod jobs;
mod limit;
mod list;
mod lock;
mod manual;
mod once;
mod reentry;
mod release;
mod resolve;
mod run;
mod scopes;
mod status;

use self::reentry::Enclosing;
use crate::args::{Cli, Command, Output};
use crate::exit::Outcome;
use crate::job::Job;

pub fn dispatch(Cli { command, target, output: Output { json, .. } }: Cli) -> Outcome {
    match command {
        Command::Run(args) => {
            let outer_runs = Enclosing::from_env().runs_named(&args.name);
            let mut job = Job::prepare(&args.command.words()?, args.limits, &outer_runs)?;
            target.connect_with_signals(async |client, signals| {
                run::run(client, &args, &mut job, signals).await
            })
        }
        Command::Acquire(args) => target.connect_with_signals(async |client, signals| {
            handle::acquire(client, &args, json, signals).await
        }),
        Command::Renew(args) => target.connect(async |client| handle::renew(client, &args, json).await),
        Command::Release(args) => target.connect(async |client| release::release(client, &args, json).await),
        Command::Status(args) => target.connect(async |client| status::status(client, &args, json).await),
        Command::List { prefix } => target.connect(async |client| list::list(client, &prefix, json).await),
        Command::Once(args) => {
            let mut job = Job::prepare(&args.command.words()?, args.limits, &[])?;
            target.connect_with_signals(async |client, signals| {
                once::once(client, &args, &mut job, signals).await
            })
        }
        Command::Jobs { prefix, scope } => {
            target.connect(async |client| jobs::jobs(client, scope.as_deref(), &prefix, json).await)
        }
        Command::Forget(args) => target.connect(async |client| resolve::forget(client, &args, json).await),
        Command::Interrupted { scope } => {
            target.connect(async |client| jobs::interrupted(client, scope.as_deref(), json).await)
        }
        Command::Resolve(args) => target.connect(async |client| resolve::resolve(client, &args, json).await),
        Command::Limit(args) => target.connect(async |client| limit::limit(client, &args, json).await),
        Command::Doctor => {
            target.connect_with_signals(async |client, signals| doctor::doctor(client, json, signals).await)
        }
        Command::Gc { dry_run } => target.connect(async |client| gc::gc(client, dry_run, json).await),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man => manual::man_page(),
    }
}
