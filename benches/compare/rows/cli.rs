//! The `dslock` command, from the start of its process to the end.

use std::process::Stdio;

use tokio::process::Command;

use super::sheet::Sheet;
use crate::{
    Fallible,
    crew::Contender,
    ensure,
    stage::Stage,
    table::{Check, Line, time},
};

/// Returns what it printed.
pub async fn dslock(stage: &Stage, arguments: &[&str]) -> Fallible<String> {
    let mut command = Command::from(stage.relayed.command(env!("CARGO_BIN_EXE_dslock")));
    let output = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure(output.status.success(), format!("dslock {}: {}: {complaint:?}", arguments[0], output.status))?;
    Ok(String::from_utf8(output.stdout)?)
}

/// The two round trips are timed too, from a client that is already running.
pub async fn run(stage: &Stage) -> Fallible<Vec<Line>> {
    let (name, repeats) = (stage.name(), stage.repeats(3.0));
    let mutex = stage.relayed.client().await.mutex(&name);
    let (round_trips, _) = stage.time(repeats, async |_| Ok(mutex.lock().await?.release().await?)).await?;
    let command = async |_| dslock(stage, &["run", &name, "--", "true"]).await.map(drop);
    let (runs, usage) = stage.time(repeats, command).await?;

    let musts = vec![
        Check::at_most(usage.requests, " requests", 2.0),
        Check::at_most((runs.median() - round_trips.median()) * 1e3, " ms over its round trips", 15.0),
    ];
    let line = Line::new("`dslock run NAME -- true`", Contender::Ours, time(runs.median()), Some(usage));
    Ok(vec![Line { musts, ..line }])
}

pub async fn commands(stage: &Stage) -> Fallible<Vec<Line>> {
    let mut sheet = Sheet::new(stage, "CLI");
    let names = stage.names(sheet.repeats);
    let mut handles = Vec::new();
    let acquire = async |index: usize| {
        handles.push(dslock(stage, &["acquire", &names[index]]).await?.trim().to_owned());
        Ok(())
    };
    sheet.time("`dslock acquire`", acquire).await?;

    let commands = [
        ("`dslock status`", "status NAME"),
        ("`dslock renew`", "renew NAME --handle HANDLE"),
        ("`dslock release`", "release NAME --handle HANDLE"),
        ("`dslock run --shared`", "run NAME --shared -- true"),
        ("`dslock run --permits 4`", "run NAME --permits 4 -- true"),
        ("`dslock once`, first run", "once NAME -- true"),
        ("`dslock once`, done before", "once NAME -- false"),
        ("`dslock limit`, new key", "limit NAME --rate 10/1h"),
        ("`dslock limit`, used key", "limit NAME --rate 10/1h"),
    ];
    for (work, command) in commands {
        let call = async |index: usize| {
            let command = command.replace("NAME", &names[index]).replace("HANDLE", &handles[index]);
            dslock(stage, &command.split(' ').collect::<Vec<_>>()).await.map(drop)
        };
        sheet.time(work, call).await?;
    }
    sheet.time_once("`dslock doctor`", async || dslock(stage, &["doctor"]).await.map(drop)).await?;
    Ok(sheet.lines)
}
