//! Replicas: a session lives on one, and the others pass its requests there.
//!
//! `members` keeps the set, with a `peer` for each address. `route` finds a session's replica by
//! what its `id` says or by asking, and `forward` passes the request over a `link`. At the other
//! end `answer` serves it. `claims` keep two replicas from making one session at once.
//!
//! Every front comes through [`Service::session`], so none of them knows of any of this.

mod answer;
mod claims;
mod forward;
mod id;
mod link;
mod members;
mod peer;
mod route;

use std::net::SocketAddr;
use std::sync::Arc;

use emberd_proto::Failure;
use emberd_proto::session::{SessionReply, SessionRequest};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::claims::Claims;
use self::members::Members;
use self::peer::Me;
use self::route::Router;
use super::attempt::Attempt;
use super::{Caller, Exchange, Service};

pub(super) struct Replicas {
    members: Members,
    claims: Claims,
}

impl Service {
    /// Starts to answer the other replicas, if the settings name any, and greets them. They are
    /// asked to make no more sessions here once `stopping` is cancelled.
    pub async fn join_replicas(
        self: &Arc<Self>,
        stopping: CancellationToken,
    ) -> Result<(), Failure> {
        let settings = self.settings();
        let Some(terms) = settings.replicas.clone() else { return Ok(()) };
        let address = SocketAddr::new(settings.host, terms.port);
        let listener = TcpListener::bind(address).await.map_err(|error| {
            Failure::unavailable(format!("cannot listen for replicas on {address}: {error}"))
                .with_hint("set EMBERD_REPLICAS_PORT")
        })?;
        let me = Me { id: id::new_replica(), address, terms, has_joined: false.into(), stopping };
        tracing::info!(replica = %me.id, %address, "joining the replicas");
        let replicas = Replicas { members: Members::new(me), claims: Claims::default() };
        let replicas = self.replicas.get_or_init(|| replicas.into()).clone();
        tokio::spawn(answer::accept(listener, self.clone(), replicas.clone()));
        replicas.members.refresh().await;
        tokio::spawn(async move { replicas.members.keep_fresh().await });
        Ok(())
    }

    /// Serves the request on the replica that has its session.
    pub async fn session(
        &self,
        caller: &Caller,
        request: SessionRequest,
        exchange: Exchange,
    ) -> Result<SessionReply, Failure> {
        let mut attempt = Attempt::of_session(caller, &request);
        // Boxed, so that a connection that never has a session carries no room for one.
        let answer = Box::pin(async {
            let Some(replicas) = self.replicas.get() else {
                return self.session_here(caller, request, exchange, &mut attempt).await;
            };
            let _work = self.activity.begin()?;
            let router = Router { service: self, replicas, caller };
            Box::pin(router.serve(request, exchange, &mut attempt)).await
        })
        .await;
        attempt.end_session(answer)
    }

    /// Fails while this replica cannot know who the others are.
    pub(super) fn check_joined(&self) -> Result<(), Failure> {
        self.replicas.get().map_or(Ok(()), |replicas| replicas.members.check_joined())
    }
}
