//! One record for every attempt.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use emberd_proto::session::{Cell, SessionRequest};
use emberd_proto::{FailureKind, Script};
use emberd_testkit::host::Signal;
use emberd_testkit::{Daemon, eventually};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{RUNS, assert_has, home};

const KEYS: &str =
    "keys.red = { key = 'secret-red' }\nkeys.slow = { key = 'secret-slow', rate = 1 }";

/// Stops the daemon, and returns its records of requests.
fn requests(daemon: &mut Daemon) -> Vec<Value> {
    assert!(daemon.kill(Signal::SIGTERM).success());
    let all = daemon.audit();
    assert_eq!([&all[0]["event"], &all[all.len() - 1]["event"]], ["start", "stop"]);
    all.into_iter().filter(|record| record["event"] == "request").collect()
}

/// Sends bytes, and waits for the daemon to hang up.
fn blurt(mut stream: impl Read + Write, bytes: &[u8]) {
    stream.write_all(bytes).unwrap();
    let _ = stream.read_to_end(&mut Vec::new());
}

#[test]
fn a_run_has_one_record_under_the_id_of_its_reply() {
    let mut daemon = home().config(KEYS).serve();
    let code = "print('top secret'); exit(3)";
    let outcome = daemon.run(code).outcome;
    let record = daemon.record("request_id", &outcome.request_id);
    let expected = json!({
        "version": 1, "pid": daemon.pid(), "front": "socket", "caller": "local",
        "peer": format!("uid {}", nix::unistd::geteuid()), "operation": "run",
        "profile": "default", "outcome": "error", "exit_code": 3, "code": null,
        "code_sha256": hex::encode(Sha256::digest(code)), "code_bytes": code.len(),
    });
    assert_has(&record, &expected);
    assert_eq!(record["usage"]["peak_memory_bytes"], outcome.usage.peak_memory_bytes);

    let http = daemon.http().key("secret-red");
    let reply = http.post(RUNS, &json!({"code": "while True: pass", "timeout": 0.01}));
    assert_eq!(reply.json()["request_id"], reply.header("x-request-id"));
    let record = daemon.record("request_id", reply.header("x-request-id"));
    assert_has(&record, &json!({"front": "http", "caller": "keys.red", "outcome": "timeout"}));
    assert!(record["limits_hit"].as_array().unwrap().contains(&"time".into()), "{record}");

    let runs = json!({"runs": [{"code": "1"}, {"code": "2", "timeout": -1}]});
    let batch = http.post("/api/v1/batch", &runs);
    http.get("/api/v1/ready").text();

    let records = requests(&mut daemon);
    let parts = records.iter().filter(|it| it["parent_id"] == batch.header("x-request-id"));
    let mut outcomes: Vec<_> = parts.map(|it| it["outcome"].as_str().unwrap()).collect();
    outcomes.sort_unstable();
    assert_eq!((records.len(), outcomes), (4, vec!["ok", "refused"]));
    let path = daemon.state_dir().join("audit.jsonl");
    assert!(!fs::read_to_string(&path).unwrap().contains("secret"));
    assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn every_refusal_on_every_front_has_one_record() {
    let mut daemon = home().config(KEYS).serve();
    let (stranger, run) = (daemon.http(), json!({"code": "1"}));
    let (red, slow) = (stranger.key("secret-red"), stranger.key("secret-slow"));
    slow.post(RUNS, &run).text();
    let mcp = red.header("Accept: application/json, text/event-stream");
    let mcp = mcp.header("Content-Type: application/json");
    let tool = |name, arguments| {
        let params = json!({"name": name, "arguments": arguments});
        mcp.post(
            "/mcp",
            &json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}),
        )
    };
    let refusals = [
        (stranger.key("secret-wrong").post("/run_code?key=secret", &run), None, "unauthorized"),
        (red.header("Origin: http://other.test").post(RUNS, &run), None, "forbidden"),
        (red.send("POST", RUNS, b"{"), Some("keys.red"), "invalid_request"),
        (red.get("/nowhere"), Some("keys.red"), "not_found"),
        (red.get("/api/v1/sessions/absent"), Some("keys.red"), "not_found"),
        (slow.post(RUNS, &run), Some("keys.slow"), "busy"),
        (tool("no_such_tool", json!({})), Some("keys.red"), "invalid_request"),
        (tool("execute_python_code", json!({})), Some("keys.red"), "invalid_request"),
        (tool("create_sandbox", json!({"profile": "no"})), Some("keys.red"), "invalid_request"),
    ];
    for (reply, caller, code) in &refusals {
        let record = daemon.record("request_id", reply.header("x-request-id"));
        assert_has(&record, &json!({"outcome": "refused", "caller": caller}));
        assert_eq!(record["error"]["code"], *code, "{record}");
    }
    daemon.try_run(Script::new("1").profile("absent")).unwrap_err();
    blurt(UnixStream::connect(daemon.socket()).unwrap(), b"EMBR\x09\0\x09\0");
    blurt(UnixStream::connect(daemon.socket()).unwrap(), b"EMBR\x01\0\x01\0\xff\xff\xff\xff");
    blurt(TcpStream::connect(daemon.address()).unwrap(), b"\x16\x03\x01 not HTTP\r\n\r\n");

    let records = requests(&mut daemon);
    let on = |front| records.iter().filter(|it| it["front"] == front).count();
    assert_eq!(["http", "mcp", "socket"].map(on), [8, 3, 3], "{records:#?}");
    assert!(!json!(records).to_string().contains("secret"));
}

