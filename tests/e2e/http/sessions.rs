//! Cells, sessions and their files.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use emberd_testkit::eventually;
use serde_json::{Value, json};

use super::{EXECUTE, SESSIONS, Streaming, open};

fn cell(session: &str, code: &str) -> Value {
    json!({"session_id": session, "code": code})
}

#[test]
fn a_cell_streams_text_then_its_error_then_its_result() {
    let http = open().http();
    let lines = http.post(EXECUTE, &cell("lines", "x = 2; print('a', end=''); y")).lines();
    assert_eq!(lines[0], json!({"text": "a", "stream": "stdout"}));
    assert_eq!(lines[1]["error"], "NameError: name 'y' is not defined");
    assert!(!lines[1]["traceback"].as_array().unwrap().is_empty());
    let result = &lines[2]["result"];
    assert_eq!((&result["status"], &result["session_created"]), (&json!("error"), &json!(true)));

    let events = http.header("Accept: text/event-stream").post(EXECUTE, &cell("lines", "x"));
    assert_eq!(events.header("content-type"), "text/event-stream");
    let data = events.text().strip_prefix("data: ").unwrap().strip_suffix("\n\n").unwrap();
    assert_eq!(serde_json::from_str::<Value>(data).unwrap()["result"]["value"], "2");

    let alone = http.header("Accept: application/json");
    let result = alone.post(EXECUTE, &cell("lines", "x + 1")).json();
    assert_eq!((&result["value"], &result["state"]), (&json!("3"), &json!("kept")));
    assert_eq!(alone.post(EXECUTE, &json!({"code": "x"})).json()["error"]["name"], "NameError");
}

#[test]
fn output_arrives_while_the_cell_runs_and_no_character_is_split() {
    let http = open().http();
    let code = "import os, time\nos.write(1, b'a\\xf0\\x9f')\n\
                while not os.path.exists('go'): time.sleep(0.01)\n\
                os.write(1, b'\\x94\\xa5')\ntime.sleep(600)";
    let mut stream = Streaming::post(&http, EXECUTE, &cell("live", code));
    assert_eq!(stream.line()["text"], "a");
    http.send("PUT", &format!("{SESSIONS}/live/files/go"), b"").json();
    assert_eq!(stream.line()["text"], "🔥");
    assert_eq!(http.get(&format!("{SESSIONS}/live")).json()["is_busy"], true);
    http.send("POST", &format!("{SESSIONS}/live/interrupt"), b"").json();
    let result = std::iter::repeat_with(|| stream.line()).find_map(|it| it.get("result").cloned());
    assert_eq!(result.unwrap()["status"], "cancelled");
}

#[test]
fn a_client_that_leaves_cancels_its_cell_and_keeps_its_session() {
    let http = open().http();
    let mut sleep = cell("left", "import time; x = 1; print('up'); time.sleep(600)");
    sleep["timeout"] = 600.into();
    Streaming::post(&http, EXECUTE, &sleep).line();
    let next = http.post(EXECUTE, &cell("left", "x")).lines();
    assert_eq!(next[0]["result"]["value"], "1");
}

#[test]
fn a_session_is_made_listed_and_ended() {
    let http = open().http();
    let made = http.post(SESSIONS, &json!({"memory_mb": 64, "checkpoint": false})).json();
    let id = made["session_id"].as_str().unwrap();
    http.post(SESSIONS, &json!({"session_id": id})).refused(409);
    http.post(EXECUTE, &cell(id, "1")).lines();
    let list = http.get(SESSIONS).json();
    assert_eq!(list["total"], list["sessions"].as_object().unwrap().len());
    let listed = &list["sessions"][id];
    assert_eq!((&listed["execution_count"], &listed["memory_mb"]), (&json!(1), &json!(64)));
    assert!(listed["last_activity"].as_str() >= listed["created_at"].as_str());
    http.send("DELETE", &format!("{SESSIONS}/{id}"), b"").json();
    assert_eq!(http.get(SESSIONS).json()["sessions"][id], Value::Null);
    http.get(&format!("{SESSIONS}/never-made")).refused(404);
}

#[test]
fn the_last_cell_is_undone_where_checkpoints_are_on() {
    let http = open().http();
    let undo = |id: &str| http.send("POST", &format!("{SESSIONS}/{id}/undo"), b"");
    http.post(SESSIONS, &json!({"session_id": "careful", "checkpoint": true})).json();
    for (id, code) in [("careful", "x = 1"), ("careful", "x = open('f', 'w')"), ("hasty", "1")] {
        http.post(EXECUTE, &cell(id, code)).lines();
    }
    let undone = undo("careful").json();
    assert_eq!(
        (&undone["state"], &undone["files"][0]["path"]),
        (&json!("rolled_back"), &json!("f"))
    );
    assert!(undo("careful").refused(409).contains("no cell to undo"));
    assert_eq!(http.post(EXECUTE, &cell("careful", "x")).lines()[0]["result"]["value"], "1");
    assert!(undo("hasty").refused(409).contains("keeps no checkpoints"));
}

#[test]
fn a_refusal_has_its_own_status_on_a_streaming_route() {
    let http = open().http();
    http.post(EXECUTE, &json!({"code": "1", "timeout": 601})).refused(400);
    http.post(SESSIONS, &json!({"session_id": "brief", "idle_timeout": 0.05})).json();
    eventually("it expires", || http.get(SESSIONS).json()["sessions"]["brief"].is_null());
    http.post(EXECUTE, &cell("brief", "1")).refused(410);
    assert_eq!(
        http.post(EXECUTE, &cell("brief", "1")).lines()[0]["result"]["session_created"],
        true
    );
}

#[test]
fn a_file_goes_in_and_out_exactly_and_its_name_stays_text() {
    let http = open().http();
    http.post(SESSIONS, &json!({"session_id": "files"})).json();
    let files = format!("{SESSIONS}/files/files");
    let path = format!("{files}/sub/a%22%0D%0Ab%3B%FF.html");
    let bytes: Vec<u8> = (0..=255).cycle().take(3_000_001).collect();
    for uploader in [http.clone(), http.header("Transfer-Encoding: chunked")] {
        assert_eq!(uploader.send("PUT", &path, &bytes).json()["size"], bytes.len());
    }
    let read = http.get(&path);
    assert!(read.status == 200 && read.body == bytes);
    assert_eq!(read.header("content-type"), "application/octet-stream");
    let disposition = "attachment; filename*=UTF-8''a%22%0D%0Ab%3B%FF.html";
    assert_eq!(read.header("content-disposition"), disposition);
    assert_eq!(http.get(&files).json()["files"][0]["path"], "sub/a\"\r\nb;\u{fffd}.html");
    http.get(&format!("{files}/..%2F..%2Fetc/passwd")).refused(400);
    http.send("DELETE", &path, b"").json();
    http.get(&path).refused(404);
}

#[test]
fn an_upload_that_is_cut_short_leaves_the_old_file() {
    let http = open().http();
    http.post(SESSIONS, &json!({"session_id": "cut"})).json();
    let path = format!("{SESSIONS}/cut/files/a");
    http.send("PUT", &path, b"old").json();
    for rest in ["content-length: 9\r\n\r\nnew", "transfer-encoding: chunked\r\n\r\n3\r\nnew\r\n"] {
        let mut stream = TcpStream::connect(open().address()).unwrap();
        write!(stream, "PUT {path} HTTP/1.1\r\n{rest}").unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
        assert_eq!(http.get(&path).text(), "old");
    }
}
