//! Spans, as a collector receives them.

use emberd_testkit::eventually;
use serde_json::{Value, json};

use super::{Collector, RUNS, assert_has, home};

fn spans(collector: &Collector) -> Vec<Value> {
    let (head, mut body) = collector.next();
    assert!(head.starts_with("POST /v1/traces ") && head.contains("application/json"), "{head}");
    serde_json::from_value(body["resourceSpans"][0]["scopeSpans"][0]["spans"].take()).unwrap()
}

#[test]
fn a_request_joins_its_clients_trace_or_begins_one() {
    let collector = Collector::start(0);
    let daemon = home().set("EMBERD_TRACES_ENDPOINT", &collector.url).serve();
    let (trace, parent) = ("ab".repeat(16), "cd".repeat(8));
    let run = |flags| {
        let http = daemon.http().header(&format!("traceparent: 00-{trace}-{parent}-{flags}"));
        http.post(RUNS, &json!({"code": "import time; time.sleep(0.02)"})).json()
    };
    run("00");
    let id = run("01")["request_id"].take();
    let [request, queue, execute] = &spans(&collector)[..] else { panic!("not three spans") };
    assert_has(request, &json!({"name": "run", "traceId": trace, "parentSpanId": parent}));
    let attribute = json!({"key": "emberd.request_id", "value": {"stringValue": id}});
    assert!(request["attributes"].as_array().unwrap().contains(&attribute), "{request}");
    assert_eq!(request["spanId"].as_str().unwrap().len(), 16);
    for child in [queue, execute] {
        assert_has(child, &json!({"traceId": trace, "parentSpanId": request["spanId"]}));
    }
    let times = |span: &Value| {
        ["startTimeUnixNano", "endTimeUnixNano"]
            .map(|it| span[it].as_str().unwrap().parse().unwrap())
    };
    let ([began, ended], [start, end]): ([u64; 2], [u64; 2]) = (times(request), times(execute));
    assert!(began <= start && start + 20_000_000 <= end && end <= ended);

    let id = daemon.run("1").outcome.request_id;
    assert_has(&spans(&collector)[0], &json!({"traceId": id, "parentSpanId": ""}));
}

#[test]
fn a_collector_that_refuses_costs_only_spans_which_are_counted() {
    let collector = Collector::start(usize::MAX);
    let daemon = home().set("EMBERD_TRACES_ENDPOINT", &collector.url).serve();
    daemon.run("1").ok();
    eventually("the loss shows", || daemon.metric("emberd_sink_lost_total", &["sink=traces"]) == 1);
    daemon.run("2").ok();
}
