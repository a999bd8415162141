//! Which cgroup a runner is in.

use std::sync::Arc;

use anyhow::{Result, bail};
use emberd_proto::link::{Channel, FromAgent, SandboxId, ToAgent};
use rustix::process::Pid;
use tokio::sync::Mutex;

use super::channel::DaemonLink;
use super::meter::{Cgroup, Hierarchy};
use super::sync::lock;

/// Locked from each question to its answer.
type JoinChannel = Mutex<Option<Channel<FromAgent, ToAgent>>>;

pub(crate) enum CgroupPlacement {
    None,
    /// The container's, which it has to itself.
    Container(Arc<Cgroup>),
    /// Its sandbox's own. Nothing in a container may write to cgroups, so the daemon moves it there.
    Sandbox {
        parent: Hierarchy,
        link: DaemonLink,
        /// Opened on first use: nothing may follow the greeting until the daemon has spoken.
        channel: std::sync::Mutex<Arc<JoinChannel>>,
    },
}

impl CgroupPlacement {
    /// Returns once `runner` is in the cgroup that limits `sandbox`.
    pub(crate) async fn join(&self, sandbox: SandboxId, runner: Pid) -> Result<()> {
        let Self::Sandbox { link, channel, .. } = self else { return Ok(()) };
        let channel = lock(channel).clone();
        let mut channel = channel.lock().await;
        let (sender, receiver) = channel.get_or_insert_with(|| link.open());
        sender.send(FromAgent::JoinCgroup(sandbox, runner.as_raw_pid().cast_unsigned())).await?;
        let ToAgent::JoinedCgroup(joined) = receiver.recv().await? else {
            bail!("the daemon broke the protocol");
        };
        Ok(joined?)
    }

    /// Call it first on a new link: its daemon takes the first channel to be this one.
    pub(crate) fn reconnect(&self) {
        if let Self::Sandbox { link, channel, .. } = self {
            *lock(channel) = Arc::new(Some(link.open()).into());
        }
    }

    /// The cgroup that limits `sandbox`, once a process has joined it.
    pub(crate) fn cgroup(&self, sandbox: SandboxId) -> Result<Option<Arc<Cgroup>>> {
        Ok(match self {
            Self::None => None,
            Self::Container(cgroup) => Some(cgroup.clone()),
            Self::Sandbox { parent, .. } => Some(parent.child(&sandbox.to_string())?.into()),
        })
    }
}
