//! The Model Context Protocol: sessions as tools, and their files as resources.
//!
//! `server` answers the protocol's requests, and makes each a `call` on a [`Backend`]: the socket
//! for `emberd mcp`, the service itself for `http`. Over stdio, calls share a `connection`.
//! `catalog` describes the `tools` to the model, and `text` and `figures` keep replies small.

mod arguments;
mod call;
mod catalog;
mod connection;
mod figures;
mod http;
mod progress;
mod reply;
mod resources;
mod server;
mod text;
mod tools;

use async_trait::async_trait;
use emberd_proto::session::{SessionReply, SessionRequest};
use emberd_proto::{Event, Failure};
use tokio_util::sync::CancellationToken;

pub use self::http::{HttpService, http_service};
pub use self::server::serve_stdio;

/// Where sessions are.
#[async_trait]
pub trait Backend: Send + Sync {
    async fn session(
        &self,
        request: SessionRequest,
        input: Vec<u8>,
        on_event: &mut (dyn FnMut(Event) + Send),
        cancel: CancellationToken,
    ) -> Result<SessionReply, Failure>;
}
