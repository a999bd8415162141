//! Passes one request to another replica, with its input, its events and its cancellation.
//!
//! Nothing is buffered: a slow client holds the other replica back through TCP.

use std::future::pending;

use emberd_proto::codec::{self, CHUNK, FrameError, FrameReader};
use emberd_proto::replica::{FromPeer, ToPeer};
use emberd_proto::session::{SessionReply, SessionRequest};
use emberd_proto::{Event, Failure, FailureKind};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::io::AsyncWriteExt;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::members::Member;
use super::route::{lost, session_of, unexpected};
use crate::pool::Owner;
use crate::service::Exchange;

/// `None` where the replica did not take the request. Nothing of the exchange has then been used.
pub(super) async fn forward(
    Member { card, peer }: &Member,
    owner: &Owner,
    request: SessionRequest,
    Exchange { input, events, cancel }: &mut Exchange,
    evicted: &CancellationToken,
) -> Result<Option<SessionReply>, Failure> {
    let session = session_of(&request).unwrap_or_default().to_owned();
    let input = matches!(request, SessionRequest::WriteFile { .. }).then_some(input);
    let request = codec::encode(&ToPeer::Session { owner: owner.0.to_string(), request })
        .map_err(|error| Failure::new(FailureKind::TooLarge, error))?;
    let Some(mut link) = peer.link(card.id).await else { return Ok(None) };

    let mut outbound = Outbound { writer: &mut link.writer, is_mid_frame: false };
    let last = tokio::select! {
        biased;
        () = outbound.send(&request, input, events, cancel) => unreachable!("it never ends"),
        last = deliver(&mut link.reader, events) => last,
        () = peer.lapsed(card.id) => None,
        () = evicted.cancelled() => return Err(left_behind()),
    };
    let Some(last) = last else {
        if peer.standing().is_up(card.id) {
            peer.note_hang_up();
            peer.greet().await;
        }
        return Err(if peer.standing().may_be(card.id) { cut_off() } else { lost(&session) });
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
async fn deliver(
    reader: &mut FrameReader<OwnedReadHalf>,
    events: &mpsc::Sender<Event>,
) -> Option<FromPeer> {
    loop {
        match reader.next().await.ok()?? {
            // A client that is gone has cancelled the request.
            FromPeer::Event(event) => drop(events.send(event).await),
            last => return Some(last),
        }
    }
}

struct Outbound<'a> {
    writer: &'a mut OwnedWriteHalf,
    /// A reply can come early, and leave the link unfit for another request.
    is_mid_frame: bool,
}

impl Outbound<'_> {
    /// Never ends: what becomes of a link that fails is for its reader to say.
    async fn send(
        &mut self,
        request: &[u8],
        input: Option<&mut BoxStream<'static, Vec<u8>>>,
        events: &mpsc::Sender<Event>,
        cancel: &CancellationToken,
    ) {
        let _: Result<(), FrameError> = async {
            self.write(request).await?;
            if let Some(input) = input {
                self.upload(input, cancel).await?;
            }
            cancel.run_until_cancelled(events.closed()).await;
            self.write(&codec::encode(&ToPeer::Cancel)?).await
        }
        .await;
        pending::<()>().await;
    }

    async fn upload(
        &mut self,
        input: &mut BoxStream<'static, Vec<u8>>,
        cancel: &CancellationToken,
    ) -> Result<(), FrameError> {
        while let Some(bytes) = cancel.run_until_cancelled(input.next()).await.flatten() {
            for chunk in bytes.chunks(CHUNK) {
                self.write(&codec::encode(&ToPeer::Input(chunk.to_vec()))?).await?;
            }
        }
        // An input that was abandoned must not look whole, or half a file would be kept.
        if cancel.is_cancelled() {
            return Ok(());
        }
        self.write(&codec::encode(&ToPeer::InputEnd)?).await
    }

    async fn write(&mut self, frame: &[u8]) -> Result<(), FrameError> {
        self.is_mid_frame = true;
        self.writer.write_all(frame).await?;
        self.is_mid_frame = false;
        Ok(())
    }
}

fn cut_off() -> Failure {
    Failure::internal("the session's replica stopped answering; the request may have run in part")
}

/// Not `unavailable`, which would tell a balancer that nothing ran.
fn left_behind() -> Failure {
    Failure::internal("this replica stopped while passing the request on; it may have run in part")
}
