//! Serves the requests that other replicas pass here.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use emberd_proto::api::{Event, Failure, Frame, FromPeer, Request, SessionList, ToPeer};
use emberd_proto::codec::CHUNK;
use futures_util::{StreamExt, stream};
use tokio::io::{AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::link::{Link, Reader};
use super::peer::LINK_IDLE;
use super::route::{Permission, Replicas, Router};
use crate::service::{RequestRecord, RequestSource, Service};
use crate::telemetry::Front;
use crate::types::{Owner, Streams};

/// Connections that have yet to authenticate. Further ones wait in the kernel.
const MAX_HANDSHAKES: usize = 256;
/// Pieces of input that may wait for the sandbox.
const PENDING: usize = 8;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub(super) async fn accept(listener: TcpListener, service: Arc<Service>, replicas: Arc<Replicas>) {
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    while let Ok(handshake) = handshakes.clone().acquire_owned().await {
        let Ok((stream, from)) = listener.accept().await else {
            sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let (service, replicas) = (service.clone(), replicas.clone());
        tokio::spawn(async move {
            let settings = &replicas.members.me.settings;
            let proved = timeout(settings.timeout, Link::accept(stream, &settings.secret)).await;
            drop(handshake);
            let served = async { serve_link(proved??, &service, &replicas).await };
            if let Err(error) = served.await {
                tracing::debug!(%from, why = format!("{error:#}"), "closing a replica's link");
            }
        });
    }
}

async fn serve_link(mut link: Link, service: &Arc<Service>, replicas: &Replicas) -> Result<()> {
    let idle = 2 * LINK_IDLE + replicas.members.me.settings.timeout;
    while let Some(request) = timeout(idle, link.reader.next()).await?? {
        let last = match request {
            ToPeer::Greet(card) => {
                replicas.members.welcome(card);
                FromPeer::Card(replicas.members.me.card(&link))
            }
            ToPeer::Find { owner, sought } => {
                FromPeer::Found(replicas.has(service, &Owner(owner.into()), &sought))
            }
            ToPeer::List { owner, include_ended } => {
                let sessions = service.sessions().list(&Owner(owner.into()), include_ended);
                FromPeer::Reply(Ok(SessionList { sessions }.into()))
            }
            ToPeer::Request { owner, request } => {
                let owner = Owner(owner.into());
                let work = |streams| serve(service, replicas, &owner, request, streams);
                Box::pin(relay(&mut link, work)).await?;
                continue;
            }
            ToPeer::Input(_) | ToPeer::InputEnd | ToPeer::Cancel => continue,
            ToPeer::Unknown => FromPeer::Reply(Err(Failure::invalid("the request is unknown"))),
        };
        link.writer.send(last).await?;
    }
    Ok(())
}

/// The request has the rights and limits that this replica gives the key of that name.
async fn serve(
    service: &Arc<Service>,
    replicas: &Replicas,
    owner: &Owner,
    request: Request,
    streams: Streams,
) -> FromPeer {
    let Some(caller) = &service.caller_named(owner) else {
        let failure = Failure::unavailable("the session's replica does not know this key");
        return FromPeer::Reply(Err(failure.with_hint("give every replica the same keys")));
    };
    match (Router { service, replicas, caller }).permission(&request).await {
        Ok(Permission::Granted(_claim)) => {
            let caller =
                caller.clone().with_source(RequestSource::connection(Front::Replica, None).into());
            let mut record = RequestRecord::begin(&caller, &request);
            let answer = service.dispatch(&caller, request, streams, &mut record).await;
            FromPeer::Reply(record.end(answer))
        }
        Ok(Permission::Declined) => FromPeer::Declined,
        Err(failure) => FromPeer::Reply(Err(failure)),
    }
}

/// Does `work` to its end whatever becomes of the link, since work that is dropped costs a container.
async fn relay<F: Future<Output = FromPeer>>(
    Link { reader, writer, .. }: &mut Link,
    work: impl FnOnce(Streams) -> F,
) -> Result<()> {
    let ((pieces, mut input), cancel) = (mpsc::channel(PENDING), CancellationToken::new());
    let input = stream::poll_fn(move |context| input.poll_recv(context)).boxed();
    let (streams, events) = Streams::new(input, cancel.clone());
    let (work, version) = (work(streams), writer.version);
    let mut writer = BufWriter::with_capacity(CHUNK, &mut writer.stream);
    let (last, sent) = tokio::select! {
        biased;
        done = async { tokio::join!(biased; work, send_events(events, &mut writer, version)) } => done,
        () = listen(reader, pieces, &cancel) => unreachable!("it never ends"),
    };
    sent?;
    writer.write_all(&last.encode_as(version)?.context("its release is too old")?).await?;
    Ok(writer.flush().await?)
}

/// Events that come together leave together, and the last of them with the reply.
async fn send_events(
    mut events: mpsc::Receiver<Event>,
    writer: &mut (impl AsyncWrite + Unpin),
    version: u16,
) -> Result<()> {
    while let Some(event) = events.recv().await {
        writer.write_all(&FromPeer::Event(event).encode_as(version)?.unwrap_or_default()).await?;
        if events.is_empty() && !events.is_closed() {
            writer.flush().await?;
        }
    }
    Ok(())
}

/// Takes the input. Anything else, and the link's end, cancels the request.
async fn listen(reader: &mut Reader, pieces: mpsc::Sender<Bytes>, cancel: &CancellationToken) {
    let mut pieces = Some(pieces);
    loop {
        match (reader.next().await, &pieces) {
            (Ok(Some(ToPeer::Input(bytes))), Some(pieces)) => drop(pieces.send(bytes.into()).await),
            (Ok(Some(ToPeer::Unknown)), _) => {}
            (Ok(Some(ToPeer::InputEnd)), _) => pieces = None,
            _ => break,
        }
    }
    cancel.cancel();
    pending::<()>().await;
}
