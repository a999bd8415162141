//! Which part of the service answers each request.

use std::sync::Arc;

use async_trait::async_trait;
use emberd_proto::api::{Done, Failure, Reply, Request, SessionList};
use emberd_proto::link::{FileOperation, FsAction, FsOperation, WatchOperation};

use super::{Api, Caller, RequestRecord, Service};
use crate::types::Streams;

/// This daemon alone, whatever replicas it has.
struct ThisDaemon(Arc<Service>, Caller);

#[async_trait]
impl Api for ThisDaemon {
    async fn serve(&self, request: Request, streams: Streams) -> Result<Reply, Failure> {
        let Self(service, caller) = self;
        let mut record = RequestRecord::begin(caller, &request);
        let answer = service.dispatch(caller, request, streams, &mut record).await;
        record.end(answer)
    }
}

impl Service {
    pub(super) fn api(self: &Arc<Self>, caller: Caller) -> Arc<dyn Api> {
        Arc::new(ThisDaemon(self.clone(), caller))
    }

    /// Serves a request on this daemon, and adds what it learns to the request's `record`.
    pub async fn dispatch(
        self: &Arc<Self>,
        caller: &Caller,
        request: Request,
        streams: Streams,
        record: &mut RequestRecord,
    ) -> Result<Reply, Failure> {
        let _work = self.activity.begin()?;
        // Each future is boxed, so that a connection allocates only for the request that it serves.
        match request {
            Request::Run(run) => Ok(Box::pin(self.run(caller, run, streams, record)).await?.into()),
            other => Box::pin(self.dispatch_to_sessions(caller, other, streams, record)).await,
        }
    }

    #[expect(clippy::too_many_lines, reason = "one match proves that every request is served")]
    async fn dispatch_to_sessions(
        self: &Arc<Self>,
        caller: &Caller,
        request: Request,
        streams: Streams,
        record: &mut RequestRecord,
    ) -> Result<Reply, Failure> {
        self.renew(caller)?;
        let find = |id: &str| self.sessions.find(caller.owner(), id);
        let fs = |id: String, path, action, streams| async move {
            self.use_fs(&find(&id)?, FsOperation { path, action }, None, streams).await?;
            Ok::<Reply, Failure>(Done {}.into())
        };
        Ok(match request {
            Request::DescribeProfile(it) => self.describe(caller, it.profile.as_deref())?.into(),
            Request::CreateSession(it) => self.create_session(caller, it, streams).await?.into(),
            Request::ListSessions(it) => {
                SessionList { sessions: self.sessions.list(caller.owner(), it.include_ended) }
                    .into()
            }
            Request::GetSession(it) => find(&it.id)?.info().into(),
            Request::RemoveSession(it) => find(&it.id)?.remove(it.force).await?.into(),
            Request::UpdateSession(it) => find(&it.id)?.update(it, &streams.cancel).await?.into(),
            Request::MeasureSession(it) => self.measure(&find(&it.id)?, streams).await?.into(),
            Request::Cell(cell) => self.execute(caller, cell, streams, record).await?.into(),
            Request::AnswerTool(it) => self.answer_tool(caller, it, streams).await?.into(),
            Request::Suspendable(it) => self.begin_suspendable(caller, it, streams).await?.into(),
            Request::Interrupt(it) => {
                find(&it.id)?.interrupt();
                Done {}.into()
            }
            Request::Undo(it) => self.undo(&find(&it.id)?, streams).await?.into(),
            Request::Complete(it) => {
                self.complete_name(&find(&it.id)?, it.typed, streams).await?.into()
            }
            Request::Install(it) => {
                self.install_in(caller, &find(&it.id)?, it, streams).await?.into()
            }
            Request::WriteFile(it) => self.write_file(&find(&it.id)?, it, streams).await?.into(),
            Request::ReadFile(it) => {
                self.use_files(&find(&it.id)?, FileOperation::Read { path: it.path }, streams)
                    .await?;
                Done {}.into()
            }
            Request::ListFiles(it) => {
                let list = FileOperation::List { folder: it.folder };
                self.use_files(&find(&it.id)?, list, streams).await?.into()
            }
            Request::DeleteFile(it) => {
                let delete = FileOperation::Delete { path: it.path };
                self.use_files(&find(&it.id)?, delete, streams).await?;
                Done {}.into()
            }
            Request::RunCommand(it) => {
                self.run_command(caller, &find(&it.id)?, it, streams, record).await?.into()
            }
            Request::StartCommand(it) => {
                self.start_command(caller, &find(&it.id)?, it, streams, record).await?.into()
            }
            Request::FollowCommand(it) => {
                self.follow_command(&find(&it.id)?, it, streams, record).await?.into()
            }
            Request::ListCommands(_)
            | Request::WriteStdin(_)
            | Request::SignalCommand(_)
            | Request::ResizeTerminal(_)
            | Request::ConnectPort(_) => {
                let session = find(request.session().unwrap_or_default())?;
                self.control_command(&session, request, streams).await?
            }
            Request::CreateSnapshot(_)
            | Request::ListSnapshots(_)
            | Request::DeleteSnapshot(_)
            | Request::Restore(_)
            | Request::Fork(_) => Box::pin(self.serve_snapshots(caller, request, streams)).await?,
            Request::StatPath(it) => {
                self.stat(&find(&it.id)?, it.path, it.no_follow, streams).await?.into()
            }
            Request::ListFolder(it) => {
                self.list_folder(&find(&it.id)?, it.path, it.depth, streams).await?.into()
            }
            Request::MakeFolder(it) => {
                fs(it.id, it.path, FsAction::MakeFolder { recursive: it.recursive }, streams)
                    .await?
            }
            Request::MovePath(it) => {
                fs(it.id, it.from, FsAction::Move { to: it.to }, streams).await?
            }
            Request::CopyPath(it) => {
                fs(it.id, it.from, FsAction::Copy { to: it.to, recursive: it.recursive }, streams)
                    .await?
            }
            Request::RemovePath(it) => {
                fs(it.id, it.path, FsAction::Remove { recursive: it.recursive }, streams).await?
            }
            Request::ReadArchive(it) => fs(it.id, it.path, FsAction::ReadArchive, streams).await?,
            Request::WriteArchive(it) => {
                fs(it.id, it.path, FsAction::WriteArchive, streams).await?
            }
            Request::SetAttributes(it) => {
                fs(it.id, it.path, FsAction::SetAttributes(it.attributes), streams).await?
            }
            Request::StartWatch(it) => self.start_watch(&find(&it.id)?, it, streams).await?.into(),
            Request::TakeChanges(it) => {
                let take = WatchOperation::Take { watch: it.watch_id, wait: it.wait };
                self.use_watch(&find(&it.id)?, take, streams).await?.into()
            }
            Request::StopWatch(it) => {
                let stop = WatchOperation::Stop { watch: it.watch_id };
                self.use_watch(&find(&it.id)?, stop, streams).await?;
                Done {}.into()
            }
            // The last five are about a connection, so only the front that has one answers them.
            Request::Unknown
            | Request::Run(_)
            | Request::GetStatus(_)
            | Request::Stop(_)
            | Request::Restart(_)
            | Request::OpenTether(_)
            | Request::ResumeTether(_) => {
                let message = "this daemon does not know the request, or one of its fields";
                return Err(Failure::invalid(message).with_hint("upgrade the daemon"));
            }
        })
    }
}
