//! A session's whole file system. A process in the sandbox does the work, with the sandbox's rights.

use std::sync::Arc;
use std::time::Duration;

use emberd_proto::api::{
    Changes, Entries, Entry, EntryKind, Event, Failure, Listed, StartWatch, Watch,
};
use emberd_proto::link::{FsAction, FsOperation, Report, WatchOperation, WorkspaceOperation};

use super::session::Session;
use super::workspace::{OPEN_ENDED, QUICK, Work};
use crate::sandbox::cancelled;
use crate::service::Service;
use crate::types::Streams;

/// As for Linux.
const MAX_PATH: usize = 4095;
/// A little more than the agent gives a worker that changes files.
const CHANGE_TIME: Duration = Duration::from_mins(11);

impl Service {
    /// Returns the agent's report, and how many bytes of input there were.
    pub(in crate::service) async fn use_fs(
        &self,
        session: &Arc<Session>,
        FsOperation { path, action }: FsOperation,
        size: Option<u64>,
        streams: Streams,
    ) -> Result<(Report, u64), Failure> {
        check(&path)?;
        let time = match &action {
            FsAction::Move { to } | FsAction::Copy { to, .. } => check(to).map(|()| CHANGE_TIME)?,
            FsAction::Stat { .. } | FsAction::List { .. } => QUICK,
            FsAction::SetAttributes(attributes) => check_attributes(attributes).map(|()| QUICK)?,
            // The client sets the pace, and the agent gives up on a worker that stalls.
            FsAction::Read | FsAction::Write | FsAction::ReadArchive | FsAction::WriteArchive => {
                OPEN_ENDED
            }
            _ => CHANGE_TIME,
        };
        let work = Work::new(WorkspaceOperation::Fs(FsOperation { path, action }), time);
        self.complete(session, Work { size, ..work }, streams).await
    }

    pub(in crate::service) async fn stat(
        &self,
        session: &Arc<Session>,
        path: Vec<u8>,
        no_follow: bool,
        streams: Streams,
    ) -> Result<Entry, Failure> {
        let stat = FsOperation { path, action: FsAction::Stat { no_follow } };
        let found = self.use_fs(session, stat, None, streams).await?.0.entries.pop();
        found.ok_or_else(|| {
            Failure::invalid("the process that reads the sandbox's files gave no answer")
        })
    }

    pub(in crate::service) async fn list_folder(
        &self,
        session: &Arc<Session>,
        path: Vec<u8>,
        depth: u32,
        streams: Streams,
    ) -> Result<Entries, Failure> {
        let list = FsOperation { path, action: FsAction::List { depth } };
        let (report, _) = self.use_fs(session, list, None, streams).await?;
        Ok(Entries { entries: report.entries, complete: report.outcome.limits_hit.is_empty() })
    }

    pub(in crate::service) async fn start_watch(
        &self,
        session: &Arc<Session>,
        StartWatch { path, recursive, .. }: StartWatch,
        streams: Streams,
    ) -> Result<Watch, Failure> {
        check(&path)?;
        let watch = uuid::Uuid::new_v4().as_u64_pair().1;
        self.use_watch(session, WatchOperation::Start { watch, path, recursive }, streams).await?;
        Ok(Watch { watch_id: watch })
    }

    pub(in crate::service) async fn use_watch(
        &self,
        session: &Arc<Session>,
        operation: WatchOperation,
        streams: Streams,
    ) -> Result<Changes, Failure> {
        let work = Work::new(WorkspaceOperation::Watch(operation), QUICK);
        Ok(Changes { changes: self.complete(session, work, streams).await?.0.changes })
    }

    /// Emits a `File` event for each regular file below an absolute `folder`.
    pub(super) async fn list_files_below(
        &self,
        session: &Arc<Session>,
        folder: Vec<u8>,
        streams: Streams,
    ) -> Result<Listed, Failure> {
        let (events, cancel) = (streams.events.clone(), streams.cancel.clone());
        let Entries { entries, complete } =
            self.list_folder(session, folder, u32::MAX, streams).await?;
        for Entry { path, size, .. } in entries.into_iter().filter(|it| it.kind == EntryKind::File)
        {
            let sent = cancel.run_until_cancelled(events.send(Event::File {
                path,
                size,
                has_data: false,
            }));
            sent.await.and_then(Result::ok).ok_or_else(cancelled)?;
        }
        Ok(Listed { complete })
    }
}

fn check_attributes(attributes: &[(String, Vec<u8>)]) -> Result<(), Failure> {
    let bytes: usize = attributes.iter().map(|(name, value)| name.len() + value.len()).sum();
    let are_users = attributes.iter().all(|(name, _)| name.starts_with("user."));
    let rule = "a file may be given up to 128 attributes of 16 KiB in all, named `user.NAME`";
    let is_valid = are_users && attributes.len() <= 128 && bytes <= 16 << 10;
    is_valid.then_some(()).ok_or_else(|| Failure::invalid(rule))
}

fn check(path: &[u8]) -> Result<(), Failure> {
    let (errno, why) = match path {
        [] => ("EINVAL", "it is empty"),
        _ if path.contains(&0) => ("EINVAL", "it has a NUL byte"),
        _ if path.len() > MAX_PATH => ("ENAMETOOLONG", "it is too long"),
        _ => return Ok(()),
    };
    let shown = String::from_utf8_lossy(&path[..path.len().min(200)]);
    let failure = Failure::invalid(format!("cannot use the path {shown:?}: {why}"));
    Err(Failure { errno: Some(errno.into()), ..failure })
}
