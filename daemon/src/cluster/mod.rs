//! Replicas: a session lives on one, and the others pass its requests there.
//!
//! `members` keeps the set, with a `peer` for each address. `route` finds a session's replica by
//! what its `id` says or by asking, and `forward` passes the request over a `link`. At the other
//! end `answer` serves it. `claims` keep two replicas from making one session at once.
//!
//! Every front comes through a [`Node`], so none of them knows of any of this.

mod answer;
mod claims;
mod forward;
mod handshake;
mod id;
mod link;
mod members;
mod peer;
mod route;

use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use emberd_proto::api::{Failure, Reply, Request};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::claims::Claims;
use self::members::Members;
use self::peer::Me;
use self::route::{Replicas, Router};
use crate::service::{Api, Caller, RequestRecord, Service};
use crate::types::Streams;

/// This daemon, and the way to its replicas if it has any.
pub struct Node {
    pub service: Arc<Service>,
    replicas: Option<Arc<Replicas>>,
}

/// The service in this process, as one caller sees it.
struct Local(Arc<Node>, Caller);

#[async_trait]
impl Api for Local {
    async fn serve(&self, request: Request, streams: Streams) -> Result<Reply, Failure> {
        self.0.serve(&self.1, request, streams).await
    }
}

impl Node {
    pub fn alone(service: Arc<Service>) -> Self {
        Self { service, replicas: None }
    }

    /// Starts to answer the other replicas, if the settings name any, and greets them. They are
    /// asked to make no more sessions here once `stopping` is cancelled.
    pub async fn join(service: Arc<Service>, stopping: CancellationToken) -> Result<Self, Failure> {
        let all = service.settings();
        let Some(settings) = all.replicas.clone() else { return Ok(Self::alone(service)) };
        let address = SocketAddr::new(all.host, settings.port);
        let listener = TcpListener::bind(address).await.map_err(|error| {
            Failure::unavailable(format!("cannot listen for replicas on {address}: {error}"))
                .with_hint("set EMBERD_REPLICAS_PORT")
        })?;
        let me =
            Me { id: id::new_replica(), address, settings, has_joined: false.into(), stopping };
        tracing::info!(replica = %me.id, %address, "joining the replicas");
        service.tool_calls().id_suffix.get_or_init(|| id::suffix(me.id));
        let replicas = Arc::new(Replicas { members: Members::new(me), claims: Claims::default() });
        tokio::spawn(answer::accept(listener, service.clone(), replicas.clone()));
        replicas.members.refresh().await;
        let node = Self { service, replicas: Some(replicas.clone()) };
        tokio::spawn(async move { replicas.members.keep_fresh().await });
        Ok(node)
    }

    pub fn api(self: &Arc<Self>, caller: Caller) -> Arc<dyn Api> {
        Arc::new(Local(self.clone(), caller))
    }

    /// Serves a request on the replica that has its session, and records it.
    pub async fn serve(
        &self,
        caller: &Caller,
        request: Request,
        streams: Streams,
    ) -> Result<Reply, Failure> {
        let mut record = RequestRecord::begin(caller, &request);
        let answer = match &self.replicas {
            Some(replicas) if !matches!(request, Request::Run(_)) => {
                let router = Router { service: &self.service, replicas, caller };
                // Another replica knows the caller only by name, and a connection may outlast its key.
                match self.service.renew(caller) {
                    Ok(_) => Box::pin(router.serve(request, streams, &mut record)).await,
                    Err(failure) => Err(failure),
                }
            }
            _ => self.service.dispatch(caller, request, streams, &mut record).await,
        };
        record.end(answer)
    }

    /// Succeeds where this replica knows the others, and can run code.
    pub async fn ready(&self) -> Result<(), Failure> {
        self.service.check_open()?;
        self.replicas.iter().try_for_each(|replicas| replicas.members.check_joined())?;
        self.service.ready().await
    }
}
