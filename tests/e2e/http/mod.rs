//! The HTTP API, through curl.

mod access;
mod contracts;
mod remote;
mod run_code;
mod runs;
mod sessions;

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::OnceLock;

use emberd_testkit::{Daemon, Http, rig};
use serde_json::Value;

const RUNS: &str = "/api/v1/runs";
const EXECUTE: &str = "/api/v1/execute";
const SESSIONS: &str = "/api/v1/sessions";

const KEYS: &str = r#"
api_key = "secret-plain"
[profiles.small]
[keys.red]
key = "secret-red"
[keys.blue]
key = "secret-blue"
profiles = ["small"]
[keys.single]
key = "secret-single"
sessions = 1
[keys.slow]
key = "secret-slow"
rate = 1
[keys.narrow]
key = "secret-narrow"
concurrency = 1
"#;

/// A daemon without keys, whose sessions need no packages.
fn open() -> &'static Daemon {
    static DAEMON: OnceLock<Daemon> = OnceLock::new();
    DAEMON.get_or_init(|| plain_home().serve())
}

fn keyed() -> &'static Daemon {
    static DAEMON: OnceLock<Daemon> = OnceLock::new();
    DAEMON.get_or_init(|| plain_home().set("EMBERD_LOG", "trace").config(KEYS).serve())
}

fn plain_home() -> emberd_testkit::Home {
    let home = rig!(EmbeddedRecycle).home().set("EMBERD_PROFILE", "default");
    home.set("EMBERD_MAX_SANDBOXES", "32")
}

/// A response that is read as it comes. Dropping it ends the client.
pub(crate) struct Streaming(Child, BufReader<ChildStdout>);

impl Streaming {
    pub(crate) fn post(http: &Http, path: &str, body: &Value) -> Self {
        let mut curl = http.command("POST", path);
        curl.args(["--max-time", "90", "--data-binary", &body.to_string()]);
        let mut child = curl.stdout(Stdio::piped()).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self(child, stdout)
    }

    pub(crate) fn line(&mut self) -> Value {
        let mut line = String::new();
        self.1.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap_or_else(|error| panic!("{error}: {line:?}"))
    }
}

impl Drop for Streaming {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
