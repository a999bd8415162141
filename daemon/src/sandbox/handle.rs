//! The handle on one sandbox.

use std::sync::Arc;

use emberd_proto::api::Failure;
use emberd_proto::link::{FromAgent, SandboxId, ToAgent};
use parking_lot::Mutex;

use super::container::Container;
use super::stopwatch::Stopwatch;
use crate::runtime::{SandboxCgroups, SandboxLimits};
use crate::telemetry::Incidents;

pub struct Sandbox {
    pub(super) container: Arc<Container>,
    /// Runs while its code waits for the host's tools. That time is added to the code's limit.
    pub tool_waits: Stopwatch,
    id: SandboxId,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    taint: Option<Taint>,
    is_paused: bool,
}

/// Why a container must serve no further request, the gravest last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Taint {
    /// The sandbox has not been resumed.
    Paused,
    /// Code in the container tried something that is forbidden.
    Alert,
    /// Code ran out of memory in the cgroup that the agent and the template are in.
    OutOfMemory,
    /// An operation or a session did not come to its proper end, so its state is unknown.
    Unfinished,
    /// The agent died, failed or broke the protocol.
    AgentFault,
}

/// Taints the sandbox if it is dropped before [`Self::finish`].
pub(super) struct InProgress<'a>(Option<&'a Sandbox>);

impl Sandbox {
    /// See [`ContainerHandle::update`](crate::runtime::ContainerHandle::update).
    pub async fn update_mount(&self, source: &std::path::Path) -> Result<(), Failure> {
        self.container.update(source).await
    }

    /// Takes the spare that the container's start, or its last recycling, has left.
    pub fn take(container: &Arc<Container>) -> Self {
        Self::new(container, container.take_spare())
    }

    /// The container's sandbox `id`, which nobody else holds.
    pub fn new(container: &Arc<Container>, id: SandboxId) -> Self {
        let (state, tool_waits) = Default::default();
        Self { id, container: container.clone(), tool_waits, state }
    }

    pub fn id(&self) -> SandboxId {
        self.id
    }

    /// Whether the two are in one container.
    pub fn is_beside(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.container, &other.container)
    }

    /// What the code in its container has tried.
    pub fn incidents(&self) -> &Incidents {
        &self.container.incidents
    }

    /// The one answer to whether its container may be used again: only where this is `None`.
    pub fn taint(&self) -> Option<Taint> {
        let state = self.state.lock();
        let alert = self.incidents().is_suspect().then_some(Taint::Alert);
        state.taint.max(alert).max(state.is_paused.then_some(Taint::Paused))
    }

    pub fn add_taint(&self, taint: Taint) {
        let mut state = self.state.lock();
        state.taint = state.taint.max(Some(taint));
    }

    pub(super) fn in_progress(&self) -> InProgress<'_> {
        InProgress(Some(self))
    }

    /// Mounts one of the store's environments in it.
    pub async fn attach(&self, name: &str) -> Result<(), Failure> {
        let attach = ToAgent::Attach(self.id, name.into());
        let attached = self.container.order(attach, FromAgent::Attached).await;
        attached.map_err(|why| Failure::internal(format!("cannot attach packages: {why}")))
    }

    pub async fn mount_home(&self) -> Result<(), Failure> {
        let mounted = self.container.order(ToAgent::MountHome(self.id), FromAgent::Attached).await;
        mounted.map_err(|why| Failure::internal(format!("cannot mount the home folder: {why}")))
    }

    pub async fn set_limits(&self, limits: SandboxLimits) -> Result<(), Failure> {
        let work = self.in_progress();
        match &self.container.sandbox_cgroups {
            Some(cgroups) => cgroups.set_limits(self.id, limits).map_err(Failure::internal)?,
            None => self.container.set_limits(limits).await?,
        }
        work.finish();
        Ok(())
    }

    /// Says that it will soon get a new interpreter, which then starts sooner.
    pub fn expect_runner(&self) {
        if self.container.sandbox_cgroups.is_some() {
            SandboxCgroups::expect_runner();
        }
    }

    /// Pauses or resumes the user's code.
    pub async fn set_paused(&self, paused: bool) -> Result<(), Failure> {
        let (container, work) = (&self.container, self.in_progress());
        let tell_agent = container.begin(ToAgent::SetPaused(self.id, paused));
        if let Some(cgroups) = &container.sandbox_cgroups {
            cgroups.set_frozen(self.id, paused).map_err(Failure::internal)?;
            tell_agent.await?;
        } else if container.stored.has_freezer {
            container.set_paused(paused).await?;
        } else {
            tell_agent.await?;
        }
        self.state.lock().is_paused = paused;
        work.finish();
        Ok(())
    }

    /// Completes when its agent is gone.
    pub async fn died(&self) {
        self.container.died().await;
    }

    /// Ends the user's code without the agent's help, and no neighbour's.
    pub async fn destroy(&self) {
        self.add_taint(Taint::Unfinished);
        match &self.container.sandbox_cgroups {
            // What cannot be removed now is tried again when it is given back.
            Some(cgroups) => _ = cgroups.remove(self.id).await,
            None => self.container.destroy().await,
        }
    }

    /// Leaves it for its container to destroy, or to lend again if nobody has seen it.
    pub fn give_back(&self, is_used: bool) {
        self.container.put_back(self.id, is_used);
    }
}

impl InProgress<'_> {
    pub(super) fn finish(mut self) {
        self.0 = None;
    }
}

impl Drop for InProgress<'_> {
    fn drop(&mut self) {
        self.0.inspect(|sandbox| sandbox.add_taint(Taint::Unfinished));
    }
}
