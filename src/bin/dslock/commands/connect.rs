//! Gives a command what it runs on: a runtime, and a client that is shut down afterwards.

use std::time::Duration;

use datastore_lock::{Client, ClientBuilder};

use crate::args::Target;
use crate::exit::Outcome;
use crate::signals::Signals;

/// What is not tidied away by then expires by itself.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

impl Target {
    /// For work that a signal may end at any point.
    pub(super) fn connect(self, work: impl AsyncFnOnce(&Client) -> Outcome) -> Outcome {
        block_on(async {
            let client = self.builder().build().await?;
            let outcome = work(&client).await;
            shut_down(&client).await;
            outcome
        })
    }

    /// For work that has something to undo after a signal.
    pub(super) fn connect_with_signals(
        self,
        work: impl AsyncFnOnce(&Client, &mut Signals) -> Outcome,
    ) -> Outcome {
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
