//! Snapshots of a session's variables and files, going back to one, and forks.
//!
//! An [`Image`] is two streams that the sandbox has made: its files, and its interpreter's memory.
//! The daemon keeps them in a [`blob`] and never looks inside. [`transfer`] moves them out of a
//! sandbox and into one, the [`store`] has those with names, and [`fork`] makes new sessions.

mod blob;
mod fork;
mod ranges;
mod store;
mod transfer;

use std::sync::Arc;

use emberd_proto::api::{
    CreateSnapshot, DeleteSnapshot, Done, Failure, FailureKind, ListSnapshots, Reply, Request,
    Restore, SnapshotInfo, SnapshotList,
};
use emberd_proto::link::WorkspaceOperation;
use tokio::sync::MutexGuard;
use tokio_util::sync::CancellationToken;

use self::store::Snapshot;
pub use self::store::Snapshots;
use self::transfer::Target;
use super::check_id;
use super::session::{Session, SessionUse};
use crate::sandbox::cancelled;
use crate::scheduler::Lane;
use crate::service::{Caller, Service};
use crate::types::Streams;

impl Service {
    pub(in crate::service) async fn serve_snapshots(
        &self,
        caller: &Caller,
        request: Request,
        streams: Streams,
    ) -> Result<Reply, Failure> {
        Ok(match request {
            Request::CreateSnapshot(it) => self.create_snapshot(caller, it, streams).await?.into(),
            Request::Restore(it) => self.restore(caller, it, streams).await?.into(),
            Request::Fork(it) => self.fork(caller, it, streams).await?.into(),
            Request::ListSnapshots(ListSnapshots { id }) => {
                id.iter().try_for_each(|id| self.check_known(caller, id))?;
                SnapshotList { snapshots: self.snapshots.list(caller.owner(), id.as_deref()) }
                    .into()
            }
            Request::DeleteSnapshot(DeleteSnapshot { id, name }) => {
                self.snapshots.remove(&*self.find_snapshot(caller, &id, &name)?);
                Done {}.into()
            }
            _ => return Err(Failure::internal("the request is not about snapshots")),
        })
    }

    async fn create_snapshot(
        &self,
        caller: &Caller,
        CreateSnapshot { id, name, replace, keep }: CreateSnapshot,
        mut streams: Streams,
    ) -> Result<SnapshotInfo, Failure> {
        check_name(&name)?;
        let session = self.sessions.find(caller.owner(), &id)?;
        caller.charge(Lane::Interactive).await?;
        let (_turn, in_use) = self.take_turn(&session, &mut streams).await?;
        self.snapshots.check_room(caller.owner(), (&id, &name), replace)?;
        let image = self.save(&in_use, &streams.cancel).await?;
        // Its key may have been withdrawn meanwhile, and nobody could delete it then.
        self.renew(caller)?;
        self.snapshots.insert(Snapshot::new(session.clone(), name, image, keep), replace)
    }

    async fn restore(
        &self,
        caller: &Caller,
        Restore { id, name }: Restore,
        mut streams: Streams,
    ) -> Result<Done, Failure> {
        let session = self.sessions.find(caller.owner(), &id)?;
        caller.charge(Lane::Interactive).await?;
        let (_turn, in_use) = self.take_turn(&session, &mut streams).await?;
        let image = &self.find_snapshot(caller, &id, &name)?.image;
        if image.profile != in_use.sandbox.profile.name {
            let message = format!("the snapshot is of the profile {:?}", image.profile);
            return Err(Failure::new(FailureKind::Conflict, message).with_hint("fork it instead"));
        }
        // From here on a client that leaves changes nothing: half a restore is of no use to anyone.
        let cancel = CancellationToken::new();
        let restore = async {
            in_use.sandbox.handle().expect_runner();
            self.order(&in_use, WorkspaceOperation::KillEverything, &cancel).await?;
            let _installing = in_use.sandbox.installing.lock().await;
            self.load(image, Target { in_use: &in_use, reseeds: false }, &cancel).await
        };
        in_use.set_restoring(true);
        let restored = restore.await;
        in_use.set_restoring(false);
        restored.map(|()| Done {}).map_err(|failure| match session.ending() {
            Some(_) => session.ended_failure(),
            None => failure.with_hint(
                "the session has lost its variables, and may lack files; its snapshots are unchanged",
            ),
        })
    }

    /// Waits until the cells before this request have run, and wakes the session.
    async fn take_turn<'a>(
        &self,
        session: &'a Arc<Session>,
        streams: &mut Streams,
    ) -> Result<(MutexGuard<'a, ()>, SessionUse), Failure> {
        let turn = streams.cancel.run_until_cancelled(session.turn.lock()).await;
        Ok((turn.ok_or_else(cancelled)?, self.wake(session, streams).await?))
    }

    fn find_snapshot(
        &self,
        caller: &Caller,
        id: &str,
        name: &str,
    ) -> Result<Arc<Snapshot>, Failure> {
        check_name(name)?;
        self.check_known(caller, id)?;
        self.snapshots.find(caller.owner(), id, name)
    }

    /// Fails unless `id` is a session's, or was that of one which has left snapshots.
    fn check_known(&self, caller: &Caller, id: &str) -> Result<(), Failure> {
        if self.snapshots.has_any(caller.owner(), id) {
            return Ok(());
        }
        self.sessions.find(caller.owner(), id).map(drop)
    }
}

fn check_name(name: &str) -> Result<(), Failure> {
    check_id(name).map_err(|failure| {
        Failure::invalid(failure.message.replace("name a session", "name a snapshot"))
    })
}
