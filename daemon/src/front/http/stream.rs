//! Answers that may be large, or are sent piece by piece.

use std::io;

use axum::Extension;
use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use emberd_proto::api::Failure;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::error::Result;
use crate::front::json;
use crate::spool::Slice;
use crate::types::Owner;

pub(super) const JSON: &str = "application/json";
pub(super) const NDJSON: &str = "application/x-ndjson";
pub(super) const SSE: &str = "text/event-stream";

/// The first of the `offered` media types that the request accepts by name.
pub(super) fn accepted(headers: &HeaderMap, offered: &[&'static str]) -> Option<&'static str> {
    let lists = headers.get_all(header::ACCEPT).iter().filter_map(|list| list.to_str().ok());
    let mut names = lists.flat_map(|list| list.split(',')).filter_map(|it| it.split(';').next());
    names.find_map(|name| offered.iter().copied().find(|it| it.eq_ignore_ascii_case(name.trim())))
}

/// Marks a response that holds nothing of its request, such as one that waits whole in a spool.
#[derive(Clone)]
pub(super) struct Detached;

/// Marks a streamed response whose work should go no faster than its client reads.
#[derive(Clone)]
pub(super) struct PacedByClient;

/// For an answer whose size a sandbox decides.
pub(super) async fn json(
    owner: &Owner,
    value: impl Serialize + Send + 'static,
) -> Result<Response> {
    let text = json::render(owner, value, ["", ""]).await?;
    let length = text.size().to_string();
    let headers = [(header::CONTENT_TYPE, JSON), (header::CONTENT_LENGTH, &length)];
    Ok((headers, Extension(Detached), Body::from_stream(stream::iter(text.chunks())))
        .into_response())
}

/// `value` as an event where `media_type` is [`SSE`], else as a line.
pub(super) async fn item(
    owner: &Owner,
    media_type: &str,
    value: impl Serialize + Send + 'static,
) -> Result<Slice, Failure> {
    json::render(owner, value, if media_type == SSE { ["data: ", "\n\n"] } else { ["", "\n"] })
        .await
}

/// Sends each item as it comes. A failure breaks the response off.
pub(super) fn respond(
    media_type: &'static str,
    items: impl Stream<Item = Result<Slice, Failure>> + Send + 'static,
) -> Response {
    let items = items.map_err(io::Error::other).map_ok(|item| stream::iter(item.chunks()));
    // The last header keeps nginx from holding the pieces back.
    let headers =
        [("content-type", media_type), ("cache-control", "no-store"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(items.try_flatten().boxed())).into_response()
}
