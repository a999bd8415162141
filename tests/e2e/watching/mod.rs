//! What the operator learns: the audit log, metrics, alerts and traces.

mod alerts;
mod audit;
mod metrics;
mod traces;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use emberd_testkit::{Home, PATIENCE, rig};
use serde_json::Value;

const RUNS: &str = "/api/v1/runs";

fn home() -> Home {
    rig!(EmbeddedRecycle).home().set("EMBERD_PROFILE", "default")
}

/// Asserts that `record` has each field of `expected`. A null stands for one that it lacks.
#[track_caller]
fn assert_has(record: &Value, expected: &Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&record[name], value, "{name} of {record}");
    }
}

/// A server on loopback that takes JSON.
struct Collector {
    url: String,
    /// Each request's first line and headers, and its body.
    posts: Receiver<(String, Value)>,
}

impl Collector {
    /// It answers its first `refusals` requests with 503.
    fn start(refusals: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (sender, posts) = mpsc::channel();
        thread::spawn(move || {
            for (number, stream) in listener.incoming().flatten().enumerate() {
                let Some(post) = read_post(&stream) else { continue };
                let status = if number < refusals { 503 } else { 200 };
                let head = "content-length: 0\r\nconnection: close";
                let _ = write!(&stream, "HTTP/1.1 {status} \r\n{head}\r\n\r\n");
                if status == 200 && sender.send(post).is_err() {
                    return;
                }
            }
        });
        Self { url, posts }
    }

    #[track_caller]
    fn next(&self) -> (String, Value) {
        self.posts.recv_timeout(PATIENCE).expect("the daemon posts something")
    }
}

fn read_post(stream: &TcpStream) -> Option<(String, Value)> {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let head = lines.collect::<Vec<_>>().join("\n");
    let lowered = head.to_lowercase();
    let length = lowered.lines().find_map(|line| line.strip_prefix("content-length: "))?;
    Some((head, serde_json::from_reader(reader.take(length.parse().ok()?)).ok()?))
}
