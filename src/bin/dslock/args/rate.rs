//! The value of `limit --rate`: so many permits in a period.

use std::time::Duration;

use crate::duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: u64,
    pub period: Duration,
}

impl Rate {
    /// `10/30s`, or `10/min` for one of the unit.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (count, period) =
            text.split_once('/').ok_or("write a count and a period, such as 10/1m or 100/hour")?;
        let count = count.trim();
        let count =
            count.parse().map_err(|_| format!("the count {count:?} is not a positive whole number"))?;
        let one = if period.trim_start().starts_with(char::is_alphabetic) { "1" } else { "" };
        Ok(Self { count, period: duration::parse(&format!("{one}{period}"))? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_may_leave_out_the_one() {
        for text in ["10/1m", "10/m", "10 / minute", "10/60"] {
            assert_eq!(
                Rate::parse(text),
                Ok(Rate { count: 10, period: Duration::from_secs(60) }),
                "{text:?}"
            );
        }
        for text in ["10", "10/", "/m", "1.5/m", "-1/m"] {
            assert!(Rate::parse(text).is_err(), "{text:?}");
        }
    }
}
