//! Passes one request to another replica, with its input, its events and its cancellation.
//!
//! Nothing is buffered: a slow client holds the other replica back through TCP.

use std::future::pending;

use emberd_proto::api::{Event, Failure, FailureKind, Frame, FromPeer, Reply, Request, ToPeer};
use emberd_proto::codec::{CHUNK, FrameError};
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::link::{Reader, Writer};
use super::members::Member;
use crate::types::{Input, Owner, Streams};

/// `None` where the replica did not take the request. The streams are then unused.
pub(super) async fn forward(
    Member { card, peer }: &Member,
    owner: &Owner,
    request: Request,
    Streams { input, events, cancel }: &mut Streams,
    evicted: &CancellationToken,
) -> Result<Option<Reply>, Failure> {
    let session = request.session().unwrap_or_default().to_owned();
    let input = request.has_input().then_some(input);
    let Some(mut link) = peer.link(card.id).await else { return Ok(None) };
    let request = ToPeer::Request { owner: owner.0.to_string(), request }
        .encode_as(link.writer.version)
        .map_err(|error| Failure::new(FailureKind::TooLarge, error))?
        .ok_or_else(too_old)?;

    let mut outbound = Outbound { writer: &mut link.writer, is_mid_frame: false };
    let last = tokio::select! {
        biased;
        () = outbound.send(&request, input, events, cancel) => unreachable!("it never ends"),
        last = deliver(&mut link.reader, events) => last,
        () = peer.until_down(card.id) => None,
        () = evicted.cancelled() => return Err(stopped_here()),
    };
    let Some(last) = last else {
        if peer.state().is_up(card.id) {
            peer.note_hang_up();
            peer.greet().await;
        }
        return Err(if peer.state().may_be(card.id) { cut_off() } else { lost(&session) });
    };
    if !outbound.is_mid_frame {
        peer.keep(link, card.id);
    }
    match last {
        FromPeer::Reply(reply) => reply.map(Some),
        FromPeer::Declined => {
            // Its card may have changed.
            peer.greet().await;
            Ok(None)
        }
        _ => Err(unexpected()),
    }
}

/// Passes on events, and returns the frame that follows them. `None` where the link breaks.
async fn deliver(reader: &mut Reader, events: &mpsc::Sender<Event>) -> Option<FromPeer> {
    loop {
        match reader.next().await.ok()?? {
            FromPeer::Event(Event::Unknown) | FromPeer::Unknown => {}
            // A client that is gone has cancelled the request.
            FromPeer::Event(event) => drop(events.send(event).await),
            last => return Some(last),
        }
    }
}

struct Outbound<'a> {
    writer: &'a mut Writer,
    /// A reply can come early, and leave the link unfit for another request.
    is_mid_frame: bool,
}

impl Outbound<'_> {
    /// Never ends. A link that fails is reported by its reader.
    async fn send(
        &mut self,
        request: &[u8],
        input: Option<&mut Input>,
        events: &mpsc::Sender<Event>,
        cancel: &CancellationToken,
    ) {
        let _: Result<(), FrameError> = async {
            self.write(request).await?;
            if let Some(input) = input {
                self.upload(input, cancel).await?;
            }
            cancel.run_until_cancelled(events.closed()).await;
            self.write_frame(ToPeer::Cancel).await
        }
        .await;
        pending::<()>().await;
    }

    async fn upload(
        &mut self,
        input: &mut Input,
        cancel: &CancellationToken,
    ) -> Result<(), FrameError> {
        while let Some(bytes) = cancel.run_until_cancelled(input.next()).await.flatten() {
            for chunk in bytes.chunks(CHUNK) {
                self.write_frame(ToPeer::Input(chunk.to_vec())).await?;
            }
        }
        // An input that was abandoned must not look whole, or half a file would be kept.
        if cancel.is_cancelled() {
            return Ok(());
        }
        self.write_frame(ToPeer::InputEnd).await
    }

    async fn write_frame(&mut self, frame: ToPeer) -> Result<(), FrameError> {
        self.write(&frame.encode_as(self.writer.version)?.unwrap_or_default()).await
    }

    async fn write(&mut self, frame: &[u8]) -> Result<(), FrameError> {
        self.is_mid_frame = true;
        self.writer.stream.write_all(frame).await?;
        self.writer.stream.flush().await?;
        self.is_mid_frame = false;
        Ok(())
    }
}

fn too_old() -> Failure {
    Failure::unavailable("the session's replica is of an earlier release, which cannot do this")
        .with_hint("make a new session once every replica has been upgraded")
}

fn cut_off() -> Failure {
    Failure::internal("the session's replica stopped answering; the request may have run in part")
}

/// Not `unavailable`, which would tell a balancer that nothing ran.
fn stopped_here() -> Failure {
    Failure::internal("this replica stopped while passing the request on; it may have run in part")
}

pub(super) fn lost(id: &str) -> Failure {
    let message = format!(
        "the session {id:?} was lost: its replica stopped; its variables and files are gone"
    );
    Failure::new(FailureKind::Expired, message)
        .with_hint("make a new session, and run its earlier code again")
}

pub(super) fn unexpected() -> Failure {
    Failure::internal("a replica gave an answer of the wrong kind")
}
