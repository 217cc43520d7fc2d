//! The tick arithmetic, and what it takes as input.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::schedule::{Period, Timetable};
use datastore_lock::{Error, Timestamp};

use crate::at;

const NEW_YORK: &str = "America/New_York";

fn cron(expression: &str, zone: &str) -> Timetable {
    Timetable::cron(expression, zone).unwrap()
}

fn every(period: Period, zone: &str) -> Timetable {
    Timetable::every(period, zone).unwrap()
}

fn ticks(timetable: &Timetable, after: &str) -> impl Iterator<Item = Timestamp> {
    std::iter::successors(Some(at(after)), |time| Some(timetable.slot(*time).unwrap().end)).skip(1)
}

/// The next ticks, as month, day and time in UTC.
#[track_caller]
fn assert_ticks(timetable: Timetable, after: &str, expected: &[&str]) {
    let shown = ticks(&timetable, after).map(|tick| tick.strftime("%m-%d %H:%M").to_string());
    assert_eq!(shown.take(expected.len()).collect::<Vec<_>>(), expected);
}

#[test]
fn a_time_that_the_clocks_skip_ticks_when_they_jump() {
    let from = "2027-03-13T00:00:00Z";
    assert_ticks(cron("30 2 * * *", NEW_YORK), from, &["03-13 07:30", "03-14 07:00", "03-15 06:30"]);
    assert_ticks(cron("0,30 2 14 * *", NEW_YORK), from, &["03-14 07:00", "04-14 06:00"]);
    // Nuuk jumps from 23:00 on a Saturday into the Sunday.
    assert_ticks(
        cron("30 23 * * sat", "America/Nuuk"),
        "2027-03-27T00:00:00Z",
        &["03-28 01:00", "04-04 00:30"],
    );
}

#[test]
fn a_time_that_the_clocks_repeat_ticks_once() {
    let from = "2027-11-07T00:00:00Z";
    assert_ticks(cron("30 1 * * *", NEW_YORK), from, &["11-07 05:30", "11-08 06:30"]);
    assert_ticks(cron("*/30 1,2 * * *", NEW_YORK), from, &["11-07 05:00", "11-07 05:30", "11-07 07:00"]);
}

#[test]
fn an_hourly_expression_keeps_its_pace_through_both_changes() {
    let timetable = cron("30 * * * *", NEW_YORK);
    let year: Vec<_> = ticks(&timetable, "2027-01-01T00:00:00Z").take(365 * 24).collect();
    assert!(year.windows(2).all(|pair| pair[0] + Duration::from_secs(3600) == pair[1]));
}

#[test]
fn days_can_be_named_by_their_place_in_the_month_or_week() {
    let from = "2027-01-01T12:00:00Z";
    assert_ticks(cron("0 18 L * *", "UTC"), from, &["01-31 18:00", "02-28 18:00"]);
    assert_ticks(cron("0 0 * * fri#2", "UTC"), from, &["01-08 00:00", "02-12 00:00"]);
    assert_ticks(cron("0 0 5 * mon", "UTC"), from, &["01-04 00:00", "01-05 00:00", "01-11 00:00"]);
}

#[test]
fn periods_follow_the_calendar() {
    let days = every(Period::Days(1), NEW_YORK);
    assert_ticks(days.clone(), "2027-03-13T12:00:00Z", &["03-14 05:00", "03-15 04:00"]);
    assert_ne!(
        days.slot(at("2027-03-13T19:00-05:00")).unwrap(),
        days.slot(at("2027-03-14T19:00-04:00")).unwrap()
    );
    let from = "2027-01-02T00:00:00Z";
    assert_ticks(every(Period::Weeks(1), "UTC"), from, &["01-04 00:00", "01-11 00:00"]);
    assert_ticks(every(Period::Months(1), "Asia/Tokyo"), from, &["01-31 15:00", "02-28 15:00"]);
    assert_ticks(every(Period::Months(3), "UTC"), from, &["04-01 00:00", "07-01 00:00"]);
    // Santiago has no midnight on 5 September.
    let santiago = every(Period::Days(1), "America/Santiago");
    assert_ticks(santiago, "2027-09-04T12:00:00Z", &["09-05 04:00", "09-06 03:00"]);
    assert!(
        ticks(&every(Period::Days(3), "UTC"), from).take(9).all(|tick| tick.as_second() % (3 * 86400) == 0)
    );
}

