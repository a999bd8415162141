//! What a process needs to reach a container that it did not start.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::Result;
use emberd_proto::codec;
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use super::{ContainerHandle, SandboxCgroups, descriptors, embedded, engine};

/// Where a container is. It is stored, and a keeper of an earlier release reads it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Location {
    pub address: Address,
    /// A process in the container's cgroup, by its id here. For the embedded runtime, the launcher.
    pub member: u32,
    /// Its sandboxes' own cgroups, where they share it.
    pub sandbox_cgroups: Option<SandboxCgroups>,
    /// Names the files of its daemon's that it has mounted.
    pub(super) run_id: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Address {
    Engine { host: String, id: String, is_gvisor: bool },
    Embedded { cgroup: Option<Cgroup> },
}

/// The connection that keeps a container alive. Its agent exits when the last copy closes, and takes
/// a new link from nobody but a holder of one.
#[derive(Debug, Clone)]
pub struct Lifeline(Arc<UnixStream>);

impl Location {
    pub async fn handle(&self, lifeline: &Lifeline) -> Result<Box<dyn ContainerHandle>> {
        Ok(match &self.address {
            Address::Engine { host, id, is_gvisor } => engine::find(host, id, *is_gvisor).await?,
            Address::Embedded { cgroup } => {
                embedded::find(self.member, lifeline.clone(), cgroup.clone())
            }
        })
    }

    /// Freezes the user's code, unless it is frozen. An agent with no cgroup stops that code itself.
    pub(super) async fn freeze(&self) -> Result<()> {
        match (&self.sandbox_cgroups, &self.address) {
            (Some(cgroups), _) => cgroups.set_all_frozen(true),
            (None, Address::Embedded { cgroup }) => {
                cgroup.iter().try_for_each(|it| it.set_frozen(true))
            }
            (None, Address::Engine { host, id, .. }) => engine::ensure_paused(host, id).await,
        }
    }

    /// Removes the container, in any state. What is left goes with the next sweep.
    pub async fn destroy(&self, lifeline: &Lifeline) {
        lifeline.cut();
        if let Some(cgroups) = &self.sandbox_cgroups {
            cgroups.remove_all().await;
        }
        if let Err(error) = async { self.handle(lifeline).await?.destroy().await }.await {
            tracing::warn!("cannot destroy a container; it will be swept up later: {error:#}");
        }
    }

    /// The cgroups that a daemon made for these containers.
    pub(super) fn cgroups(all: &[Self]) -> Vec<&Cgroup> {
        let own = all.iter().filter_map(|it| match &it.address {
            Address::Embedded { cgroup } => cgroup.as_ref(),
            Address::Engine { .. } => None,
        });
        own.chain(all.iter().filter_map(|it| Some(&it.sandbox_cgroups.as_ref()?.parent))).collect()
    }

    pub(super) fn is_engines(&self, container: &str) -> bool {
        matches!(&self.address, Address::Engine { id, .. } if id == container)
    }
}

impl Lifeline {
    /// Sends the agent a new link, and returns our end.
    pub fn new_link(&self) -> io::Result<tokio::net::UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let empty_frame = codec::encode(&()).map_err(io::Error::other)?;
        descriptors::send(&self.0, &empty_frame, &[theirs.as_fd()])?;
        ours.set_nonblocking(true)?;
        ours.try_into()
    }

    /// Ends the container, whoever else has a copy. A frozen one ends when it is thawed.
    pub(super) fn cut(&self) {
        // It fails if the agent has already gone.
        let _ = self.0.shutdown(Shutdown::Write);
    }

    /// Whether the container's processes have gone.
    pub fn has_hung_up(&self) -> bool {
        descriptors::has_hung_up(&self.0)
    }
}

impl From<UnixStream> for Lifeline {
    fn from(socket: UnixStream) -> Self {
        Self(Arc::new(socket))
    }
}

impl AsFd for Lifeline {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
