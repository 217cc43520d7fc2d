//! Works out when a schedule's ticks fall in a time zone, including across daylight saving. Pure.

use std::fmt;
use std::ops::Range;

use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone, TimeZoneDatabase};
use jiff::{SignedDuration, Timestamp};

use super::cron::Cron;
use super::period::Period;
use crate::limits::excerpt;
use crate::{Error, Result};

const SECOND: SignedDuration = SignedDuration::from_secs(1);

/// The ticks of a cron expression or a calendar period, in a time zone.
///
/// A time of day that daylight saving skips ticks when the clocks jump, and one that it repeats
/// ticks the first time. An expression that matches every hour keeps its pace through both.
///
/// ```
/// use datastore_lock::schedule::{Period, Timetable};
///
/// let days = Timetable::every(Period::Days(1), "America/New_York")?;
/// let slot = days.slot("2027-03-14T23:00:00Z".parse()?)?;
/// assert_eq!(slot, "2027-03-14T05:00:00Z".parse()?.."2027-03-15T04:00:00Z".parse()?);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Timetable {
    rule: Rule,
    zone: TimeZone,
}

#[derive(Clone)]
enum Rule {
    Cron(Cron),
    Period(Period),
}

impl Timetable {
    /// The times that `expression` matches in `zone`, which is an IANA name such as `Europe/Berlin`,
    /// or `UTC`. It has five fields, or six with the second first, or is a nickname such as `@daily`.
    pub fn cron(expression: &str, zone: &str) -> Result<Self> {
        Ok(Self { rule: Rule::Cron(Cron::parse(expression)?), zone: find_zone(zone)? })
    }

    /// The start of each `period` in `zone`.
    pub fn every(period: Period, zone: &str) -> Result<Self> {
        period.check()?;
        Ok(Self { rule: Rule::Period(period), zone: find_zone(zone)? })
    }

    /// From the latest tick at or before `time` to the next one. Ticks are whole seconds.
    /// It fails only for a time that is thousands of years away.
    pub fn slot(&self, time: Timestamp) -> Result<Range<Timestamp>> {
        let whole = Timestamp::from_second(time.as_second() - i64::from(time.subsec_nanosecond() < 0));
        let slot = whole.ok().and_then(|time| match &self.rule {
            Rule::Cron(cron) if cron.matches_every_hour() => {
                Some(self.shown_at_or_before(cron, time)?..self.shown_after(cron, time)?)
            }
            rule => {
                let Range { start, end } = rule.around(self.furthest_shown(time)?)?;
                Some(self.first_reached(start)?..self.first_reached(end)?)
            }
        });
        slot.ok_or_else(|| Error::Invalid(format!("{time} is beyond the range of {self:?}")))
    }

    /// The furthest that the wall clock has got by `time`. It stands still while an hour is repeated.
    fn furthest_shown(&self, time: Timestamp) -> Option<DateTime> {
        let before_change = self.change_at_or_before(time).map_or(Ok(time), |at| at.checked_sub(SECOND));
        Some(self.zone.to_datetime(time).max(self.zone.to_datetime(before_change.ok()?)))
    }

    /// When the wall clock first shows `wall`, or jumps over it.
    fn first_reached(&self, wall: DateTime) -> Option<Timestamp> {
        let candidates = self.zone.to_ambiguous_timestamp(wall);
        let earlier = candidates.earlier().ok()?;
        match candidates.offset() {
            AmbiguousOffset::Gap { .. } => self.change_after(earlier),
            _ => Some(earlier),
        }
    }

    /// When the wall clock last showed a match. It searches one stretch of constant offset at a time.
    fn shown_at_or_before(&self, cron: &Cron, mut time: Timestamp) -> Option<Timestamp> {
        loop {
            let offset = self.zone.to_offset(time);
            let tick = offset.to_timestamp(cron.at_or_before(offset.to_datetime(time))?).ok()?;
            match self.change_at_or_before(time) {
                Some(change) if tick < change => time = change.checked_sub(SECOND).ok()?,
                _ => return Some(tick),
            }
        }
    }

    /// When the wall clock next shows a match.
    fn shown_after(&self, cron: &Cron, mut time: Timestamp) -> Option<Timestamp> {
        loop {
            let first = time.checked_add(SECOND).ok()?;
            let offset = self.zone.to_offset(first);
            let tick = offset.to_timestamp(cron.after(offset.to_datetime(time))?).ok()?;
            match self.change_after(first) {
                Some(change) if change <= tick => time = change.checked_sub(SECOND).ok()?,
                _ => return Some(tick),
            }
        }
    }

    fn change_at_or_before(&self, time: Timestamp) -> Option<Timestamp> {
        Some(self.zone.preceding(time.checked_add(SECOND).ok()?).next()?.timestamp())
    }

    fn change_after(&self, time: Timestamp) -> Option<Timestamp> {
        Some(self.zone.following(time).next()?.timestamp())
    }
}

impl Rule {
    fn around(&self, wall: DateTime) -> Option<Range<DateTime>> {
        Some(match self {
            Self::Cron(cron) => cron.at_or_before(wall)?..cron.after(wall)?,
            Self::Period(period) => {
                period.start(wall.date(), 0)?.into()..period.start(wall.date(), 1)?.into()
            }
        })
    }
}

/// Never the host's database: a container may have none, and hosts that disagreed would double a tick.
fn find_zone(name: &str) -> Result<TimeZone> {
    TimeZoneDatabase::bundled().get(name.trim()).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        Error::Invalid(format!(
            "the time zone {} is unknown; give an IANA name such as \"Europe/Berlin\", or \"UTC\"",
            excerpt(name)
        ))
    })
}

impl fmt::Debug for Timetable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("Timetable");
        match &self.rule {
            Rule::Cron(cron) => tuple.field(&cron.as_str()),
            Rule::Period(period) => tuple.field(period),
        };
        tuple.field(&self.zone.iana_name().unwrap_or("UTC")).finish()
    }
}
