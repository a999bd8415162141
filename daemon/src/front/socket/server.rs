//! Accepts clients until the daemon stops, and decides when that is.

use std::future::pending;
use std::io::{self, Write};
use std::iter;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use emberd_proto::socket::{DaemonStatus, ServerFrame, StopWhen};
use emberd_proto::{Failure, FailureKind, codec, handshake};
use futures_util::future::join_all;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::listener::SocketFile;
use super::{BoundSocket, access, connection};
use crate::front::http::{self, Api, Transport};
use crate::service::{Arrival, Service};
use crate::telemetry::{Front, Peer};

const MAX_CONNECTIONS: usize = 1024;
const MAX_TCP_CONNECTIONS: usize = 16_384;
const IDLE_CHECK: Duration = Duration::from_secs(5);
/// How long clients have to read their last answers, once the service has shut down.
const FAREWELL_TIME: Duration = Duration::from_secs(2);
/// How long a client that has just connected to a stopping daemon has to send its request.
const LAST_CALL: Duration = Duration::from_millis(200);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// What a daemon tells clients about itself.
#[derive(Debug)]
pub struct Identity {
    pub build: String,
    /// Set where a client started the daemon: how long it outlives its last work.
    pub idle_exit: Option<Duration>,
    /// A reload changes them.
    pub settings: watch::Receiver<Vec<(String, String)>>,
}

/// What all connections share.
pub(super) struct Daemon {
    pub(super) service: Arc<Service>,
    pub(super) stopping: CancellationToken,
    /// Until then HTTP is answered, so that whoever asks learns that the daemon is stopping.
    pub(super) drained: CancellationToken,
    pub(super) api: Api,
    http_address: Option<SocketAddr>,
    identity: Identity,
    started: Instant,
    connections: TaskTracker,
    /// Counted apart, so that the network cannot crowd out the socket.
    tcp_connections: TaskTracker,
}

/// Serves clients until `stopping` is cancelled, by them or by the caller, then shuts the service
/// down. Calls `on_ready` once clients can connect.
pub async fn serve(
    (socket, port): (BoundSocket, Option<TcpListener>),
    service: Arc<Service>,
    identity: Identity,
    stopping: CancellationToken,
    on_ready: impl FnOnce(),
) -> io::Result<()> {
    let daemon = Arc::new(Daemon {
        api: Api::new(&service),
        http_address: port.as_ref().and_then(|port| port.local_addr().ok()),
        service,
        stopping,
        drained: CancellationToken::new(),
        identity,
        started: Instant::now(),
        connections: TaskTracker::new(),
        tcp_connections: TaskTracker::new(),
    });
    // The file, and the lock with it, are kept until the last container is gone.
    let (listener, file) = match socket.listen() {
        Ok(listening) => listening,
        Err(error) => {
            daemon.service.shutdown().await;
            return Err(error);
        }
    };
    on_ready();
    let mut accept_tcp = Box::pin(daemon.accept_tcp(port.as_ref()));
    tokio::select! {
        () = daemon.stopping.cancelled() => {}
        () = daemon.accept(listener, file.group) => {}
        () = &mut accept_tcp => {}
        () = daemon.unwanted(&file) => daemon.stopping.cancel(),
    }
    tracing::info!("stopping");
    tokio::select! {
        biased;
        () = accept_tcp => unreachable!("it never completes"),
        () = daemon.service.shutdown() => {}
    }
    if let Some(Err(error)) = port.map(|port| daemon.close_port(port)) {
        tracing::warn!(%error, "cannot take the last connections");
    }
    daemon.connections.close();
    daemon.tcp_connections.close();
    // A balancer can try another replica after a 503, but not after a connection that just closes.
    let _ = timeout(LAST_CALL, daemon.tcp_connections.wait()).await;
    daemon.drained.cancel();
    let closed = [daemon.connections.wait(), daemon.tcp_connections.wait()];
    let _ = timeout(FAREWELL_TIME, join_all(closed)).await;
    Ok(())
}

impl Daemon {
    async fn accept(self: &Arc<Self>, listener: UnixListener, group: Option<u32>) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => self.admit(stream, group),
                Err(error) => back_off(error).await,
            }
        }
    }

    async fn accept_tcp(self: &Arc<Self>, listener: Option<&TcpListener>) {
        let Some(listener) = listener else { return pending().await };
        loop {
            match listener.accept().await {
                Ok((stream, address)) => self.admit_tcp(stream, Some(Peer::Address(address))),
                Err(error) => back_off(error).await,
            }
        }
    }

    /// Closing resets the connections that wait, and the runtime may not have heard of them yet.
    fn close_port(self: &Arc<Self>, port: TcpListener) -> io::Result<()> {
        let port = port.into_std()?;
        let last: Vec<_> =
            iter::from_fn(move || port.accept().ok()).take(MAX_TCP_CONNECTIONS).collect();
        for (stream, address) in last {
            stream.set_nonblocking(true)?;
            self.admit_tcp(TcpStream::from_std(stream)?, Some(Peer::Address(address)));
        }
        Ok(())
    }

    fn admit_tcp(self: &Arc<Self>, stream: TcpStream, peer: Option<Peer>) {
        if self.tcp_connections.len() >= MAX_TCP_CONNECTIONS {
            let why = format!("the limit of {MAX_TCP_CONNECTIONS} connections was reached");
            let failure = Failure::unavailable(why);
            Arrival::connection(Front::Http, peer).end_early("connection", (&failure).into());
            return http::turn_away(stream, failure);
        }
        let daemon = self.clone();
        let attend =
            async move { connection::attend_http(&daemon, stream, (Transport::Tcp, peer)).await };
        self.tcp_connections.spawn(attend);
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
            settings: self.identity.settings.borrow().clone(),
            pools: status.pools,
            http_address: self.http_address.map(|address| address.to_string()),
            batch_width: self.service.batch_width().try_into().unwrap_or(u32::MAX),
        }
    }
}

async fn back_off(error: io::Error) {
    tracing::warn!(%error, "cannot accept a connection");
    sleep(ACCEPT_BACKOFF).await;
}

/// Refuses a client without waiting for it: a new socket has room for these few bytes.
fn turn_away(stream: UnixStream, failure: Failure) {
    tracing::debug!(reason = failure.message, "refusing a connection");
    let arrival = Arrival::connection(Front::Socket, access::peer(&stream));
    arrival.end_early("connection", (&failure).into());
    if let (Ok(mut stream), Ok(frame)) =
        (stream.into_std(), codec::encode(&ServerFrame::Failed(failure)))
    {
        let _ = stream.write_all(&[&handshake::SUPPORTED.greeting(), &frame[..]].concat());
    }
}
