//! Daemons on loopback that pass each other requests.

mod changes;
mod requests;
mod trust;

use std::sync::OnceLock;

use emberd_testkit::{Daemon, Home, Http, ReplicaSet, Reply, rig};
use serde_json::{Value, json};

const EXECUTE: &str = "/api/v1/execute";
const SESSIONS: &str = "/api/v1/sessions";

const KEYS: &str = r#"
profile = "default"
[profiles.small]
[keys.red]
key = "secret-red"
[keys.blue]
key = "secret-blue"
[keys.green]
key = "secret-green"
profiles = ["small"]
"#;

fn home(set: &ReplicaSet, place: u8, count: u8) -> Home {
    let home = rig!(EmbeddedRecycle).home().config(KEYS).set("EMBERD_MAX_SANDBOXES", "32");
    set.variables(place, count).iter().fold(home, |home, (name, value)| home.set(name, value))
}

fn shared() -> &'static (ReplicaSet, [Daemon; 3]) {
    static SHARED: OnceLock<(ReplicaSet, [Daemon; 3])> = OnceLock::new();
    SHARED.get_or_init(|| {
        let set = ReplicaSet::default();
        let daemons = [0, 1, 2].map(|place| home(&set, place, 3).serve());
        (set, daemons)
    })
}

/// Each of the shared replicas, as the holder of a key.
fn trio(key: &str) -> [Http; 3] {
    shared().1.each_ref().map(|daemon| daemon.http().key(&format!("secret-{key}")))
}

fn red(daemon: &Daemon) -> Http {
    daemon.http().key("secret-red")
}

/// The id of a new session, which lives on the replica that was asked.
fn create(http: &Http) -> String {
    http.send("POST", SESSIONS, b"").json()["session_id"].as_str().unwrap().to_owned()
}

fn cell(http: &Http, id: &str, code: &str) -> Reply {
    http.header("Accept: application/json").post(EXECUTE, &json!({"session_id": id, "code": code}))
}

#[track_caller]
fn eval(http: &Http, id: &str, code: &str) -> Value {
    cell(http, id, code).json()["value"].clone()
}

/// Sessions and runs on this replica alone.
fn sandboxes(http: &Http) -> u64 {
    http.get("/health").json()["sandboxes"].as_u64().unwrap()
}