#[test]
fn every_time_in_a_slot_finds_that_slot() {
    let zones = [NEW_YORK, "Australia/Lord_Howe", "America/Havana", "Africa/Casablanca", "Antarctica/Troll"];
    for zone in zones {
        let crons = ["30 2 * * *", "15,45 0-3 * * *", "0 */2 * * *", "10,40 * * * 0", "0 0 L * *"];
        let periods = [Period::Days(1), Period::Weeks(2)].map(|period| every(period, zone));
        for timetable in crons.map(|expression| cron(expression, zone)).into_iter().chain(periods) {
            let mut slot = timetable.slot(at("2027-01-01T00:00:00Z")).unwrap();
            while slot.start < at("2028-01-01T00:00:00Z") {
                let half = slot.end.duration_since(slot.start) / 2;
                for time in [slot.start, slot.start + half, slot.end - Duration::from_nanos(1)] {
                    assert_eq!(timetable.slot(time).unwrap(), slot, "{timetable:?} at {time}");
                }
                let next = timetable.slot(slot.end).unwrap();
                assert_eq!(next.start, slot.end, "{timetable:?}");
                slot = next;
            }
        }
    }
}

#[test]
fn input_as_people_type_it_means_the_same() {
    let week = |timetable| ticks(&timetable, "2027-01-01T00:00:00Z").take(7).collect::<Vec<_>>();
    let alike = [
        ("0 0 * * *", ["  0  0\t* * *\n", "0 0 0 * * *", " @Daily ", "00 00 * * ?"]),
        ("0 9 * * 1-5", ["0 9 * * mon-fri", "0 9 * * MON-FRI", "0 0 9 ? * 1-5", "0 9 * jan-dec 1,2,3,4,5"]),
        ("0 0 * * 0", ["0 0 * * 7", "0 0 * * sun", "@weekly", "0 0 0 * * 0"]),
        ("*/15 * * * *", ["0/15 * * * *", "0-59/15 * * * *", "0,15,30,45 * * * *", "0 */15 * * * *"]),
    ];
    for (clean, others) in alike {
        for other in others {
            assert_eq!(week(cron(other, " europe/berlin ")), week(cron(clean, "Europe/Berlin")), "{other:?}");
        }
    }
    assert_eq!(week(cron("@daily", "utc")), week(every(Period::Days(1), "UTC")));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let refusals = [
        (Timetable::cron("", "UTC"), "number of fields is 0"),
        (Timetable::cron("0 2 * *", "UTC"), "number of fields is 4"),
        (Timetable::cron("0 0 2 * * * 2027", "UTC"), "number of fields is 7"),
        (Timetable::cron("61 * * * *", "UTC"), "61"),
        (Timetable::cron("*/0 * * * *", "UTC"), "zero"),
        (Timetable::cron("0 2 * * * backup.sh", "UTC"), "illegal character"),
        (Timetable::cron("0 0 30 2 *", "UTC"), "no date matches"),
        (Timetable::cron("@reboot", "UTC"), "@hourly"),
        (Timetable::cron("@every 5m", "UTC"), "@hourly"),
        (Timetable::cron(&"1,".repeat(600), "UTC"), "the limit is 1000"),
        (Timetable::cron("@daily", "Berlin"), "\"Berlin\" is unknown"),
        (Timetable::cron("@daily", "Etc/Unknown"), "IANA"),
        (Timetable::cron("@daily", ""), "IANA"),
        (Timetable::every(Period::Days(0), "UTC"), "1 to 1000"),
        (Timetable::every(Period::Weeks(u32::MAX), "UTC"), "1 to 1000"),
    ];
    for (refusal, cause) in refusals {
        assert_matches!(&refusal, Err(error @ Error::Invalid(_)) if error.to_string().contains(cause));
    }
    for timetable in [cron("@hourly", NEW_YORK), cron("@daily", NEW_YORK), every(Period::Months(1), NEW_YORK)]
    {
        assert!(timetable.slot(Timestamp::MAX).is_err() && timetable.slot(Timestamp::MIN).is_err());
    }
}
