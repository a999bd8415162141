//! emberd, through the Python SDK in this repository, and through E2B's.

use std::env;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use emberd_testkit::Daemon;

use crate::baselines::stdout_of;
use crate::setup::sdk_source;
use crate::snippets::Snippet;
use crate::{Setup, Subject, Workload, peer, timed};

/// What is asked of which client.
#[derive(Debug, Clone, Copy)]
pub enum Call {
    /// A run in a fresh sandbox.
    Run,
    AsyncRun,
    /// A cell in a session that is kept.
    Cell,
    AsyncCell,
}

/// Calls from a process that is kept, timed inside it.
pub fn call(
    setup: &Setup,
    socket: &Path,
    call: Call,
    workload: impl Into<Workload>,
) -> Result<Subject> {
    let runner = match call {
        Call::Run => "sdk-run",
        Call::AsyncRun => "async-sdk-run",
        Call::Cell => "sdk-cell",
        Call::AsyncCell => "async-sdk-cell",
    };
    peer::start(setup, &[runner, &socket.to_string_lossy()], workload.into())
}

/// A new sandbox and its first cell through E2B's client, or only that client's requests.
pub fn e2b(
    setup: &Setup,
    address: SocketAddr,
    has_client: bool,
    snippet: &Snippet,
) -> Result<Subject> {
    let runner = if has_client { "e2b" } else { "e2b-requests" };
    peer::start(setup, &[runner, &address.to_string()], snippet.into())
}

/// A whole `python3 -c`, with the SDK and the program installed and the daemon's settings.
pub fn process(setup: &Setup, daemon: &Daemon, snippet: &Snippet) -> Result<Subject> {
    let programs = daemon.binary().parent().context("the binary is in a folder")?;
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([programs.into()].into_iter().chain(env::split_paths(&path)))?;
    let mut command = daemon.program(&setup.python);
    command.args(["-c", &snippet.code]).env("PYTHONPATH", sdk_source()).env("PATH", path);
    Ok(timed(snippet, move |_| stdout_of(&mut command)))
}
