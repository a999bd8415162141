//! The parsers of single values: paths, network rules, and the escaping of text.

#![no_main]

#[path = "../../daemon/src/egress/address.rs"]
mod address;
#[path = "../../daemon/src/telemetry/escape.rs"]
mod escape;
#[path = "../../daemon/src/egress/rules.rs"]
mod rules;

use emberd_proto::check_path;

use self::escape::{escape, excerpt};
use self::rules::Rule;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for part in check_path(text.as_bytes()).unwrap_or_default() {
        assert!(!matches!(part, b"" | b"." | b"..") && !part.contains(&b'/') && !part.contains(&0));
    }
    if let Ok(rule) = text.parse::<Rule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
    assert!(!escape(&excerpt(text)).contains(char::is_control));
    let line = escape(&serde_json::to_string(text).unwrap());
    assert_eq!(serde_json::from_str::<String>(&line).unwrap(), text);
});
