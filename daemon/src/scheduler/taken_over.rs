//! Containers of an earlier daemon. They are in no pool: each serves the sessions that it has, and
//! is destroyed after the last.

use std::sync::Arc;

use emberd_proto::link::SandboxId;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::factory::PooledSandbox;
use crate::environments::EnvironmentMounts;
use crate::sandbox::{Container, Sandbox};

#[derive(Default)]
pub(super) struct TakenOver {
    tasks: TaskTracker,
    closing: CancellationToken,
}

/// The use of one of their sandboxes.
pub(super) struct Lease {
    pub(super) sandbox: PooledSandbox,
    returned: mpsc::UnboundedSender<()>,
}

impl TakenOver {
    /// Returns a lease for each of the container's `sandboxes`.
    pub(super) fn add(
        &self,
        container: Container,
        sandboxes: Vec<(SandboxId, EnvironmentMounts)>,
    ) -> Vec<Lease> {
        let (container, (returned, returns)) = (Arc::new(container), mpsc::unbounded_channel());
        self.tasks.spawn(look_after(container.clone(), returns, self.closing.clone()));
        let lend = |(id, mounts)| Lease {
            sandbox: PooledSandbox { sandbox: Sandbox::new(&container, id), mounts },
            returned: returned.clone(),
        };
        sandboxes.into_iter().map(lend).collect()
    }

    /// Returns once every container is destroyed. It does not wait for leases.
    pub(super) async fn shutdown(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

async fn look_after(
    container: Arc<Container>,
    mut returns: mpsc::UnboundedReceiver<()>,
    closing: CancellationToken,
) {
    let remove_returned = async {
        while returns.recv().await.is_some() && !returns.is_closed() {
            if let Err(failure) = container.remove_used().await {
                tracing::warn!("cannot remove a sandbox; it goes with its container: {failure}");
            }
        }
    };
    tokio::select! {
        () = closing.cancelled() => {}
        () = container.died() => {}
        () = remove_returned => {}
    }
    container.destroy().await;
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.sandbox.sandbox.give_back(true);
        // The container may have been destroyed under this lease.
        let _ = self.returned.send(());
    }
}
