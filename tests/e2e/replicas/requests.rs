//! Any replica takes any request.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;

use emberd_proto::Client;
use emberd_proto::session::SessionOptions;
use emberd_testkit::{Daemon, Http, eventually};
use serde_json::{Value, json};

use super::{EXECUTE, SESSIONS, cell, create, eval, shared, trio};
use crate::http::Streaming;

#[test]
fn a_session_is_one_and_the_same_through_every_replica() {
    let replicas = trio("red");
    for id in [&create(&replicas[0]), "chosen"] {
        cell(&replicas[1], id, "seen = 0").json();
        for (count, http) in (1..).zip(&replicas) {
            assert_eq!(eval(http, id, "seen += 1; seen"), count.to_string());
            assert_eq!(http.get(SESSIONS).json()["sessions"][id]["execution_count"], count + 1);
            http.post(SESSIONS, &json!({"session_id": id})).refused(409);
        }
        replicas[2].send("DELETE", &format!("{SESSIONS}/{id}"), b"").json();
        for http in &replicas {
            http.get(&format!("{SESSIONS}/{id}")).refused(404);
        }
    }
}

#[test]
fn first_cells_that_come_at_once_make_one_session() {
    let replicas = trio("red");
    let results: Vec<Value> = thread::scope(|scope| {
        let count = |http| cell(http, "raced", "n = globals().get('n', 0) + 1; n").json();
        let racers = replicas.iter().cycle().take(9).map(|http| scope.spawn(move || count(http)));
        racers.collect::<Vec<_>>().into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    assert_eq!(results.iter().filter(|result| result["session_created"] == true).count(), 1);
    assert!(results.iter().any(|result| result["value"] == "9"), "{results:?}");
}

#[test]
fn an_expiry_is_told_once_whichever_replica_is_asked() {
    let [first, second, third] = trio("red");
    first.post(SESSIONS, &json!({"session_id": "brief", "idle_timeout": 0.05})).json();
    eventually("it expires", || first.get(SESSIONS).json()["sessions"]["brief"].is_null());
    assert!(cell(&second, "brief", "1").refused(410).contains("expired"));
    assert_eq!(cell(&third, "brief", "1").json()["session_created"], true);
}

#[test]
fn output_streams_through_another_replica_and_a_third_can_interrupt() {
    let [home, other, third] = trio("red");
    let id = create(&home);
    let code = "import os, time\nprint('a', end='', flush=True)\n\
                while not os.path.exists('go'): time.sleep(0.01)\n\
                print('b', end='', flush=True)\ntime.sleep(600)";
    let request = json!({"session_id": id, "code": code, "timeout": 600});
    let mut stream = Streaming::post(&other, EXECUTE, &request);
    assert_eq!(stream.line()["text"], "a");
    other.send("PUT", &format!("{SESSIONS}/{id}/files/go"), b"").json();
    assert_eq!(stream.line()["text"], "b");
    third.send("POST", &format!("{SESSIONS}/{id}/interrupt"), b"").json();
    let result = std::iter::repeat_with(|| stream.line()).find_map(|it| it.get("result").cloned());
    assert_eq!(result.unwrap()["status"], "cancelled");

    // A client that leaves cancels its cell too.
    assert!(Streaming::post(&other, EXECUTE, &request).line()["text"].is_string());
    assert_eq!(eval(&other.with(["--max-time", "90"]), &id, "os.sep"), "'/'");
}

#[test]
fn a_file_passes_exactly_and_an_upload_that_fails_changes_nothing() {
    let [home, other, third] = trio("red");
    let files = format!("{SESSIONS}/{}/files", create(&home));
    let path = format!("{files}/a");
    let bytes: Vec<u8> = (0..=250).cycle().take(3_000_001).collect();
    assert_eq!(other.send("PUT", &path, &bytes).json()["size"], bytes.len());
    for rest in ["content-length: 9\r\n\r\nnew", "transfer-encoding: chunked\r\n\r\n3\r\nnew\r\n"] {
        let mut stream = TcpStream::connect(shared().1[1].address()).unwrap();
        write!(stream, "PUT {path} HTTP/1.1\r\nauthorization: Bearer secret-red\r\n{rest}")
            .unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
    // It is refused while it is still on its way, which must not spoil the link for the next.
    other.send("PUT", &format!("{files}/..%2Fa"), &bytes).refused(400);
    for http in [other, third] {
        let read = http.get(&path);
        assert!(read.status == 200 && read.body == bytes);
        assert_eq!(http.get(&files).json()["files"], json!([{"path": "a", "size": bytes.len()}]));
    }
}

#[test]
fn mcp_over_http_reaches_a_sandbox_on_another_replica() {
    let call = |place: usize, tool: &str, arguments: Value| -> Value {
        let http = trio("red")[place].header("Accept: application/json, text/event-stream");
        let params = json!({"name": tool, "arguments": arguments});
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
        let reply = http.header("Content-Type: application/json").post("/mcp", &request);
        let last = reply.text().lines().rfind(|line| line.contains('{')).unwrap();
        let message: Value = serde_json::from_str(last.trim_start_matches("data:")).unwrap();
        serde_json::from_str(message["result"]["content"][0]["text"].as_str().unwrap()).unwrap()
    };
    let id = &call(0, "create_sandbox", json!({}))["sandbox_id"];
    call(1, "write_file", json!({"sandbox_id": id, "path": "a", "content": "passed on"}));
    let read = json!({"sandbox_id": id, "code": "print(open('a').read())"});
    assert_eq!(call(2, "execute_python_code", read)["output"], "passed on");
    let listed = call(1, "list_sandboxes", json!({}));
    assert!(listed["sandboxes"].as_array().unwrap().iter().any(|it| it["id"] == *id), "{listed}");
}

/// As `emberd mcp --url` does it, whose connections a balancer spreads.
#[test]
fn a_session_is_made_beside_its_tether_and_ends_with_it() {
    let [holder, other, third] = &shared().1;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut client = runtime.block_on(Client::connect(holder.socket())).unwrap();
    let tether = Some(runtime.block_on(client.tether()).unwrap());
    let session = other.try_session(SessionOptions { tether, ..Default::default() }).unwrap();
    assert_eq!(session.eval("6 * 7"), "42");
    let is_listed = || third.sessions(false).iter().any(|it| it.id == session.id);
    assert!(is_listed());
    drop(client);
    eventually("it ends with its tether", || !is_listed());
}

#[test]
fn commands_and_the_file_system_work_through_another_replica() {
    let [home, one, other] = trio("red");
    let id = create(&home);
    let at = |rest: &str| format!("{SESSIONS}/{id}/{rest}");
    let started =
        one.post(&at("commands"), &json!({"command": "tee /tmp/f", "background": true})).json();
    let command = at(&format!("commands/{}", started["command_id"].as_str().unwrap()));
    other.send("POST", &format!("{command}/stdin?close=true"), b"in").json();
    assert_eq!(one.get(&command).lines()[0], json!({"text": "in", "stream": "stdout"}));
    other.send("PUT", &at("archive/copy"), &one.get(&at("archive/%2Ftmp")).body).json();
    let lines =
        other.post(&at("commands"), &json!({"command": "cat copy/f -", "stdin": "put"})).lines();
    assert_eq!(lines.last().unwrap()["result"]["stdout"], "input");
    assert!(
        one.post(&at("fs/stat"), &json!({"path": "none"})).refused(404).contains("no such file")
    );
    trio("blue")[1].get(&at("commands")).refused(404);
    home.send("DELETE", &format!("{SESSIONS}/{id}"), b"").json();
}

#[test]
fn a_tools_call_is_answered_through_any_replica() {
    let [one, other, third] = super::shared().1.each_ref().map(|it| it.http().key("secret-red"));
    let cell = json!({"session_id": "tools", "code": "f() + f()", "tools": [{"name": "f"}]});
    let mut reply = one.header("Accept: application/json").post(EXECUTE, &cell).json();
    for replica in [other, third] {
        let id = reply["tool_calls"][0]["call_id"].as_str().unwrap();
        reply = replica.post(&format!("/api/v1/tool_calls/{id}"), &json!({"value": 2})).json();
    }
    assert_eq!(reply["value"], "4");
}

#[test]
fn an_e2b_sandbox_is_one_and_the_same_through_every_replica() {
    let [first, second, third] = shared().1.each_ref().map(Daemon::http);
    let with_key = |http: &Http, key| http.header(&format!("X-API-Key: secret-{key}"));
    let new = json!({"templateID": "default", "metadata": {"for": "replicas"}});
    assert_eq!(with_key(&first, "green").post("/v2/sandboxes", &new).status, 403);
    let made = with_key(&first, "red").post("/v2/sandboxes", &new);
    let made: Value = serde_json::from_slice(&made.body).unwrap();
    let [id, token] = ["sandboxID", "envdAccessToken"].map(|it| made[it].as_str().unwrap());
    let with_token = |http: &Http| http.header(&format!("X-Access-Token: {token}"));

    let context = with_token(&second).post("/contexts", &json!({})).json();
    let cell = json!({"code": "6 * 7", "context_id": context["id"]});
    assert_eq!(with_token(&third).post("/execute", &cell).lines()[1]["text"], "42");
    let listed = |key| with_key(&third, key).get("/v2/sandboxes?metadata=for%3Dreplicas").json();
    assert_eq!((&listed("red")[0]["sandboxID"], listed("blue")), (&json!(id), json!([])));

    let pause = |key| with_key(&second, key).post(&format!("/sandboxes/{id}/pause"), &json!({}));
    assert_eq!(["blue", "red", "red"].map(|key| pause(key).status), [404, 204, 409]);
    assert_eq!(with_token(&third).get("/health").status, 502);
    assert_eq!(
        with_key(&third, "red").send("DELETE", &format!("/sandboxes/{id}"), b"").status,
        204
    );
}

#[test]
fn forks_and_snapshots_are_found_through_every_replica() {
    let replicas = trio("blue");
    let route = |rest: &str| format!("{SESSIONS}/forked{rest}");
    cell(&replicas[0], "forked", "x = 1").json();
    replicas[1].post(&route("/snapshots"), &json!({"name": "one", "keep": true})).json();
    replicas[2].send("DELETE", &route(""), b"").json();
    for (http, other) in replicas.iter().zip(replicas.iter().cycle().skip(1)) {
        assert_eq!(http.get("/api/v1/snapshots").json()["snapshots"][0]["name"], "one");
        let forked = http.post(&route("/fork"), &json!({"snapshot": "one"})).json();
        let id = forked["session_ids"][0].as_str().unwrap();
        assert_eq!(eval(other, id, "x"), "1");
        other.send("DELETE", &format!("{SESSIONS}/{id}"), b"").json();
    }
    trio("red")[0].post(&route("/fork"), &json!({"snapshot": "one"})).refused(404);
    replicas[1].send("DELETE", &route("/snapshots/one"), b"").json();
    replicas[2].get(&route("/snapshots")).refused(404);
}
