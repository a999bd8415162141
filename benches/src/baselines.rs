//! What people use in emberd's place.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use emberd_testkit::engine::IMAGE;
use serde::Deserialize;

use crate::setup::repository;
use crate::snippets::Snippet;
use crate::{Setup, Subject, timed};

fn process(mut command: Command, snippet: &Snippet) -> Subject {
    // Cargo's library path would slow every start, and a sandbox has as few variables.
    let inherited =
        ["HOME", "PATH", "DOCKER_HOST"].map(|name| Some((name, std::env::var_os(name)?)));
    command.args(["-c", &snippet.code]).env_clear().envs(inherited.into_iter().flatten());
    timed(snippet, move || {
        let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(output.stdout)
    })
}

/// `python3 -c`, with no sandbox at all.
pub fn unsandboxed(setup: &Setup, snippet: &Snippet) -> Subject {
    let python = if snippet.needs_data { &setup.python_with_packages } else { &setup.python };
    process(Command::new(python), snippet)
}

pub fn bubblewrap(setup: &Setup, snippet: &Snippet) -> Subject {
    let mut command = Command::new("bwrap");
    command.args(["--unshare-all", "--die-with-parent", "--new-session", "--ro-bind", "/", "/"]);
    command.args(["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]);
    command.arg(if snippet.needs_data { &setup.python_with_packages } else { &setup.python });
    process(command, snippet)
}

pub fn docker_run(snippet: &Snippet) -> Subject {
    let mut command = Command::new("docker");
    command.args(["run", "--rm", "--network", "none", IMAGE, "python3"]);
    process(command, snippet)
}

/// Starts an ipykernel, and runs one cell in it.
pub fn new_kernel(setup: &Setup, snippet: &Snippet) -> Result<Subject> {
    peer(setup, &["new-kernel"], snippet)
}

pub fn warm_kernel(setup: &Setup, snippet: &Snippet) -> Result<Subject> {
    peer(setup, &["warm-kernel"], snippet)
}

/// llm-sandbox's pool, which gives a used container to the next request.
pub fn llm_sandbox(setup: &Setup, snippet: &Snippet) -> Result<Subject> {
    peer(setup, &["llm-sandbox", IMAGE], snippet)
}

/// `peers.py`, which cleans up when its input closes.
struct Peer(Child);

impl Peer {
    fn child(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

fn peer(setup: &Setup, args: &[&str], snippet: &Snippet) -> Result<Subject> {
    #[derive(Deserialize)]
    struct Answer {
        seconds: f64,
        stdout: String,
    }
    let mut command = Command::new(&setup.python_with_packages);
    command.arg(repository().join("benches/peers.py")).args(args).env_remove("LD_LIBRARY_PATH");
    let mut peer = Peer(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let mut answers = BufReader::new(peer.0.stdout.take().context("it is piped")?).lines();
    let snippet = snippet.clone();
    Ok(Box::new(move || {
        let child = peer.child();
        let question = serde_json::to_string(&snippet.code)? + "\n";
        child.stdin.as_mut().context("it is piped")?.write_all(question.as_bytes())?;
        let answer: Answer = serde_json::from_str(&answers.next().context("peers.py ended")??)?;
        snippet.check(answer.stdout.as_bytes())?;
        Ok(Duration::from_secs_f64(answer.seconds))
    }))
}
