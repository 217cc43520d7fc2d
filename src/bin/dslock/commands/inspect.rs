//! `status` and `list`.

use std::pin::pin;

use datastore_lock::{Client, Holder, Mode, Status, Timestamp};
use futures_util::TryStreamExt;
use serde::Serialize;

use crate::duration::show_moment;
use crate::exit::{self, Outcome};
use crate::output::{self, Listing};

pub async fn status(client: &Client, name: &str, json: bool) -> Outcome {
    let status = client.status(name).await?;
    if json {
        output::line(output::json(&Report::new(&status)))?;
        return Ok(exit::OK);
    }
    let moment = |at| show_moment(at, status.as_of);
    output::line(format_args!("{name}: {}", state(&status)))?;
    for holder in &status.holders {
        output::line(format_args!("  holder    {}", owner(holder)))?;
        let details = [
            ("for", Some(holder.description.clone()).filter(|text| !text.is_empty())),
            ("mode", Some(describe(holder.mode))),
            ("done", holder.released.then(|| "only its minimum hold remains".to_owned())),
            ("fence", Some(holder.fence.get().to_string())),
            ("since", holder.acquired_at.map(moment)),
            ("expires", Some(holder.expires_at.map_or("never".to_owned(), moment))),
        ];
        for (label, text) in details {
            text.map(|text| output::line(format_args!("    {label:8}{text}"))).transpose()?;
        }
    }
    for waiter in &status.waiters {
        let (mode, since) = (describe(waiter.mode), moment(waiter.since));
        output::line(format_args!("  waiter    {} ({mode}) since {since}", waiter.owner))?;
    }
    Ok(exit::OK)
}

pub async fn list(client: &Client, prefix: &str, json: bool) -> Outcome {
    let mut listing = Listing::new(json, ["NAME", "STATE", "OWNER", "EXPIRES", "WAITERS"]);
    let mut locks = pin!(client.list(prefix));
    while let Some(status) = locks.try_next().await? {
        listing.add(&Report::new(&status), || row(&status))?;
    }
    listing.finish()?;
    Ok(exit::OK)
}

fn row(status: &Status) -> [String; 5] {
    let owners = match &status.holders[..] {
        [] => "-".to_owned(),
        [only] => owner(only).to_owned(),
        [first, others @ ..] => format!("{} and {} more", owner(first), others.len()),
    };
    let expires = match status.holders.iter().map(|holder| holder.expires_at).max() {
        None => "-".to_owned(),
        Some(None) => "never".to_owned(),
        Some(Some(moment)) => show_moment(moment, status.as_of),
    };
    [status.name.clone(), state(status), owners, expires, status.waiters.len().to_string()]
}

fn state(status: &Status) -> String {
    match (&status.problem, status.holders.first().map(|holder| holder.mode)) {
        (Some(problem), _) => format!("unreadable: {problem}"),
        _ if status.foreign => "held by another program".to_owned(),
        (_, None) => "free".to_owned(),
        (_, Some(Mode::Shared)) => "shared".to_owned(),
        (_, Some(Mode::Permit(permits))) => format!("{} of {permits} permits held", status.holders.len()),
        (_, Some(_)) => "held".to_owned(),
    }
}

fn owner(holder: &Holder) -> &str {
    if holder.owner.is_empty() { "unknown" } else { &holder.owner }
}

pub fn describe(mode: Mode) -> String {
    match ModeReport::new(mode) {
        ModeReport { permits: Some(permits), .. } => format!("one of {permits} permits"),
        ModeReport { mode, .. } => mode.to_owned(),
    }
}

/// A lock in JSON.
#[derive(Serialize)]
pub struct Report<'a> {
    name: &'a str,
    held: bool,
    holders: Vec<HolderReport<'a>>,
    waiters: Vec<WaiterReport<'a>>,
    foreign: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<&'a str>,
    as_of: Timestamp,
}

#[derive(Serialize)]
struct HolderReport<'a> {
    owner: &'a str,
    description: &'a str,
    #[serde(flatten)]
    mode: ModeReport,
    fence: u64,
    acquired_at: Option<Timestamp>,
    expires_at: Option<Timestamp>,
    released: bool,
}

#[derive(Serialize)]
struct WaiterReport<'a> {
    owner: &'a str,
    #[serde(flatten)]
    mode: ModeReport,
    since: Timestamp,
}

#[derive(Serialize)]
struct ModeReport {
    mode: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    permits: Option<u32>,
}

impl ModeReport {
    fn new(mode: Mode) -> Self {
        match mode {
            Mode::Exclusive => Self { mode: "exclusive", permits: None },
            Mode::Shared => Self { mode: "shared", permits: None },
            Mode::Permit(permits) => Self { mode: "permit", permits: Some(permits) },
            _ => Self { mode: "other", permits: None },
        }
    }
}

impl<'a> Report<'a> {
    pub fn new(status: &'a Status) -> Self {
        let holders = status.holders.iter().map(|holder| HolderReport {
            owner: &holder.owner,
            description: &holder.description,
            mode: ModeReport::new(holder.mode),
            fence: holder.fence.get(),
            acquired_at: holder.acquired_at,
            expires_at: holder.expires_at,
            released: holder.released,
        });
        let waiters = status.waiters.iter().map(|waiter| WaiterReport {
            owner: &waiter.owner,
            mode: ModeReport::new(waiter.mode),
            since: waiter.since,
        });
        Self {
            name: &status.name,
            held: status.is_held(),
            holders: holders.collect(),
            waiters: waiters.collect(),
            foreign: status.foreign,
            problem: status.problem.as_deref(),
            as_of: status.as_of,
        }
    }
}
