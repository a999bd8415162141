//! One run, from the user's files to the verdict.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, Result};
use emberd_proto::link::{FromAgent, Job, Report};
use emberd_proto::{Failure, InputFile};

use crate::files::Snapshot;
use crate::input::Input;
use crate::sandbox::Sandbox;
use crate::server::Replies;
use crate::supervisor::{self, Kind};

const SCRIPT: &str = "main.py";
const QUICK_WALK: usize = 64;

pub(crate) async fn run(
    sandbox: &Arc<Sandbox>,
    job: Job,
    replies: &Replies,
    mut input: Input,
) -> Result<Report> {
    let mut attendant = sandbox.attendant.lock().await;
    let stdin = attendant.stdin.take().context("the sandbox has been used")?;
    let before = place_files(sandbox, &job, &mut input).await?;
    if !job.files.is_empty() {
        replies.send(FromAgent::Started).await?;
    }

    let args = list(job.args.iter());
    let env = list(job.env.iter().map(|(name, value)| format!("{name}={value}")));
    let paths = list(job.files.iter().map(|file| &file.path));
    let order = [b"run", &job.code[..], args.as_bytes(), env.as_bytes(), paths.as_bytes()];
    attendant.meter.start();
    let (script, feed) = ((Kind::Script, &order[..]), input.feed(stdin));
    let mut report =
        supervisor::attend(sandbox, &mut attendant, script, job.budget, replies, feed).await?;

    let (mut after, is_whole) = sandbox.workdir.snapshot_within(QUICK_WALK).await;
    if !is_whole {
        // Nothing watches the user's processes during a walk, so they end before a long one.
        sandbox.kill();
        after = sandbox.workdir.snapshot().await;
    }
    let changed = after.changes_since(&before);
    let data_budget = job.return_file_data.then_some(sandbox.limits.disk_bytes);
    let cut = sandbox.workdir.send(changed, data_budget, replies).await?;
    report.outcome.limits_hit.extend(cut);
    Ok(report)
}

fn list(items: impl Iterator<Item: AsRef<str>>) -> String {
    items.fold(String::new(), |list, item| list + item.as_ref() + "\0")
}

async fn place_files(sandbox: &Sandbox, job: &Job, input: &mut Input) -> Result<Snapshot> {
    let mut placed = Snapshot::default();
    let mut script = sandbox.workdir.create(SCRIPT.as_bytes())?;
    script.write_all(&job.code).map_err(|error| sandbox.refusal("write", SCRIPT, &error))?;
    placed.record(SCRIPT.as_bytes(), &script)?;
    for InputFile { path, size } in &job.files {
        let refuse = |error: io::Error| sandbox.refusal("write", path, &error);
        let mut file = sandbox.workdir.create(path.as_bytes()).map_err(refuse)?;
        let mut left = *size;
        while left > 0 {
            let bytes = input.next(left).await.ok_or_else(|| {
                Failure::invalid(format!("the input ended {left} bytes before the end of {path:?}"))
            })?;
            file.write_all(&bytes).map_err(refuse)?;
            left -= bytes.len() as u64;
        }
        placed.record(path.as_bytes(), &file)?;
    }
    Ok(placed)
}
