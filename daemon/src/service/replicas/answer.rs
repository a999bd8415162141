//! Serves the requests that other replicas pass here.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use emberd_proto::codec::{self, CHUNK, FrameReader};
use emberd_proto::replica::{FromPeer, ToPeer};
use emberd_proto::session::{SessionReply, SessionRequest};
use emberd_proto::{Event, Failure};
use futures_util::{StreamExt, stream};
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::net::TcpListener;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Replicas;
use super::link::Link;
use super::peer::LINK_IDLE;
use super::route::{Leave, Router};
use crate::pool::Owner;
use crate::service::attempt::{Arrival, Attempt};
use crate::service::{Exchange, Service};
use crate::telemetry::Front;

/// Connections that have yet to prove themselves. Further ones wait in the kernel.
const MAX_STRANGERS: usize = 256;
/// Events, or pieces of a file, that may wait for the slower side.
const PENDING: usize = 8;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub(super) async fn accept(listener: TcpListener, service: Arc<Service>, replicas: Arc<Replicas>) {
    let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
    while let Ok(stranger) = strangers.clone().acquire_owned().await {
        let Ok((stream, from)) = listener.accept().await else {
            sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let (service, replicas) = (service.clone(), replicas.clone());
        tokio::spawn(async move {
            let terms = &replicas.members.me.terms;
            let proved = timeout(terms.timeout, Link::accept(stream, &terms.secret)).await;
            drop(stranger);
            let attended = async { attend(proved??, &service, &replicas).await };
            if let Err(error) = attended.await {
                tracing::debug!(%from, why = format!("{error:#}"), "closing a replica's link");
            }
        });
    }
}

async fn attend(mut link: Link, service: &Service, replicas: &Replicas) -> Result<()> {
    let patience = 2 * LINK_IDLE + replicas.members.me.terms.timeout;
    while let Some(request) = timeout(patience, link.reader.next()).await?? {
        let last = match request {
            ToPeer::Greet(card) => {
                replicas.members.welcome(card);
                FromPeer::Card(replicas.members.me.card(&link)?)
            }
            ToPeer::Find { owner, sought } => {
                FromPeer::Found(replicas.has(service, &Owner(owner.into()), &sought))
            }
            ToPeer::List { owner, include_ended } => {
                let sessions = service.sessions.list(&Owner(owner.into()), include_ended);
                FromPeer::Reply(Ok(SessionReply::Sessions(sessions)))
            }
            ToPeer::Session { owner, request } => {
                let owner = Owner(owner.into());
                let work = |exchange| serve(service, replicas, &owner, request, exchange);
                Box::pin(relay(&mut link, work)).await?;
                continue;
            }
            ToPeer::Input(_) | ToPeer::InputEnd | ToPeer::Cancel => continue,
        };
        codec::write(&mut link.writer, &last).await?;
    }
    Ok(())
}

/// The request has the rights and limits that this replica gives the key of that name.
async fn serve(
    service: &Service,
    replicas: &Replicas,
    owner: &Owner,
    request: SessionRequest,
    exchange: Exchange,
) -> FromPeer {
    let Some(caller) = &service.keys.named(owner) else {
        let failure = Failure::unavailable("the session's replica does not know this key");
        return FromPeer::Reply(Err(failure.with_hint("give every replica the same keys")));
    };
    match (Router { service, replicas, caller }).leave(&request).await {
        Ok(Leave::Granted(_claim)) => {
            let caller = caller.clone().arriving(Arrival::connection(Front::Replica, None).into());
            let mut attempt = Attempt::of_session(&caller, &request);
            let answer = service.session_here(&caller, request, exchange, &mut attempt).await;
            FromPeer::Reply(attempt.end_session(answer))
        }
        Ok(Leave::Declined) => FromPeer::Declined,
        Err(failure) => FromPeer::Reply(Err(failure)),
    }
}

/// Does `work` to its end whatever becomes of the link, since work that is dropped costs a container.
async fn relay<F: Future<Output = FromPeer>>(
    Link { reader, writer }: &mut Link,
    work: impl FnOnce(Exchange) -> F,
) -> Result<()> {
    let ((pieces, mut input), (sender, events)) = (mpsc::channel(PENDING), mpsc::channel(PENDING));
    let input = stream::poll_fn(move |context| input.poll_recv(context)).boxed();
    let cancel = CancellationToken::new();
    let work = work(Exchange { input, events: sender, cancel: cancel.clone() });
    let mut writer = BufWriter::with_capacity(CHUNK, writer);
    let (last, sent) = tokio::select! {
        biased;
        done = async { tokio::join!(biased; work, send_events(events, &mut writer)) } => done,
        () = listen(reader, pieces, &cancel) => unreachable!("it never ends"),
    };
    sent?;
    codec::write(&mut writer, &last).await?;
    Ok(writer.flush().await?)
}

/// Events that come together leave together, and the last of them with the reply.
async fn send_events(
    mut events: mpsc::Receiver<Event>,
    writer: &mut BufWriter<&mut OwnedWriteHalf>,
) -> Result<()> {
    while let Some(event) = events.recv().await {
        codec::write(writer, &FromPeer::Event(event)).await?;
        if events.is_empty() && !events.is_closed() {
            writer.flush().await?;
        }
    }
    Ok(())
}

/// Takes the input. Anything else, and the link's end, cancels the request.
async fn listen(
    reader: &mut FrameReader<OwnedReadHalf>,
    pieces: mpsc::Sender<Vec<u8>>,
    cancel: &CancellationToken,
) {
    let mut pieces = Some(pieces);
    loop {
        match (reader.next().await, &pieces) {
            (Ok(Some(ToPeer::Input(bytes))), Some(pieces)) => drop(pieces.send(bytes).await),
            (Ok(Some(ToPeer::InputEnd)), _) => pieces = None,
            _ => break,
        }
    }
    cancel.cancel();
    pending::<()>().await;
}
