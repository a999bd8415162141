//! One client's connection, and the port on which it arrives.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::Arc;

use axum::extract::Request;
use axum::{Router, middleware};
use emberd_proto::api::Failure;
use futures_util::TryFutureExt;
use hyper::StatusCode;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper::upgrade::Upgraded;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::sync::CancellationToken;

use super::authentication::{self, Transport};
use super::error::ErrorBody;
use super::request_id::RequestId;
use super::router;
use super::routes::frames::Handover;
use super::timeouts::{STALL_TIME, WithTimeouts};
use crate::cluster::Node;
use crate::service::{Caller, RequestSource};
use crate::telemetry::{Ending, Front, Peer};

const MAX_HEADER_BYTES: usize = 64 << 10;
/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u32 = 4096;

/// The routes, ready for connections.
pub struct Routes(TowerToHyperService<Router>);

pub fn bind(address: SocketAddr) -> Result<TcpListener, Failure> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted connections inherit these.
        socket.set_nodelay(true)?;
        keep_alive(&socket)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|error: io::Error| {
        Failure::unavailable(format!("cannot listen on {address}: {error}"))
            .with_hint("set EMBERD_HOST or EMBERD_PORT; port 0 takes any that is free")
    })
}

/// Has the kernel notice within two minutes that a silent peer has vanished.
pub fn keep_alive(socket: &impl AsFd) -> io::Result<()> {
    let probes = TcpKeepalive::new().with_time(STALL_TIME).with_interval(STALL_TIME / 6);
    SockRef::from(socket).set_tcp_keepalive(&probes.with_retries(6))
}

/// Refuses a client without waiting for it: a new connection has room for these few bytes.
pub fn refuse(stream: TcpStream, failure: Failure) {
    let response = last_response(StatusCode::SERVICE_UNAVAILABLE, failure);
    let _ = stream.into_std().and_then(|mut stream| stream.write_all(response.as_bytes()));
}

/// A whole response, for a connection that no route will see.
pub(super) fn last_response(status: StatusCode, failure: Failure) -> String {
    let body = serde_json::to_string(&ErrorBody::from(failure)).expect("it is plain data");
    let retry = if status.is_server_error() { "retry-after: 1\r\n" } else { "" };
    let head =
        format!("HTTP/1.1 {status}\r\nconnection: close\r\n{retry}content-type: application/json");
    format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

impl Routes {
    pub fn new(node: &Arc<Node>) -> Self {
        let check = middleware::from_fn_with_state(node.service.clone(), authentication::check);
        Self(TowerToHyperService::new(router::new(node).layer(check)))
    }

    /// Answers a client until it leaves, or until the request in progress at `stopping` is over.
    /// Returns the connection of one that has switched to the frame protocol.
    pub async fn serve(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        (transport, peer): (Transport, Option<Peer>),
        stopping: &CancellationToken,
    ) -> Option<(TokioIo<Upgraded>, Caller)> {
        let handover = Handover::default();
        let answer = service_fn(|mut request: Request<_>| {
            request.extensions_mut().insert(transport);
            request.extensions_mut().insert(handover.clone());
            let request_id = RequestId::begin(&mut request, peer);
            self.0.call(request).map_ok(|response| request_id.end(response))
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(STALL_TIME)
            .max_header_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(WithTimeouts::new(stream)), answer);
        let mut connection = pin!(connection.with_upgrades());
        let Some(ended) = stopping.run_until_cancelled(&mut connection).await else {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
            return None;
        };
        if let Err(error) = ended {
            tracing::debug!(%error, "an HTTP connection ended");
            if error.is_parse() {
                let ending = Ending::Failed { code: "protocol", message: error.to_string() };
                RequestSource::connection(Front::Http, peer).end_early("connection", ending);
            }
            return None;
        }
        handover.take().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_accepted_connection_is_probed() {
        let listener = bind(([127, 0, 0, 1], 0).into()).unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (accepted, _) = listener.accept().await.unwrap();
        let accepted = SockRef::from(&accepted);
        assert!(accepted.keepalive().unwrap());
        assert_eq!(accepted.tcp_keepalive_time().unwrap(), STALL_TIME);
    }
}
