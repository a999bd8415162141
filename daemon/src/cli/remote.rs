//! Reaches a daemon by its URL, and switches the connection to the frame protocol.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use axum::body::{Body, to_bytes};
use emberd_proto::api::{Client, Failure};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use url::{Position, Url};

use crate::config::{Secret, Settings};
use crate::front::http::{FRAMES_PATH, FRAMES_PROTOCOL, NEEDS_TLS, keep_alive};
use crate::tls;

const CONNECT_TIME: Duration = Duration::from_secs(30);
const MAX_REFUSAL_BYTES: usize = 64 << 10;

pub(super) async fn connect(url: &str, settings: &Settings) -> Result<Client> {
    let connected = timeout(CONNECT_TIME, open(url, settings)).await;
    let connected =
        connected.unwrap_or_else(|_| bail!("it did not answer within {CONNECT_TIME:?}"));
    connected.with_context(|| format!("cannot use the daemon at {url}"))
}

async fn open(url: &str, settings: &Settings) -> Result<Client> {
    let url = Url::parse(&format!("{url}{FRAMES_PATH}"))?;
    let host = url.host_str().context("the URL has no host")?.trim_matches(['[', ']']);
    let port = url.port_or_known_default().context("the URL has no port")?;
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    keep_alive(&stream)?;
    let key = settings.api_key.as_ref();
    if url.scheme() == "http" {
        return switch(stream, &url, key).await;
    }
    let handshake = settings.trust.connector()?.connect(host.to_owned().try_into()?, stream).await;
    let stream = handshake.map_err(|error| Failure {
        hint: tls::hint_for(&error.to_string()).map(Into::into),
        ..Failure::unavailable(format!("the TLS handshake failed: {error}"))
    })?;
    switch(stream, &url, key).await
}

async fn switch(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    url: &Url,
    key: Option<&Secret>,
) -> Result<Client> {
    let mut request = Request::get(url.path())
        .header(header::HOST, &url[Position::BeforeHost..Position::AfterPort])
        .header(header::CONNECTION, "upgrade")
        .header(header::UPGRADE, FRAMES_PROTOCOL);
    if let Some(key) = key {
        request = request.header(header::AUTHORIZATION, format!("Bearer {}", key.expose()));
    }
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let response = sender.send_request(request.body(Body::empty())?).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Err(refusal(response).await);
    }
    let (reader, writer) = tokio::io::split(TokioIo::new(hyper::upgrade::on(response).await?));
    Ok(Client::over(reader, writer).await?)
}

async fn refusal(response: Response<Incoming>) -> anyhow::Error {
    let status = response.status();
    let body = to_bytes(Body::new(response.into_body()), MAX_REFUSAL_BYTES).await;
    let body: Value = serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default();
    let Some(message) = body["error"]["message"].as_str() else {
        return anyhow!("it answered {status}, and not as emberd does");
    };
    let hint = match status {
        StatusCode::UNAUTHORIZED => Some("set EMBERD_API_KEY to one of its keys"),
        StatusCode::BAD_REQUEST if message != NEEDS_TLS => {
            Some("a proxy in between must pass on the `Upgrade` header")
        }
        _ => body["error"]["hint"].as_str(),
    };
    Failure { hint: hint.map(Into::into), ..Failure::unavailable(message) }.into()
}
