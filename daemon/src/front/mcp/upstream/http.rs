//! Streamable HTTP for rmcp's client, carried by ureq.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::streamable_http_client::{
    StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse,
};
use sse_stream::{Sse, SseStream};
use tokio::sync::{mpsc, oneshot};
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode};
use ureq::{Agent, Body, Proxy};
use url::{Host, Url};

use crate::tls::Trust;

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// Longer than a cell waits for a call.
const REQUEST_TIME: Duration = Duration::from_mins(6);
const MAX_BODY: u64 = 64 << 20;

type Error = StreamableHttpError<io::Error>;
type Headers = HashMap<HeaderName, HeaderValue>;

#[derive(Clone)]
pub(super) struct HttpClient {
    agent: Agent,
    url: Url,
    headers: HeaderMap,
}

impl HttpClient {
    /// No error quotes the URL or a header's value, since either may hold a credential.
    pub(super) fn new(
        url: &str,
        given: &[(String, String)],
        trust: &Trust,
    ) -> anyhow::Result<Self> {
        let url = Url::parse(url).ok().filter(|it| ["http", "https"].contains(&it.scheme()));
        let url =
            url.ok_or_else(|| anyhow::anyhow!("its `url` must start with http:// or https://"))?;
        let mut headers = HeaderMap::new();
        for (name, value) in given {
            let pair =
                HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value.trim()).ok());
            let (name, value) =
                pair.ok_or_else(|| anyhow::anyhow!("its header {name:?} is malformed"))?;
            headers.insert(name, value);
        }
        let is_local = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let config = Agent::config_builder()
            .tls_config(trust.for_ureq()?)
            .proxy(Proxy::try_from_env().filter(|_| !is_local))
            .timeout_connect(Some(CONNECT_TIME))
            .timeout_global(Some(REQUEST_TIME))
            // A call that crosses a server's closing of an idle connection cannot be sent again.
            .max_idle_age(Duration::from_secs(2))
            .max_redirects(0)
            .http_status_as_error(false);
        Ok(Self { agent: config.build().into(), url, headers })
    }

    async fn send(
        &self,
        method: Method,
        session: Option<&str>,
        more: Headers,
        body: Vec<u8>,
    ) -> io::Result<Response<Body>> {
        let mut request = Request::builder().method(method);
        request = request
            .header("accept", "application/json, text/event-stream")
            .header("content-type", "application/json");
        if let Some(session) = session {
            request = request.header("mcp-session-id", session);
        }
        let mut request = request.body(body).map_err(io::Error::other)?;
        let mut given = self.headers.clone();
        given.remove("accept");
        request.headers_mut().extend(given);
        request.headers_mut().extend(more);
        let (agent, url) = (self.agent.clone(), self.url.clone());
        in_thread(move || {
            let send_to = |url: &Url| {
                let mut request = request.clone();
                *request.uri_mut() = url.as_str().parse().map_err(io::Error::other)?;
                agent.run(request).map_err(ureq::Error::into_io)
            };
            let response = send_to(&url)?;
            // As from /mcp to /mcp/. The headers must reach no other origin.
            let moved = header(&response, "location")
                .filter(|_| matches!(response.status().as_u16(), 307 | 308));
            match moved.and_then(|to| url.join(to).ok()).filter(|to| to.origin() == url.origin()) {
                Some(to) => send_to(&to),
                None => Ok(response),
            }
        })
        .await
    }
}

impl StreamableHttpClient for HttpClient {
    type Error = io::Error;

    async fn post_message(
        &self,
        _: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, Error> {
        let body = serde_json::to_vec(&message)?;
        let response = self.send(Method::POST, session.as_deref(), headers, body).await?;
        let (status, new_session) =
            (response.status(), header(&response, "mcp-session-id").map(String::from));
        if status == StatusCode::NOT_FOUND && session.is_some() {
            return Err(Error::SessionExpired);
        } else if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            let why =
                format!("HTTP {status}; put a token in its `headers`, since emberd cannot sign in");
            return Err(Error::UnexpectedServerResponse(why.into()));
        } else if status.is_success() && !matches!(message, ClientJsonRpcMessage::Request(_)) {
            return Ok(StreamableHttpPostResponse::Accepted);
        } else if status.is_success() && is_event_stream(&response) {
            return Ok(StreamableHttpPostResponse::Sse(events(response.into_body()), new_session));
        }
        let read = move || response.into_body().with_config().limit(MAX_BODY).read_to_vec();
        let body = in_thread(move || read().map_err(ureq::Error::into_io)).await?;
        match serde_json::from_slice::<ServerJsonRpcMessage>(&body) {
            Ok(message) => Ok(StreamableHttpPostResponse::Json(message, new_session)),
            Err(_) => {
                Err(Error::UnexpectedServerResponse(format!("HTTP {status}, and not MCP").into()))
            }
        }
    }

    async fn delete_session(
        &self,
        _: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<(), Error> {
        Ok(self.send(Method::DELETE, Some(&session), headers, Vec::new()).await.map(drop)?)
    }

    /// Only resumes an answer that has broken off: nothing that a server starts is of use here.
    async fn get_stream(
        &self,
        _: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _: Option<String>,
        mut headers: Headers,
    ) -> Result<BoxStream<'static, Result<Sse, sse_stream::Error>>, Error> {
        let last_event = last_event.and_then(|id| HeaderValue::try_from(id).ok());
        headers.insert(
            HeaderName::from_static("last-event-id"),
            last_event.ok_or(Error::ServerDoesNotSupportSse)?,
        );
        let response = self.send(Method::GET, session.as_deref(), headers, Vec::new()).await?;
        if !(response.status().is_success() && is_event_stream(&response)) {
            return Err(Error::ServerDoesNotSupportSse);
        }
        Ok(events(response.into_body()))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn is_event_stream(response: &Response<Body>) -> bool {
    response.body().mime_type().is_some_and(|it| it.eq_ignore_ascii_case("text/event-stream"))
}

fn events(body: Body) -> BoxStream<'static, Result<Sse, sse_stream::Error>> {
    let (sender, mut pieces) = mpsc::channel(4);
    thread::spawn(move || {
        let (mut reader, mut buffer) =
            (body.into_with_config().limit(MAX_BODY).reader(), vec![0; 64 << 10]);
        loop {
            let piece =
                reader.read(&mut buffer).map(|length| Bytes::copy_from_slice(&buffer[..length]));
            let is_last = piece.as_ref().map_or(true, Bytes::is_empty);
            if sender.blocking_send(piece).is_err() || is_last {
                return;
            }
        }
    });
    SseStream::from_bytes_stream(stream::poll_fn(move |context| pieces.poll_recv(context))).boxed()
}

/// Not in tokio's pool, since its end would wait for a server that is silent.
async fn in_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, result) = oneshot::channel();
    thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    result.await.map_err(io::Error::other)?
}
