//! Moves a session's files and packages to a new sandbox, where its old one cannot be taken over.
//!
//! The files wait in an archive beside the record, so a daemon that dies meanwhile loses nothing.

use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use emberd_proto::api::{Event, Status};
use emberd_proto::codec::CHUNK;
use emberd_proto::link::{FsAction, FsOperation, JobLimits, SandboxId, WorkspaceOperation, paths};
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;
use tokio_util::sync::CancellationToken;

use super::record::{Basis, Notice, Record};
use super::takeover::{Adopted, restore_lifetime};
use crate::environments::StoredEnvironment;
use crate::sandbox::{OperationLimits, WaitingContainer};
use crate::scheduler::stopping;
use crate::service::Service;
use crate::service::sessions::session::SessionSandbox;
use crate::service::sessions::workspace::OPEN_ENDED;
use crate::types::Streams;

/// An archive has headers, long names, and the zeros of sparse files.
const ARCHIVE_GROWTH: u64 = 4;

impl Service {
    /// Puts the session's files in an archive. If that fails, the session is lost.
    pub(super) async fn export(
        &self,
        container: &mut WaitingContainer,
        id: SandboxId,
        adopted: Adopted,
        why: &str,
    ) -> Option<Adopted> {
        match self.write_archive(container, id, &adopted, why).await {
            Ok(record) => Some(Adopted { record, ..adopted }),
            Err(error) => {
                let _ = fs::remove_file(self.store.archive(&adopted.key));
                self.lose(
                    &adopted,
                    &error.context(format!("{why}, and its files could not be saved")),
                );
                None
            }
        }
    }

    async fn write_archive(
        &self,
        container: &mut WaitingContainer,
        id: SandboxId,
        Adopted { key, record, session }: &Adopted,
        why: &str,
    ) -> Result<Record> {
        let file = tokio::fs::File::from_std(self.store.create(&self.store.archive(key))?);
        container.export(id, file, record.limits.disk_bytes * ARCHIVE_GROWTH).await?;
        tracing::warn!(
            session = session.id,
            why,
            "a session moves to a new sandbox, without its variables"
        );
        let notice = Some(Notice::Loss(format!(
            "the daemon restarted, and {why}: the session has lost its variables, its commands and any files outside {0}, and has kept those in {0}",
            paths::WORKDIR
        )));
        let mut record =
            Record { sandbox: None, notice, skipped_last_cell: false, ..record.clone() };
        (record.totals.cells, record.totals.inherited_cells) = (0, 0);
        self.store.save(key, &record, &[])?;
        Ok(record)
    }

    /// Gives the session a new sandbox in the background. Its calls wait for that.
    pub(super) async fn begin_import(self: &Arc<Self>, adopted: Adopted) {
        let service = self.clone();
        let mut import = Box::pin(async move { service.import(&adopted).await });
        // It takes the session's slot at once, or a call could give the session an empty sandbox.
        if futures_util::poll!(tokio::task::unconstrained(&mut import)).is_pending() {
            tokio::spawn(import);
        }
    }

    async fn import(&self, adopted @ Adopted { key, session, .. }: &Adopted) {
        let acquire = async {
            // The next daemon tries again.
            let filled =
                self.evicted().run_until_cancelled(Box::pin(self.fill_new_sandbox(adopted))).await;
            filled.ok_or_else(stopping)?.map_err(|error| {
                let archive = self.store.archive(key);
                tracing::warn!(archive = %archive.display(), "a lost session's files stay until the daemon stops");
                self.lose(adopted, &error.context("it could not be moved to a new sandbox after a restart"));
                session.ended_failure()
            })
        };
        if let Ok(in_use) = session.wake(acquire).await {
            restore_lifetime(session, &adopted.record);
            self.begin_storing(session, &in_use.sandbox);
            if !self.stores_sessions() {
                self.store.remove(key);
            }
            let _ = fs::remove_file(self.store.archive(key));
        }
    }

    async fn fill_new_sandbox(
        &self,
        Adopted { key, record, session }: &Adopted,
    ) -> Result<SessionSandbox> {
        let caller = self.keys.named(&session.owner).context("its key was withdrawn")?;
        let mut options = record.options();
        let settings = self.settings();
        if !(settings.profiles.contains_key(&record.profile) && caller.may_use(&record.profile)) {
            options.profile = caller.profile(None)?.map(Into::into);
        }
        options.memory_bytes = Some(record.limits.memory_bytes.min(settings.max_memory_bytes));
        let (unheard, _) = mpsc::channel(1);
        let sandbox = Box::pin(self.acquire_with(session, &options, true, &unheard)).await?;
        let mut notice = record.notice.clone();
        if let (Some(installed), Some(Notice::Loss(text))) =
            (record.mounts.installed(), &mut notice)
        {
            match self.reinstall(record, installed, &sandbox, &unheard).await {
                Ok(()) => text.push_str(" and its packages"),
                Err(error) => {
                    *text = format!("{text}; its packages could not be installed again: {error:#}");
                }
            }
        }
        self.unpack(key, &sandbox).await?;
        let mut state = session.state.lock();
        (state.notice, state.skipped_last_cell, state.info.execution_count) = (notice, false, 0);
        state.inherited_cells = 0;
        Ok(sandbox)
    }

    async fn reinstall(
        &self,
        record: &Record,
        installed: &StoredEnvironment,
        sandbox: &SessionSandbox,
        events: &mpsc::Sender<Event>,
    ) -> Result<()> {
        let is_suitable = Basis::of(self, &sandbox.profile).suits_packages_of(&record.basis);
        let mut environment = is_suitable.then(|| installed.open().ok()).flatten();
        if environment.is_none() {
            let (base, wanted) = (sandbox.lease.environment(), installed.requirements()?);
            environment =
                self.pools.extend(&record.owner(), &sandbox.profile, base, &wanted, events).await?;
        }
        Ok(sandbox.lease.attach(environment.as_ref()).await?)
    }

    async fn unpack(&self, key: &str, sandbox: &SessionSandbox) -> Result<()> {
        let archive = tokio::fs::File::open(self.store.archive(key)).await?;
        let size = archive.metadata().await?.len();
        // A failure to read ends the input short of its size.
        let chunks = ReaderStream::with_capacity(archive, CHUNK);
        let input = chunks.filter_map(|chunk| std::future::ready(chunk.ok())).boxed();
        let (streams, _events) = Streams::new(input, CancellationToken::new());
        let job_limits = JobLimits {
            timeout: OPEN_ENDED,
            cpu_timeout: None,
            memory_bytes: sandbox.memory_bytes,
        };
        let limits = OperationLimits { job_limits, file_bytes: 0, output_bytes: None, core: None };
        let write = WorkspaceOperation::Fs(FsOperation {
            path: paths::WORKDIR.into(),
            action: FsAction::WriteArchive,
        });
        let never = CancellationToken::new();
        let (report, _) =
            sandbox.handle().work(write, Some(size), &limits, streams, &never, None).await?;
        ensure!(report.outcome.status == Status::Ok, "its files were not written");
        Ok(())
    }
}