#[test]
fn a_users_text_is_kept_exactly_and_forges_nothing() {
    const HOSTILE: &str = "#\"}\n#{\"event\":\"stop\"}\r#\x1b[2J\u{9b}\u{2028}\u{202e}";
    let mut daemon = home().set("EMBERD_AUDIT_CODE", "full").set("EMBERD_LOG", "debug").serve();
    daemon.run(HOSTILE);
    daemon.run(Script::new(b"\xff"));
    let cell = Cell { session: Some(HOSTILE.into()), ..Cell::default() };
    daemon.cell(cell).unwrap_err();
    let remark = daemon.cli(["run", "--with", HOSTILE.trim_start_matches('#'), "-c", "1"]);

    let records = requests(&mut daemon);
    assert_eq!([&records[0]["code"], &records[2]["session_id"]], [HOSTILE; 2]);
    assert_eq!(records[1]["code_base64"], "/w==");
    let audit = fs::read_to_string(daemon.state_dir().join("audit.jsonl")).unwrap();
    for text in [audit, daemon.log(), remark.stderr] {
        assert!(!text.contains(['\r', '\x1b', '\u{9b}', '\u{2028}', '\u{202e}']), "{text}");
    }
}

#[test]
fn a_session_reports_its_totals_as_it_goes_and_when_it_ends() {
    let daemon = home().serve();
    let session = daemon.session("default");
    let cells = ["big = b'x' * 30_000_000; sum(range(500_000))", "del big"];
    let [first, second] = cells.map(|code| session.run(code).outcome.usage);
    let info = session.info();
    assert_eq!((info.execution_count, info.cpu), (2, first.cpu + second.cpu));
    session.ask(|id| SessionRequest::Remove { id, force: false }, b"").unwrap();

    let end = daemon.record("event", "session_end");
    let peak = first.peak_memory_bytes.max(second.peak_memory_bytes);
    let expected = json!({"session_id": session.id, "cells": 2, "peak_memory_bytes": peak});
    assert_has(&end, &expected);
    let wall_ms = (first.wall + second.wall).as_secs_f64() * 1000.0;
    assert!((end["wall_ms"].as_f64().unwrap() - wall_ms).abs() < 0.01, "{end}");
}

#[test]
fn the_log_is_rotated_by_size_and_can_be_turned_off() {
    let rotated = home().config("audit = { code = 'full', file_size = '64k', files = 2 }").serve();
    for _ in 0..3 {
        let id = rotated.run("#".repeat(40_000)).outcome.request_id;
        rotated.record("request_id", &id);
    }
    let exists = |name| rotated.state_dir().join(name).exists();
    assert_eq!(
        (rotated.audit().len(), exists("audit.jsonl.1"), exists("audit.jsonl.2")),
        (1, true, false)
    );

    let mut silent = home().set("EMBERD_AUDIT_MODE", "off").serve();
    silent.run("1").ok();
    silent.kill(Signal::SIGTERM);
    assert!(!silent.state_dir().join("audit.jsonl").exists());
}

#[test]
fn a_log_that_is_required_stops_work_until_it_can_be_written() {
    let daemon = home().set("EMBERD_AUDIT_MODE", "required").serve();
    daemon.record("event", "start");
    let path = daemon.state_dir().join("audit.jsonl");
    fs::remove_file(&path).and_then(|()| fs::create_dir(&path)).unwrap();
    let kept = daemon.run("1").outcome.request_id;
    eventually("the failure shows", || daemon.metric("emberd_sink_failing", &["sink=audit"]) == 1);
    assert_eq!(daemon.try_run("2").unwrap_err().kind, FailureKind::Unavailable);
    assert!(daemon.http().get("/api/v1/ready").refused(503).contains("audit log"));

    fs::remove_dir(&path).unwrap();
    daemon.record("request_id", &kept);
    daemon.record("outcome", "refused");
    eventually("work goes on", || daemon.try_run("3").is_ok());
}

#[test]
fn a_log_that_cannot_be_opened_stops_the_start() {
    let home = home();
    let folder = home.folder().to_owned();
    let refusal = home.set("EMBERD_AUDIT_FILE", &folder).try_serve().unwrap_err();
    assert!(refusal.stderr.contains("cannot open the audit log"), "{refusal}");
}
