//! `once --every` with calendar periods.

use datastore_lock::Timestamp;
use serde_json::json;

use crate::host::Host;
use crate::support::{Action, Proxy, Target};

on_one_emulator!(
    each_local_day_runs_across_a_change_of_the_clocks,
    weeks_start_on_monday_and_months_on_the_first,
    a_host_that_is_not_on_utc_is_told_to_name_a_zone,
    an_upgrade_does_not_repeat_a_job_that_has_just_run,
    a_slot_costs_one_read_more_than_a_plain_key,
);

/// Makes the store's clock, as `once` asks for it through `proxy`, stand at `time`.
fn set_clock(proxy: &Proxy, time: Timestamp) {
    proxy.set_rule(move |request| match request.body.to_string().contains(r#""clock""#) {
        true => Action::rewrite_reply(move |reply| reply["readTime"] = json!(time)),
        false => Action::Pass,
    });
}

/// Runs a job at `time`. Returns its slot, if it ran.
async fn run_at(host: &Host, proxy: &Proxy, time: &str, options: &str) -> String {
    set_clock(proxy, time.parse().unwrap());
    host.through(proxy).ok(&format!("dslock once job {options} printenv DSLOCK_SLOT")).await
}

async fn each_local_day_runs_across_a_change_of_the_clocks(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await;
    // 19:00 in New York, twice in one day of UTC.
    for (time, slot) in [
        ("2027-03-14T00:00:01Z", "2027-03-13T00:00:00-05:00"),
        ("2027-03-14T23:00:01Z", "2027-03-14T00:00:00-05:00"),
        ("2027-03-15T03:59:59Z", ""),
        ("2027-03-15T04:00:00Z", "2027-03-15T00:00:00-04:00"),
    ] {
        assert_eq!(run_at(&host, &proxy, time, "--every 1d --tz America/New_York").await, slot, "{time}");
    }
}

async fn weeks_start_on_monday_and_months_on_the_first(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await;
    for (every, time, slot) in [
        ("1w", "2027-03-10T12:00:00Z", "2027-03-08T00:00:00Z"),
        ("1w", "2027-03-14T23:59:59Z", ""),
        ("1w", "2027-03-15T00:00:00Z", "2027-03-15T00:00:00Z"),
        ("1month", "2027-02-28T23:59:59Z", "2027-02-01T00:00:00Z"),
        ("1month", "2027-03-01T00:00:00Z", "2027-03-01T00:00:00Z"),
        ("1month", "2027-03-31T23:59:59Z", ""),
        ("6h", "2027-03-31T23:59:59Z", "2027-03-31T18:00:00Z"),
    ] {
        assert_eq!(run_at(&host, &proxy, time, &format!("--every {every}")).await, slot, "{every} {time}");
    }
}

async fn a_host_that_is_not_on_utc_is_told_to_name_a_zone(target: Target) {
    let host = Host::new(target).await;
    let once = |zone: &str, options: &str| format!("TZ={zone} dslock once job -q {options} true");
    for zone in ["America/New_York", "Europe/London"] {
        host.exits(0, &once(zone, "--every 1d")).await.says("ambiguous").says(&format!("--tz {zone}"));
    }
    for (zone, options) in
        [("Etc/UTC", "--every 1d"), ("Asia/Tokyo", "--every 24h"), ("Asia/Tokyo", "--every 1d --tz UTC")]
    {
        assert_eq!(host.exits(0, &once(zone, options)).await.stderr, "");
    }
}

async fn an_upgrade_does_not_repeat_a_job_that_has_just_run(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await.through(&proxy);
    // So that no slot ends during the test.
    set_clock(&proxy, Timestamp::now());
    // In seconds, `--every` has the slots and keys that version 0.1 had for the period.
    for (former, present) in
        [("86400", "1d"), ("86400", "1d --tz Asia/Kolkata"), ("604800", "1w"), ("2630016", "1month")]
    {
        let once = |every: &str| format!("dslock once '{present}' --every {every}");
        let slot = host.ok(&format!("{} printenv DSLOCK_KEY", once(former))).await;
        host.exits(0, &format!("{} false", once(present))).await.says(&slot);
        host.ok(&format!("dslock forget '{slot}'")).await;
        host.exits(137, &format!("{} -c 'kill -KILL $$'", once(former))).await;
        host.exits(70, &format!("{} true", once(present))).await;
        host.ok(&format!("dslock resolve '{slot}' --not-done")).await;
        assert_eq!(host.ok(&format!("{} echo ran", once(present))).await, "ran");
    }
}

async fn a_slot_costs_one_read_more_than_a_plain_key(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await.through(&proxy);
    host.ok("dslock once job -q --ttl 1h true").await;
    let plain = proxy.take_counts().reads;
    host.ok("dslock once job -q --ttl 1h --every 1h true").await;
    assert_eq!(proxy.take_counts().reads, plain + 1);
}
