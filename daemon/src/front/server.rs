//! Accepts clients until the daemon stops, and decides when that is.

use std::future::pending;
use std::io::{self, Write};
use std::iter;
use std::sync::Arc;
use std::time::{Duration, Instant};

use emberd_proto::api::{Failure, FailureKind};
use emberd_proto::{codec, handshake};
use futures_util::future::join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::daemon::{Daemon, Identity};
use super::http::{self, Routes, Transport};
use super::socket::{self, BoundSocket, Frames, HANDSHAKE_TIME, Role, SocketFile, access};
use super::stopping::{Exit, Stopping};
use crate::cluster::Node;
use crate::service::{Caller, RequestSource};
use crate::telemetry::{Front, Peer};

const MAX_CONNECTIONS: usize = 1024;
const MAX_TCP_CONNECTIONS: usize = 16_384;
const IDLE_CHECK: Duration = Duration::from_secs(5);
/// How long clients have to read their last answers, once the service has shut down.
const LAST_READ_TIME: Duration = Duration::from_secs(2);
/// How long a client that has just connected to a stopping daemon has to send its request.
const LAST_REQUEST_TIME: Duration = Duration::from_millis(200);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub struct Listeners {
    pub socket: BoundSocket,
    pub port: Option<TcpListener>,
    /// Where the port speaks HTTPS.
    pub tls: Option<TlsAcceptor>,
}

struct Server {
    daemon: Daemon,
    routes: Routes,
    tls: Option<TlsAcceptor>,
    /// Until then HTTP is answered, so that whoever asks learns that the daemon is stopping.
    drained: CancellationToken,
    /// Counted apart from the socket's, so that the network cannot crowd those out.
    tcp_connections: TaskTracker,
}

/// Serves clients until `stopping` begins, through them or the caller, then shuts the service
/// down. Calls `on_ready` once clients can connect.
pub async fn serve(
    Listeners { socket, port, tls }: Listeners,
    node: Arc<Node>,
    identity: Identity,
    stopping: Stopping,
    on_ready: impl FnOnce(),
) -> io::Result<()> {
    let (service, routes) = (node.service.clone(), Routes::new(&node));
    let daemon = Daemon {
        http_address: port.as_ref().and_then(|port| port.local_addr().ok()),
        has_tls: port.is_some() && tls.is_some(),
        node,
        stopping,
        identity,
        started: Instant::now(),
        connections: TaskTracker::new(),
    };
    let (drained, tcp_connections) = Default::default();
    let server = Arc::new(Server { daemon, routes, tls, drained, tcp_connections });
    let daemon = &server.daemon;
    // The file, and the lock with it, are kept until the last container is gone.
    let (listener, file) = match socket.listen() {
        Ok(listening) => listening,
        Err(error) => {
            service.shutdown(|| true).await;
            return Err(error);
        }
    };
    on_ready();
    let mut accept_tcp = Box::pin(server.accept_tcp(port.as_ref()));
    tokio::select! {
        () = daemon.stopping.token.cancelled() => {}
        () = server.accept(listener, file.group) => {}
        () = &mut accept_tcp => {}
        () = server.unwanted(&file) => daemon.stopping.begin(Exit::Stop),
    }
    tracing::info!("stopping");
    tokio::select! {
        biased;
        () = accept_tcp => unreachable!("it never completes"),
        () = service.shutdown(|| daemon.stopping.keeps_sessions()) => {}
    }
    if let Some(Err(error)) = port.map(|port| server.close_port(port)) {
        tracing::warn!(%error, "cannot take the last connections");
    }
    daemon.connections.close();
    server.tcp_connections.close();
    // A balancer can try another replica after a 503, but not after a connection that just closes.
    let _ = timeout(LAST_REQUEST_TIME, server.tcp_connections.wait()).await;
    server.drained.cancel();
    let closed = [daemon.connections.wait(), server.tcp_connections.wait()];
    let _ = timeout(LAST_READ_TIME, join_all(closed)).await;
    Ok(())
}

