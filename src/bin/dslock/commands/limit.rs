//! `limit`: takes permits from a rate limit, waits for them, or resets a key.

use std::time::Duration;

use datastore_lock::rate_limit::{Decision, Quota, RateLimiter};
use datastore_lock::{Client, Error, Result};
use serde_json::json;
use tokio::time::Instant;

use crate::args::Limit;
use crate::exit::{self, Failure, Outcome};
use crate::messages::routine;
use crate::waiting::Waiting;
use crate::{duration, output};

pub async fn limit(client: &Client, args: &Limit, json: bool) -> Outcome {
    let Limit { key, rate, block, cost, .. } = args;
    let quota = Quota::sliding_window(rate.count, rate.period).block_for(block.unwrap_or_default());
    // A record forgets what is older than its period, so each period needs its own.
    let limiter = client.rate_limiter(format!("dslock/{}s", rate.period.as_secs_f64()), quota).cost(*cost);
    if args.reset {
        return reset(&limiter, args, json).await;
    }
    // `retry_after` is `None` for an admission.
    let (decision, retry_after) = match args.wait {
        None => {
            let decision = limiter.check(key).await?;
            (decision, retry_after(&decision, *cost))
        }
        Some(_) if *cost == 0 => return Err(Failure::usage("--cost 0 only looks, so it cannot --wait")),
        Some(limit) => match wait(&limiter, args, limit).await? {
            None if !json => return Ok(exit::OK),
            retry_after => (limiter.cost(0).check(key).await?, retry_after),
        },
    };
    let blocked = retry_after.is_some() && decision.is_blocked();
    if json {
        output::json_line(&json!({
            "key": key,
            "admitted": retry_after.is_none(),
            "blocked": blocked,
            "limit": decision.limit(),
            "remaining": decision.remaining(),
            "reset_seconds": decision.reset().as_secs_f64(),
            "retry_after_seconds": retry_after.unwrap_or_default().as_secs_f64(),
        }))?;
    }
    retry_after.map_or(Ok(exit::OK), |after| Err(Failure::Busy(refusal(args, blocked, after))))
}

fn retry_after(decision: &Decision, cost: u64) -> Option<Duration> {
    match decision.is_admitted() {
        // A look at an exhausted key. It does not say when the first permit is back, only when all are.
        true if cost == 0 && decision.remaining() == 0 => Some(decision.reset()),
        true => None,
        false => Some(decision.retry_after()),
    }
}

/// Takes the permits, or returns how much longer that would have taken.
async fn wait(limiter: &RateLimiter, args: &Limit, limit: Duration) -> Result<Option<Duration>> {
    let ask = async |limit| match limiter.wait_timeout(&args.key, limit).await {
        Err(Error::RateLimited { retry_after, .. }) => Ok(Some(retry_after)),
        other => other.map(|()| None),
    };
    let (waiting, started) = (Waiting::new(), Instant::now());
    // A first try tells what the wait is for.
    let Some(retry_after) = ask(Duration::ZERO).await? else { return Ok(None) };
    waiting.set_reason(refusal(args, false, retry_after));
    waiting.during(ask(limit.saturating_sub(started.elapsed()))).await
}

fn refusal(Limit { key, rate, .. }: &Limit, blocked: bool, retry_after: Duration) -> String {
    format!(
        "{key:?} {} its limit of {} in {}; retry in {}",
        if blocked { "is blocked for exceeding" } else { "has reached" },
        rate.count,
        duration::show(rate.period),
        duration::show(retry_after)
    )
}

async fn reset(limiter: &RateLimiter, Limit { key, rate, .. }: &Limit, json: bool) -> Outcome {
    limiter.reset(key).await?;
    if json {
        output::json_line(&json!({"key": key, "reset": true}))?;
    }
    routine(format_args!("{key:?} has its {} in {} again", rate.count, duration::show(rate.period)));
    Ok(exit::OK)
}
