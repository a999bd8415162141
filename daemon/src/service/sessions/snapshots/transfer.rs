//! Moves a session's files and interpreter out of its sandbox, and into one.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use emberd_proto::api::{Event, Failure, FailureKind, Status};
use emberd_proto::link::{FsAction, FsOperation, Loading, WorkspaceOperation, image_time};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::blob::Blob;
use super::ranges::{self, Requests};
use crate::environments::Environment;
use crate::sandbox::cancelled;
use crate::scheduler::ContainerId;
use crate::service::Service;
use crate::service::checks::Imports;
use crate::service::sessions::session::SessionUse;
use crate::service::sessions::workspace::{OPEN_ENDED, QUICK, Work};
use crate::types::Streams;

/// Chunks that may wait for a sandbox.
const PENDING: usize = 4;
/// Room in an image for its tables, and the names of its files.
const IMAGE_OVERHEAD: u64 = 64 << 20;

/// A session at one moment.
pub(super) struct Image {
    /// The files, and then the interpreter's image. A session may have neither.
    blob: Blob,
    file_bytes: u64,
    /// Chooses the hash by which a loader knows the pages that it has.
    seed: u64,
    pub(super) profile: String,
    pub(super) execution_count: u64,
    pub(super) container: Option<ContainerId>,
    environment: Option<Arc<Environment>>,
    imports: Imports,
}

/// A session that has no interpreter, and is to get one.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub(super) in_use: &'a SessionUse,
    pub(super) reseeds: bool,
}

/// The daemon's ends of an operation's streams. Dropping `events` cancels the operation.
struct Ends {
    events: mpsc::Receiver<Event>,
    input: mpsc::Sender<Bytes>,
}

impl Image {
    pub(super) fn size(&self) -> u64 {
        self.blob.size()
    }

