//! The time slots of `once --every`, in each of which a job runs once: where one starts and ends, and the
//! key of its record. All of it is pure.

use std::ops::Range;
use std::time::Duration;

use datastore_lock::schedule::{Period, Timetable};
use datastore_lock::{Result, Timestamp};
use jiff::tz::{Offset, TimeZone, TimeZoneDatabase};

use crate::duration;

const DAY: u64 = 86_400;
/// The averages that a duration in months or years is made of.
const MONTH: u64 = 2_630_016;
const YEAR: u64 = 31_557_600;
/// More of a unit than [`Period`] takes.
const TOO_MANY: u32 = 1001;

/// The value of `--every`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Every {
    /// In seconds. For a calendar period it is the length that version 0.1 gave its slots.
    length: u64,
    pub calendar: Option<Period>,
}

impl Every {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (count, unit) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
        let count = if count.is_empty() { Some(1) } else { count.parse::<u16>().ok().map(u32::from) };
        let calendar = count.filter(|&count| count > 0).and_then(|count| {
            let (period, units, length) = match unit.trim().to_lowercase().as_str() {
                "d" | "day" | "days" => (Period::Days(count), count, DAY),
                "w" | "wk" | "wks" | "week" | "weeks" => (Period::Weeks(count), count, 7 * DAY),
                "mo" | "month" | "months" => (Period::Months(count), count, MONTH),
                "y" | "yr" | "yrs" | "year" | "years" => (Period::Months(12 * count), 12 * count, YEAR),
                _ => return None,
            };
            (units < TOO_MANY).then_some(Self { length: u64::from(count) * length, calendar: Some(period) })
        });
        calendar.map_or_else(|| Self::parse_fixed(text), Ok)
    }

    fn parse_fixed(text: &str) -> Result<Self, String> {
        let length = duration::parse(text)?;
        if length.is_zero() || length.subsec_nanos() != 0 {
            return Err("it must be a whole number of seconds, from 1".to_owned());
        }
        Ok(Self { length: length.as_secs(), calendar: None })
    }

    /// Fails if the zone is unknown. Slots of a fixed length do not depend on it.
    pub fn in_zone(self, zone: &str) -> Result<Slots> {
        let timetable = self.calendar.map(|period| Timetable::every(period, zone)).transpose()?;
        let zone = TimeZoneDatabase::bundled().get(zone.trim()).unwrap_or(TimeZone::UTC);
        Ok(Slots { length: self.length.cast_signed(), timetable, zone })
    }
}

pub struct Slots {
    length: i64,
    timetable: Option<Timetable>,
    zone: TimeZone,
}

impl Slots {
    pub fn at(&self, time: Timestamp) -> Result<Slot> {
        match &self.timetable {
            Some(timetable) => timetable.slot(time).map(Slot),
            None => Ok(self.fixed(time.as_second() / self.length)),
        }
    }

    /// The other slots in which version 0.1, which had no calendar, can have run the job since `slot` began.
    pub fn legacy(&self, slot: &Slot, now: Timestamp) -> Vec<Slot> {
        let numbers = slot.start().as_second() / self.length..=now.as_second() / self.length;
        numbers.map(|number| self.fixed(number)).filter(|legacy| legacy != slot).collect()
    }

    /// Whether a run that `started` in one of those stands for `slot` at `now`. One from just before `slot`
    /// does for a while, but not for so long that a cron which fires once a period would lose a run.
    pub fn counts_for(&self, slot: &Slot, started: Timestamp, now: Timestamp) -> bool {
        let (then, now) = (started.as_second(), now.as_second());
        started >= slot.start() || (then / self.length == now / self.length && now - then < self.length / 2)
    }

    /// In RFC 3339, with the zone's offset, so that it begins with the local date.
    pub fn show_start(&self, slot: &Slot) -> String {
        match self.zone.to_offset(slot.start()) {
            Offset::UTC => slot.start().to_string(),
            offset => slot.start().display_with_offset(offset).to_string(),
        }
    }

