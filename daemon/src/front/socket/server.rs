//! Accepts clients until the daemon stops, and decides when that is.

use std::future::pending;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use emberd_proto::socket::{DaemonStatus, ServerFrame, StopWhen};
use emberd_proto::{Failure, FailureKind, codec, handshake};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::listener::SocketFile;
use super::{BoundSocket, access, connection};
use crate::service::Service;

const MAX_CONNECTIONS: usize = 1024;
const IDLE_CHECK: Duration = Duration::from_secs(5);
/// How long clients have to read their last answers, once the service has shut down.
const FAREWELL_TIME: Duration = Duration::from_secs(2);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// What a daemon tells clients about itself.
#[derive(Debug)]
pub struct Identity {
    pub build: String,
    /// Set where a client started the daemon: how long it outlives its last work.
    pub idle_exit: Option<Duration>,
    pub settings: Vec<(String, String)>,
}

/// What all connections share.
pub(super) struct Daemon {
    pub(super) service: Arc<Service>,
    pub(super) stopping: CancellationToken,
    identity: Identity,
    started: Instant,
    connections: TaskTracker,
}

/// Serves clients until `stopping` is cancelled, by them or by the caller, then shuts the service
/// down. Calls `on_ready` once clients can connect.
pub async fn serve(
    socket: BoundSocket,
    service: Arc<Service>,
    identity: Identity,
    stopping: CancellationToken,
    on_ready: impl FnOnce(),
) -> io::Result<()> {
    let connections = TaskTracker::new();
    let daemon =
        Arc::new(Daemon { service, stopping, identity, started: Instant::now(), connections });
    // The file, and the lock with it, are kept until the last container is gone.
    let (listener, file) = match socket.listen() {
        Ok(listening) => listening,
        Err(error) => {
            daemon.service.shutdown().await;
            return Err(error);
        }
    };
    on_ready();
    tokio::select! {
        () = daemon.stopping.cancelled() => {}
        () = daemon.accept(listener, file.group) => {}
        () = daemon.unwanted(&file) => daemon.stopping.cancel(),
    }
    tracing::info!("stopping");
    daemon.service.shutdown().await;
    daemon.connections.close();
    let _ = timeout(FAREWELL_TIME, daemon.connections.wait()).await;
    Ok(())
}

impl Daemon {
    async fn accept(self: &Arc<Self>, listener: UnixListener, group: Option<u32>) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => self.admit(stream, group),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }

    fn admit(self: &Arc<Self>, stream: UnixStream, group: Option<u32>) {
        let Ok(Some(role)) = access::role_of(&stream, group) else {
            return turn_away(stream, Failure::invalid("this socket is for another user"));
        };
        if self.connections.len() >= MAX_CONNECTIONS {
            let why = format!("the limit of {MAX_CONNECTIONS} connections was reached");
            return turn_away(stream, Failure::new(FailureKind::Busy, why));
        }
        let (daemon, counted) = (self.clone(), self.connections.token());
        tokio::spawn(async move {
            if let Some(_open_until_exit) = connection::attend(&daemon, stream, role).await {
                drop((daemon, counted));
                pending::<()>().await;
            }
        });
    }

    /// Completes when a daemon that a client started has long been unused, or cannot be found.
    async fn unwanted(&self, file: &SocketFile) {
        let Some(idle_exit) = self.identity.idle_exit else { return pending().await };
        loop {
            sleep(IDLE_CHECK.min(idle_exit)).await;
            if let Some(idle) = self.service.idle_for()
                && self.connections.is_empty()
                && (idle >= idle_exit || !file.exists())
            {
                return;
            }
        }
    }

    pub(super) fn stop(&self, when: StopWhen) -> Result<(), Failure> {
        if when != StopWhen::Always && self.identity.idle_exit.is_none() {
            return Err(Failure::invalid("the daemon was started by `emberd serve`"));
        }
        // Another client that is connected may be just about to ask for something.
        let in_use = || self.service.idle_for().is_none() || self.connections.len() > 1;
        if when == StopWhen::AutoStartedAndIdle && in_use() {
            return Err(Failure::new(FailureKind::Busy, "the daemon is in use"));
        }
        self.stopping.cancel();
        Ok(())
    }

    pub(super) fn status(&self) -> DaemonStatus {
        let status = self.service.status();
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
            settings: self.identity.settings.clone(),
            pools: status.pools,
        }
    }
}

/// Refuses a client without waiting for it: a new socket has room for these few bytes.
fn turn_away(stream: UnixStream, failure: Failure) {
    tracing::debug!(reason = failure.message, "refusing a connection");
    if let (Ok(mut stream), Ok(frame)) =
        (stream.into_std(), codec::encode(&ServerFrame::Failed(failure)))
    {
        let _ = stream.write_all(&[&handshake::SUPPORTED.greeting(), &frame[..]].concat());
    }
}
