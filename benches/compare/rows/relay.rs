//! The relays themselves, in front of a server that answers at once.

use std::time::Instant;

use futures_util::future::try_join_all;

use crate::{
    Fallible,
    history::Samples,
    stage::{ROUND_TRIP, Stage, delaying_proxy},
    support::{Action, Proxy},
    table::{Check, Line, number, time},
    wire::Wire,
};

pub async fn precision(stage: &Stage) -> Fallible<Vec<Line>> {
    let server = Proxy::start(stage.direct.host());
    server.set_rule(|_| Action::Answer(200, "{}".to_owned()));
    let (proxy, wire) = (delaying_proxy(&server.host()), Wire::start(&server.host(), ROUND_TRIP / 2)?);
    let mut lines = Vec::new();
    for (by, host) in [("HTTP, for datastore-lock", proxy.host()), ("TCP, for the others", wire.host())] {
        let alone = round_trips(&host, 1, stage.repeats(5.0)).await?.median();
        let loaded = round_trips(&host, 100, stage.repeats(5.0)).await?.median();
        let result = format!(
            "{} alone; {} with 100 in flight, or {} requests a second",
            time(alone),
            time(loaded),
            number(100.0 / loaded)
        );
        let excess = |measured: f64| (measured - ROUND_TRIP.as_secs_f64()) * 1e3;
        let musts = vec![
            Check::at_most(excess(alone), " ms too slow alone", 1.0),
            Check::at_most(excess(loaded), " ms under load", 5.0),
        ];
        lines.push(Line { musts, ..Line::new("The relay's round trip", by, result, None) });
    }
    Ok(lines)
}

async fn round_trips(host: &str, callers: usize, repeats: usize) -> Fallible<Samples> {
    let http = reqwest::Client::builder().no_proxy().build()?;
    let caller = async |_| {
        let mut times = Vec::new();
        for _ in 0..repeats {
            let started = Instant::now();
            http.post(format!("http://{host}/")).body("{}").send().await?.error_for_status()?.bytes().await?;
            times.push(started.elapsed().as_secs_f64());
        }
        Fallible::Ok(times)
    };
    Ok(try_join_all((0..callers).map(caller)).await?.into_iter().flatten().collect())
}
