//! One client's requests, one after another.

use std::sync::Arc;

use emberd_proto::handshake::MAGIC;
use emberd_proto::socket::{ClientFrame, ServerFrame};
use emberd_proto::{Failure, FailureKind};
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::access::{self, Role};
use super::relay::relay;
use super::server::Daemon;
use super::wire::{HANDSHAKE_TIME, Hangup, Wire};
use crate::front::http::Transport;
use crate::service::{Arrival, Caller, Tether};
use crate::telemetry::{Ending, Front, Peer};

/// Answers a client until it leaves. Returns the connection of one that has stopped the daemon,
/// since it takes the close to mean that the daemon is gone.
pub(super) async fn attend(daemon: &Daemon, stream: UnixStream, role: Role) -> Option<Wire> {
    let peer = access::peer(&stream);
    let (mut reader, writer) = stream.into_split();
    let first = timeout(HANDSHAKE_TIME, reader.read_u8()).await.ok()?.ok()?;
    let reader = std::io::Cursor::new([first]).chain(reader);
    if first != MAGIC[0] {
        attend_http(daemon, io::join(reader, writer), (Transport::Socket, peer)).await;
        return None;
    }
    let greeted = Wire::open(reader, writer).await;
    Box::pin(converse(daemon, greeted, role, (Caller::local(), peer))).await
}

/// Answers a client that speaks HTTP, and goes on in frames if it switches to them.
pub(super) async fn attend_http(
    daemon: &Daemon,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    (transport, peer): (Transport, Option<Peer>),
) {
    let Some((stream, caller)) =
        daemon.api.attend(stream, (transport, peer), &daemon.drained).await
    else {
        return;
    };
    let (reader, writer) = io::split(stream);
    let greeted = Wire::open(reader, writer).await;
    // Boxed, so that the many connections that never switch stay small.
    Box::pin(converse(daemon, greeted, Role::Remote, (caller, peer))).await;
}

async fn converse(
    daemon: &Daemon,
    greeted: Result<Wire, Failure>,
    role: Role,
    (caller, peer): (Caller, Option<Peer>),
) -> Option<Wire> {
    let arrival = Arc::new(Arrival::connection(Front::Socket, peer));
    let caller = caller.arriving(arrival.clone());
    let wire = greeted.inspect_err(|why| arrival.end_early("connection", why.into())).ok()?;
    let mut connection = Connection { daemon, wire, role, caller, tether: None, stopper: false };
    while !connection.stopper {
        if let Err(hangup) = connection.serve_request().await {
            if let Hangup::Refused(why @ Failure { kind: FailureKind::Protocol, .. }) = &hangup {
                arrival.end_early("connection", why.into());
            }
            connection.wire.close(hangup).await;
            return None;
        }
    }
    Some(connection.wire)
}

struct Connection<'a> {
    daemon: &'a Daemon,
    wire: Wire,
    role: Role,
    caller: Caller,
    tether: Option<Tether>,
    stopper: bool,
}

impl Connection<'_> {
    async fn serve_request(&mut self) -> Result<(), Hangup> {
        let request = tokio::select! {
            biased;
            () = self.daemon.stopping.cancelled() => {
                return Err(Hangup::Refused(Failure::unavailable("the daemon is stopping")));
            }
            request = self.wire.inbound.next_request() => request?,
        };
        self.caller = self.daemon.service.renew(&self.caller).map_err(|why| {
            self.caller.arrival().end_early("connection", (&why).into());
            Hangup::Refused(why)
        })?;
        let is_stop = matches!(request, ClientFrame::Stop(_));
        let last = self.answer(request).await?.unwrap_or_else(ServerFrame::Failed);
        if is_stop {
            let ending =
                if let ServerFrame::Failed(why) = &last { why.into() } else { Ending::Done };
            self.caller.arrival().end_early("stop", ending);
        }
        self.wire.finish(&last).await
    }

    /// The frame that ends `request`. A failure leaves the connection open; a hang-up does not.
    async fn answer(
        &mut self,
        request: ClientFrame,
    ) -> Result<Result<ServerFrame, Failure>, Hangup> {
        let (service, caller) = (&self.daemon.service, &self.caller);
        Ok(match request {
            ClientFrame::Run(request) => {
                let run = |exchange| service.run(caller, request, exchange);
                relay(&mut self.wire, run).await?.map(ServerFrame::Finished)
            }
            ClientFrame::RunInBatch(request) => {
                let caller = caller.in_batch();
                let run = |exchange| service.run(&caller, request, exchange);
                relay(&mut self.wire, run).await?.map(ServerFrame::Finished)
            }
            ClientFrame::Session(request) => {
                let work = |exchange| service.session(caller, request, exchange);
                relay(&mut self.wire, work).await?.map(ServerFrame::Session)
            }
            ClientFrame::Tether => {
                let tether = self.tether.get_or_insert_with(|| service.tether(caller));
                Ok(ServerFrame::Tether(tether.id()))
            }
            ClientFrame::Status if self.role == Role::Remote => {
                let mut status = self.daemon.status();
                status.settings.clear();
                status.pools.retain(|pool| caller.may_use(&pool.profile));
                Ok(ServerFrame::Status(status))
            }
            ClientFrame::Status => Ok(ServerFrame::Status(self.daemon.status())),
            ClientFrame::Stop(_) if self.role != Role::Owner => {
                Err(Failure::new(FailureKind::Invalid, "only the daemon's own user may stop it"))
            }
            ClientFrame::Stop(when) => self.daemon.stop(when).map(|()| {
                self.stopper = true;
                ServerFrame::Done
            }),
            ClientFrame::Input(_) | ClientFrame::InputEnd | ClientFrame::Cancel => {
                unreachable!("these start no request")
            }
        })
    }
}
