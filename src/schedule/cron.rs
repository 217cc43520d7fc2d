//! Cron expressions, on a wall clock that has no zone. The timetable deals with daylight saving.

use std::cmp::Ordering;

use croner::parser::{CronParser, Year};
use croner::{CivilDate, CivilDateTime, CivilTime, CronDateTime, CronError, Resolution, Weekday};
use jiff::SignedDuration;
use jiff::civil::{DateTime, date};

use crate::limits::{check_size, excerpt};
use crate::{Error, Result};

const MAX_EXPRESSION_BYTES: usize = 1000;

#[derive(Clone)]
pub(super) struct Cron(Box<croner::Cron>);

impl Cron {
    pub(super) fn parse(expression: &str) -> Result<Self> {
        check_size("cron expression", expression, MAX_EXPRESSION_BYTES)?;
        let refuse = |why: &str| {
            Error::Invalid(format!("the cron expression {} is not valid: {why}", excerpt(expression)))
        };
        let fields = expression.split_whitespace().count();
        let is_nickname = expression.trim_start().starts_with('@');
        let forms = "write five fields (minute, hour, day, month, weekday), six with the second first, \
                     or one of @hourly, @daily, @weekly, @monthly and @yearly";
        if !is_nickname && !(5..=6).contains(&fields) {
            return Err(refuse(&format!("its number of fields is {fields}; {forms}")));
        }
        // Sloppy ranges are steps such as `5/15`, which many schedulers take.
        let parser = CronParser::builder().year(Year::Disallowed).sloppy_ranges(true).build();
        let cron = parser.parse(expression).map_err(|error| match is_nickname {
            true => refuse(forms),
            false => refuse(&error.to_string().replace(char::is_control, " ")),
        })?;
        let cron = Self(Box::new(cron));
        cron.after(date(2000, 1, 1).into()).ok_or_else(|| refuse("no date matches it"))?;
        Ok(cron)
    }

    pub(super) fn matches_every_hour(&self) -> bool {
        (0..24).all(|hour| self.0.pattern.hour_match(hour) == Ok(true))
    }

    pub(super) fn at_or_before(&self, time: DateTime) -> Option<DateTime> {
        Some(self.0.find_previous_occurrence(&CivilAdapter(time), true).ok()?.0)
    }

    pub(super) fn after(&self, time: DateTime) -> Option<DateTime> {
        Some(self.0.find_next_occurrence(&CivilAdapter(time), false).ok()?.0)
    }

    pub(super) fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

/// croner's own adapter is for another major version of jiff.
#[derive(Clone)]
struct CivilAdapter(DateTime);

impl CronDateTime for CivilAdapter {
    fn to_civil(&self) -> CivilDateTime {
        let Self(time) = self;
        CivilDateTime::new(
            CivilDate::from_parts_unchecked(time.year().into(), time.month() as u32, time.day() as u32),
            CivilTime::from_parts_unchecked(time.hour() as u32, time.minute() as u32, time.second() as u32),
        )
    }

    fn civil_weekday(&self) -> Weekday {
        Weekday::from_days_from_sunday(self.0.weekday().to_sunday_zero_offset() as u32)
    }

    fn resolve_civil(&self, civil: CivilDateTime) -> Result<Resolution<Self>, CronError> {
        let year = civil.year().try_into().map_err(|_| CronError::InvalidDate)?;
        let [month, day, hour, minute, second] =
            [civil.month(), civil.day(), civil.hour(), civil.minute(), civil.second()].map(|part| part as i8);
        let time = DateTime::new(year, month, day, hour, minute, second, 0);
        time.map(|time| Resolution::Single(Self(time))).map_err(|_| CronError::InvalidDate)
    }

    fn checked_add_seconds(&self, seconds: i64) -> Option<Self> {
        self.0.checked_add(SignedDuration::from_secs(seconds)).ok().map(Self)
    }

    fn cmp_instant(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}
