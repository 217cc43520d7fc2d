//! Cron expressions, on a wall clock that has no zone. The timetable deals with daylight saving.

use croner::parser::{CronParser, Year};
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
        self.0.find_previous_occurrence(&time, true).ok()
    }

    pub(super) fn after(&self, time: DateTime) -> Option<DateTime> {
        self.0.find_next_occurrence(&time, false).ok()
    }

    pub(super) fn as_str(&self) -> &str {
        self.0.as_str()
    }
}
