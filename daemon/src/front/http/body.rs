//! Reads a request's body, within limits on its size and its pace.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::{FromRequest, Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use emberd_proto::units::Size;
use emberd_proto::{Failure, FailureKind};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout, timeout_at};

use super::error::{ApiError, Result};
use super::patient::STALL_TIME;
use crate::json;
use crate::pool::Owner;
use crate::ration::{Portion, Ration};
use crate::service::Caller;

/// For a body that is held in memory. A session's file is streamed, and bounded by its disk.
const MAX_BODY: u32 = 128 << 20;
/// For the bodies of all requests that have not been answered in full.
const ALL_BODIES: u32 = 512 << 20;
/// A body within this never waits. The limit on connections bounds their sum.
const SMALL_BODY: usize = 64 << 10;
const BODY_TIME: Duration = Duration::from_mins(10);

/// The memory for bodies.
#[derive(Clone)]
pub(super) struct Room(Arc<Ration>);

/// A body on its way in.
pub(super) struct Incoming {
    chunks: BodyDataStream,
    deadline: Instant,
}

/// A JSON body, whatever type it claims: `curl -d` claims a form. No body is an empty object.
pub(super) struct JsonBody<T>(pub(super) T);

impl Incoming {
    pub(super) fn new(body: Body) -> Self {
        Self { chunks: body.into_data_stream(), deadline: Instant::now() + BODY_TIME }
    }

    pub(super) async fn next(&mut self) -> Result<Option<Bytes>> {
        let deadline = self.deadline.min(Instant::now() + STALL_TIME);
        let Ok(chunk) = timeout_at(deadline, self.chunks.next()).await else {
            let why = format!("the body paused for {STALL_TIME:?}, or took {BODY_TIME:?} in all");
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "too_slow", why));
        };
        let broken = |error| Failure::invalid(format!("the body is broken: {error}")).into();
        chunk.transpose().map_err(broken)
    }
}

impl Room {
    pub(super) fn new() -> Self {
        Self(Ration::new(ALL_BODIES).into())
    }

    async fn read(&self, owner: &Owner, body: Body) -> Result<(Vec<u8>, Option<Portion>)> {
        let length = body.size_hint().exact().map_or(Ok(MAX_BODY), check_size)?;
        let (mut incoming, mut whole, mut portion) = (Incoming::new(body), Vec::new(), None);
        while let Some(chunk) = incoming.next().await? {
            let size = whole.len() + chunk.len();
            check_size(size as u64)?;
            // All at once: bodies that each held a part could wait for each other for ever.
            if size > SMALL_BODY && portion.is_none() {
                let began = Instant::now();
                portion = Some(self.reserve(owner, length).await?);
                incoming.deadline += began.elapsed();
            }
            whole.extend_from_slice(&chunk);
        }
        if let Some(portion) = &mut portion {
            portion.shrink_to(whole.len());
        }
        Ok((whole, portion))
    }

    async fn reserve(&self, owner: &Owner, bytes: u32) -> Result<Portion, Failure> {
        timeout(BODY_TIME, self.0.take(owner, bytes)).await.map_err(|_| {
            let all = Size(ALL_BODIES.into());
            Failure::unavailable(format!("other requests held the {all} for bodies for too long"))
        })
    }
}

/// Stands before every route that wants its body whole.
pub(super) async fn buffer(
    State(room): State<Room>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (parts, body) = request.into_parts();
    let caller: &Caller = parts.extensions.get().ok_or_else(|| Failure::internal("no caller"))?;
    let (whole, portion) = room.read(caller.owner(), body).await?;
    let response = next.run(Request::from_parts(parts, whole.into())).await;
    let Some(portion) = portion else { return Ok(response) };
    // A batch keeps its inputs for as long as it answers.
    let keep_portion = move |_: &_| _ = &portion;
    Ok(response.map(|body| Body::from_stream(body.into_data_stream().inspect(keep_portion))))
}

fn check_size(bytes: u64) -> Result<u32, Failure> {
    u32::try_from(bytes).ok().filter(|&bytes| bytes <= MAX_BODY).ok_or_else(|| {
        let message = format!("the body is over the limit of {}", Size(MAX_BODY.into()));
        Failure::new(FailureKind::TooLarge, message)
            .with_hint("split a batch, or upload a large file to a session")
    })
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let text = Bytes::from_request(request, state).await.map_err(Failure::internal)?;
        Ok(Self(json::parse(if text.is_empty() { b"{}" } else { &text })?))
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use futures_util::stream;

    use super::*;

    async fn read(room: &Room, body: impl Into<Body>) -> Result<Option<Portion>> {
        Ok(room.read(Caller::local().owner(), body.into()).await?.1)
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_body_waits_for_room_and_a_small_one_does_not() {
        let (room, large) = (Room(Ration::new(4 << 20).into()), || vec![0; 2 << 20]);
        let first = read(&room, large()).await.unwrap();
        let refused = read(&room, large()).await.unwrap_err();
        assert_eq!(refused.status, StatusCode::SERVICE_UNAVAILABLE);
        assert!(read(&room, "{}").await.unwrap().is_none());
        drop(first);
        read(&room, large()).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_may_neither_stall_nor_trickle_for_ever() {
        for (pause, patience) in [(2 * STALL_TIME, STALL_TIME), (STALL_TIME / 2, BODY_TIME)] {
            let drip = move |byte| async move {
                tokio::time::sleep(pause + Duration::from_secs(1)).await;
                io::Result::Ok(byte)
            };
            let began = Instant::now();
            let refused =
                read(&Room::new(), Body::from_stream(stream::repeat(" ").then(drip))).await;
            assert_eq!(refused.unwrap_err().status, StatusCode::REQUEST_TIMEOUT);
            assert_eq!(began.elapsed(), patience);
        }
    }

    #[tokio::test]
    async fn a_body_of_no_stated_length_is_bounded_too() {
        let endless = stream::repeat(Bytes::from(vec![0; 1 << 20])).map(io::Result::Ok);
        let refused = read(&Room::new(), Body::from_stream(endless)).await;
        assert_eq!(refused.unwrap_err().status, StatusCode::PAYLOAD_TOO_LARGE);
    }
}
