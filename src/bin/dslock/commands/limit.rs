//! `limit`.

use datastore_lock::Client;
use datastore_lock::rate_limit::Quota;
use serde_json::json;

use crate::args::Limit;
use crate::exit::{self, Failure, Outcome};
use crate::{duration, output};

pub async fn limit(client: &Client, args: &Limit, json: bool) -> Outcome {
    let Limit { key, rate, block, cost, .. } = args;
    let quota = Quota::sliding_window(rate.count, rate.period).block_for(block.unwrap_or_default());
    // A record forgets what is older than its period, so each period needs its own.
    let name = format!("dslock/{}s", rate.period.as_secs_f64());
    let decision = client.rate_limiter(name, quota).cost(*cost).check(key).await?;
    if json {
        output::line(output::json(&json!({
            "key": key,
            "admitted": decision.is_admitted(),
            "blocked": decision.is_blocked(),
            "limit": decision.limit(),
            "remaining": decision.remaining(),
            "reset_seconds": decision.reset().as_secs_f64(),
            "retry_after_seconds": decision.retry_after().as_secs_f64(),
        })))?;
    }
    if decision.is_admitted() {
        return Ok(exit::OK);
    }
    Err(Failure::Busy(format!(
        "{key:?} {} its limit of {} in {}; retry in {}",
        if decision.is_blocked() { "is blocked for exceeding" } else { "has reached" },
        rate.count,
        duration::show(rate.period),
        duration::show(decision.retry_after())
    )))
}
