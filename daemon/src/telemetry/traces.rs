//! Records as OpenTelemetry spans, in OTLP's JSON over HTTP.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::outbox::Sink;
use super::post::Endpoint;
use super::{Ending, Record};
use crate::config::Secret;
use crate::tls::Trust;

// OTLP's `SpanKind` and `StatusCode`.
const INTERNAL: u8 = 1;
const SERVER: u8 = 2;
const ERROR: u8 = 2;

/// The client's span, from a W3C `traceparent` header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TraceParent {
    trace: [u8; 16],
    span: [u8; 8],
    is_sampled: bool,
}

pub(super) struct Traces(Endpoint);

impl TraceParent {
    /// `None` for a malformed header, which the standard says to ignore.
    pub fn parse(header: &str) -> Option<Self> {
        fn field<const N: usize>(text: Option<&str>) -> Option<[u8; N]> {
            let text = text.filter(|text| !text.contains(char::is_uppercase))?;
            let mut bytes = [0; N];
            hex::decode_to_slice(text, &mut bytes).ok().map(|()| bytes)
        }
        let mut parts = header.split('-');
        let ([version], trace) = (field(parts.next())?, field(parts.next())?);
        let (span, [flags]) = (field(parts.next())?, field(parts.next())?);
        // A later version may add fields.
        let fits = version != 0xff && (version > 0 || parts.next().is_none());
        let is_valid = fits && trace != [0; 16] && span != [0; 8];
        is_valid.then_some(Self { trace, span, is_sampled: flags & 1 == 1 })
    }
}

impl Traces {
    pub(super) fn new(endpoint: &Secret, trust: &Trust) -> anyhow::Result<Self> {
        let base = endpoint.expose().trim_end_matches('/');
        let base = base.strip_suffix("/v1/traces").unwrap_or(base);
        Endpoint::new(format!("{base}/v1/traces"), trust).map(Self)
    }
}

impl Sink for Traces {
    type Item = Arc<Record>;
    const NAME: &str = "traces";
    const CAPACITY: usize = 16 << 20;
    const BATCH: usize = 256;
    const TRIES: u32 = 3;

    fn deliver(&mut self, records: &[Arc<Record>], _lost: u64) -> anyhow::Result<()> {
        let wanted = records.iter().filter(|it| it.trace.is_none_or(|parent| parent.is_sampled));
        let spans: Vec<Value> = wanted.flat_map(|record| spans(record)).collect();
        if spans.is_empty() {
            return Ok(());
        }
        let resource = attributes([
            ("service.name", text("emberd")),
            ("service.version", text(env!("CARGO_PKG_VERSION"))),
        ]);
        self.0.post(&json!({"resourceSpans": [{
            "resource": {"attributes": resource},
            "scopeSpans": [{"scope": {"name": "emberd"}, "spans": spans}],
        }]}))
    }
}

/// The request's span and, where code ran, one for its wait and one for the code.
fn spans(record: &Record) -> Vec<Value> {
    let own_trace = || record.parent_id.as_ref().unwrap_or(&record.id).clone();
    let trace = record.trace.map_or_else(own_trace, |parent| hex::encode(parent.trace));
    // Made from the request's id, so that a delivery that is repeated names the same spans.
    let id = |number: u8| format!("{}{number:02x}", &record.id[18..]);
    let span = |number, name, start: SystemTime, length| {
        json!({
            "traceId": trace, "spanId": id(number), "parentSpanId": id(1), "name": name,
            "kind": INTERNAL, "startTimeUnixNano": nanoseconds(start),
            "endTimeUnixNano": nanoseconds(start + length),
        })
    };
    let mut request = span(1, record.operation, record.began, record.took);
    request["kind"] = SERVER.into();
    request["parentSpanId"] =
        record.trace.map(|it| hex::encode(it.span)).unwrap_or_default().into();
    request["attributes"] = described(record);
    match &record.ending {
        Ending::Ran { usage, .. } => {
            // The agent reports these times and is not trusted, so they are kept within the request's.
            let queue = usage.queue.min(record.took);
            let wall = usage.wall.min(record.took.saturating_sub(queue));
            let waited = span(2, "queue", record.began, queue);
            vec![request, waited, span(3, "execute", record.began + queue, wall)]
        }
        Ending::Failed { code: "internal" | "unavailable", message } => {
            request["status"] = json!({"code": ERROR, "message": message});
            vec![request]
        }
        _ => vec![request],
    }
}

fn described(record: &Record) -> Value {
    let number = |value: u128| Some(json!({"intValue": value.to_string()}));
    let (usage, error) = match &record.ending {
        Ending::Ran { usage, .. } => (Some(usage), None),
        Ending::Failed { code, .. } => (None, Some(*code)),
        _ => (None, None),
    };
    attributes([
        ("emberd.request_id", text(&record.id)),
        ("emberd.front", text(record.front.name())),
        ("emberd.outcome", text(record.ending.name())),
        ("emberd.caller", record.caller.as_deref().and_then(text)),
        ("emberd.profile", record.profile.as_deref().and_then(text)),
        ("emberd.session_id", record.session.as_deref().and_then(text)),
        ("emberd.cpu_us", usage.and_then(|it| number(it.cpu.as_micros()))),
        ("emberd.peak_memory_bytes", usage.and_then(|it| number(it.peak_memory_bytes.into()))),
        ("error.type", error.and_then(text)),
    ])
}

fn attributes<const N: usize>(all: [(&str, Option<Value>); N]) -> Value {
    all.into_iter().filter_map(|(key, value)| Some(json!({"key": key, "value": value?}))).collect()
}

#[expect(clippy::unnecessary_wraps, reason = "an attribute may be absent")]
fn text(value: &str) -> Option<Value> {
    Some(json!({"stringValue": value}))
}

fn nanoseconds(time: SystemTime) -> String {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_header_names_a_parent() {
        let good = format!("00-{}-{}-01", "ab".repeat(16), "cd".repeat(8));
        let parent = TraceParent { trace: [0xab; 16], span: [0xcd; 8], is_sampled: true };
        assert_eq!(TraceParent::parse(&good), Some(parent));
        assert_eq!(TraceParent::parse(&format!("01{}-more", &good[2..])), Some(parent));
        assert!(!TraceParent::parse(&good.replace("-01", "-02")).unwrap().is_sampled);
        let zeroed = ["ab", "cd"].map(|digits| good.replace(digits, "00"));
        let others = [good.to_uppercase(), format!("{good}-more"), good.replace("00-", "ff-")];
        for bad in zeroed.iter().chain(&others).map(String::as_str).chain(["", &good[..50]]) {
            assert_eq!(TraceParent::parse(bad), None, "{bad}");
        }
    }
}
