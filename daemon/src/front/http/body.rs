//! Reads a request's body, within limits on its size and its pace.

use std::io;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::{FromRequest, Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use emberd_proto::api::{Failure, FailureKind};
use emberd_proto::units::{MIB, Size};
use futures_util::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::error::{ApiError, Result};
use super::stream::{Detached, PacedByClient};
use super::timeouts::STALL_TIME;
use crate::fair_semaphore::FairPermit;
use crate::front::json;
use crate::front::request_memory;
use crate::service::Caller;
use crate::spool::{self, Slice, Spool};
use crate::types::{Owner, ValueCounter};

/// For a body that is held in memory. A session's file is streamed, and bounded by its disk.
const MAX_BODY: u64 = 128 * MIB;
const BODY_TIME: Duration = Duration::from_mins(10);

/// How a body is parsed, which decides how much memory that takes.
#[derive(Clone, Copy)]
pub(super) enum Format {
    Bytes,
    /// Into a route's own types.
    Json,
    /// Into trees of values, several times over.
    Mcp,
}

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

impl Format {
    /// The memory that a body of `bytes` with this many JSON `values` takes.
    fn cost(self, bytes: u64, values: u64) -> Result<u64, Failure> {
        let (copies, max_values, bytes_each) = match self {
            Self::Bytes => return Ok(bytes),
            Self::Json => (1, 4_000_000, 64),
            Self::Mcp => (3, 50_000, 512),
        };
        if values > max_values {
            let message = format!("the body has over {max_values} JSON values");
            return Err(Failure::new(FailureKind::TooLarge, message));
        }
        Ok(copies * bytes + values * bytes_each)
    }
}

/// Spools the body, so that one that is slow to arrive holds no memory. Returns it with its cost.
async fn receive(owner: &Owner, body: Body, format: Format) -> Result<(Slice, u64)> {
    check_size(body.size_hint().lower())?;
    let (mut incoming, mut spool) = (Incoming::new(body), Spool::new(owner));
    let (mut values, mut cost) = (ValueCounter::default(), 0);
    while let Some(chunk) = incoming.next().await? {
        let size = spool.size() + chunk.len() as u64;
        check_size(size)?;
        values.add(&chunk);
        cost = format.cost(size, values.count)?;
        spool.append(&chunk)?;
    }
    Ok((spool.into(), cost))
}

/// The body, and the permit for the memory that it takes.
pub(super) async fn read_whole(
    owner: &Owner,
    body: Body,
    format: Format,
) -> Result<(Vec<u8>, Option<FairPermit>)> {
    let (spooled, cost) = receive(owner, body, format).await?;
    let memory = request_memory::reserve(owner, cost).await?;
    Ok((spooled.to_vec().map_err(Failure::internal)?, memory))
}

/// Runs before every route that wants its body whole.
pub(super) async fn buffer(
    State(format): State<Format>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (parts, body) = request.into_parts();
    let caller: &Caller = parts.extensions.get().ok_or_else(|| Failure::internal("no caller"))?;
    let owner = caller.owner().clone();
    let (whole, memory) = read_whole(&owner, body, format).await?;
    let response = next.run(Request::from_parts(parts, whole.into())).await;
    let is_small =
        response.body().size_hint().exact().is_some_and(|it| it <= spool::IN_MEMORY as u64);
    if is_small || response.extensions().get::<Detached>().is_some() {
        return Ok(response);
    }
    // The work goes on while the response streams, and so keeps the request.
    let is_paced = response.extensions().get::<PacedByClient>().is_some();
    Ok(response.map(|body| {
        let pieces = body.into_data_stream().inspect(move |_| _ = &memory);
        if is_paced {
            return Body::from_stream(pieces);
        }
        Body::from_stream(spool::read_ahead(&owner, pieces.map_err(io::Error::other).boxed()))
    }))
}

fn check_size(bytes: u64) -> Result<(), Failure> {
    if bytes <= MAX_BODY {
        return Ok(());
    }
    let message = format!("the body is over the limit of {}", Size(MAX_BODY));
    Err(Failure::new(FailureKind::TooLarge, message)
        .with_hint("split a batch, or upload a large file to a session"))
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
    use futures_util::stream;

    use super::*;

    async fn read(body: Body) -> Result<(Slice, u64)> {
        receive(&Owner::default(), body, Format::Json).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_may_neither_stall_nor_trickle_for_ever() {
        for (pause, limit) in [(2 * STALL_TIME, STALL_TIME), (STALL_TIME / 2, BODY_TIME)] {
            let drip = move |byte| async move {
                tokio::time::sleep(pause + Duration::from_secs(1)).await;
                io::Result::Ok(byte)
            };
            let began = Instant::now();
            let refused = read(Body::from_stream(stream::repeat(" ").then(drip))).await;
            assert_eq!(refused.unwrap_err().status, StatusCode::REQUEST_TIMEOUT);
            assert_eq!(began.elapsed(), limit);
        }
    }

    #[tokio::test]
    async fn a_body_of_no_stated_length_is_bounded_too() {
        let endless = stream::repeat(Bytes::from(vec![0; 1 << 20])).map(io::Result::Ok);
        let refused = read(Body::from_stream(endless)).await;
        assert_eq!(refused.unwrap_err().status, StatusCode::PAYLOAD_TOO_LARGE);
    }
}
