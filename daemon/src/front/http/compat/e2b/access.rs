//! Which sandbox a request is for, and whether it may. Clients send the API key only to the cloud's
//! API. To a sandbox they send the token that they got from there, or a signature made with it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine as _};
use emberd_proto::api::{Failure, FailureKind, GetSession};
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use uuid::fmt::Hyphenated;

use crate::cluster::Node;
use crate::front::http::authentication::identify;
use crate::front::http::compat::query;
use crate::front::http::error::{ApiError, ErrorBody, Result};
use crate::front::http::requester::Requester;
use crate::service::{Caller, Service, check_id};

/// What E2B calls the sandbox's user.
pub(super) const USER: &str = "user";

/// A signature may be tried on every session before anyone is known, so that gets one thread at most.
static SIGNATURE_CHECKS: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// The session that a request has shown the token of, and its owner's way to the service.
pub(super) struct Sandbox {
    pub(super) id: String,
    pub(super) requester: Requester,
}

#[derive(Clone)]
struct SessionId(String);

#[derive(Deserialize)]
struct SignedQuery {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: Option<String>,
    signature_expiration: Option<u64>,
}

/// A sandbox's id goes into a host name, where a dot would start another label.
pub(super) fn sandbox_id(session: &str) -> String {
    respell(session, '.', '-')
}

pub(super) fn session_id(sandbox: &str) -> String {
    respell(sandbox, '-', '.')
}

/// Changes the character after the UUID, in an id that also names a replica.
fn respell(id: &str, from: char, to: char) -> String {
    let parts = id.split_at_checked(Hyphenated::LENGTH).and_then(|(unique, rest)| {
        unique.parse::<Hyphenated>().ok().and(rest.strip_prefix(from)).map(|rest| (unique, rest))
    });
    parts.map_or_else(|| id.into(), |(unique, rest)| format!("{unique}{to}{rest}"))
}

/// It names the session, since some clients say nowhere else which sandbox they mean.
pub(super) fn token(caller: &Caller, session: &str) -> String {
    format!("{session}~{}", caller.session_token(session))
}

pub(super) async fn require_token(
    State(node): State<Arc<Node>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let signed: SignedQuery = query(request.uri())?;
    let (caller, id) = match (offered_token(request.headers()), &signed.signature) {
        (Some(token), _) => holder_of(&node.service, token)?,
        (None, Some(_)) if request.uri().path() == "/files" => {
            let _turn = SIGNATURE_CHECKS.lock().await;
            signer_of(&node.service, &request, &signed)?
        }
        (None, _) => return Err(unauthorized("this route needs the sandbox's `X-Access-Token`")),
    };
    identify(&mut request, caller);
    node.service.check_open()?;
    check_user(&signed.username)?;
    check_user(&basic_user(request.headers()).unwrap_or_default())?;
    request.extensions_mut().insert(SessionId(id));
    Ok(next.run(request).await)
}

/// Answers `/health` for a sandbox. Without a sandbox's token the route is the daemon's own.
pub(in crate::front::http) async fn health(
    State(node): State<Arc<Node>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let Some(token) = offered_token(request.headers()) else { return Ok(next.run(request).await) };
    let (caller, id) = holder_of(&node.service, token)?;
    identify(&mut request, caller);
    let requester = Requester::from_request_parts(&mut request.into_parts().0, &node).await?;
    let why = match requester.api.ask(GetSession { id }).await {
        Ok(session) if !session.is_suspended => return Ok(StatusCode::NO_CONTENT.into_response()),
        Ok(_) => "it is paused".into(),
        Err(failure) if matches!(failure.kind, FailureKind::NotFound | FailureKind::Expired) => {
            ErrorBody::from(failure).text()
        }
        Err(failure) => return Err(failure.into()),
    };
    let error = json!({"code": 502, "message": format!("The sandbox was not found: {why}")});
    Ok((StatusCode::BAD_GATEWAY, axum::Json(error)).into_response())
}

fn offered_token(headers: &HeaderMap) -> Option<&str> {
    headers.get("x-access-token").or(headers.get("e2b-traffic-access-token"))?.to_str().ok()
}

fn holder_of(service: &Service, offered: &str) -> Result<(Caller, String)> {
    let id = offered.rsplit_once('~').map_or("", |(id, _)| id);
    let is_theirs = |caller: &Caller| check_id(id).is_ok() && same(&token(caller, id), offered);
    let caller = service.callers().into_iter().find(is_theirs);
    Ok((caller.ok_or_else(|| unauthorized("the sandbox's token is not valid"))?, id.into()))
}

/// A signed URL names its sandbox only where its host does. Otherwise each of this replica's is tried.
fn signer_of(service: &Service, request: &Request, url: &SignedQuery) -> Result<(Caller, String)> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::MAX).as_secs();
    if url.signature_expiration.is_some_and(|at| at < now) {
        return Err(unauthorized("signature is already expired"));
    }
    let operation = if request.method() == Method::POST { "write" } else { "read" };
    let expiry = url.signature_expiration.map(|at| format!(":{at}")).unwrap_or_default();
    let prefix = Sha256::new_with_prefix(format!("{}:{operation}:{}:", url.path, url.username));
    let is_signer = |caller: &Caller, id: &str| {
        let digest = prefix.clone().chain_update(token(caller, id) + &expiry).finalize();
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest));
        same(&expected, url.signature.as_deref().unwrap_or_default())
    };
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    let named = host.and_then(|host| host.split('.').next()?.strip_prefix("49983-"));
    let named = named.filter(|id| check_id(id).is_ok());
    let found = service.callers().into_iter().find_map(|caller| {
        let mut ids =
            named.map_or_else(|| service.sessions().ids(caller.owner()), |id| vec![session_id(id)]);
        let id = ids.swap_remove(ids.iter().position(|id| is_signer(&caller, id))?);
        Some((caller, id))
    });
    found.ok_or_else(|| unauthorized("invalid signature"))
}

fn same(expected: &str, offered: &str) -> bool {
    expected.as_bytes().ct_eq(offered.as_bytes()).into()
}

fn basic_user(headers: &HeaderMap) -> Option<String> {
    let pair = headers.get(header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?;
    let pair = BASE64_STANDARD.decode(pair).ok()?;
    Some(String::from_utf8_lossy(&pair).split(':').next()?.into())
}

fn check_user(name: &str) -> Result<(), Failure> {
    if name.is_empty() || name == USER {
        return Ok(());
    }
    let message = format!("emberd's sandboxes have one unprivileged user, and no {name:.40}");
    Err(Failure::new(FailureKind::Forbidden, message).with_hint("leave `user` out"))
}

fn unauthorized(why: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", why)
}

impl FromRequestParts<Arc<Node>> for Sandbox {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, node: &Arc<Node>) -> Result<Self> {
        let SessionId(id) =
            parts.extensions.remove().ok_or_else(|| Failure::internal("no token was checked"))?;
        Ok(Self { id, requester: Requester::from_request_parts(parts, node).await? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_that_names_a_replica_is_one_label_and_converts_back() {
        let session = "3f2b8c1e-5a47-4d09-9c63-7e1d2a4b6f80.0123456789ab";
        assert!(!sandbox_id(session).contains('.'));
        for id in [session, &session[..36], "my-notebook.v2"] {
            assert_eq!(session_id(&sandbox_id(id)), id);
        }
    }
}