    /// These count from the Unix epoch.
    fn fixed(&self, number: i64) -> Slot {
        let start = |number| Timestamp::from_second(number * self.length).unwrap_or(Timestamp::MAX);
        Slot(start(number)..start(number + 1))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Slot(Range<Timestamp>);

impl Slot {
    pub fn start(&self) -> Timestamp {
        self.0.start
    }

    pub fn length(&self) -> Duration {
        self.0.end.duration_since(self.0.start).unsigned_abs()
    }

    pub fn key(&self, job: &str) -> String {
        format!("{job}@{}+{}s", self.start(), self.length().as_secs())
    }
}

/// The job that `key` is a slot of, if it has that form.
pub fn job_of(key: &str) -> Option<&str> {
    let (job, slot) = key.rsplit_once('@')?;
    let (start, length) = slot.strip_suffix('s')?.split_once('+')?;
    (start.parse::<Timestamp>().is_ok() && length.parse::<u64>().is_ok()).then_some(job)
}

/// Whether `zone` agrees with UTC from `now` on. London in winter does not.
pub fn is_utc(zone: &TimeZone, now: Timestamp) -> bool {
    zone.to_offset(now) == Offset::UTC && zone.following(now).next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots(every: &str, zone: &str) -> Slots {
        Every::parse(every).unwrap().in_zone(zone).unwrap()
    }

    #[test]
    fn a_slot_includes_its_start_and_not_its_end() {
        for (every, zone, now, slot) in [
            ("1h", "UTC", "2027-01-02T08:00:00Z", "2027-01-02T08:00:00Z+3600s"),
            ("1h", "UTC", "2027-01-02T08:59:59.999Z", "2027-01-02T08:00:00Z+3600s"),
            ("1h", "UTC", "2027-01-02T09:00:00Z", "2027-01-02T09:00:00Z+3600s"),
            ("day", "America/New_York", "2027-03-14T23:00:00Z", "2027-03-14T05:00:00Z+82800s"),
            ("1w", "UTC", "2027-01-03T23:59:59Z", "2026-12-28T00:00:00Z+604800s"),
            ("1 Month", "UTC", "2027-02-28T12:00:00Z", "2027-02-01T00:00:00Z+2419200s"),
            ("1y", "UTC", "2027-02-28T12:00:00Z", "2027-01-01T00:00:00Z+31536000s"),
        ] {
            let key = slots(every, zone).at(now.parse().unwrap()).unwrap().key("a@b");
            assert_eq!((job_of(&key), &key), (Some("a@b"), &format!("a@b@{slot}")));
        }
        assert_eq!(job_of("ann@example.com+1s"), None);
    }

    #[test]
    fn days_in_utc_and_fixed_lengths_keep_their_keys() {
        let now = "2027-01-02T08:00:00Z".parse().unwrap();
        for every in ["90", "24h", "1d", "7d", "1d12h", "3650d"] {
            let slots = slots(every, "UTC");
            assert_eq!(slots.legacy(&slots.at(now).unwrap(), now), [], "{every}");
        }
    }

    #[test]
    fn a_legacy_run_counts_within_the_slot_and_just_before_it() {
        for (every, zone, started, now, counts) in [
            ("1w", "UTC", "2027-01-04T09:00:00Z", "2027-01-10T09:00:00Z", true),
            ("1w", "UTC", "2027-01-03T23:00:00Z", "2027-01-04T00:00:00Z", true),
            ("1w", "UTC", "2026-12-31T00:00:00Z", "2027-01-04T00:00:00Z", false),
            ("1d", "America/New_York", "2027-03-14T00:00:00Z", "2027-03-14T05:00:00Z", true),
            ("1d", "America/New_York", "2027-03-14T00:00:00Z", "2027-03-14T23:00:00Z", false),
        ] {
            let (slots, [started, now]) = (slots(every, zone), [started, now].map(|it| it.parse().unwrap()));
            assert_eq!(slots.counts_for(&slots.at(now).unwrap(), started, now), counts, "{started} {now}");
        }
    }

    #[test]
    fn legacy_slots_have_the_length_of_the_duration() {
        for every in ["3d", "2weeks", "1month", "2y"] {
            assert_eq!(Every::parse(every).unwrap().length, duration::parse(every).unwrap().as_secs());
        }
    }
}
