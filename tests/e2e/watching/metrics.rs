//! `/metrics`, and the alert rules, as Prometheus's own tool judges them.

use std::process::Command;

use emberd_proto::Script;
use emberd_testkit::{Exited, eventually, skip};
use serde_json::json;

use super::{RUNS, home};
use crate::probe::Bystander;

fn promtool(args: &[&str], input: &str) {
    let Ok(tool) = which::which("promtool") else { return skip("no promtool") };
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/prometheus");
    Exited::of(Command::new(tool).args(args).current_dir(folder), input.as_bytes()).ok();
}

#[test]
fn each_rule_fires_when_it_should_and_not_before() {
    promtool(&["test", "rules", "rules.test.yml"], "");
    let tests = include_str!("../../../deploy/prometheus/rules.test.yml");
    let rules = include_str!("../../../deploy/prometheus/rules.yml").lines();
    for name in rules.filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(name), "{name} has no test");
    }
}

#[test]
fn the_dashboards_queries_are_valid() {
    let dashboard = include_str!("../../../deploy/grafana/emberd.json");
    let dashboard: serde_json::Value = serde_json::from_str(dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules = queries.enumerate().map(|(number, query)| {
        let query = query["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        json!({"record": format!("query_{number}"), "expr": query})
    });
    let file = json!({"groups": [{"name": "dashboard", "rules": rules.collect::<Vec<_>>()}]});
    promtool(&["check", "rules", "/dev/stdin"], &file.to_string());
}

#[test]
fn metrics_count_what_happened_and_no_user_can_add_a_series() {
    let daemon = home().set("EMBERD_API_KEY", "key").set("EMBERD_MAX_SANDBOXES", "2").serve();
    daemon.http().get("/metrics").refused(401);
    let http = daemon.http().key("key");
    let meddle = |name: &str| {
        daemon.try_run(Script::new("1").profile(name)).unwrap_err();
        http.get(&format!("/{name}")).refused(404);
        let cell = json!({"code": format!("raise type('{name}', (OSError,), {{}})")});
        http.post("/api/v1/execute", &cell).text();
    };
    meddle("meddling");
    http.post(RUNS, &json!({"code": "1"})).text();
    http.post(RUNS, &json!({"code": "while True: pass", "timeout": 0.01})).text();

    let (_session, run) = (daemon.session("default"), Bystander::start(&daemon));
    let waiting = daemon.start("1");
    eventually("a run waits", || daemon.metric("emberd_queued", &[]) == 1);
    for (name, labels, expected) in [
        ("emberd_sandboxes", &[][..], 2),
        ("emberd_sessions", &[], 1),
        ("emberd_pool_containers", &["state=busy"], 2),
        ("emberd_runs_total", &["profile=default", "status=ok"], 1),
        ("emberd_runs_total", &["status=error"], 1),
        ("emberd_limit_hits_total", &["limit=time"], 1),
        ("emberd_run_seconds_count", &[], 3),
        ("emberd_run_peak_memory_bytes_bucket", &["le=268435456"], 3),
        ("emberd_requests_total", &["front=http", "operation=run"], 2),
        ("emberd_failures_total", &["kind=unauthorized"], 1),
        ("emberd_failures_total", &[], 3),
        ("emberd_info", &["runtime=embedded", "reuse=recycle"], 1),
    ] {
        assert_eq!(daemon.metric(name, labels), expected, "{name} {labels:?}");
    }
    run.assert_unharmed();
    waiting.finish().ok();

    let page = http.get("/metrics");
    assert!(!page.text().contains("meddling"));
    promtool(&["check", "metrics"], page.text());
}
