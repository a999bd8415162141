//! Leaves a container to the next daemon, and takes over one that an earlier daemon has left.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use emberd_proto::api::Failure;
use emberd_proto::codec::{self, FrameReader};
use emberd_proto::link::takeover::{Exported, Hello, LINK_VERSION, Order};
use emberd_proto::link::{FromAgent, LastCell, SandboxId, ToAgent};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{Instant, timeout};

use super::container::{Container, ORDER_TIME, StoredContainer};
use super::conversation::Fault;
use super::handle::Sandbox;
use crate::egress::Network;
use crate::runtime::{ContainerHandle, Lifeline};

/// Thawing is repeated, since an engine may yet carry out a dead daemon's last request to pause.
const THAW_INTERVAL: Duration = Duration::from_secs(1);
/// More than any container holds.
const MAX_SANDBOXES: usize = 4096;

/// A container whose agent has greeted this daemon, and waits for its order.
pub struct WaitingContainer {
    stored: StoredContainer,
    handle: Box<dyn ContainerHandle>,
    lifeline: Lifeline,
    link: UnixStream,
    hello: Hello,
}

impl WaitingContainer {
    pub async fn greet(stored: StoredContainer, lifeline: Lifeline) -> Result<Self> {
        let handle = stored.location.handle(&lifeline).await?;
        let mut link = lifeline.new_link().context("its container has died")?;
        let (mut reader, began) = (FrameReader::new(&mut link), Instant::now());
        let hello: Hello = loop {
            // The agent of a shared container is not frozen with its sandboxes.
            if stored.location.sandbox_cgroups.is_none() {
                // An engine refuses where it is thawed already. Any other failure leaves the agent silent.
                let _ = handle.set_paused(false).await;
            }
            if let Ok(hello) = timeout(THAW_INTERVAL, reader.next()).await {
                break hello.ok().flatten().context("its container has died")?;
            }
            ensure!(began.elapsed() < ORDER_TIME, "its agent does not answer");
        };
        ensure!(hello.sandboxes.len() <= MAX_SANDBOXES, "its agent broke the protocol");
        Ok(Self { stored, handle, lifeline, link, hello })
    }

    /// Says why the sandbox can only be [exported](Self::export), if that is so.
    pub fn check_resumable(&self, id: SandboxId) -> Result<(), &'static str> {
        if self.hello.link_version != LINK_VERSION {
            return Err("this release cannot drive the sandboxes of the earlier one");
        }
        // Between two daemons systemd removes empty cgroups, such as that of an interpreter that has died.
        match &self.stored.location.sandbox_cgroups {
            Some(cgroups) if !cgroups.has(id) => Err("its interpreter had died"),
            _ => Ok(()),
        }
    }

    /// Lets the `kept` sandboxes run again, and destroys any others.
    pub async fn resume(mut self, kept: &[SandboxId], mut network: Network) -> Result<Container> {
        network.secrets.take_if(|_| !self.stored.has_secrets);
        let mut others = self.hello.sandboxes;
        others.retain(|id| !kept.contains(id));
        if let Some(cgroups) = &self.stored.location.sandbox_cgroups {
            cgroups.thaw(kept, &others)?;
        }
        codec::write(&mut self.link, &Order::Resume).await?;
        let container =
            Container::new(self.stored, self.handle, (self.link, Some(self.lifeline)), network);
        for id in others {
            container.put_back(id, true);
        }
        if let Err(failure) = container.remove_used().await {
            tracing::warn!("cannot remove an earlier daemon's runs from a container: {failure}");
        }
        Ok(container)
    }

    /// Ends the sandbox's processes, and writes its working directory as a tar archive.
    pub async fn export(
        &mut self,
        id: SandboxId,
        to: impl AsyncWrite,
        most_bytes: u64,
    ) -> Result<()> {
        let exported = self.receive_archive(id, to, most_bytes).await;
        if exported.is_err() {
            // The rest of this archive would pass for the next sandbox's.
            self.link = self.lifeline.new_link()?;
            timeout(ORDER_TIME, FrameReader::new(&mut self.link).next::<Hello>()).await??;
        }
        exported
    }

    async fn receive_archive(
        &mut self,
        id: SandboxId,
        to: impl AsyncWrite,
        most_bytes: u64,
    ) -> Result<()> {
        if let Some(cgroups) = &self.stored.location.sandbox_cgroups {
            cgroups.kill_frozen(id, &self.hello.sandboxes)?;
        }
        codec::write(&mut self.link, &Order::Export(id)).await?;
        let (mut to, mut reader) = (pin!(to), FrameReader::new(&mut self.link));
        let mut left = most_bytes;
        loop {
            match timeout(ORDER_TIME, reader.next())
                .await
                .context("its agent stopped answering")??
            {
                Some(Exported::Bytes(bytes)) => {
                    let length = (bytes.len() as u64).max(1);
                    left = left.checked_sub(length).context("they are too large")?;
                    to.write_all(&bytes).await?;
                }
                Some(Exported::End(ended)) => {
                    ended.map_err(|why| anyhow!("{why:.200}"))?;
                    return Ok(to.flush().await?);
                }
                None => bail!("its container has died"),
            }
        }
    }
}

impl Sandbox {
    pub fn stored_container(&self) -> &StoredContainer {
        &self.container.stored
    }

    pub fn lifeline(&self) -> Option<&Lifeline> {
        self.container.lifeline.as_ref()
    }

    /// Keeps this daemon from destroying its container.
    pub fn hand_over(&self) {
        self.container.is_handed_over.store(true, Relaxed);
    }

    /// Waits for any cell that an earlier daemon began, which the agent interrupts.
    pub async fn last_cell(&self) -> Result<Option<LastCell>, Failure> {
        let (_sender, mut conversation) =
            self.container.begin(ToAgent::AwaitLastCell(self.id())).await?;
        let fault = match timeout(ORDER_TIME, conversation.next()).await {
            Ok(Ok(FromAgent::LastCell(last))) => return Ok(last),
            Ok(Ok(_)) => Fault::protocol(),
            Ok(Err(fault)) => fault,
            Err(_) => Fault::silent(),
        };
        Err(Failure::internal(fault.into_message()))
    }
}
