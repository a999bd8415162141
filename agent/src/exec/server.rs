//! Serves the daemon's operations until it hangs up and no other takes over. Then the agent exits,
//! and the container with it.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, bail};
use emberd_proto::api::{Failure, FailureKind};
use emberd_proto::link::{FromAgent, SandboxId, Setup, Spare, ToAgent};

use super::channel::{DaemonLink, Replies, Requests};
use super::connection::Connection;
use super::container::Container;
use super::factory::Factory;
use super::input::Input;
use super::sandbox::Sandbox;
use super::sync::lock;
use super::takeover::{self, Sandboxes};
use super::{cell, completion, run, transfer, workspace};
use crate::confine::{template, verify};

struct Server {
    factory: Factory,
    sandboxes: Mutex<Sandboxes>,
}

pub(crate) fn serve(container: Container, daemon: Connection) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.spawn(async move {
        let (link, mut incoming, lifeline) = DaemonLink::new(daemon)?;
        let factory = Factory::new(container, link.clone())?;
        let server = Arc::new(Server { factory, sandboxes: Mutex::default() });
        let accept = async {
            loop {
                while let Some((replies, requests)) = incoming.recv().await {
                    tokio::spawn(server.clone().answer(replies, requests));
                }
                let Some(lifeline) = &lifeline else { return Ok(()) };
                let sandboxes = server.sandboxes().clone();
                let has_freezer = server.factory.setup.has_cgroup;
                let Some(next) = takeover::await_daemon(lifeline, &sandboxes, has_freezer).await
                else {
                    return Ok(());
                };
                incoming = link.replace(next)?;
                server.factory.placement.reconnect();
            }
        };
        tokio::select! {
            served = accept => served,
            _ = template::reap_until(server.factory.template.pid), if server.factory.setup.nested => {
                bail!("the template has died")
            }
        }
    });
    runtime.block_on(served)?
}

impl Server {
    async fn answer(self: Arc<Self>, replies: Replies, mut requests: Requests) {
        let performed = match requests.recv().await {
            // It would begin only under the next daemon, which knows nothing of it.
            _ if replies.is_broken() => return,
            Ok(operation) => self.perform(operation, &replies, requests).await,
            Err(_) => {
                let why = "the session was made by an earlier release, which cannot do this";
                Err(Failure::new(FailureKind::Conflict, why).with_hint("make a new session").into())
            }
        };
        let last = match performed {
            Ok(None) => return,
            Ok(Some(last)) => last,
            Err(error) => FromAgent::Failed(error.downcast().unwrap_or_else(Failure::internal)),
        };
        // A daemon that has stopped listening wants no answer.
        let _ = replies.send(last).await;
    }

