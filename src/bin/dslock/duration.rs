//! Durations as people type and read them.

use std::time::Duration;

use datastore_lock::Timestamp;

const HINT: &str = "write seconds, such as 30 or 0.5, or use units, such as 500ms, 90s, 1h30m or 7d";
const MAX: Duration = Duration::from_hours(100 * 365 * 24);

pub fn parse(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text.starts_with('-') {
        return Err("a duration cannot be negative".to_owned());
    }
    if text.split(|it: char| !it.is_alphabetic()).any(|unit| unit == "M") {
        return Err("M could mean minutes or months; write m for minutes, or d for days".to_owned());
    }
    let duration = match text.parse::<f64>() {
        Ok(seconds) if seconds.is_finite() => Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
        _ => {
            let zero = if text.starts_with('.') { "0" } else { "" };
            humantime::parse_duration(&format!("{zero}{}", text.to_lowercase())).map_err(explain)?
        }
    };
    if duration > MAX { Err("the limit is 100 years".to_owned()) } else { Ok(duration) }
}

pub fn parse_positive(text: &str) -> Result<Duration, String> {
    Some(parse(text)?).filter(|it| !it.is_zero()).ok_or_else(|| "it must be more than zero".to_owned())
}

fn explain(error: humantime::DurationError) -> String {
    match error {
        humantime::DurationError::UnknownUnit { unit, value, .. } if unit.is_empty() => {
            format!("{value} has no unit; {HINT}")
        }
        humantime::DurationError::UnknownUnit { unit, .. } => format!("{unit:?} is not a unit; {HINT}"),
        _ => format!("not a duration; {HINT}"),
    }
}

/// Such as `90d`, `1h30m` or `250ms`: two units at most. Rounded up, so that waiting this long is enough.
pub fn show(duration: Duration) -> String {
    const UNITS: [(u128, &str); 4] = [(86_400, "d"), (3600, "h"), (60, "m"), (1, "s")];
    let millis = duration.as_nanos().div_ceil(1_000_000);
    if (1..1000).contains(&millis) {
        return format!("{millis}ms");
    }
    let seconds = millis.div_ceil(1000);
    let precision =
        UNITS.array_windows().find(|[larger, _]| seconds >= larger.0).map_or(1, |[_, smaller]| smaller.0);
    let (mut rest, mut text) = (seconds.next_multiple_of(precision), String::new());
    for (length, unit) in UNITS {
        if rest >= length || (length == 1 && text.is_empty()) {
            text += &format!("{}{unit}", rest / length);
            rest %= length;
        }
    }
    text
}

/// Such as `2027-01-02T08:00:00Z (in 14m59s)`.
pub fn show_moment(moment: Timestamp, now: Timestamp) -> String {
    let distance = show(moment.duration_since(now).unsigned_abs());
    if moment > now {
        format!("{moment:.0} (in {distance})")
    } else {
        format!("{moment:.0} ({distance} ago)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_type_them() {
        for (spellings, millis) in [
            (&["30", " 30 ", "30s", "30S", "30 seconds", "0.5m", ".5m"][..], 30_000),
            (&["0.5", ".5", "500ms", "0.5s"], 500),
            (&["1h30m", "1h 30m", "1.5h", "90 min", "1H30m"], 5_400_000),
            (&["7d", "1w", "7 Days"], 604_800_000),
            (&["0", "0s"], 0),
        ] {
            for text in spellings {
                assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text:?}");
            }
        }
    }

    #[test]
    fn a_doubtful_duration_is_refused_with_the_cause() {
        for (text, cause) in [
            ("-5", "negative"),
            ("5M", "minutes or months"),
            ("1h30", "30 has no unit"),
            ("5x", "\"x\" is not a unit"),
            ("1,5", "not a duration"),
            ("", "not a duration"),
            ("inf", "not a duration"),
            ("NaN", "not a duration"),
            ("1e30", "100 years"),
        ] {
            assert!(parse(text).is_err_and(|error| error.contains(cause)), "{text:?}: {:?}", parse(text));
        }
    }

    #[test]
    fn durations_are_shown_as_people_say_them() {
        for text in ["0s", "250ms", "59s", "1m30s", "23h", "1h1m", "1d12h", "90d", "400d"] {
            assert_eq!(show(parse(text).unwrap()), text);
        }
        assert_eq!(show(parse("89d23h59m").unwrap()), "90d");
    }

    #[test]
    fn a_shown_duration_is_never_too_short() {
        assert_eq!(show(Duration::from_millis(59_001)), "1m");
        assert_eq!(show(Duration::from_micros(1_001)), "2ms");
    }
}