impl Server {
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
            RequestSource::connection(Front::Http, peer).end_early("connection", (&failure).into());
            // A TLS client could not read it.
            if self.tls.is_none() {
                http::refuse(stream, failure);
            }
            return;
        }
        let server = self.clone();
        self.tcp_connections.spawn(async move {
            let Some(tls) = &server.tls else {
                return server.serve_http(stream, Transport::Tcp, peer).await;
            };
            let accepted = Box::pin(http::accept_tls(tls, stream, peer));
            if let Some(Some(stream)) = server.drained.run_until_cancelled(accepted).await {
                Box::pin(server.serve_http(stream, Transport::Tcp, peer)).await;
            }
        });
    }

    fn admit(self: &Arc<Self>, stream: UnixStream, group: Option<u32>) {
        let Ok(Some(role)) = access::role_of(&stream, group) else {
            return refuse(stream, Failure::invalid("this socket is for another user"));
        };
        if self.daemon.connections.len() >= MAX_CONNECTIONS {
            let why = format!("the limit of {MAX_CONNECTIONS} connections was reached");
            return refuse(stream, Failure::new(FailureKind::Busy, why));
        }
        let (server, counted) = (self.clone(), self.daemon.connections.token());
        tokio::spawn(async move {
            if let Some(_open_until_exit) = server.serve_unix(stream, role).await {
                drop((server, counted));
                pending::<()>().await;
            }
        });
    }

    /// Completes when a daemon that a client started has long been unused, or cannot be found.
    async fn unwanted(&self, file: &SocketFile) {
        let Some(idle_exit) = self.daemon.identity.idle_exit else { return pending().await };
        loop {
            sleep(IDLE_CHECK.min(idle_exit)).await;
            if let Some(idle) = self.daemon.node.service.idle_for()
                && self.daemon.connections.is_empty()
                && (idle >= idle_exit || !file.exists())
            {
                return;
            }
        }
    }

    /// Answers a client of the unix socket in whichever protocol it speaks. Returns the connection
    /// of one that has stopped the daemon, since it takes the close to mean that the daemon is gone.
    async fn serve_unix(&self, stream: UnixStream, role: Role) -> Option<Frames> {
        let peer = access::peer(&stream);
        let (mut reader, writer) = stream.into_split();
        let first = timeout(HANDSHAKE_TIME, reader.read_u8()).await.ok()?.ok()?;
        let reader = AsyncReadExt::chain(io::Cursor::new([first]), reader);
        if first != handshake::MAGIC[0] {
            self.serve_http(tokio::io::join(reader, writer), Transport::Socket, peer).await;
            return None;
        }
        let greeted = Frames::open(reader, writer, Caller::local().owner()).await;
        Box::pin(socket::serve(&self.daemon, greeted, role, Caller::local(), peer)).await
    }

    /// Answers a client that speaks HTTP, and goes on in frames if it switches to them.
    async fn serve_http(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        transport: Transport,
        peer: Option<Peer>,
    ) {
        let switched = self.routes.serve(stream, (transport, peer), &self.drained).await;
        let Some((stream, caller)) = switched else { return };
        let (reader, writer) = tokio::io::split(stream);
        let greeted = Frames::open(reader, writer, caller.owner()).await;
        // Boxed, so that the many connections that never switch stay small.
        Box::pin(socket::serve(&self.daemon, greeted, Role::Remote, caller, peer)).await;
    }
}

async fn back_off(error: io::Error) {
    tracing::warn!(%error, "cannot accept a connection");
    sleep(ACCEPT_BACKOFF).await;
}

/// Refuses a client without waiting for it: a new socket has room for these few bytes.
fn refuse(stream: UnixStream, failure: Failure) {
    tracing::debug!(reason = failure.message, "refusing a connection");
    let source = RequestSource::connection(Front::Socket, access::peer(&stream));
    source.end_early("connection", (&failure).into());
    // Every client speaks version 1, and this one's greeting is not waited for.
    let frame = codec::encode(&emberd_proto::socket::ServerFrame::Failed(failure.into()));
    if let (Ok(mut stream), Ok(frame)) = (stream.into_std(), frame) {
        let _ = stream.write_all(&[&handshake::SUPPORTED.greeting(), &frame[..]].concat());
    }
}
