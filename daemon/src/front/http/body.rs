//! Reads a request's body, within limits on its size and its pace.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use emberd_proto::units::{MIB, Size};
use emberd_proto::{Failure, FailureKind};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::error::{ApiError, Result};
use super::patient::STALL_TIME;
use crate::json;

/// For a body that is held in memory. A session's file is streamed, and bounded by its disk.
const MAX_BODY: u64 = 128 * MIB;
const BODY_TIME: Duration = Duration::from_mins(10);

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

pub(super) async fn read(body: Body) -> Result<Vec<u8>> {
    check_size(body.size_hint().lower())?;
    let (mut incoming, mut whole) = (Incoming::new(body), Vec::new());
    while let Some(chunk) = incoming.next().await? {
        check_size((whole.len() + chunk.len()) as u64)?;
        whole.extend_from_slice(&chunk);
    }
    Ok(whole)
}

fn check_size(bytes: u64) -> Result<(), Failure> {
    if bytes <= MAX_BODY {
        return Ok(());
    }
    let message = format!("the body is over the limit of {}", Size(MAX_BODY));
    Err(Failure::new(FailureKind::TooLarge, message)
        .with_hint("split a batch, or upload a large file to a session"))
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let text = read(request.into_body()).await?;
        Ok(Self(json::parse(if text.is_empty() { b"{}" } else { &text })?))
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use futures_util::stream;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_body_may_neither_stall_nor_trickle_for_ever() {
        for (pause, patience) in [(2 * STALL_TIME, STALL_TIME), (STALL_TIME / 2, BODY_TIME)] {
            let drip = move |byte| async move {
                tokio::time::sleep(pause + Duration::from_secs(1)).await;
                io::Result::Ok(byte)
            };
            let began = Instant::now();
            let refused = read(Body::from_stream(stream::repeat(" ").then(drip))).await;
            assert_eq!(refused.unwrap_err().status, StatusCode::REQUEST_TIMEOUT);
            assert_eq!(began.elapsed(), patience);
        }
    }

    #[tokio::test]
    async fn a_body_of_no_stated_length_is_bounded_too() {
        let endless = stream::repeat(Bytes::from(vec![0; 1 << 20])).map(io::Result::Ok);
        let refused = read(Body::from_stream(endless)).await;
        assert_eq!(refused.unwrap_err().status, StatusCode::PAYLOAD_TOO_LARGE);
    }
}
