//! A store outside Datastore, which the test's own process serves on loopback and no fault touches.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{
    history::{Effect, Effects, Rule, Violation, Workload},
    workloads::PERMITS,
};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Gives the version of the list.
    Read { fence: Option<u64> },
    /// Replaces the list by its version `base` plus `operation`. Without the fence that can lose updates.
    Write { fence: Option<u64>, base: usize, operation: String },
    /// Takes effect each time.
    Charge { operation: String, receipt: i64 },
    /// Sent once after a permit is granted, and once more before its commit.
    Turnstile { operation: String },
}

/// The version of the list, or `None` if a higher fence has been seen.
pub type Reply = Option<usize>;

#[derive(Default)]
struct State {
    highest_fence: u64,
    /// Version `n` is the entry at `n - 1`: an earlier version, and one more operation. Version 0 is empty.
    versions: Vec<(usize, String)>,
    charges: BTreeMap<String, Effect>,
    /// Operations, in the order in which they went in and out.
    turnstile: Vec<String>,
}

impl State {
    fn apply(&mut self, request: Request) -> Reply {
        if let Request::Read { fence: Some(fence) } | Request::Write { fence: Some(fence), .. } = request {
            if fence < self.highest_fence {
                return None;
            }
            self.highest_fence = fence;
        }
        match request {
            Request::Read { .. } => {}
            Request::Turnstile { operation } => self.turnstile.push(operation),
            Request::Write { base, operation, .. } => self.versions.push((base, operation)),
            Request::Charge { operation, receipt } => {
                let effect = self.charges.entry(operation).or_default();
                *effect = Effect { times: effect.times + 1, value: receipt };
            }
        }
        Some(self.versions.len())
    }
}

/// It stops when dropped.
pub struct Outside {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    _server: JoinSet<()>,
}

impl Outside {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, state) = (listener.local_addr().unwrap(), Arc::<Mutex<State>>::default());
        let shared = state.clone();
        let serve = async move {
            loop {
                tokio::spawn(answer(listener.accept().await.unwrap().0, shared.clone()));
            }
        };
        Self { address, state, _server: JoinSet::from_iter([serve]) }
    }

    /// The charges, and the operations in the latest version of the list.
    pub fn effects(&self) -> Effects {
        let state = self.state.lock();
        let charges = state.charges.iter().map(|(name, effect)| ((Workload::Charges, name.clone()), *effect));
        let mut effects: Effects = charges.collect();
        let mut version = state.versions.len();
        while version > 0 {
            let (base, operation) = &state.versions[version - 1];
            let effect = effects.entry((Workload::Fenced, operation.clone())).or_default();
            *effect = Effect { times: effect.times + 1, value: version as i64 };
            version = *base;
        }
        effects
    }

    /// The times when too many were inside. Only those count whose commits were applied, which proves
    /// that they still had their permits on the way out.
    pub fn crowds(&self, effects: &Effects) -> Vec<Violation> {
        let (state, workload) = (self.state.lock(), Workload::Permits);
        let (mut inside, mut violations) = (BTreeSet::new(), Vec::new());
        for operation in
            state.turnstile.iter().filter(|&name| effects.contains_key(&(workload, name.clone())))
        {
            if !inside.remove(operation) && inside.insert(operation) && inside.len() > PERMITS as usize {
                let detail = format!("{inside:?} held {PERMITS} permits together");
                violations.push(Violation { workload, rule: Rule::PermitsAreBounded, detail });
            }
        }
        violations
    }
}

/// A worker can be killed half-way through a request, which then has no effect.
async fn answer(mut stream: TcpStream, state: Arc<Mutex<State>>) -> Option<()> {
    let mut request = Vec::new();
    stream.read_to_end(&mut request).await.ok()?;
    let reply = state.lock().apply(serde_json::from_slice(&request).ok()?);
    stream.write_all(&serde_json::to_vec(&reply).unwrap()).await.ok()
}

pub async fn ask(address: SocketAddr, request: Request) -> Reply {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(&serde_json::to_vec(&request).unwrap()).await.unwrap();
    stream.shutdown().await.unwrap();
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply).await.unwrap();
    serde_json::from_slice(&reply).unwrap()
}
