//! What all connections share: the way to the service, and the daemon's own status and stopping.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use emberd_proto::api::{DaemonStatus, Failure, FailureKind, StopWhen};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use super::stopping::{Exit, Stopping};
use crate::cluster::Node;

/// What a daemon tells clients about itself.
#[derive(Debug)]
pub struct Identity {
    pub build: String,
    /// Set where a client started the daemon: how long it outlives its last work.
    pub idle_exit: Option<Duration>,
    /// A reload changes them.
    pub settings: watch::Receiver<Vec<(String, String)>>,
}

pub(super) struct Daemon {
    pub(super) node: Arc<Node>,
    pub(super) stopping: Stopping,
    pub(super) http_address: Option<SocketAddr>,
    pub(super) has_tls: bool,
    pub(super) identity: Identity,
    pub(super) started: Instant,
    /// Those on the unix socket.
    pub(super) connections: TaskTracker,
}

impl Daemon {
    /// A daemon that a client started leaves it to a client to start the next, with its own settings.
    pub(super) fn way_to_restart(&self) -> Exit {
        if self.identity.idle_exit.is_some() { Exit::HandOver } else { Exit::Restart }
    }

    pub(super) fn stop(&self, when: StopWhen, exit: Exit) -> Result<(), Failure> {
        if when != StopWhen::Always && self.identity.idle_exit.is_none() {
            return Err(Failure::invalid("the daemon was started by `emberd serve`"));
        }
        // Another client that is connected may be just about to ask for something.
        let in_use = || self.node.service.idle_for().is_none() || self.connections.len() > 1;
        if when == StopWhen::AutoStartedAndIdle && in_use() {
            return Err(Failure::new(FailureKind::Busy, "the daemon is in use"));
        }
        self.stopping.begin(exit);
        Ok(())
    }

    pub(super) fn status(&self) -> DaemonStatus {
        let status = self.node.service.status();
        DaemonStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            build: self.identity.build.clone(),
            pid: std::process::id(),
            uptime: self.started.elapsed(),
            auto_started: self.identity.idle_exit.is_some(),
            runtime: status.runtime,
            reuse: status.reuse,
            limits: status.limits,
            python_version: status.python_version,
            settings: self.identity.settings.borrow().clone(),
            pools: status.pools,
            has_tls: self.has_tls,
            http_address: self.http_address.map(|address| address.to_string()),
            batch_width: self.node.service.batch_width().try_into().unwrap_or(u32::MAX),
        }
    }
}
