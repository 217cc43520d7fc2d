//! The commands, and the client and runtime that they run on.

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

use std::time::Duration;

use datastore_lock::{Client, ClientBuilder};

use self::reentry::Enclosing;
use crate::args::{Cli, Command, Output, Target};
use crate::exit::Outcome;
use crate::job::Job;
use crate::signals::Signals;

/// What is not tidied away by then expires by itself.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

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

impl Target {
    /// For work that a signal may end at any point.
    fn connect(self, work: impl AsyncFnOnce(&Client) -> Outcome) -> Outcome {
        block_on(async {
            let client = self.builder().build().await?;
            let outcome = work(&client).await;
            shut_down(&client).await;
            outcome
        })
    }

    /// For work that has something to undo after a signal.
    fn connect_with_signals(self, work: impl AsyncFnOnce(&Client, &mut Signals) -> Outcome) -> Outcome {
        let mut signals = Signals::catch()?;
        block_on(async {
            let client = signals.unless_fatal(self.builder().build()).await??;
            let outcome = work(&client, &mut signals).await;
            shut_down(&client).await;
            outcome
        })
    }

    fn builder(self) -> ClientBuilder {
        type Setter = fn(ClientBuilder, String) -> ClientBuilder;
        let options: [(_, Setter); 4] = [
            (self.project, ClientBuilder::project),
            (self.database, ClientBuilder::database),
            (self.namespace, ClientBuilder::namespace),
            (self.kind, ClientBuilder::kind),
        ];
        let given = options.into_iter().filter_map(|(value, set)| Some((value?, set)));
        given.fold(ClientBuilder::from_env(), |builder, (value, set)| set(builder, value))
    }
}

async fn shut_down(client: &Client) {
    let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, client.shutdown()).await;
}

fn block_on(work: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
