//! `acquire` and `renew`: a lock that outlives the process that took it.

use std::io;
use std::time::Duration;

use datastore_lock::{Client, Handle};
use serde_json::json;

use super::lock;
use super::reentry::Enclosing;
use crate::args::{Acquire, Renew};
use crate::exit::{self, Failure, Outcome};
use crate::messages::{note, routine};
use crate::signals::Signals;
use crate::{duration, output, sys};

pub async fn acquire(client: &Client, args: &Acquire, json: bool, signals: &mut Signals) -> Outcome {
    let Acquire { name, ttl, wait, hold } = args;
    if wait.busy.code == exit::OK {
        return Err(Failure::usage(
            "with -E 0, a busy lock would look like a success with an empty handle; choose another status",
        ));
    }
    if sys::inherited().stdout_closed {
        return Err(io::Error::other("stdout is closed, so the handle would be lost").into());
    }
    if wait.limit() == Duration::MAX {
        signals.unless_fatal(Enclosing::from_env().refuse_endless_wait(client, name, hold.mode())).await??;
    }
    let guard = lock::acquire(hold.lock(client, name).fixed_lease(*ttl), wait, signals).await?;
    let handle = guard.detach().await?;
    let printed = if json { print_json(&handle) } else { output::line(&handle) };
    if let Err(error) = printed {
        // Nobody has the handle, so nobody else could release it.
        let released = client.release(&handle).await;
        match released.and(hold.lift_minimum(client, name, handle.fence()).await) {
            Ok(()) => note(format_args!("released {name:?} again, because its handle could not be printed")),
            Err(error) => note(format_args!("{name:?} stays taken until its lease ends: {error}")),
        }
        return Err(error.into());
    }
    routine(format_args!(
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
    routine(format_args!("renewed {:?}; it expires at {:.0}", args.name, handle.expires_at()));
    Ok(exit::OK)
}

pub fn parse(text: &str, name: &str) -> Result<Handle, Failure> {
    let handle: Handle = text.parse()?;
    if handle.name() != name {
        return Err(Failure::usage(format!("the handle is for the lock {:?}, not {name:?}", handle.name())));
    }
    Ok(handle)
}

fn print_json(handle: &Handle) -> io::Result<()> {
    output::json_line(&json!({
        "name": handle.name(),
        "handle": handle.to_string(),
        "fence": handle.fence().get(),
        "expires_at": handle.expires_at(),
    }))
}
