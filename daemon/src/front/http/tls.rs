//! The start of a connection to a port that speaks HTTPS.

use emberd_proto::api::Failure;
use hyper::StatusCode;
use tokio::io::{self, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::connection::last_response;
use super::timeouts::STALL_TIME;
use crate::service::RequestSource;
use crate::telemetry::{Ending, Front, Peer};
use crate::tls;

pub const NEEDS_TLS: &str = "this port speaks HTTPS";

/// `None` for a client that has been refused, or has left.
pub async fn accept_tls(
    acceptor: &TlsAcceptor,
    mut stream: TcpStream,
    peer: Option<Peer>,
) -> Option<TlsStream<TcpStream>> {
    let end = |message| {
        let ending = Ending::Failed { code: "protocol", message };
        RequestSource::connection(Front::Http, peer).end_early("connection", ending);
    };
    let handshake = async {
        let mut first = [0];
        // A balancer's probe sends nothing.
        stream.peek(&mut first).await.ok().filter(|count| *count == 1)?;
        if first == [tls::HANDSHAKE] {
            let accepted = acceptor.accept(stream).await;
            return accepted
                .map_err(|error| end(format!("the TLS handshake failed: {error}")))
                .ok();
        }
        end(NEEDS_TLS.into());
        let failure = Failure::invalid(NEEDS_TLS).with_hint("start the URL with https://");
        stream.write_all(last_response(StatusCode::BAD_REQUEST, failure).as_bytes()).await.ok()?;
        stream.shutdown().await.ok()?;
        // Closing with the request unread would reset the connection, and lose the answer.
        io::copy(&mut stream, &mut io::sink()).await.ok()?;
        None
    };
    timeout(STALL_TIME, handshake).await.ok()?
}
