//! Bytes between a body and a sandbox, which are never held whole.

use std::future::pending;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use emberd_proto::api::{Event, Failure, Operation, ReadFile, Step};
use futures_util::StreamExt;
use futures_util::stream::{try_unfold, unfold};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use tokio::sync::oneshot;

use super::body::Incoming;
use super::error::Result;
use super::requester::Requester;

pub(super) const BYTES: &str = "application/octet-stream";
/// All that could mean something in a header.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// Makes a request whose input is `body`.
pub(super) async fn upload<O: Operation>(
    requester: &Requester,
    request: O,
    body: Body,
) -> Result<O::Reply> {
    // A body that breaks must not look like one that ends, or half a file would be kept.
    let (report, broken) = oneshot::channel();
    let input = unfold((Incoming::new(body), report), |(mut incoming, report)| async {
        match incoming.next().await {
            Ok(chunk) => Some((chunk?, (incoming, report))),
            Err(error) => {
                let _ = report.send(error);
                pending().await
            }
        }
    });
    let mut call = requester.api.start_with(request, input.fuse().boxed());
    tokio::select! {
        Ok(error) = broken => Err(error),
        reply = call.reply() => Ok(reply?),
    }
}

pub(super) async fn download(requester: &Requester, request: ReadFile) -> Result<Response> {
    let name = request.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let disposition = format!("attachment; filename*=UTF-8''{}", percent_encode(name, ESCAPED));
    let mut call = requester.api.start(request);
    let Step::Event(Event::File { size, .. }) = call.next().await? else {
        return Err(Failure::internal("the sandbox sent no file").into());
    };
    let chunks = try_unfold(call, |mut call| async {
        call.next().await.map(|step| match step {
            Step::Event(Event::FileData(bytes)) => Some((bytes, call)),
            _ => None,
        })
    });
    // Whatever the file holds, a browser must not show it as a page of the daemon's.
    let headers = [
        (header::CONTENT_TYPE, BYTES.to_owned()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
        (header::CONTENT_DISPOSITION, disposition),
        (header::CONTENT_LENGTH, size.to_string()),
    ];
    Ok((headers, Body::from_stream(chunks)).into_response())
}
