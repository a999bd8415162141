//! emberd, through each of its fronts.

use std::future::pending;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use emberd_proto::session::{
    Cell, CellOutcome, SessionOptions, SessionReply, SessionRequest, State,
};
use emberd_proto::{Client, Output, Script, Status};
use emberd_testkit::host;
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::snippets::Snippet;
use crate::{Subject, Workload, timed};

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

    pub fn status_of(&mut self, script: Script) -> Result<Status> {
        Ok(self.runtime.block_on(self.client.run(script))?.outcome.status)
    }

    fn session(&mut self, request: SessionRequest) -> Result<(SessionReply, Vec<u8>)> {
        let mut output = Output::default();
        let collect = |event| {
            output.push(event);
            Ok(())
        };
        let reply = self.runtime.block_on(self.client.session(
            request,
            tokio::io::empty(),
            collect,
            pending(),
        ))?;
        Ok((reply, output.stdout))
    }

    /// What `code` printed in a `data` session, which must be left in `state`.
    pub fn cell(&mut self, session: &Session, code: &str, state: State) -> Result<Vec<u8>> {
        let options = SessionOptions {
            profile: Some("data".into()),
            checkpoint: session.checkpoint,
            ..SessionOptions::default()
        };
        let (session, create, code) = (Some(session.id.clone()), Some(options), code.into());
        let cell = Cell { session, create, code, timeout: None };
        let (reply, stdout) = self.session(SessionRequest::Execute(cell))?;
        let is_right = |cell: &CellOutcome| {
            cell.state == state && (cell.outcome.status == Status::Ok) == (state == State::Kept)
        };
        ensure!(matches!(&reply, SessionReply::Cell(cell) if is_right(cell)), "{reply:?}");
        Ok(stdout)
    }

    pub fn remove(&mut self, session: &Session) -> Result<()> {
        self.session(SessionRequest::Remove { id: session.id.clone(), force: true }).map(drop)
    }
}

/// A session that its first cell makes.
pub struct Session {
    id: String,
    checkpoint: bool,
}

impl Session {
    pub fn new(checkpoint: bool) -> Self {
        Self { id: host::unique_name(), checkpoint }
    }
}

/// A run over the socket, in a fresh sandbox.
pub fn socket(socket: &Path, workload: impl Into<Workload>) -> Result<Subject> {
    let mut connection = Connection::open(socket)?;
    Ok(timed(workload, move |it| connection.run(Script::new(&*it.code).profile(it.profile()))))
}

/// The same for a `script` that has more to it than the snippet's code.
pub fn script(socket: &Path, snippet: &Snippet, script: Script) -> Result<Subject> {
    let mut connection = Connection::open(socket)?;
    Ok(timed(snippet, move |_| connection.run(script.clone())))
}

/// A cell in a `data` session that is kept, and has run `prelude`.
pub fn warm_cell(
    socket: &Path,
    checkpoint: bool,
    prelude: &str,
    snippet: &Snippet,
) -> Result<Subject> {
    let (mut connection, session) = (Connection::open(socket)?, Session::new(checkpoint));
    connection.cell(&session, prelude, State::Kept)?;
    Ok(timed(snippet, move |it| connection.cell(&session, &it.code, State::Kept)))
}

/// A cell that kills its interpreter, and the next, which finds what `prelude` has made.
pub fn recovery(socket: &Path, prelude: &str, next: &Snippet) -> Result<Subject> {
    let (mut connection, session) = (Connection::open(socket)?, Session::new(true));
    connection.cell(&session, prelude, State::Kept)?;
    let next = next.clone();
    Ok(Box::new(move || {
        let started = Instant::now();
        connection.cell(&session, "import os; os.abort()", State::RolledBack)?;
        let stdout = connection.cell(&session, &next.code, State::Kept)?;
        next.check(&stdout).map(|()| started.elapsed())
    }))
}