    /// Answers a loader's requests. At a malformed one its input ends, and so it fails.
    async fn serve(
        &self,
        loader: &mut mpsc::Receiver<Event>,
        input: mpsc::Sender<Bytes>,
    ) -> io::Result<()> {
        let mut requests = Requests::new(self.file_bytes..self.size());
        loop {
            match requests.next() {
                Ok(Some(ranges)) => ranges::send(&self.blob, ranges, &input).await?,
                Ok(None) if let Some(Event::Stdout(bytes)) = loader.recv().await => {
                    requests.push(&bytes);
                }
                _ => return Ok(()),
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn loading(&self, Target { in_use, reseeds }: Target) -> Loading {
        Loading { seed: self.seed, reseeds, checkpoint: in_use.session().options.checkpoint }
    }
}

impl Service {
    /// The caller holds the session's turn.
    pub(super) async fn save(
        &self,
        source: &SessionUse,
        cancel: &CancellationToken,
    ) -> Result<Image, Failure> {
        let _installing = source.sandbox.installing.lock().await;
        let mut image = self.save_files(source, cancel).await?;
        let save = WorkspaceOperation::SaveInterpreter { seed: image.seed };
        self.record(source, save, Some(ranges::everything()), &mut image.blob, cancel).await?;
        Ok(image)
    }

    pub(super) async fn load(
        &self,
        image: &Image,
        target: Target<'_>,
        cancel: &CancellationToken,
    ) -> Result<(), Failure> {
        self.load_files(image, target.in_use, cancel).await?;
        if image.size() == image.file_bytes {
            return Ok(());
        }
        let load = WorkspaceOperation::LoadInterpreter(image.loading(target));
        let (streams, Ends { mut events, input }) = open(cancel);
        let serve = async move {
            let served = image.serve(&mut events, input).await;
            while events.recv().await.is_some() {}
            served
        };
        let (loaded, served) = tokio::join!(self.carry(target.in_use, load, streams), serve);
        served.map_err(|error| unreadable(&error)).and(loaded)
    }

    /// As [`Self::save`] and [`Self::load`], but the interpreter is not stored on its way. So only
    /// the pages that the target lacks are moved at all. Returns the image of the rest.
    pub(super) async fn copy(
        &self,
        source: &SessionUse,
        target: Target<'_>,
        cancel: &CancellationToken,
    ) -> Result<Image, Failure> {
        let _installing = source.sandbox.installing.lock().await;
        let image = self.save_files(source, cancel).await?;
        self.load_files(&image, target.in_use, cancel).await?;
        let (from, loading) = (source.sandbox.handle(), image.loading(target));
        if from.is_beside(target.in_use.sandbox.handle()) {
            let copy = WorkspaceOperation::CopyInterpreter { from: from.id(), loading };
            return self.order(target.in_use, copy, cancel).await.map(|()| image);
        }
        let ((saving, mut saver), (loading_streams, loader)) = (open(cancel), open(cancel));
        let load = async {
            if saver.events.recv().await != Some(Event::Attached) {
                return Ok(());
            }
            let load = WorkspaceOperation::LoadInterpreter(loading);
            let (loaded, (), ()) = tokio::join!(
                self.carry(target.in_use, load, loading_streams),
                forward(saver.events, loader.input),
                forward(loader.events, saver.input),
            );
            loaded
        };
        let save = WorkspaceOperation::SaveInterpreter { seed: image.seed };
        let (saved, loaded) = tokio::join!(self.carry(source, save, saving), load);
        saved.and(loaded).map(|()| image)
    }

    /// An image that has all but the interpreter.
    async fn save_files(
        &self,
        source: &SessionUse,
        cancel: &CancellationToken,
    ) -> Result<Image, Failure> {
        let (session, sandbox) = (source.session(), &source.sandbox);
        // Or a thread could finish a file between the two, and the copy would lack what it wrote.
        self.order(source, WorkspaceOperation::CheckInterpreter, cancel).await?;
        let mut blob = self.snapshots.space.new_blob(&session.owner, largest_image(source));
        let saved = self.record(source, on_scratch(FsAction::SaveScratch), None, &mut blob, cancel);
        saved.await.map_err(about_the_session)?;
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        Ok(Image {
            file_bytes: blob.size(),
            blob,
            seed: high ^ low,
            profile: sandbox.profile.name.clone(),
            execution_count: session.info().execution_count,
            container: sandbox.lease.container(),
            environment: sandbox.lease.environment(),
            imports: session.imports.copy(),
        })
    }

    /// Gives the session all of `image` but the interpreter.
    async fn load_files(
        &self,
        image: &Image,
        target: &SessionUse,
        cancel: &CancellationToken,
    ) -> Result<(), Failure> {
        target.sandbox.lease.attach(image.environment.as_ref()).await?;
        target.session().imports.replace_with(&image.imports);
        target.session().state.lock().skipped_last_cell = false;
        let load = on_scratch(FsAction::LoadScratch { is_empty: image.file_bytes == 0 });
        let (streams, Ends { events: _events, input }) = open(cancel);
        let send =
            async move { ranges::send(&image.blob, Some(0..image.file_bytes), &input).await };
        let (loaded, sent) = tokio::join!(self.carry(target, load, streams), send);
        sent.map_err(|error| unreadable(&error)).and(loaded.map_err(about_the_session))
    }

    /// Adds what `operation` puts out to `blob`.
    async fn record(
        &self,
        source: &SessionUse,
        operation: WorkspaceOperation,
        input: Option<Bytes>,
        blob: &mut Blob,
        cancel: &CancellationToken,
    ) -> Result<(), Failure> {
        let (streams, mut events) = Streams::new(stream::iter(input).boxed(), cancel.child_token());
        let keep = async move {
            while let Some(event) = events.recv().await {
                if let Event::Stdout(bytes) = event {
                    blob.append(&bytes)?;
                }
            }
            Ok(())
        };
        let (done, kept) = tokio::join!(self.carry(source, operation, streams), keep);
        kept.and(done)
    }

    /// Has the agent do something that has no input or output.
    pub(super) async fn order(
        &self,
        in_use: &SessionUse,
        operation: WorkspaceOperation,
        cancel: &CancellationToken,
    ) -> Result<(), Failure> {
        let (streams, _ends) = open(cancel);
        self.carry(in_use, operation, streams).await
    }

    async fn carry(
        &self,
        in_use: &SessionUse,
        operation: WorkspaceOperation,
        streams: Streams,
    ) -> Result<(), Failure> {
        let time = match operation {
            // The agent gives up on a worker that stalls, and the space bounds one that does not.
            WorkspaceOperation::Fs(_) => OPEN_ENDED,
            _ => image_time(in_use.sandbox.memory_bytes) + 2 * QUICK,
        };
        let (report, _) =
            Box::pin(self.work_in(in_use, Work::new(operation, time), streams)).await?;
        (report.outcome.status == Status::Ok).then_some(()).ok_or_else(cancelled)
    }
}

/// What a session can hold: its four scratch folders, its memory and its preloads.
fn largest_image(SessionUse { sandbox, .. }: &SessionUse) -> u64 {
    let limits = &sandbox.profile.limits;
    4 * limits.disk_bytes + sandbox.memory_bytes + limits.memory_bytes + IMAGE_OVERHEAD
}

fn on_scratch(action: FsAction) -> WorkspaceOperation {
    WorkspaceOperation::Fs(FsOperation { path: b"/".to_vec(), action })
}

/// A file that cannot be copied is the session's state, and no fault of the request's.
fn about_the_session(failure: Failure) -> Failure {
    match failure.kind {
        FailureKind::Invalid => Failure::new(FailureKind::Conflict, failure.message),
        _ => failure,
    }
}

fn open(cancel: &CancellationToken) -> (Streams, Ends) {
    let (input, mut pending) = mpsc::channel(PENDING);
    let pending = stream::poll_fn(move |context| pending.poll_recv(context)).boxed();
    let (streams, events) = Streams::new(pending, cancel.child_token());
    (streams, Ends { events, input })
}

/// Makes one operation's output another's input. It reads on where the other has ended, since that
/// is no reason to cancel the first.
async fn forward(mut events: mpsc::Receiver<Event>, input: mpsc::Sender<Bytes>) {
    while let Some(event) = events.recv().await {
        if let Event::Stdout(bytes) = event {
            let _ = input.send(bytes.into()).await;
        }
    }
}

fn unreadable(error: &io::Error) -> Failure {
    Failure::unavailable(format!("cannot read the snapshot from the daemon's disk: {error}"))
}
