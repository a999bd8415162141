//! Times as JSON shows them.

use std::time::SystemTime;

/// ISO 8601 in UTC, to the millisecond.
pub fn timestamp(time: SystemTime) -> String {
    format!("{:.3}", jiff::Timestamp::try_from(time).unwrap_or_default())
}
