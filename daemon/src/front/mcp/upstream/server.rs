//! One other MCP server. It is connected to again when it is next needed, but no call is repeated.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use rmcp::model::{
    CallToolRequest, CallToolRequestParams, CancelledNotificationParam, ClientConfig,
    Implementation, JsonObject, ProtocolVersion, RequestId, ServerResult,
};
use rmcp::service::{
    ClientInitializeError, ClientLifecycleMode, ClientServiceExt, PeerRequestOptions,
    RunningService,
};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{Peer, RoleClient, ServiceError};
use serde_json::Value;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::config::{Entry, NESTED, Transport};
use super::function::Function;
use super::http::HttpClient;
use crate::tls::Trust;

/// `npx` and `uvx` may have to fetch the server first.
const START_TIME: Duration = Duration::from_mins(2);
const STOP_TIME: Duration = Duration::from_secs(1);
const MAX_LINE: usize = 64 << 20;

pub(super) struct Server {
    pub(super) name: String,
    /// What its functions' names start with, before `_`.
    pub(super) prefix: String,
    entry: Result<Entry>,
    trust: Trust,
    /// Held while it connects.
    connection: tokio::sync::Mutex<Option<Connection>>,
    /// As it last listed them.
    functions: Mutex<Arc<[Function]>>,
    failure: Mutex<Option<String>>,
    stopping: CancellationToken,
}

struct Connection {
    service: RunningService<RoleClient, ClientConfig>,
    child: Option<Child>,
}

/// Tells the server when a call is given up.
struct Unanswered(Option<(Peer<RoleClient>, RequestId)>);

impl Server {
    pub(super) fn new(name: String, prefix: String, entry: Result<Entry>, trust: Trust) -> Self {
        let (connection, functions, failure, stopping) = Default::default();
        Self { name, prefix, entry, trust, connection, functions, failure, stopping }
    }

    pub(super) fn functions(&self) -> Arc<[Function]> {
        self.functions.lock().clone()
    }

    /// As [`Self::connect`], but only waits for `limit`. The attempt goes on after that.
    pub(super) async fn ready_within(self: &Arc<Self>, limit: Duration) -> Result<(), String> {
        let server = self.clone();
        match timeout(limit, tokio::spawn(async move { server.connect().await })).await {
            Ok(Ok(connected)) => connected.map(drop),
            _ => Err(format!("the MCP server {:?} is still starting; try again later", self.name)),
        }
    }

    pub(super) async fn connect(&self) -> Result<Peer<RoleClient>, String> {
        let mut slot = if let Ok(slot) = self.connection.try_lock() {
            slot
        } else {
            // Those who have waited for one attempt share its failure.
            let slot = self.connection.lock().await;
            self.failure.lock().clone().map_or(Ok(slot), Err)?
        };
        if let Some(connection) = slot.as_ref().filter(|it| !it.service.is_transport_closed()) {
            return Ok(connection.service.peer().clone());
        }
        *slot = None;
        let opened = match self
            .stopping
            .run_until_cancelled(timeout(START_TIME, Box::pin(self.open())))
            .await
        {
            Some(Ok(opened)) => opened,
            _ => Err(anyhow!("it has not answered in {} s", START_TIME.as_secs())),
        };
        let opened = opened.map_err(|error| self.describe(&error, "is unavailable"));
        *self.failure.lock() = opened.as_ref().err().cloned();
        Ok(slot.insert(opened?).service.peer().clone())
    }

    async fn open(&self) -> Result<Connection> {
        let entry = self.entry.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let connection =
            match Connection::open(&entry.transport, &self.trust, ClientLifecycleMode::Initialize)
                .await
            {
                // A server that has only the revisions without `initialize`.
                Err(error) if is_refusal(&error) => {
                    let mode = ClientLifecycleMode::Discover {
                        preferred_versions: vec![ProtocolVersion::LATEST],
                    };
                    Connection::open(&entry.transport, &self.trust, mode).await.or(Err(error))?
                }
                opened => opened?,
            };
        let tools =
            connection.service.list_all_tools().await.context("it does not list its tools")?;
        let allowed = tools.into_iter().filter(|tool| entry.allows(&tool.name));
        *self.functions.lock() = Function::all(&self.prefix, allowed).into();
        Ok(connection)
    }

