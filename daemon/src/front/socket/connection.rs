//! One client's requests, one after another.

use std::sync::Arc;

use emberd_proto::api::{
    Failure, FailureKind, Reply, Request, ServerFrame, StopWhen, Stopping, Tether,
};

use super::access::Role;
use super::frames::{Frames, Hangup};
use super::relay::relay;
use crate::front::Exit;
use crate::front::daemon::Daemon;
use crate::service::{Caller, RequestSource, TetherGuard};
use crate::telemetry::{Ending, Front, Peer};

/// Answers a client until it leaves. Returns the connection of one that has stopped the daemon.
pub(in crate::front) async fn serve(
    daemon: &Daemon,
    greeted: Result<Frames, Failure>,
    role: Role,
    caller: Caller,
    peer: Option<Peer>,
) -> Option<Frames> {
    let source = Arc::new(RequestSource::connection(Front::Socket, peer));
    let caller = caller.with_source(source.clone());
    let frames = greeted.inspect_err(|why| source.end_early("connection", why.into())).ok()?;
    let mut connection = Connection { daemon, frames, role, caller, tether: None, stopper: false };
    while !connection.stopper {
        if let Err(hangup) = connection.serve_request().await {
            if let Hangup::Refused(why @ Failure { kind: FailureKind::Protocol, .. }) = &hangup {
                source.end_early("connection", why.into());
            }
            // A restart closes the connection, and its client resumes the tether afterwards.
            if daemon.stopping.exit().is_some_and(|exit| exit != Exit::Stop)
                && let Some(tether) = connection.tether.take()
            {
                tether.disarm();
            }
            connection.frames.close(hangup).await;
            return None;
        }
    }
    Some(connection.frames)
}

struct Connection<'a> {
    daemon: &'a Daemon,
    frames: Frames,
    role: Role,
    caller: Caller,
    tether: Option<TetherGuard>,
    stopper: bool,
}

impl Connection<'_> {
    async fn serve_request(&mut self) -> Result<(), Hangup> {
        let request = tokio::select! {
            biased;
            () = self.daemon.stopping.token.cancelled() => {
                return Err(Hangup::Refused(Failure::unavailable("the daemon is stopping")));
            }
            request = self.frames.inbound.next_request() => request?,
        };
        self.caller = self.daemon.node.service.renew(&self.caller).map_err(|why| {
            self.caller.source().end_early("connection", (&why).into());
            Hangup::Refused(why)
        })?;
        let subject = match request {
            Request::Stop(_) => Some("stop"),
            Request::Restart(_) => Some("restart"),
            _ => None,
        };
        let answer = self.answer(request).await?;
        if let Some(subject) = subject {
            let ending = answer.as_ref().map_or_else(Into::into, |_| Ending::Done);
            self.caller.source().end_early(subject, ending);
        }
        self.frames.finish(answer.map_or_else(ServerFrame::Failed, ServerFrame::Reply)).await
    }

    /// A failure leaves the connection open; a hang-up does not.
    async fn answer(&mut self, request: Request) -> Result<Result<Reply, Failure>, Hangup> {
        let (node, caller) = (&self.daemon.node, &self.caller);
        Ok(match request {
            Request::OpenTether(_) => {
                let open = || node.service.sessions().tether(caller.owner());
                Ok(Tether { id: self.tether.get_or_insert_with(open).id() }.into())
            }
            Request::ResumeTether(_) if self.tether.is_some() => {
                Err(Failure::invalid("this connection has a tether already"))
            }
            Request::ResumeTether(it) => {
                let resumed = node.service.sessions().resume_tether(caller.owner(), it.id);
                resumed.map(|tether| Tether { id: self.tether.insert(tether).id() }.into())
            }
            Request::GetStatus(_) => {
                let mut status = self.daemon.status();
                if self.role == Role::Remote {
                    status.settings.clear();
                    status.pools.retain(|pool| caller.may_use(&pool.profile));
                }
                Ok(status.into())
            }
            Request::Stop(_) | Request::Restart(_) if self.role != Role::Owner => {
                Err(Failure::invalid("only the daemon's own user may stop it"))
            }
            Request::Stop(stop) => self.stop(stop.when, Exit::Stop),
            Request::Restart(restart) => self.stop(restart.when, self.daemon.way_to_restart()),
            request => {
                relay(&mut self.frames, |streams| node.serve(caller, request, streams)).await?
            }
        })
    }

    fn stop(&mut self, when: StopWhen, exit: Exit) -> Result<Reply, Failure> {
        self.daemon.stop(when, exit)?;
        self.stopper = true;
        Ok(Stopping {}.into())
    }
}
