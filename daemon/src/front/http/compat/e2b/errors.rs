//! emberd's refusals, in the forms from which E2B's clients choose their exceptions.

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::connect;
use crate::front::http::error::{ApiError, ErrorBody};

pub(super) fn unsupported(why: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "unsupported", why)
}

pub(super) async fn of_cloud(request: Request, next: Next) -> Response {
    reword(next.run(request).await, |status, error| {
        let status = if status == StatusCode::GONE { StatusCode::NOT_FOUND } else { status };
        plain(status, &error.text())
    })
}

pub(super) async fn of_sandbox(request: Request, next: Next) -> Response {
    let is_rpc = request.uri().path().contains('.');
    let is_stream =
        request.headers().get(header::CONTENT_TYPE).is_some_and(|it| it == connect::STREAM);
    reword(next.run(request).await, |status, error| {
        let (status, code, message) = classify(status, error);
        let error = json!({"code": code, "message": message});
        if is_stream && status != StatusCode::UNAUTHORIZED {
            ([(header::CONTENT_TYPE, connect::STREAM)], connect::end(Some(error))).into_response()
        } else if is_rpc {
            (status, Json(error)).into_response()
        } else {
            plain(status, &message)
        }
    })
}

/// The error that ends a stream.
pub(super) fn in_stream(ApiError { status, body }: &ApiError) -> Value {
    let (_, code, message) = classify(*status, body);
    json!({"code": code, "message": message})
}

/// Whether the sandbox has ended or is paused.
pub(super) fn is_not_running(ApiError { status, body }: &ApiError) -> bool {
    classify(*status, body).0 == StatusCode::BAD_GATEWAY
}

fn plain(status: StatusCode, message: &str) -> Response {
    (status, Json(json!({"code": status.as_u16(), "message": message}))).into_response()
}

/// Keeps the extensions, from which the request is recorded.
fn reword(
    mut response: Response,
    word: impl FnOnce(StatusCode, &ErrorBody) -> Response,
) -> Response {
    let Some(error) = response.extensions_mut().remove::<ErrorBody>() else { return response };
    let mut reworded = word(response.status(), &error);
    if !matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::CONFLICT) {
        // The body may be unread, which ends the connection. Clients would not notice in time.
        reworded.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    *reworded.extensions_mut() = std::mem::take(response.extensions_mut());
    reworded
}

/// The status for plain HTTP, the code for Connect, and the message.
fn classify(status: StatusCode, error: &ErrorBody) -> (StatusCode, &'static str, String) {
    let (status, code) = match (status.as_u16(), error.errno()) {
        // What is missing inside a session has an errno, so these are about the session itself.
        (404 | 410, None) => {
            let why =
                format!("the sandbox was killed or reached its end of life ({})", error.text());
            return not_running(&why);
        }
        (_, Some("EHOSTDOWN")) => return not_running("it is paused"),
        (404, _) | (_, Some("ESRCH")) => (StatusCode::NOT_FOUND, "not_found"),
        (_, Some("EEXIST")) => (status, "already_exists"),
        (_, Some("ENOSPC" | "EDQUOT")) => (StatusCode::INSUFFICIENT_STORAGE, "out_of_range"),
        (400 | 413, _) => (status, "invalid_argument"),
        (401, _) => (status, "unauthenticated"),
        (403, _) => (status, "permission_denied"),
        (408, _) => (status, "deadline_exceeded"),
        (409 | 422, _) => (status, "failed_precondition"),
        (429, _) => (status, "resource_exhausted"),
        (501, _) => (status, "unimplemented"),
        _ => (status, "internal"),
    };
    (status, code, error.text())
}

fn not_running(why: &str) -> (StatusCode, &'static str, String) {
    // Clients look for these words.
    (StatusCode::BAD_GATEWAY, "unavailable", format!("The sandbox was not found: {why}"))
}
