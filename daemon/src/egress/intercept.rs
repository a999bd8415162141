//! A tunnel to one of a secret's hosts. The proxy ends the sandbox's TLS, and makes its own.
//!
//! ```text
//! program ── TLS, by the proxy's authority ── proxy ── TLS, by the daemon's roots ── host
//! ```

use std::convert::Infallible;
use std::error::Error as _;
use std::io;
use std::sync::Arc;

use axum::body::Body;
use futures_util::{StreamExt, TryStreamExt};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::dial::{CONNECT_TIME, Refusal, Upstream, unreachable};
use super::forward::{self, Origin};
use super::network::Secrets;
use super::proxy::Proxy;
use super::substitution::{Substituted, substitute};
use crate::config::SecretGrant;
use crate::tls;
use crate::types::Destination;

const HTTPS_PORT: &str = ":443";

pub(super) struct Interception {
    proxy: Arc<Proxy>,
    secrets: Secrets,
    to: Destination,
    origin: Mutex<Origin>,
}

impl Secrets {
    /// Those that a TLS connection `to` there may carry.
    pub(super) fn sent_to(&self, to: &Destination) -> Vec<&SecretGrant> {
        self.grants.iter().filter(|it| it.hosts.iter().any(|host| host.covers_tls(to))).collect()
    }

    /// Has the host prove its name.
    async fn handshake(&self, to: &Destination, upstream: Upstream) -> Result<Origin, Refusal> {
        let name =
            ServerName::try_from(to.host.to_string()).map_err(|why| unreachable(to, &why))?;
        let shaken = timeout(CONNECT_TIME, self.authority.connector.connect(name, upstream.stream));
        let stream = shaken.await.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
            let hint = tls::hint_for(&error.to_string()).map(|it| format!(" ({it})"));
            let why =
                format!("the TLS handshake with {to} failed: {error}{}", hint.unwrap_or_default());
            Refusal(StatusCode::BAD_GATEWAY, why)
        })?;
        Origin::over(stream, upstream.permit).await.map_err(|why| unreachable(to, &why))
    }
}

impl Interception {
    pub(super) async fn open(
        proxy: Arc<Proxy>,
        secrets: Secrets,
        to: Destination,
        upstream: Upstream,
    ) -> Result<Self, Refusal> {
        let origin = secrets.handshake(&to, upstream).await?.into();
        Ok(Self { proxy, secrets, to, origin })
    }

    /// Serves the requests that follow `connect`. The client learns of a failure when the tunnel closes.
    pub(super) async fn serve(self, connect: Request<Incoming>) -> anyhow::Result<()> {
        let client = TokioIo::new(hyper::upgrade::on(connect).await?);
        let client = self.secrets.authority.acceptor(&self.to.host)?.accept(client).await?;
        let service = service_fn(|request| async {
            Ok::<_, Infallible>(match self.exchange(request).await {
                Ok(response) => response,
                Err(refusal) => self.proxy.refuse(refusal).await,
            })
        });
        Ok(forward::server().serve_connection(TokioIo::new(client), service).await?)
    }

    async fn exchange(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let mut origin = self.origin.lock().await;
        let prepared = async {
            let substituted = self.prepare(&mut request)?;
            if !origin.is_open().await {
                *origin =
                    self.secrets.handshake(&self.to, self.proxy.dial(&self.to).await?).await?;
            }
            Ok(substituted)
        };
        let Substituted { has_secret, mask } = match prepared.await {
            Ok(substituted) => substituted,
            Err(refusal) => {
                forward::drain(request).await;
                return Err(refusal);
            }
        };
        // hyper's errors quote neither message.
        let response = origin.send(request).await.map_err(|why| unreachable(&self.to, &why))?;
        let (mut head, body) = response.into_parts();
        if has_secret && is_compressed(&head.headers) && !hyper::body::Body::is_end_stream(&body) {
            let why = format!("{} compressed its answer, which could hide a secret", self.to);
            return Err(Refusal(StatusCode::BAD_GATEWAY, why));
        }
        head.extensions.remove::<ReasonPhrase>();
        let ends_at_close = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING]
            .iter()
            .all(|name| !head.headers.contains_key(name));
        head.headers = mask.headers(&head.headers);
        // Trailers are left out. Many servers close without TLS's last message, as clients allow.
        let chunks = Body::new(body).into_data_stream().take_while(move |chunk| {
            std::future::ready(!(ends_at_close && chunk.as_ref().is_err_and(is_sudden_close)))
        });
        let chunks = mask.body(chunks).try_filter(|chunk| std::future::ready(!chunk.is_empty()));
        Ok(Response::from_parts(head, Body::from_stream(chunks)))
    }

    fn prepare(&self, request: &mut Request<Incoming>) -> Result<Substituted, Refusal> {
        let to = &self.to;
        // The answer to the first is the request itself, and the others leave HTTP.
        if [Method::TRACE, Method::CONNECT].contains(request.method())
            || request.headers().contains_key(header::UPGRADE)
        {
            let why = format!("{to} is a secret's host, and takes no TRACE, CONNECT or WebSocket");
            return Err(Refusal(StatusCode::NOT_IMPLEMENTED, why));
        }
        let site = to.to_string();
        forward::address(request, site.strip_suffix(HTTPS_PORT).unwrap_or(&site));
        let headers = request.headers_mut();
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        substitute(headers, &self.secrets.sent_to(to))
            .map_err(|why| Refusal(StatusCode::BAD_GATEWAY, why.to_string()))
    }
}

fn is_compressed(headers: &HeaderMap) -> bool {
    [(header::CONTENT_ENCODING, "identity"), (header::TRANSFER_ENCODING, "chunked")].iter().any(
        |(name, plain)| {
            headers
                .get_all(name)
                .iter()
                .any(|it| !it.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
        },
    )
}

fn is_sudden_close(error: &axum::Error) -> bool {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.any(|it| it.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::UnexpectedEof))
}
