//! Which cgroup a runner is in.

use std::sync::Arc;

use anyhow::{Result, bail};
use emberd_proto::link::{Channel, FromAgent, SandboxId, ToAgent};
use rustix::process::Pid;
use tokio::sync::Mutex;

use crate::meter::{Cgroup, Hierarchy};
use crate::proxy::DaemonLink;

pub(crate) enum Quarters {
    None,
    /// The container's, which it has to itself.
    Container(Arc<Cgroup>),
    /// Its sandbox's own. Nothing in a container may write to cgroups, so the daemon moves it there.
    Sandbox {
        parent: Hierarchy,
        link: DaemonLink,
        /// Opened on first use: nothing may follow the greeting until the daemon has spoken.
        channel: Mutex<Option<Channel<FromAgent, ToAgent>>>,
    },
}

impl Quarters {
    /// Returns once `runner` is in the cgroup that limits `sandbox`.
    pub(crate) async fn admit(
        &self,
        sandbox: SandboxId,
        runner: Pid,
    ) -> Result<Option<Arc<Cgroup>>> {
        let (parent, link, channel) = match self {
            Self::None => return Ok(None),
            Self::Container(cgroup) => return Ok(Some(cgroup.clone())),
            Self::Sandbox { parent, link, channel } => (parent, link, channel),
        };
        let mut channel = channel.lock().await;
        let (sender, receiver) = channel.get_or_insert_with(|| link.open());
        sender.send(FromAgent::Admit(sandbox, runner.as_raw_pid().cast_unsigned())).await?;
        let ToAgent::Admitted(admitted) = receiver.recv().await? else {
            bail!("the daemon broke the protocol");
        };
        admitted?;
        Ok(Some(parent.child(&sandbox.to_string())?.into()))
    }
}