    /// The function's value, or the message of its error.
    pub(super) async fn call(
        &self,
        function: &Function,
        arguments: JsonObject,
    ) -> Result<Value, String> {
        let peer = self.connect().await?;
        let params =
            CallToolRequestParams::new(function.tool.name.clone()).with_arguments(arguments);
        let call = async {
            let request = CallToolRequest::new(params).into();
            let handle =
                peer.send_cancellable_request(request, PeerRequestOptions::no_options()).await?;
            let mut unanswered = Unanswered(Some((peer.clone(), handle.id.clone())));
            let response = handle.await_response().await;
            unanswered.0 = None;
            response
        };
        let error = match call.await {
            Ok(ServerResult::CallToolResult(result)) => {
                return function.value(result).map_err(|why| self.redact(&why));
            }
            Ok(_) => anyhow!("it asks for input, or makes a task, and emberd supports neither"),
            Err(ServiceError::McpError(error)) => anyhow!(error.message),
            Err(ServiceError::TransportClosed) => {
                anyhow!("it has stopped, and may have acted first")
            }
            Err(ServiceError::TransportSend(error)) => anyhow!("{}", error.error),
            Err(error) => anyhow!("{error}"),
        };
        Err(self.describe(&error, "has failed"))
    }

    fn describe(&self, error: &anyhow::Error, what: &str) -> String {
        let why = match error.downcast_ref() {
            Some(ClientInitializeError::TransportError { error, .. }) => error.error.to_string(),
            _ => format!("{error:#}"),
        };
        format!("the MCP server {:?} {what}: {:.1000}", self.name, self.redact(&why))
    }

    fn redact(&self, message: &str) -> String {
        self.entry.as_ref().map_or_else(|_| message.to_owned(), |entry| entry.redact(message))
    }

    /// Closes its stdin or ends its session, and kills a process that outlasts that.
    pub(super) async fn stop(&self) {
        self.stopping.cancel();
        let Some(Connection { service, mut child }) = self.connection.lock().await.take() else {
            return;
        };
        let _ = timeout(STOP_TIME, service.cancel()).await;
        if let Some(child) = &mut child {
            let _ = timeout(STOP_TIME, child.wait()).await;
        }
    }
}

fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ClientInitializeError::JsonRpcError(_)))
}

impl Connection {
    async fn open(transport: &Transport, trust: &Trust, mode: ClientLifecycleMode) -> Result<Self> {
        let mut client = ClientConfig::default();
        client.client_info = Implementation::new("emberd", env!("CARGO_PKG_VERSION"));
        if matches!(mode, ClientLifecycleMode::Initialize) {
            client.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
        }
        let (command, args, env, cwd) = match transport {
            Transport::Stdio { command, args, env, cwd } => (command, args, env, cwd),
            Transport::Http { url, headers } => {
                // The client has the URL, which thus stays out of rmcp's logs.
                let config = StreamableHttpClientTransportConfig::with_uri("");
                let transport = StreamableHttpClientTransport::with_client(
                    HttpClient::new(url, headers, trust)?,
                    config,
                );
                return Ok(Self {
                    service: client.serve_with_lifecycle(transport, mode).await?,
                    child: None,
                });
            }
        };
        let mut process = Command::new(command);
        process.args(args).env_remove("EMBERD_API_KEY").envs(env.iter().cloned()).env(NESTED, "1");
        if let Some(cwd) = cwd {
            process.current_dir(cwd);
        }
        process.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = process.spawn().with_context(|| format!("cannot run {command:?}"))?;
        let (stdout, stdin) =
            child.stdout.take().zip(child.stdin.take()).context("it has no pipes")?;
        let transport = AsyncRwTransport::new_client(stdout, stdin).with_max_line_length(MAX_LINE);
        match client.serve_with_lifecycle(transport, mode).await.map_err(anyhow::Error::from) {
            Ok(service) => Ok(Self { service, child: Some(child) }),
            Err(error) if is_refusal(&error) => Err(error),
            Err(error) => match timeout(STOP_TIME, child.wait()).await {
                Ok(Ok(status)) => {
                    bail!("it has ended, with {status}; what it printed is in emberd's log")
                }
                _ => Err(error),
            },
        }
    }
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        if let Some((peer, id)) = self.0.take() {
            let cancelled = CancelledNotificationParam::new(Some(id), None);
            tokio::spawn(async move { peer.notify_cancelled(cancelled).await });
        }
    }
}
