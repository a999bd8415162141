//! Requests to a daemon's HTTP API, made with curl as its users make them.

use std::process::Command;

use serde_json::Value;

use crate::{Daemon, Exited};

/// A way to reach a daemon, with the options that every request gets.
#[derive(Debug, Clone)]
pub struct Http {
    base: String,
    options: Vec<String>,
}

/// A whole response.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
    /// From each name in lower case to a list of values.
    headers: Value,
}

impl Daemon {
    /// Where it listens for HTTP, as `ADDRESS:PORT`.
    pub fn address(&self) -> String {
        self.status().http_address.expect("`emberd serve` has a port")
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    pub fn http(&self) -> Http {
        Http { base: self.url(), options: Vec::new() }
    }
}

impl crate::Home {
    /// HTTP through the unix socket.
    pub fn http_on_socket(&self) -> Http {
        let http = Http { base: "http://localhost".into(), options: Vec::new() };
        http.with(["--unix-socket", &self.socket().to_string_lossy()])
    }
}

impl Http {
    /// Adds options of curl's.
    #[must_use]
    pub fn with<'a>(&self, options: impl IntoIterator<Item = &'a str>) -> Self {
        let mut http = self.clone();
        http.options.extend(options.into_iter().map(Into::into));
        http
    }

    #[must_use]
    pub fn header(&self, line: &str) -> Self {
        self.with(["--header", line])
    }

    #[must_use]
    pub fn key(&self, key: &str) -> Self {
        self.header(&format!("Authorization: Bearer {key}"))
    }

    /// curl, ready for further options.
    pub fn command(&self, method: &str, path: &str) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--no-buffer", "--globoff"]);
        curl.args(["--path-as-is", "--noproxy", "*", "--request", method]).args(&self.options);
        curl.arg(format!("{}{path}", self.base));
        curl
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, b"")
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.send("POST", path, body.to_string().as_bytes())
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: &[u8]) -> Reply {
        let mut curl = self.command(method, path);
        curl.args(["--write-out", "%{stderr}[%{http_code}, %{header_json}]"]);
        if !body.is_empty() {
            curl.args(["--data-binary", "@-"]);
        }
        let exited = Exited::of(&mut curl, body);
        exited.ok();
        let (status, headers) =
            serde_json::from_str(&exited.stderr).expect("what curl was told to");
        Reply { status, body: exited.stdout_bytes, headers }
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> &str {
        self.headers[name][0].as_str().unwrap_or_default()
    }

    /// The body of a request that must have succeeded.
    #[track_caller]
    pub fn text(&self) -> &str {
        assert_eq!(self.status, 200, "{}", String::from_utf8_lossy(&self.body));
        str::from_utf8(&self.body).expect("text")
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(self.text()).expect("JSON")
    }

    #[track_caller]
    pub fn lines(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).expect("NDJSON")).collect()
    }

    /// The message of a request that must have been refused with `status`.
    #[track_caller]
    pub fn refused(&self, status: u16) -> String {
        assert_eq!(self.status, status, "{}", String::from_utf8_lossy(&self.body));
        let body: Value = serde_json::from_slice(&self.body).expect("an error is JSON");
        assert!(body["error"]["code"].is_string(), "{body}");
        body["error"]["message"].as_str().expect("a message").to_owned()
    }
}