    async fn perform(
        &self,
        operation: ToAgent,
        replies: &Replies,
        mut requests: Requests,
    ) -> Result<Option<FromAgent>> {
        let factory = &self.factory;
        let runs_in = match &operation {
            ToAgent::Run(id, _) | ToAgent::Cell(id, _) => Some(self.sandbox(*id)?),
            _ => None,
        };
        let report = match operation {
            ToAgent::Prepare { used, spare } => {
                self.prepare(used, spare, replies).await?;
                return Ok(Some(FromAgent::Prepared));
            }
            ToAgent::Run(id, job) => {
                run::run(&self.sandbox(id)?, job, replies, Input::new(requests)).await?
            }
            ToAgent::Cell(id, job) => cell::run(factory, &self.sandbox(id)?, job, replies).await?,
            ToAgent::Undo(id) => cell::undo(&*self.sandbox(id)?, replies).await?,
            ToAgent::Complete(id, typed) => {
                completion::complete(&*self.sandbox(id)?, &typed).await?
            }
            ToAgent::Installed(id, install, answer) => {
                self.sandbox(id)?.installs.answer(install, answer);
                return Ok(None);
            }
            ToAgent::Files(id, operation) => {
                transfer::perform(&*self.sandbox(id)?, operation, replies, Input::new(requests))
                    .await?
            }
            ToAgent::Workspace { sandbox: id, memory_bytes, operation } => {
                let (sandbox, input) = (self.sandbox(id)?, Input::new(requests));
                let report = workspace::perform(
                    factory,
                    (sandbox, |id| self.sandbox(id)),
                    memory_bytes,
                    operation,
                    replies,
                    input,
                )
                .await?;
                send_forbidden_calls(self.sandbox(id)?.commands_forbidden_calls(), replies).await?;
                report
            }
            ToAgent::Attach(id, name) => {
                factory.confiner.mount_environment(self.sandbox(id)?.init.as_ref(), &name).await?;
                return Ok(Some(FromAgent::Attached));
            }
            ToAgent::MountHome(id) => {
                factory.confiner.mount_home(self.sandbox(id)?.init.as_ref()).await?;
                return Ok(Some(FromAgent::Attached));
            }
            ToAgent::OpenTools(id) => {
                super::tools::relay(self.sandbox(id)?, replies, requests).await?;
                return Ok(None);
            }
            ToAgent::Cancel(id) => {
                self.sandbox(id)?.cancel.notify_one();
                return Ok(None);
            }
            ToAgent::Extend(id, mut time) => loop {
                let sandbox = self.sandbox(id)?;
                *lock(&sandbox.extension) += time;
                drop(sandbox);
                let Ok(ToAgent::Extend(_, more)) = requests.recv().await else { return Ok(None) };
                time = more;
            },
            ToAgent::SetPaused(id, paused) => {
                self.sandbox(id)?.set_paused(paused);
                return Ok(None);
            }
            ToAgent::AwaitLastCell(id) => {
                return Ok(Some(FromAgent::LastCell(cell::last(&*self.sandbox(id)?).await)));
            }
            ToAgent::Input(_) | ToAgent::Commit | ToAgent::JoinedCgroup(_) => {
                bail!("input came before an operation")
            }
        };
        if let Some(sandbox) = runs_in {
            report_forbidden_calls(&sandbox, replies).await?;
        }
        Ok(Some(FromAgent::Finished(report)))
    }

    async fn prepare(
        &self,
        used: Vec<SandboxId>,
        spare: Option<Spare>,
        replies: &Replies,
    ) -> Result<()> {
        for id in used {
            let sandbox = self.sandboxes().remove(&id).context("there is no such sandbox")?;
            sandbox.destroy().await?;
            report_forbidden_calls(&sandbox, replies).await?;
        }
        self.factory.agent_memory.trim();
        if let Some(spare) = spare {
            let sandbox = self.factory.make(spare).await?;
            self.sandboxes().insert(spare.id, Arc::new(sandbox));
        }
        // A shared container has other sandboxes' processes, so they cannot be counted. There the daemon
        // removes each used sandbox's cgroup, which the kernel allows only when it is empty.
        let Setup { nested, is_shared, .. } = self.factory.setup;
        if nested && !is_shared {
            verify::no_stray_processes(self.sandboxes().len())
        } else {
            Ok(())
        }
    }

    fn sandbox(&self, id: SandboxId) -> Result<Arc<Sandbox>> {
        self.sandboxes().get(&id).cloned().context("there is no such sandbox")
    }

    fn sandboxes(&self) -> MutexGuard<'_, Sandboxes> {
        lock(&self.sandboxes)
    }
}

/// Tells the daemon which forbidden system calls were tried since it was last told.
async fn report_forbidden_calls(sandbox: &Sandbox, replies: &Replies) -> Result<()> {
    let mut calls = sandbox.runner.lock().await.forbidden_calls.take();
    calls.extend(sandbox.commands_forbidden_calls());
    send_forbidden_calls(calls, replies).await
}

async fn send_forbidden_calls(calls: Vec<u32>, replies: &Replies) -> Result<()> {
    if !calls.is_empty() {
        replies.send(FromAgent::Forbidden(calls)).await?;
    }
    Ok(())
}
