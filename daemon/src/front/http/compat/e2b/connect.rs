//! The streams of the Connect protocol, with its JSON codec. A message is a flag, a length and JSON.

use std::io;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use emberd_proto::api::Failure;
use futures_util::stream::unfold;
use futures_util::{Stream, StreamExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::codec::LengthDelimitedCodec;

use super::errors;
use crate::front::http::error::{ApiError, Result};
use crate::front::http::stream::Detached;
use crate::front::json;

pub(super) const STREAM: &str = "application/connect+json";
const HEADER_BYTES: usize = 5;
const LAST: u8 = 2;
/// Proxies close a connection that is silent for a minute.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// The one message of a request whose answer is a stream.
pub(super) struct Enveloped<T>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Enveloped<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let body = Bytes::from_request(request, state).await.map_err(Failure::internal)?;
        match body.split_at_checked(HEADER_BYTES) {
            Some(([0, ..], message)) => Ok(Self(json::parse(message)?)),
            _ => Err(Failure::invalid("the body is no uncompressed Connect message").into()),
        }
    }
}

/// Splits a request that is a stream into its messages.
pub(super) fn codec(max_bytes: usize) -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder()
        .length_field_offset(1)
        .num_skip(HEADER_BYTES)
        .max_frame_length(max_bytes)
        .new_codec()
}

pub(super) fn deadline(headers: &HeaderMap) -> Option<Duration> {
    let millis = headers.get("connect-timeout-ms")?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_millis(millis)).filter(|it| !it.is_zero())
}

pub(super) fn deadline_exceeded() -> ApiError {
    ApiError::new(axum::http::StatusCode::REQUEST_TIMEOUT, "too_slow", "the time limit was reached")
}

pub(super) fn envelope(message: &Value) -> Vec<u8> {
    with_header(0, message)
}

pub(super) fn end(error: Option<Value>) -> Vec<u8> {
    with_header(LAST, &error.map_or_else(|| json!({}), |error| json!({"error": error})))
}

fn with_header(flag: u8, message: &Value) -> Vec<u8> {
    let text = message.to_string();
    let length = u32::try_from(text.len()).expect("messages are small");
    [&[flag][..], &length.to_be_bytes(), text.as_bytes()].concat()
}

/// Sends each message as it comes, and `keep_alive` while none does. An error ends the stream.
pub(super) fn respond(
    messages: impl Stream<Item = Result<Value>> + Send + 'static,
    keep_alive: &Value,
) -> Response {
    let keep_alive = envelope(keep_alive);
    let pieces = unfold(Some(messages.boxed()), move |messages| {
        let keep_alive = keep_alive.clone();
        async move {
            let mut messages = messages?;
            Some(match timeout(KEEP_ALIVE, messages.next()).await {
                Err(_) => (keep_alive, Some(messages)),
                Ok(Some(Ok(message))) => (envelope(&message), Some(messages)),
                Ok(Some(Err(error))) => (end(Some(errors::in_stream(&error))), None),
                Ok(None) => (end(None), None),
            })
        }
    });
    let headers = [(header::CONTENT_TYPE.as_str(), STREAM), ("x-accel-buffering", "no")];
    (headers, Extension(Detached), Body::from_stream(pieces.map(io::Result::Ok))).into_response()
}
