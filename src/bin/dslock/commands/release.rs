//! `release`: frees a lock by its handle, or by force.

use datastore_lock::{Client, Status};
use serde_json::json;

use super::handle;
use crate::args::Release;
use crate::exit::{self, Failure, Outcome};
use crate::lock_report::LockReport;
use crate::messages::routine;
use crate::{describe, output};

pub async fn release(client: &Client, args: &Release, json: bool) -> Outcome {
    let name = &args.name;
    let report = if let Some(text) = &args.handle {
        client.release(&handle::parse(text, name)?).await?;
        json!({"name": name, "released": true})
    } else {
        let before = match args.fence {
            Some(fence) => Some(evict(client, name, fence, args.owner.as_deref()).await?),
            None => client.force_release(name).await?,
        };
        match &before {
            Some(status) => routine(format_args!("released by force; until now {}", describe::lock(status))),
            None => routine(format_args!("{name:?} was not held")),
        }
        json!({"name": name, "released": before.is_some(), "was": before.as_ref().map(LockReport::new)})
    };
    if json {
        output::json_line(&report)?;
    }
    Ok(exit::OK)
}

/// Removes one holder, and returns the lock as it was, without its other holders.
async fn evict(client: &Client, name: &str, fence: u64, owner: Option<&str>) -> Result<Status, Failure> {
    let mut status = client.status(name).await?;
    let now = describe::lock(&status);
    status.holders.retain(|it| it.fence.get() == fence && owner.is_none_or(|owner| it.owner == owner));
    let gone = format!("no such holder of {name:?} has the fence {fence}, so nothing was released");
    let Some(holder) = status.holders.first() else {
        return Err(Failure::Error(exit::LOST, format!("{gone}; {now}")));
    };
    if status.holders.iter().any(|other| other.owner != holder.owner) {
        let owners: Vec<_> = status.holders.iter().map(|it| &it.owner).collect();
        return Err(Failure::usage(format!(
            "{owners:?} were admitted together, and all have the fence {fence}; name one with --owner"
        )));
    }
    if status.holders.len() > 1 {
        return Err(Failure::usage(format!(
            "{} holders have the fence {fence} and the owner {:?}; without --fence, --force evicts every holder",
            status.holders.len(),
            holder.owner
        )));
    }
    match client.force_release_holder(name, holder).await? {
        true => Ok(status),
        false => Err(Failure::Error(exit::LOST, gone)),
    }
}
