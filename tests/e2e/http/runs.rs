//! Runs, health, and what becomes of bad requests and of clients that leave.

use std::io::{Read, Write};
use std::net::TcpStream;

use emberd_testkit::{Rig, eventually, on_each_runtime, rig};
use serde_json::{Value, json};

use super::{RUNS, Streaming, open, plain_home};

on_each_runtime!(a_run_is_the_same_over_tcp_and_the_socket, health_says_whether_the_engine_answers);

fn a_run_is_the_same_over_tcp_and_the_socket(rig: &Rig) {
    let code = "import os, sys\nprint(input(), sys.argv[1], os.environ['A'], open('in').read())\n\
                open('out', 'w').write('hi')\n1 / 0";
    let request = json!({
        "code": code, "stdin": "é\n", "args": ["b"], "env": {"A": "c"}, "files": {"in": "ZA=="},
    });
    for http in [rig.shared().http(), rig.shared().http_on_socket()] {
        let result = http.post(RUNS, &request).json();
        assert_eq!((&result["status"], &result["exit_code"]), (&json!("error"), &json!(1)));
        assert_eq!(result["stdout"], "é b c d\n");
        assert_eq!(result["error"]["name"], "ZeroDivisionError");
        assert_eq!(result["files"], json!([{"path": "out", "size": 2, "data": "aGk="}]));
    }
}

fn health_says_whether_the_engine_answers(rig: &Rig) {
    let engine = if rig.mode.has_engine() { json!(true) } else { Value::Null };
    for path in ["/health", "/api/v1/health"] {
        let health = rig.shared().http().get(path).json();
        assert_eq!((&health["status"], &health["docker_status"]), (&json!("healthy"), &engine));
    }
}

#[test]
fn a_bad_request_is_refused_by_name() {
    let http = open().http();
    for (body, status, expected) in [
        ("{\"code\": \"\",\n }", 400, "malformed JSON: trailing comma at line 2 column 2"),
        ("", 400, "missing field `code`"),
        (r#"["pass"]"#, 400, "expected a JSON object"),
        (r#"{"code": "", "args": [1]}"#, 400, "in `args[0]`: invalid type: integer `1`"),
        (r#"{"code": "", "timeout": 601}"#, 400, "over the ceiling of 600 s"),
        (r#"{"code": "", "profile": "nil"}"#, 400, "there is no profile \"nil\""),
        (&json!({"code": "#".repeat(9 << 20)}).to_string(), 413, "over the limit of 8 MiB"),
    ] {
        let message = http.send("POST", RUNS, body.as_bytes()).refused(status);
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(http.get("/api/v2").refused(404), "there is no route /api/v2");
    assert_eq!(http.get(RUNS).header("allow"), "POST");
    http.get(RUNS).refused(405);
    let with_mark = http.send("POST", RUNS, "\u{feff}{\"code\": \"print(1)\"}\r\n".as_bytes());
    assert_eq!(with_mark.json()["stdout"], "1\n");
}

#[test]
fn a_client_that_sends_too_much_before_it_reads_is_told_so() {
    let answer_to = |head: String| {
        let mut stream = TcpStream::connect(open().address()).unwrap();
        stream.write_all(head.as_bytes()).unwrap();
        stream.write_all(&vec![b' '; 8 << 20]).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        answer
    };
    let long_body = answer_to(format!("POST {RUNS} HTTP/1.1\r\ncontent-length: 200000000\r\n\r\n"));
    assert!(long_body.starts_with("HTTP/1.1 413") && long_body.contains("128 MiB"), "{long_body}");
    let long_header = answer_to(format!("POST {RUNS} HTTP/1.1\r\ncookie: a"));
    assert!(long_header.starts_with("HTTP/1.1 431"), "{long_header}");
}

#[test]
fn ready_makes_a_real_run_and_a_client_that_leaves_costs_no_container() {
    let daemon = plain_home().serve();
    let http = daemon.http();
    assert_eq!(http.get("/api/v1/ready").json()["status"], "healthy");
    let sleep = json!({"code": "import time; time.sleep(600)", "timeout": 600});
    let client = Streaming::post(&http, RUNS, &sleep);
    eventually("it runs", || {
        http.get("/health").json()["sandboxes"] == 1 && daemon.pool().busy == 1
    });
    drop(client);
    eventually("it is cancelled", || http.get("/health").json()["sandboxes"] == 0);
    eventually("every container is idle again", || {
        let pool = daemon.pool();
        u64::from(pool.ready + pool.paused) == pool.started_total
    });
}

#[test]
fn ready_fails_while_no_run_can_succeed() {
    let daemon = plain_home().set("EMBERD_TIMEOUT", "600").set("EMBERD_MAX_SANDBOXES", "1");
    let daemon = daemon.set("EMBERD_POOL_QUEUE", "0").serve();
    let _hog = daemon.start("input()");
    eventually("the only sandbox is taken", || daemon.pool().busy == 1);
    assert_eq!(daemon.http().get("/api/v1/ready").refused(503), "a trial run failed as `busy`");
    daemon.http().post(RUNS, &json!({"code": ""})).refused(429);
    daemon.http().post("/run_code", &json!({"code": ""})).refused(504);
}

#[test]
fn a_daemon_that_a_client_started_has_no_port_but_answers_http_on_its_socket() {
    let home = rig!(EmbeddedRecycle).home();
    home.cli(["run", "-c", "pass"]).ok();
    assert_eq!(home.cli(["status", "--json"]).json()["http_address"], Value::Null);
    let result = home.http_on_socket().post(RUNS, &json!({"code": "print(1)"})).json();
    assert_eq!(result["stdout"], "1\n");
}

#[test]
fn a_port_that_is_taken_is_named() {
    let address = open().address();
    let home = rig!(EmbeddedRecycle).home().set("EMBERD_PORT", address.rsplit(':').next().unwrap());
    let refused = home.try_serve().unwrap_err();
    assert!(refused.failed(125).contains(&format!("cannot listen on {address}")), "{refused}");
}
