//! A cgroup for each sandbox of a shared container.
//!
//! They are below the daemon's cgroup on both runtimes, since an engine's own are not ours to divide.
//! The agent can only read them. It names each new runner, and waits until that has been moved.

use std::sync::Arc;

use anyhow::{Context, Result};
use emberd_proto::api::Failure;
use emberd_proto::link::{Channel, FromAgent, Mount, SandboxId, ToAgent, paths};
use emberd_proto::units::MIB;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::cgroup::{self, Cgroup};
use super::{CgroupLimits, ContainerSpec, Runtime, SandboxLimits};
use crate::platform;

/// For the kernel's own use. The agent holds a sandbox to its exact limit.
const HEADROOM: u64 = 32 * MIB;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SandboxCgroups {
    pub(super) parent: Cgroup,
    millicpus: u32,
    usual: CgroupLimits,
}

/// Why `reuse = "share"` cannot be honoured.
pub(super) fn refusal(why: impl std::fmt::Display) -> Failure {
    Failure::unavailable(format!("reuse = \"share\" needs a cgroup for each sandbox: {why:#}"))
        .with_hint(
            "run emberd as root, or with the embedded runtime in a systemd unit with Delegate=yes; \
             or set reuse = \"recycle\"",
        )
}

impl SandboxCgroups {
    /// `None` for a container that holds one sandbox at a time.
    pub fn open(runtime: &dyn Runtime, spec: &ContainerSpec) -> Result<Option<Arc<Self>>, Failure> {
        if !spec.is_shared() {
            return Ok(None);
        }
        let daemons = runtime.cgroup().ok_or_else(|| refusal("the daemon has no cgroups"))?;
        let name = format!("shared-{}", uuid::Uuid::new_v4().simple());
        let limits = spec.limits;
        Ok(Some(Arc::new(Self {
            parent: daemons.create_parent(&name).map_err(refusal)?,
            millicpus: limits.millicpus,
            usual: CgroupLimits { memory_bytes: spec.memory_bytes, processes: limits.processes },
        })))
    }

    pub fn mounts(&self) -> Vec<Mount> {
        self.parent.mounts(paths::SANDBOX_CGROUPS)
    }

    pub fn set_frozen(&self, sandbox: SandboxId, frozen: bool) -> Result<()> {
        self.of(sandbox).set_frozen(frozen)
    }

    pub fn has(&self, sandbox: SandboxId) -> bool {
        self.of(sandbox).exists()
    }

    /// Freezes or thaws them all. A cgroup that is gone has no processes.
    pub(super) fn set_all_frozen(&self, frozen: bool) -> Result<()> {
        self.parent
            .set_frozen(frozen)
            .or_else(|error| if self.parent.exists() { Err(error) } else { Ok(()) })
    }

    /// Undoes a keeper's freezing for the `kept` sandboxes, once it has killed the `others`.
    pub fn thaw(&self, kept: &[SandboxId], others: &[SandboxId]) -> Result<()> {
        for &sandbox in others {
            self.of(sandbox).kill_members();
        }
        self.set_all_frozen(false)?;
        kept.iter().try_for_each(|&sandbox| self.set_frozen(sandbox, false))
    }

    /// Kills one of `all` the sandboxes that a keeper has frozen, and leaves the others so.
    pub fn kill_frozen(&self, sandbox: SandboxId, all: &[SandboxId]) -> Result<()> {
        let mut others = all.iter().filter(|&&other| other != sandbox && self.has(other));
        others.try_for_each(|&other| self.set_frozen(other, true))?;
        self.thaw(&[], &[sandbox])
    }

    /// Kills the sandbox's processes, and removes its cgroup.
    pub async fn remove(&self, sandbox: SandboxId) -> Result<()> {
        self.of(sandbox).remove().await
    }

    fn of(&self, sandbox: SandboxId) -> Cgroup {
        self.parent.below(&sandbox.to_string())
    }

    pub fn set_limits(&self, sandbox: SandboxId, limits: SandboxLimits) -> Result<()> {
        let [wanted, usual] =
            [limits, SandboxLimits::default()].map(|it| it.hard(self.usual, HEADROOM));
        if wanted == usual { Ok(()) } else { self.of(sandbox).set_limits(wanted) }
    }

    /// Makes the cgroup of a `spare` before the agent has to `prepare`, and removes those of the `used`
    /// sandboxes after it.
    pub async fn replace(
        &self,
        used: &[SandboxId],
        spare: Option<SandboxId>,
        prepare: impl Future<Output = Result<(), Failure>>,
    ) -> Result<(), Failure> {
        for &sandbox in used {
            self.of(sandbox).kill_members();
        }
        spare.map(|spare| self.create(spare)).transpose().map_err(Failure::internal)?;
        prepare.await?;
        for &sandbox in used {
            self.of(sandbox).remove().await.map_err(Failure::internal)?;
        }
        Ok(())
    }

    fn create(&self, sandbox: SandboxId) -> Result<()> {
        let cgroup = self.parent.create_child(&sandbox.to_string())?;
        cgroup.set_cpu(self.millicpus)?;
        cgroup.set_limits(SandboxLimits::default().hard(self.usual, HEADROOM))
    }

    /// Before it moves a process between cgroups, the kernel waits 10 to 30 ms for an RCU grace period,
    /// unless it has just moved another. This begins that wait while a runner is still being made.
    pub fn expect_runner() {
        spawn_blocking(cgroup::rejoin_own);
    }

    /// Answers the agent of the container whose cgroup has the process `member`.
    pub async fn admit_runners(self: Arc<Self>, member: u32, channel: Channel<ToAgent, FromAgent>) {
        let (sender, mut receiver) = channel;
        while let Ok(FromAgent::JoinCgroup(sandbox, runner)) = receiver.recv().await {
            let cgroup = self.of(sandbox);
            let admitted = spawn_blocking(move || cgroup.admit(find(member, runner)?)).await;
            let admitted = admitted.map_err(Into::into).flatten().map_err(refusal);
            // An agent that is gone ends the loop.
            let _ = sender.send(ToAgent::JoinedCgroup(admitted)).await;
        }
    }

    pub async fn remove_all(&self) {
        if let Err(error) = self.parent.remove().await {
            tracing::warn!("cannot remove a container's cgroups; the next sweep will: {error:#}");
        }
    }
}

/// The host's id of the process that its container knows as `runner`. Only a sandbox's process, in the
/// cgroup of `member`, can be found, whatever the agent says.
fn find(member: u32, runner: u32) -> Result<u32> {
    let is_it = |pid: &u32| matches!(platform::namespace_ids(*pid)[..], [_host, in_container, _in_sandbox] if in_container == runner);
    // The newest is last, and each sandbox's init is there too.
    let found = cgroup::peers_of(member)?.into_iter().rev().find(is_it);
    found.context("the daemon cannot see its containers' processes")
}
