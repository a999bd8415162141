//! File operations by a worker in the sandbox. The agent only passes bytes on, so no path or link can
//! reach more than the sandbox itself can.

use std::time::Duration;

use anyhow::Result;
use emberd_proto::api::{Event, Failure, FailureKind, Limit, LimitHit};
use emberd_proto::codec::{self, CHUNK};
use emberd_proto::link::{
    FromAgent, FsAction, FsOperation, MAX_LISTED_FILES, Report, Setup, paths,
};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::OwnedWriteHalf;
use tokio::time::error::Elapsed;
use tokio::time::{sleep, timeout};

use super::channel::Replies;
use super::executor::messages::{FromWorker, Task, Upload};
use super::factory::Factory;
use super::input::Input;
use super::sandbox::Sandbox;
use super::worker::{self, Answers, Worker};
use crate::confine::init_commands::Kill;

/// How long a worker may take over one piece of a transfer. A copy of gigabytes takes longer.
const STALL_TIME: Duration = Duration::from_secs(30);
const CHANGE_TIME: Duration = Duration::from_mins(10);

pub(crate) async fn perform(
    factory: &Factory,
    sandbox: &Sandbox,
    operation: FsOperation,
    memory_bytes: u64,
    replies: &Replies,
    input: Input,
) -> Result<Report> {
    let kills = || sandbox.commands.memory_kills() + sandbox.oom_kills();
    let (kills_before, changes_files) = (kills(), operation.action.changes_files());
    let Worker { pid, mut answers, requests } = {
        let _starting = sandbox.commands.starting.lock().await;
        factory.fork_worker(sandbox, &[]).await?
    };
    let task = Task::Fs {
        operation: operation.clone(),
        disk_bytes: sandbox.limits.disk_bytes,
        own_folders: own_folders(&factory.setup),
    };
    let send = async {
        let has_upload = matches!(
            operation.action,
            FsAction::Write | FsAction::WriteArchive | FsAction::LoadScratch { .. }
        );
        // A worker that has stopped reading says why.
        let sent = send_task(requests, &task, has_upload.then_some(input)).await;
        if sent.is_err_and(|error| error.is::<Elapsed>()) {
            return;
        }
        if !changes_files {
            std::future::pending::<()>().await;
        }
        sleep(CHANGE_TIME).await;
    };
    let last = tokio::select! {
        last = pass_on(&mut answers, &operation, replies) => last?,
        () = send => None,
        () = replies.closed() => None,
    };
    if last.is_none() {
        sandbox.send_signals(Kill::Process { pid, signal: libc::SIGKILL });
    }
    if matches!(operation.action, FsAction::LoadScratch { .. }) {
        sandbox.known_files.lock().await.record_copies(&sandbox.workdir).await;
    } else if changes_files && !sandbox.is_running_cell() {
        // What the client has written is no change for the next cell or command to list.
        sandbox.known_files.lock().await.update(&sandbox.workdir).await;
    }

    let (verb, path) = (operation.action.verb(), String::from_utf8_lossy(&operation.path));
    match last {
        Some(FromWorker::Done { mut entries, is_complete }) => {
            entries.truncate(MAX_LISTED_FILES);
            let mut report = Report { entries, ..Report::ok() };
            let cut = LimitHit { limit: Limit::ListedFiles, value: MAX_LISTED_FILES as u64 };
            report.outcome.limits_hit.extend((!is_complete).then_some(cut));
            Ok(report)
        }
        Some(FromWorker::Failed { errno, message }) => {
            Err(sandbox.file_failure(verb, &path, &worker::reported_error(errno, &message)).into())
        }
        _ if kills() > kills_before => {
            let hit = LimitHit { limit: Limit::Memory, value: memory_bytes };
            let message = format!("cannot {verb} {path:?}: files count as memory, and {hit}");
            Err(Failure::new(FailureKind::TooLarge, message).into())
        }
        _ => {
            let message =
                format!("cannot {verb} {path:?}: the process that does it was stopped or killed");
            Err(Failure::new(FailureKind::Conflict, message).into())
        }
    }
}

/// Whether it would only copy no files, which is not worth starting a process for.
pub(crate) fn is_needless(factory: &Factory, sandbox: &Sandbox, operation: &FsOperation) -> bool {
    let is_empty = |folder: &String| sandbox.scratch_folder(folder).is_ok_and(|it| it.is_empty());
    matches!(operation.action, FsAction::SaveScratch | FsAction::LoadScratch { is_empty: true })
        && own_folders(&factory.setup).iter().all(is_empty)
}

/// The folders that are the sandbox's alone. A working directory on disk is no scratch folder.
fn own_folders(setup: &Setup) -> Vec<String> {
    let on_disk = setup.writable.iter().filter(|it| *it == paths::WORKDIR);
    on_disk.chain(&setup.scratch).cloned().collect()
}

async fn send_task(mut worker: OwnedWriteHalf, task: &Task, upload: Option<Input>) -> Result<()> {
    codec::write(&mut worker, task).await?;
    if let Some(mut input) = upload {
        while let Some(bytes) = input.next(u64::MAX).await {
            timeout(STALL_TIME, codec::write(&mut worker, &Upload::Data(bytes))).await??;
        }
        if input.is_committed {
            timeout(STALL_TIME, codec::write(&mut worker, &Upload::Commit)).await??;
        }
    }
    Ok(worker.shutdown().await?)
}

/// Passes on a file's or an archive's data. Returns the worker's last frame, if it made sense.
async fn pass_on(
    answers: &mut Answers,
    FsOperation { path, action }: &FsOperation,
    replies: &Replies,
) -> Result<Option<FromWorker>> {
    let time = if action.changes_files() { Duration::MAX } else { STALL_TIME };
    let mut bytes_due = None;
    loop {
        let Ok(Some(frame)) = timeout(time, answers.next()).await else { return Ok(None) };
        let event = match (frame, action, &mut bytes_due) {
            (FromWorker::Opened(size), FsAction::Read, None) => {
                bytes_due = Some(size);
                Event::File { path: path.clone(), size, has_data: true }
            }
            (FromWorker::Data(bytes), ..) if !(1..=CHUNK).contains(&bytes.len()) => {
                return Ok(None);
            }
            (FromWorker::Data(bytes), FsAction::Read, Some(due)) if bytes.len() as u64 <= *due => {
                *due -= bytes.len() as u64;
                Event::FileData(bytes)
            }
            (FromWorker::Data(bytes), FsAction::ReadArchive | FsAction::SaveScratch, _) => {
                Event::Stdout(bytes)
            }
            (FromWorker::Done { .. }, FsAction::Read, None | Some(1..)) => return Ok(None),
            (last, ..) => return Ok(Some(last)),
        };
        replies.send(FromAgent::Event(event)).await?;
    }
}
