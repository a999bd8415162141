//! Streamable HTTP. No request depends on an earlier one, so none needs an `Mcp-Session-Id`.

use std::sync::Arc;

use async_trait::async_trait;
use axum::http::request::Parts;
use emberd_proto::codec::CHUNK;
use emberd_proto::session::{SessionReply, SessionRequest};
use emberd_proto::{Event, Failure};
use futures_util::{StreamExt, stream};
use rmcp::ErrorData;
use rmcp::model::Extensions;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::Backend;
use super::server::Server;
use crate::service::{Caller, Exchange, Service};

/// Room for a file of 32 MiB in base64. Larger ones have the route for files, which streams.
const MAX_BODY: usize = 48 << 20;
const PENDING_EVENTS: usize = 8;

pub type HttpService = StreamableHttpService<Server, NeverSessionManager>;

/// Whoever mounts this checks the key, `Host` and `Origin`, and puts the [`Caller`] in the
/// request's extensions.
pub fn http_service(service: Arc<Service>) -> HttpService {
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_max_request_body_bytes(MAX_BODY);
    StreamableHttpService::new(move || Ok(Server::Http(service.clone())), Arc::default(), config)
}

/// The service, as the caller of one request.
pub(super) struct Direct {
    service: Arc<Service>,
    caller: Caller,
}

impl Direct {
    pub(super) fn new(service: Arc<Service>, extensions: &Extensions) -> Result<Self, ErrorData> {
        match extensions.get::<Parts>().and_then(|parts| parts.extensions.get::<Caller>()) {
            Some(caller) => Ok(Self { service, caller: caller.clone() }),
            None => Err(ErrorData::internal_error("the request was not authenticated", None)),
        }
    }
}

/// Records a tool's call that was refused before it reached the service. Only one over HTTP can be.
pub(super) fn note_refusal(extensions: &Extensions, tool: &str, why: &Failure) {
    if let Some(caller) = extensions.get::<Parts>().and_then(|it| it.extensions.get::<Caller>()) {
        caller.arrival().end_early(tool, why.into());
    }
}

#[async_trait]
impl Backend for Direct {
    async fn session(
        &self,
        request: SessionRequest,
        input: Vec<u8>,
        on_event: &mut (dyn FnMut(Event) + Send),
        cancel: CancellationToken,
    ) -> Result<SessionReply, Failure> {
        let starts = (0..input.len()).step_by(CHUNK);
        let chunks = starts.map(move |start| input[start..input.len().min(start + CHUNK)].to_vec());
        let (sender, mut events) = mpsc::channel(PENDING_EVENTS);
        let exchange = Exchange { input: stream::iter(chunks).boxed(), events: sender, cancel };
        let deliver = async {
            while let Some(event) = events.recv().await {
                on_event(event);
            }
        };
        tokio::join!(self.service.session(&self.caller, request, exchange), deliver).0
    }
}
