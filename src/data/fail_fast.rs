//! Lets the client's reads, writes and queries fail quickly while the store is down.

use std::sync::Arc;

use crate::Result;
use crate::nesting::Enclosing;
use crate::store::Link;

/// A call inside a transaction is part of work under a lock, which keeps trying.
pub(super) async fn fail_if_down(link: &Arc<Link>) -> Result<()> {
    if Enclosing::find(link).is_some() { Ok(()) } else { link.fail_if_down().await }
}
