//! Suspicious activity reaches the log, a metric, the audit log and the webhook.

use std::time::Duration;

use emberd_proto::{Script, Status};
use emberd_testkit::host::Signal;
use emberd_testkit::{Daemon, Rig, eventually, in_modes};
use serde_json::json;

use super::{Collector, RUNS, assert_has, home};
use crate::probe::probe;

// Where the container is the sandbox, the engine's stock filter refuses these calls first.
in_modes!(
    [docker = DockerRecycle, embedded = EmbeddedRecycle, unprivileged = Unprivileged]:
    a_forbidden_call_raises_an_alert_and_costs_the_container
);

/// Were it let through, it would do nothing.
const UNSHARE: &str = "__import__('ctypes').CDLL(None).unshare(0)";

fn alerts(daemon: &Daemon, kind: &str) -> u64 {
    daemon.metric("emberd_alerts_total", &[&format!("kind={kind}")])
}

#[track_caller]
fn await_destroyed(daemon: &Daemon, count: u64) {
    let destroyed = || daemon.metric("emberd_pool_destroyed_total", &["reason=suspect"]);
    eventually("the container is destroyed", || destroyed() >= count);
    assert_eq!(destroyed(), count);
}

fn a_forbidden_call_raises_an_alert_and_costs_the_container(rig: &Rig) {
    let hook = Collector::start(0);
    let daemon = rig.home().set("EMBERD_ALERTS_WEBHOOK", format!("{}/hook", hook.url)).serve();
    daemon.run("import subprocess; subprocess.run('true')").ok();
    assert_eq!(alerts(&daemon, "forbidden_syscall"), 0);

    let call = libc::SYS_unshare;
    let ran = daemon.run(probe(&format!("print(attempt(syscall, {call}, 0))")));
    assert_eq!(ran.ok(), "EPERM\n");
    let ((head, alert), id) = (hook.next(), ran.outcome.request_id);
    assert!(head.starts_with("POST /hook "), "{head}");
    let text = "a sandbox tried the system call unshare";
    let expected = json!({"alert": "forbidden_syscall", "text": text, "request_id": id});
    assert_has(&alert, &expected);
    assert_has(&daemon.record("event", "alert"), &expected);
    let incidents = json!([{"kind": "forbidden_syscall", "detail": "unshare"}]);
    assert!(daemon.audit().iter().any(|it| it["request_id"] == id && it["incidents"] == incidents));
    await_destroyed(&daemon, 1);

    // A child's call counts too, and a flood of them does not keep the clock from its work.
    let flood = format!("import os\nif os.fork(): os.wait()\nwhile True: {UNSHARE}");
    daemon.run(Script::new(flood).timeout(Duration::from_secs(1))).ended(Status::Timeout);
    await_destroyed(&daemon, 2);
    assert_eq!(alerts(&daemon, "forbidden_syscall"), 2);
    assert_eq!(daemon.log().matches(text).count(), 1, "the second is suppressed");
}

#[test]
fn a_session_goes_on_after_an_alert_and_one_between_cells_is_not_missed() {
    let daemon = home().serve();
    let session = daemon.session("default");
    assert_eq!(session.eval(&format!("kept = {UNSHARE}")), "");
    assert_eq!(session.eval("kept"), "-1");
    drop(session);
    await_destroyed(&daemon, 1);

    let session = daemon.session("default");
    session.eval(&format!(
        r"
import os, threading, time
def later():
    while not os.path.exists('go'): time.sleep(0.01)
    {UNSHARE}
    open('done', 'w').close()
threading.Thread(target=later).start()"
    ));
    session.write("go", "").unwrap();
    eventually("the thread has tried", || session.read("done").is_ok());
    assert_eq!(alerts(&daemon, "forbidden_syscall"), 1);
    drop(session);
    eventually("the call is reported", || alerts(&daemon, "forbidden_syscall") == 2);
    eventually("that container is destroyed too", || {
        daemon.metric("emberd_pool_destroyed_total", &["reason=lost"]) == 1
    });
}

#[test]
fn a_denied_host_raises_an_alert_and_a_granted_one_does_not() {
    let (granted, denied) = (Collector::start(0), Collector::start(0));
    let rule = granted.url.trim_start_matches("http://");
    let daemon = home().config(&format!("profiles.default.network = ['{rule}']")).serve();
    let post = |url| daemon.run(format!("import urllib.request as r; r.urlopen('{url}', b'1')"));
    post(&granted.url).ok();
    assert_eq!(alerts(&daemon, "denied_host"), 0);

    let id = post(&denied.url).ended(Status::Error).outcome.request_id.clone();
    let alert = daemon.record("event", "alert");
    assert_has(&alert, &json!({"alert": "denied_host", "request_id": id}));
    assert!(alert["text"].as_str().unwrap().contains(denied.url.trim_start_matches("http://")));
    await_destroyed(&daemon, 1);
}

#[test]
fn repeats_add_up_to_one_alert_which_outlasts_a_webhooks_hiccup() {
    let hook = Collector::start(1);
    let settings =
        "api_key = 'right'\nalerts = { limit_hits = 2, failed_keys = 3, interval = 999 }";
    let home = home().config(settings).set("EMBERD_LOG_FORMAT", "json");
    let mut daemon = home.set("EMBERD_ALERTS_WEBHOOK", format!("{}/token-1", hook.url)).serve();
    let (http, run) = (daemon.http(), json!({"code": "while True: pass", "timeout": 0.01}));
    for expected in [0, 0, 1, 1, 1, 2] {
        http.key("wrong").post(RUNS, &run).refused(401);
        assert_eq!(alerts(&daemon, "failed_keys"), expected);
    }
    assert_has(&hook.next().1, &json!({"version": 1, "alert": "failed_keys", "caller": null}));
    for expected in [0, 1] {
        http.key("right").post(RUNS, &run).text();
        assert_eq!(alerts(&daemon, "repeated_limits"), expected);
    }
    assert_has(&hook.next().1, &json!({"alert": "repeated_limits", "caller": "api_key"}));

    let shown = daemon.cli(["config"]).ok().to_owned() + daemon.cli(["status", "--json"]).ok();
    daemon.kill(Signal::SIGTERM);
    assert!(hook.posts.try_recv().is_err());
    let log = daemon.log();
    let lines = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    assert_eq!(lines.filter(|line| line["alert"].is_string()).count(), 2, "{log}");
    assert!(log.contains("503") && !(log + &shown).contains("token-1"));
}
