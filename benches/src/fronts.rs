//! emberd, through each of its fronts.

use std::future::pending;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use emberd_proto::session::{Cell, SessionOptions, SessionRequest};
use emberd_proto::{Client, Output, Script, Status};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::snippets::Snippet;
use crate::{Subject, timed};

/// A blocking connection to the socket.
pub struct Connection {
    client: Client,
    runtime: Runtime,
}

impl Connection {
    pub fn open(socket: &Path) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_io().build()?;
        Ok(Self { client: runtime.block_on(Client::connect(socket))?, runtime })
    }

    /// What `script`, which must succeed, printed.
    pub fn run(&mut self, script: Script) -> Result<Vec<u8>> {
        let result = self.runtime.block_on(self.client.run(script))?;
        ensure!(result.outcome.status == Status::Ok, "a run failed: {:?}", result.outcome);
        Ok(result.output.stdout)
    }

    fn session(&mut self, request: SessionRequest) -> Result<Vec<u8>> {
        let mut output = Output::default();
        let collect = |event| {
            output.push(event);
            Ok(())
        };
        self.runtime.block_on(self.client.session(
            request,
            tokio::io::empty(),
            collect,
            pending(),
        ))?;
        Ok(output.stdout)
    }

    fn cell(&mut self, session: &str, snippet: &Snippet, profile: &str) -> Result<Vec<u8>> {
        let options = SessionOptions { profile: Some(profile.into()), ..SessionOptions::default() };
        let (session, code) = (Some(session.into()), snippet.code.clone());
        self.session(SessionRequest::Execute(Cell {
            session,
            create: Some(options),
            code,
            timeout: None,
        }))
    }
}

/// A run over the socket, in a fresh sandbox.
pub fn socket(socket: &Path, snippet: &Snippet) -> Result<Subject> {
    script(socket, snippet, Script::new(snippet.code.clone()).profile(snippet.profile()))
}

/// The same for a `script` that has more to it than the snippet's code.
pub fn script(socket: &Path, snippet: &Snippet, script: Script) -> Result<Subject> {
    let mut connection = Connection::open(socket)?;
    Ok(timed(snippet, move || connection.run(script.clone())))
}

/// A cell in a `data` session that is kept.
pub fn warm_cell(socket: &Path, snippet: &Snippet) -> Result<Subject> {
    let (mut connection, cell) = (Connection::open(socket)?, snippet.clone());
    Ok(timed(snippet, move || connection.cell("warm", &cell, "data")))
}

/// The first cell of a new `data` session. Removing the session is not timed.
pub fn new_session(socket: &Path, snippet: &Snippet) -> Result<Subject> {
    let (mut connection, snippet) = (Connection::open(socket)?, snippet.clone());
    Ok(Box::new(move || {
        let started = Instant::now();
        let stdout = connection.cell("new", &snippet, "data")?;
        let took = started.elapsed();
        connection.session(SessionRequest::Remove { id: "new".into(), force: true })?;
        snippet.check(&stdout).map(|()| took)
    }))
}

/// Posts `body` on a connection that is kept, and returns the last line of JSON in the answer.
fn poster(url: String, body: &Value) -> impl FnMut() -> Result<Value> + use<> {
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let body = body.to_string();
    move || {
        let request = agent.post(&url).content_type("application/json");
        let request = request.header("Accept", "application/json, text/event-stream");
        let answer = request.send(&body)?.body_mut().read_to_string()?;
        let json = answer.lines().rev().find_map(|line| line.find('{').map(|start| &line[start..]));
        Ok(serde_json::from_str(json.context("the answer has no JSON")?)?)
    }
}

/// A run over HTTP, in a fresh sandbox.
pub fn http(address: SocketAddr, snippet: &Snippet) -> Subject {
    let body = json!({ "code": snippet.code, "profile": snippet.profile() });
    let mut post = poster(format!("http://{address}/api/v1/runs"), &body);
    timed(snippet, move || Ok(post()?["stdout"].as_str().context("no stdout")?.into()))
}

/// A call of `execute_python_code` over HTTP, in a throwaway sandbox.
pub fn mcp(address: SocketAddr, snippet: &Snippet) -> Subject {
    let call = json!({ "name": "execute_python_code", "arguments": { "code": snippet.code } });
    let body = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call });
    let mut post = poster(format!("http://{address}/mcp"), &body);
    timed(snippet, move || {
        let answer = post()?;
        let output = answer["result"]["structuredContent"]["output"].as_str();
        Ok(format!("{}\n", output.with_context(|| format!("no output in {answer}"))?).into())
    })
}
