//! Tells a caller of its quota, as draft-ietf-httpapi-ratelimit-headers-12 does, and as earlier drafts did.

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::rate_limit::{Decision, RateLimiter};

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const LIMIT: HeaderName = HeaderName::from_static("ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("ratelimit-reset");
/// A structured field's integers have 15 digits at most.
const MAX_INTEGER: u64 = 999_999_999_999_999;
const NANOS_PER_SECOND: u128 = 1_000_000_000;

pub(super) fn report(limiter: &RateLimiter, decision: &Decision, headers: &mut HeaderMap) {
    let reported = headers.get(REMAINING).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
    if reported.is_none_or(|remaining| decision.remaining() < remaining) {
        headers.insert(LIMIT, decision.limit().into());
        headers.insert(REMAINING, decision.remaining().into());
        headers.insert(RESET, decision.reset_secs().into());
    }

    let name = quoted(limiter.name());
    // The draft allows one item for each name, ignoring case. An inner layer's is more recent, so it
    // stays.
    let has_name =
        |item: &[u8]| item.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name.as_bytes()));
    if headers.get_all(STATE).iter().any(|item| has_name(item.as_bytes())) {
        return;
    }
    // The draft's windows are whole seconds, so any other period is stated as the same rate.
    let (permits, period) = (u128::from(limiter.quota().permits()), limiter.quota().period().as_nanos());
    let window = period.div_ceil(NANOS_PER_SECOND);
    let quota = (permits * window * NANOS_PER_SECOND / period).min(MAX_INTEGER.into());
    let remaining = decision.remaining().min(MAX_INTEGER);
    // A refusal's time has to agree with its `Retry-After`.
    let time = if decision.is_admitted() { decision.reset_secs() } else { decision.retry_after_secs() };
    // Draft 12 renamed `r` and `t` to `a` and `w`. Clients ignore the pair that they do not know.
    let state = format!("{name};a={remaining};w={time};r={remaining};t={time}");
    let items = [(POLICY, format!("{name};q={quota};w={window}")), (STATE, state)];
    for (header, item) in items {
        headers.append(header, HeaderValue::try_from(item).expect("an item is printable ASCII"));
    }
}

/// A structured field's string (RFC 9651). That holds only printable ASCII, so the rest is percent-encoded.
fn quoted(text: &str) -> String {
    let mut string = String::from('"');
    for byte in text.bytes() {
        match byte {
            b'"' | b'\\' => string.extend(['\\', byte.into()]),
            b' '..=b'~' if byte != b'%' => string.push(byte.into()),
            _ => string += &format!("%{byte:02X}"),
        }
    }
    string + "\""
}
