//! `acquire`, `renew` and `release`: a lock that outlives the process that took it.

use std::io;

use datastore_lock::{Client, Handle};
use serde_json::json;

use super::inspect::Report;
use super::reentry::Enclosing;
use super::take::take;
use crate::args::{Acquire, Release, Renew};
use crate::exit::{self, Failure, Outcome};
use crate::output::{self, note};
use crate::signals::Signals;
use crate::{duration, sys};

pub async fn acquire(client: &Client, args: &Acquire, json: bool, signals: &mut Signals) -> Outcome {
    let Acquire { name, ttl, wait, hold } = args;
    if sys::inherited().stdout_closed {
        return Err(io::Error::other("stdout is closed, so the handle would be lost").into());
    }
    if wait.limit().is_none() {
        signals.unless_fatal(Enclosing::from_env().refuse_endless_wait(client, name, hold.mode())).await??;
    }
    let handle = take(hold.lock(client, name).fixed_lease(*ttl), wait, signals).await?.detach().await?;
    let printed = if json { print_json(&handle) } else { output::line(&handle) };
    if let Err(error) = printed {
        // Nobody has the handle, so nobody else could release it.
        match client.release(&handle).await {
            Ok(()) => note(format_args!("released {name:?} again, because its handle could not be printed")),
            Err(error) => note(format_args!("{name:?} stays taken until its lease ends: {error}")),
        }
        return Err(error.into());
    }
    note(format_args!(
        "acquired {name:?}; it expires in {}, at {:.0}",
        duration::show(*ttl),
        handle.expires_at()
    ));
    Ok(exit::OK)
}

pub async fn renew(client: &Client, args: &Renew, json: bool) -> Outcome {
    let handle = client.renew(&parse(&args.handle, &args.name)?, args.ttl).await?;
    if json {
        print_json(&handle)?;
    }
    note(format_args!("renewed {:?}; it expires at {:.0}", args.name, handle.expires_at()));
    Ok(exit::OK)
}

pub async fn release(client: &Client, args: &Release, json: bool) -> Outcome {
    let name = &args.name;
    let report = if let Some(handle) = &args.handle {
        client.release(&parse(handle, name)?).await?;
        json!({"name": name, "released": true})
    } else {
        let before = client.force_release(name).await?;
        match &before {
            Some(status) => note(format_args!("released by force; until now {status}")),
            None => note(format_args!("{name:?} was not held")),
        }
        json!({"name": name, "released": before.is_some(), "was": before.as_ref().map(Report::new)})
    };
    if json {
        output::line(output::json(&report))?;
    }
    Ok(exit::OK)
}

fn parse(text: &str, name: &str) -> Result<Handle, Failure> {
    let handle: Handle = text.parse()?;
    if handle.name() != name {
        return Err(Failure::usage(format!("the handle is for the lock {:?}, not {name:?}", handle.name())));
    }
    Ok(handle)
}

fn print_json(handle: &Handle) -> io::Result<()> {
    output::line(output::json(&json!({
        "name": handle.name(),
        "handle": handle.to_string(),
        "fence": handle.fence().get(),
        "expires_at": handle.expires_at(),
    })))
}
