//! Passes HTTP requests on to a host.

use axum::body::Body;
use futures_util::StreamExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Request, Response, Version};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::SemaphorePermit;
use tokio_util::task::AbortOnDropHandle;

const MAX_HEAD: usize = 128 << 10;
/// These concern one connection. Its framing is hyper's business.
const HOP_BY_HOP: [&str; 6] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];

/// A connection to a host. Dropping it ends any response that is under way.
pub(super) struct Origin {
    sender: SendRequest<Incoming>,
    _connection: AbortOnDropHandle<()>,
}

impl Origin {
    pub(super) async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        permit: SemaphorePermit<'static>,
    ) -> hyper::Result<Self> {
        let mut client = http1::Builder::new();
        client.preserve_header_case(true).max_buf_size(MAX_HEAD);
        let (sender, connection) = client.handshake(TokioIo::new(stream)).await?;
        // Its errors reach the response.
        let connection = tokio::spawn(async move { drop((connection.await, permit)) });
        Ok(Self { sender, _connection: AbortOnDropHandle::new(connection) })
    }

    /// Waits for the end of the last response.
    pub(super) async fn is_open(&mut self) -> bool {
        self.sender.ready().await.is_ok()
    }

    pub(super) async fn send(
        &mut self,
        request: Request<Incoming>,
    ) -> hyper::Result<Response<Incoming>> {
        let mut response = self.sender.send_request(request).await?;
        strip_hop_by_hop(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        Ok(response)
    }
}

/// What reads a sandbox's requests.
pub(super) fn server() -> hyper::server::conn::http1::Builder {
    let mut server = hyper::server::conn::http1::Builder::new();
    server
        .half_close(true)
        .preserve_header_case(true)
        .auto_date_header(false)
        .max_buf_size(MAX_HEAD);
    server
}

/// Makes a request to the proxy one to `site`.
pub(super) fn address(request: &mut Request<Incoming>, site: &str) {
    let uri = std::mem::take(request.uri_mut());
    if let Some(path) = uri.path_and_query() {
        *request.uri_mut() = path.clone().into();
    }
    let headers = request.headers_mut();
    strip_hop_by_hop(headers);
    // Another name here could select another site at the same address.
    headers.insert(header::HOST, HeaderValue::from_str(site).expect("an authority is plain text"));
}

/// A client reads no refusal until it has sent all of its request.
pub(super) async fn drain(request: Request<Incoming>) {
    let mut body = Body::new(request.into_body()).into_data_stream();
    while let Some(Ok(_)) = body.next().await {}
}

fn strip_hop_by_hop(headers: &mut HeaderMap) {
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
}
