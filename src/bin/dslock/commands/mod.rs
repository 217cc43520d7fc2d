//! The commands, and the client and runtime that they run on.

mod handle;
mod inspect;
mod limit;
mod maintain;
mod manual;
mod once;
mod reentry;
mod run;
mod take;

use std::time::Duration;

use datastore_lock::{Client, ClientBuilder};

use crate::args::{Cli, Command, Target};
use crate::exit::Outcome;
use crate::job::Job;
use crate::signals::Signals;

/// What is not tidied away by then expires by itself.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(5);

pub fn dispatch(Cli { command, target, json }: Cli) -> Outcome {
    match command {
        Command::Run(args) => {
            let mut job = Job::prepare(&args.command)?;
            target.carefully(async |client, signals| run::run(client, &args, &mut job, signals).await)
        }
        Command::Acquire(args) => {
            target.carefully(async |client, signals| handle::acquire(client, &args, json, signals).await)
        }
        Command::Renew(args) => target.simply(async |client| handle::renew(client, &args, json).await),
        Command::Release(args) => target.simply(async |client| handle::release(client, &args, json).await),
        Command::Status { name } => target.simply(async |client| inspect::status(client, &name, json).await),
        Command::List { prefix } => target.simply(async |client| inspect::list(client, &prefix, json).await),
        Command::Once(args) => {
            let mut job = Job::prepare(&args.command)?;
            target.carefully(async |client, signals| once::once(client, &args, &mut job, signals).await)
        }
        Command::Interrupted { scope } => {
            target.simply(async |client| once::interrupted(client, scope.as_deref(), json).await)
        }
        Command::Resolve(args) => target.simply(async |client| once::resolve(client, &args, json).await),
        Command::Limit(args) => target.simply(async |client| limit::limit(client, &args, json).await),
        Command::Doctor => {
            target.carefully(async |client, signals| maintain::doctor(client, json, signals).await)
        }
        Command::Gc { dry_run } => target.simply(async |client| maintain::gc(client, dry_run, json).await),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man => manual::man_page(),
    }
}

impl Target {
    /// For work that a signal may end at any point.
    fn simply(self, work: impl AsyncFnOnce(&Client) -> Outcome) -> Outcome {
        block_on(async {
            let client = self.builder().build().await?;
            let outcome = work(&client).await;
            shut_down(&client).await;
            outcome
        })
    }

    /// For work that has something to undo after a signal.
    fn carefully(self, work: impl AsyncFnOnce(&Client, &mut Signals) -> Outcome) -> Outcome {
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
    let _ = tokio::time::timeout(SHUTDOWN_PATIENCE, client.shutdown()).await;
}

fn block_on(work: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
