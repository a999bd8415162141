//! Subjects that `peers.py` drives and times.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use crate::setup::{repository, sdk_source};
use crate::{Setup, Subject, Workload};

/// `peers.py`, which cleans up when its input closes.
struct Peer(Child);

impl Peer {
    fn ask(&mut self, code: &str) -> Result<()> {
        let question = serde_json::to_string(code)? + "\n";
        Ok(self.0.stdin.as_mut().context("it is piped")?.write_all(question.as_bytes())?)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Answer {
    Ran { seconds: f64, stdout: String },
    Failed { error: String },
}

/// Starts the runner that `args` name.
pub(crate) fn start(setup: &Setup, args: &[&str], workload: Workload) -> Result<Subject> {
    let mut command = Command::new(setup.python_with_packages()?);
    command.arg(repository().join("benches/peers.py")).args(args);
    command.env_remove("LD_LIBRARY_PATH").env("PYTHONPATH", sdk_source());
    let mut peer = Peer(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let mut answers = BufReader::new(peer.0.stdout.take().context("it is piped")?).lines();
    Ok(Box::new(move || {
        let snippet = workload.next();
        peer.ask(&snippet.code)?;
        match serde_json::from_str(&answers.next().context("peers.py ended")??)? {
            Answer::Ran { seconds, stdout } => {
                snippet.check(stdout.as_bytes()).map(|()| Duration::from_secs_f64(seconds))
            }
            Answer::Failed { error } => bail!(error),
        }
    }))
}