/// A cell in the session `id`, which exists.
pub fn cell_in(socket: &Path, id: &str, snippet: &Snippet) -> Result<Subject> {
    let mut connection = Connection::open(socket)?;
    let cell = Cell { session: Some(id.into()), code: snippet.code.clone(), ..Cell::default() };
    Ok(timed(snippet, move |_| Ok(connection.session(SessionRequest::Execute(cell.clone()))?.1)))
}

/// The first cell of a new `data` session. Removing the session is not timed.
pub fn new_session(socket: &Path, snippet: &Snippet) -> Result<Subject> {
    let (mut connection, snippet) = (Connection::open(socket)?, snippet.clone());
    Ok(Box::new(move || {
        let (session, started) = (Session::new(false), Instant::now());
        let stdout = connection.cell(&session, &snippet.code, State::Kept)?;
        let took = started.elapsed();
        connection.remove(&session)?;
        snippet.check(&stdout).map(|()| took)
    }))
}

/// A batch over HTTP, of one program and `count` inputs.
pub fn batch(address: SocketAddr, count: usize) -> Subject {
    let body = json!({ "code": "print(input())", "inputs": vec!["x"; count] }).to_string();
    let (agent, url) = (agent(), format!("http://{address}/api/v1/batch"));
    timed(&Snippet::new("batch", "", &"x\n".repeat(count)), move |_| {
        let mut answer = agent.post(&url).content_type("application/json").send(&body)?;
        let lines = answer.body_mut().read_to_string()?;
        let results = lines.lines().flat_map(serde_json::from_str::<Value>);
        let printed = results.filter_map(|it| it["stdout"].as_str().map(String::from));
        Ok(printed.collect::<String>().into())
    })
}

/// `count` runs that are sent at once, each on its own connection.
pub fn queue(socket: &Path, count: usize) -> Result<Subject> {
    let runtime = Builder::new_current_thread().enable_io().build()?;
    let connect = (0..count).map(|_| Client::connect(socket));
    let mut clients = runtime.block_on(try_join_all(connect))?;
    Ok(timed(&Snippet::new("queue", "", &"2\n".repeat(count)), move |_| {
        let runs = clients.iter_mut().map(|client| client.run(Script::new("print(2)")));
        let results = runtime.block_on(try_join_all(runs))?;
        Ok(results.into_iter().flat_map(|result| result.output.stdout).collect())
    }))
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).build().into()
}

/// Posts a body on a connection that is kept, and returns the last line of JSON in the answer.
fn poster(url: String) -> impl Fn(Value) -> Result<Value> {
    let agent = agent();
    move |body| {
        let request = agent.post(&url).content_type("application/json");
        let request = request.header("Accept", "application/json, text/event-stream");
        let answer = request.send(body.to_string())?.body_mut().read_to_string()?;
        let json = answer.lines().rev().find_map(|line| line.find('{').map(|start| &line[start..]));
        Ok(serde_json::from_str(json.context("the answer has no JSON")?)?)
    }
}

/// A run over HTTP, in a fresh sandbox.
pub fn http(address: SocketAddr, workload: impl Into<Workload>) -> Subject {
    let post = poster(format!("http://{address}/api/v1/runs"));
    timed(workload, move |snippet| {
        let answer = post(json!({ "code": snippet.code, "profile": snippet.profile() }))?;
        ensure!(answer["status"] == "ok", "a run failed: {answer}");
        Ok(answer["stdout"].as_str().context("no stdout")?.into())
    })
}

/// A call of `execute_python_code` over HTTP, in a throwaway sandbox.
pub fn mcp(address: SocketAddr, workload: impl Into<Workload>) -> Subject {
    let post = poster(format!("http://{address}/mcp"));
    timed(workload, move |snippet| {
        let call = json!({ "name": "execute_python_code", "arguments": { "code": snippet.code } });
        let answer =
            post(json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call }))?;
        let output = answer["result"]["structuredContent"]["output"].as_str();
        Ok(format!("{}\n", output.with_context(|| format!("no output in {answer}"))?).into())
    })
}
