//! Answers that are sent piece by piece.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use serde::Serialize;

pub(super) const JSON: &str = "application/json";
pub(super) const NDJSON: &str = "application/x-ndjson";
pub(super) const SSE: &str = "text/event-stream";

/// The first of the `offered` media types that the request accepts by name.
pub(super) fn accepted(headers: &HeaderMap, offered: &[&'static str]) -> Option<&'static str> {
    let lists = headers.get_all(header::ACCEPT).iter().filter_map(|list| list.to_str().ok());
    let mut names = lists.flat_map(|list| list.split(',')).filter_map(|it| it.split(';').next());
    names.find_map(|name| offered.iter().copied().find(|it| it.eq_ignore_ascii_case(name.trim())))
}

/// Sends each item as it comes: as an event where `media_type` is [`SSE`], else as a line.
pub(super) fn respond(
    media_type: &'static str,
    items: impl Stream<Item: Serialize> + Send + 'static,
) -> Response {
    let (before, after) = if media_type == SSE { ("data: ", "\n\n") } else { ("", "\n") };
    let pieces = items.map(move |item| {
        let mut piece = Vec::from(before);
        serde_json::to_writer(&mut piece, &item).expect("it is plain data");
        piece.extend(after.as_bytes());
        Ok::<_, Infallible>(piece)
    });
    // The last header keeps nginx from holding the pieces back.
    let headers =
        [("content-type", media_type), ("cache-control", "no-store"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(pieces)).into_response()
}

/// Turns a stream's bytes into text, and keeps whole a character that comes in parts.
#[derive(Debug, Default)]
pub(super) struct Utf8 {
    unfinished: Vec<u8>,
}

impl Utf8 {
    pub(super) fn decode(&mut self, more: &[u8]) -> String {
        let mut bytes = std::mem::take(&mut self.unfinished);
        bytes.extend(more);
        let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
            self.unfinished = bytes.split_off(bytes.len() - tail.len());
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// What stands for a character that was never finished.
    pub(super) fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_the_same_however_its_bytes_are_cut() {
        let bytes = ["aé語🔥".as_bytes(), b"\xff\xe8\xaa!", "é".as_bytes(), b"\xf0\x9f"].concat();
        for size in 1..=bytes.len() {
            let mut utf8 = Utf8::default();
            let text: String = bytes.chunks(size).map(|chunk| utf8.decode(chunk)).collect();
            assert_eq!(text + &utf8.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}
