//! `list`: the locks that are in use, a line for each.

use std::pin::pin;

use datastore_lock::{Client, Status};
use futures_util::TryStreamExt;

use crate::describe;
use crate::duration::show_moment;
use crate::exit::{self, Outcome};
use crate::listing::Listing;
use crate::lock_report::LockReport;

pub async fn list(client: &Client, prefix: &str, json: bool) -> Outcome {
    let mut listing = Listing::new(json, ["NAME", "STATE", "OWNER", "EXPIRES", "WAITERS", "AGE", "FOR"]);
    let mut locks = pin!(client.list(prefix));
    while let Some(status) = locks.try_next().await? {
        listing.add(&LockReport::new(&status), || row(&status))?;
    }
    listing.finish()?;
    Ok(exit::OK)
}

fn row(status: &Status) -> [String; 7] {
    let first = status.holders.first();
    let owners = first.map(|first| match status.holders.len() - 1 {
        0 => describe::owner(first).to_owned(),
        others => format!("{} and {others} more", describe::owner(first)),
    });
    let expires = status.holders.iter().map(|holder| holder.expires_at).max();
    [
        Some(status.name.clone()),
        Some(describe::state(status)),
        owners,
        expires.map(|end| end.map_or("never".to_owned(), |end| show_moment(end, status.as_of))),
        Some(status.waiters.len().to_string()),
        first.and_then(|first| describe::age(first, status)),
        first.map(|first| first.description.clone()).filter(|text| !text.is_empty()),
    ]
    .map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
}
