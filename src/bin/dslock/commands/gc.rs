//! `gc`: removes expired records.

use datastore_lock::Client;
use datastore_lock::maintenance::Tally;

use crate::exit::{self, Outcome};
use crate::listing::Listing;
use crate::progress::Progress;

pub async fn gc(client: &Client, dry_run: bool, json: bool) -> Outcome {
    let progress = Progress::bar();
    progress.show("scanning");
    let show = |Tally { kind, scanned, expired, removed, .. }: &Tally| {
        progress.show(format_args!("{kind}: {scanned} scanned, {expired} expired, {removed} removed"));
    };
    let tallies = client.gc().dry_run(dry_run).run(show).await?;
    progress.clear();
    let mut listing = Listing::new(json, ["KIND", "SCANNED", "EXPIRED", "REMOVED"]);
    for tally in &tallies {
        let Tally { kind, scanned, expired, removed, .. } = tally;
        listing
            .add(tally, || [kind.clone(), scanned.to_string(), expired.to_string(), removed.to_string()])?;
    }
    listing.finish()?;
    Ok(exit::OK)
}
