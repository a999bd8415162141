//! What people use in emberd's place.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use emberd_testkit::engine::IMAGE;

use crate::snippets::Snippet;
use crate::{Setup, Subject, Workload, peer, timed};

const BUBBLEWRAP: &str = "bwrap --unshare-all --die-with-parent --new-session --ro-bind / / \
    --proc /proc --dev /dev --tmpfs /tmp";

/// A failure's message is the last line of stderr, which in a traceback names the error.
pub(crate) fn stdout_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let complaint = || stderr.lines().last().map_or(output.status.to_string(), String::from);
    ensure!(output.status.success(), complaint());
    Ok(output.stdout)
}

/// A new process for each snippet: the words of `wrapper`, then `python -c`.
fn process(wrapper: &str, python: &Path, workload: Workload) -> Subject {
    let mut words: Vec<_> = wrapper.split_whitespace().map(Into::into).collect();
    words.push(python.as_os_str().to_owned());
    // Cargo's library path would slow every start, and a sandbox has as few variables.
    let inherited =
        ["HOME", "PATH", "DOCKER_HOST"].map(|name| Some((name, std::env::var_os(name)?)));
    timed(workload, move |snippet| {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).args(["-c", &snippet.code]);
        stdout_of(command.env_clear().envs(inherited.iter().flatten().cloned()))
    })
}

fn python<'a>(setup: &'a Setup, workload: &Workload) -> Result<&'a Path> {
    if workload.needs_data() { setup.python_with_packages() } else { Ok(&setup.python) }
}

/// `python3 -c`, with no sandbox at all.
pub fn unsandboxed(setup: &Setup, workload: impl Into<Workload>) -> Result<Subject> {
    let workload = workload.into();
    Ok(process("", python(setup, &workload)?, workload))
}

pub fn bubblewrap(setup: &Setup, workload: impl Into<Workload>) -> Result<Subject> {
    let workload = workload.into();
    Ok(process(BUBBLEWRAP, python(setup, &workload)?, workload))
}

pub fn docker_run(snippet: &Snippet) -> Subject {
    process(&format!("docker run --rm --network none {IMAGE}"), "python3".as_ref(), snippet.into())
}

/// Starts an ipykernel, and runs one cell in it.
pub fn new_kernel(setup: &Setup, snippet: &Snippet) -> Result<Subject> {
    peer::start(setup, &["new-kernel"], snippet.into())
}

pub fn warm_kernel(setup: &Setup, snippet: &Snippet) -> Result<Subject> {
    peer::start(setup, &["warm-kernel"], snippet.into())
}

/// llm-sandbox's pool, which gives a used container to the next request.
pub fn llm_sandbox(setup: &Setup, snippet: &Snippet) -> Result<Subject> {
    peer::start(setup, &["llm-sandbox", IMAGE], snippet.into())
}

/// A new session of pydantic-monty's interpreter, in a worker process that its pool keeps.
pub fn monty(setup: &Setup, workload: impl Into<Workload>) -> Result<Subject> {
    peer::start(setup, &["monty"], workload.into())
}

/// `python3 -c` under sandlock's Landlock rules and seccomp filter.
pub fn sandlock(setup: &Setup, workload: impl Into<Workload>) -> Result<Subject> {
    peer::start(setup, &["sandlock", &setup.python.to_string_lossy()], workload.into())
}
