//! Cells: code that runs in an interpreter which is kept.

use std::fmt::Write;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use emberd_proto::api::{ErrorInfo, Failure, FailureKind, Outcome, State, Status};
use emberd_proto::link::{CellJob, LastCell, Report};
use tokio::time::timeout;

use super::channel::Replies;
use super::checkpoint::Point;
use super::factory::Factory;
use super::output::resize_pipe;
use super::runner::Runner;
use super::sandbox::Sandbox;
use super::supervisor::{self, Kind, RunnerRequest};
use super::sync::lock;
use super::{rollback, watchdog};

pub(crate) async fn run(
    factory: &Factory,
    sandbox: &Arc<Sandbox>,
    job: CellJob,
    replies: &Replies,
) -> Result<Report> {
    let CellJob { limits, checkpoint, may_install, .. } = job;
    sandbox.forget_cancel();
    // Taken now, so that a cell that does not run leaves it to no later one.
    let tools = lock(&sandbox.tool_socket).take();
    let mut runner = sandbox.runner.lock().await;
    let is_blank = prepare(factory, sandbox, &mut runner, checkpoint, limits.memory_bytes).await?;
    runner.meter.renew_allowance(&limits, &sandbox.checkpoints)?;
    if checkpoint {
        rollback::advance(sandbox, is_blank);
    }
    let mut report = if sandbox.has_exited() {
        died_meanwhile(sandbox, &mut runner).await
    } else {
        runner.meter.start_again()?;
        let flag = |is_set| if is_set { b"yes".as_slice() } else { b"" };
        let [env, cell_env] = [&job.env, &job.cell_env].map(|env| pack(env));
        let set_env: &[&[u8]] =
            if is_blank && !env.is_empty() { &[b"env", env.as_bytes()] } else { &[] };
        let cell = [
            b"cell",
            job.code.as_bytes(),
            flag(checkpoint),
            job.context.name.as_bytes(),
            job.context.cwd.as_bytes(),
            cell_env.as_bytes(),
            flag(job.outputs_only),
            flag(job.extract_data),
            &job.stdin,
        ];
        let fields = &[set_env, &cell].concat();
        let request = RunnerRequest {
            kind: Kind::Cell,
            fields,
            descriptors: tools.iter().map(AsFd::as_fd).collect(),
            may_install,
        };
        supervisor::supervise(sandbox, &mut runner, request, limits, replies, async {}).await?
    };
    if report.state == State::Lost {
        report.no_checkpoint = None;
        sandbox.confirm_kill()?;
        let Outcome { status, error, .. } = &mut report.outcome;
        let ended = || ErrorInfo::new("InterpreterEnded", "the cell ended the interpreter");
        let error = (*status != Status::Ok).then(|| error.get_or_insert_with(ended));
        match (rollback::roll_back(sandbox, &mut runner).await, error) {
            (Ok(()), _) => report.state = State::RolledBack,
            (Err(why), Some(error)) if checkpoint => {
                write!(error.message, "; there is no checkpoint: {why}")?;
            }
            (Err(_), _) => {}
        }
    }

    let changed = sandbox.known_files.lock().await.update(&sandbox.workdir).await;
    if checkpoint {
        runner.last_changes.clone_from(&changed);
    }
    record_last(sandbox, &report, replies);
    drop(runner);
    report.outcome.limits_hit.extend(sandbox.workdir.send(changed, None, replies).await?);
    Ok(report)
}

fn pack(env: &[(String, String)]) -> String {
    env.iter().flat_map(|(name, value)| [name, "=", value, "\0"]).collect()
}

fn record_last(sandbox: &Sandbox, report: &Report, replies: &Replies) {
    let mut last = lock(&sandbox.last_cell);
    *last = Some(LastCell {
        number: last.map_or(0, |it| it.number) + 1,
        status: report.outcome.status,
        state: report.state,
        is_unreported: replies.is_broken(),
    });
}

/// Waits for any cell that is running, and reports the latest.
pub(crate) async fn last(sandbox: &Sandbox) -> Option<LastCell> {
    let _runner = sandbox.runner.lock().await;
    let mut last = lock(&sandbox.last_cell);
    last.as_mut().map(|it| std::mem::replace(it, LastCell { is_unreported: false, ..*it }))
}

/// Goes back to before the last cell, and lists the files that it changed, which stay as they are.
pub(crate) async fn undo(sandbox: &Sandbox, replies: &Replies) -> Result<Report> {
    let mut runner = sandbox.runner.lock().await;
    let refuse = |message: String| Err(Failure::new(FailureKind::Conflict, message).into());
    let mut report = Report { state: State::RolledBack, ..Outcome::new(Status::Ok).into() };
    match sandbox.checkpoints.point() {
        Point::None | Point::Awaited => {
            return refuse("there is no cell to undo: only the last can be, and once".into());
        }
        Point::Absent(why) => return refuse(format!("the last cell has no checkpoint: {why}")),
        Point::Copy(copy) if !sandbox.checkpoints.lives(copy) => {
            return refuse("the last cell has no checkpoint: its copy was killed".into());
        }
        Point::Reached => {}
        Point::Blank | Point::Copy(_) => {
            sandbox.kill_processes();
            sandbox.confirm_kill()?;
            if let Err(why) = rollback::roll_back(sandbox, &mut runner).await {
                let error = ErrorInfo::new("Killed", format!("there is no checkpoint: {why}"));
                report = Outcome { error: Some(error), ..Outcome::new(Status::Killed) }.into();
            }
        }
    }
    sandbox.checkpoints.set(Point::None);
    let changed = std::mem::take(&mut runner.last_changes);
    drop(runner);
    report.outcome.limits_hit.extend(sandbox.workdir.send(changed, None, replies).await?);
    Ok(report)
}

/// Readies the runner for a cell or an image, and replaces one that is lost. Returns whether it is new.
pub(crate) async fn prepare(
    factory: &Factory,
    sandbox: &Arc<Sandbox>,
    runner: &mut Runner,
    checkpoint: bool,
    memory_bytes: u64,
) -> Result<bool> {
    if runner.is_lost {
        let mut new = factory.restart_runner(sandbox).await?;
        new.forbidden_calls.inherit(&runner.forbidden_calls);
        new.meter.inherit(&runner.meter);
        *runner = new;
    }
    runner.owes_answer = false;
    // A cell's stdin comes with its code, and not by this pipe.
    let is_blank = runner.stdin.take().inspect(|stdin| resize_pipe(stdin, true)).is_some();
    if is_blank && !factory.setup.has_cpu_controller {
        if checkpoint {
            sandbox.allow_checkpoint_processes()?;
        }
        watchdog::start(sandbox, memory_bytes);
    }
    Ok(is_blank)
}

/// Running the cell without its variables would mislead, so it is not run.
async fn died_meanwhile(sandbox: &Sandbox, runner: &mut Runner) -> Report {
    if let Ok(Ok(Some(message))) = timeout(Duration::ZERO, runner.control.next()).await
        && let [b"checkpoint", word] = message.fields()[..]
    {
        sandbox.checkpoints.record(word);
    }
    sandbox.kill_processes();
    let message = "the interpreter died after the last cell, so this one was not run";
    let error = Some(ErrorInfo::new("Killed", message));
    Outcome { error, ..Outcome::new(Status::Killed) }.into()
}
