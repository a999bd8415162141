//! Keeps web pages out, and finds out who everyone else is.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use emberd_proto::api::{Failure, FailureKind};
use percent_encoding::percent_decode_str;

use super::error::{ApiError, Result};
use crate::service::{Caller, Service};

/// How a client arrived.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    /// Through the unix socket, which has already checked its user.
    Socket,
}

/// Runs before every route. Leaves the [`Caller`] in the request, if it has shown who it is.
pub(super) async fn check(
    State(service): State<Arc<Service>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let headers = request.headers();
    check_origin(headers)?;
    let caller = if request.extensions().get() == Some(&Transport::Socket) {
        Some(Caller::local())
    } else if service.has_keys() {
        offered_key(&request).and_then(|key| service.holder_of(&key))
    } else {
        check_host(headers)?;
        Some(Caller::local())
    };
    if let Some(caller) = caller {
        identify(&mut request, caller);
    }
    Ok(next.run(request).await)
}

/// Has the rest of the request served for `caller`.
pub(super) fn identify(request: &mut Request, caller: Caller) {
    if let Some(source) = request.extensions().get().cloned() {
        request.extensions_mut().insert(caller.with_source(source));
    }
}

/// Runs before every route that is not open to all.
pub(super) async fn require_caller(
    State(service): State<Arc<Service>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    if request.extensions().get::<Caller>().is_some() {
        // Some routes would put the refusal inside a 200, where no balancer sees it.
        if request.uri().path() != "/metrics" {
            service.check_open()?;
        }
        return Ok(next.run(request).await);
    }
    let why = match offered_key(&request) {
        Some(_) => "the API key is not one of this daemon's",
        None => "this daemon needs an API key, sent as `Authorization: Bearer KEY`",
    };
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", why))
}

/// Wherever the client puts it. Jupyter's put it in the query, which no other route accepts.
fn offered_key(request: &Request) -> Option<Vec<u8>> {
    let (headers, uri) = (request.headers(), request.uri());
    let in_query = || {
        let query = uri.query().filter(|_| uri.path().starts_with("/api/kernel"))?;
        let token = query.split('&').find_map(|pair| pair.strip_prefix("token="))?;
        Some(percent_decode_str(token).collect())
    };
    let in_own_header = headers.get("x-api-key").map(|key| key.as_bytes().into());
    authorization(headers).or(in_own_header).or_else(in_query)
}

/// A bearer token or, from a client that can only be given a URL, the password of
/// `http://:KEY@host` or the user of `http://KEY@host`.
fn authorization(headers: &HeaderMap) -> Option<Vec<u8>> {
    let value = headers.get(header::AUTHORIZATION)?.as_bytes();
    let (scheme, rest) = value.split_at(value.iter().position(|&byte| byte == b' ')?);
    if scheme.eq_ignore_ascii_case(b"Bearer") || scheme.eq_ignore_ascii_case(b"token") {
        return Some(rest.trim_ascii().into());
    }
    let pair = scheme.eq_ignore_ascii_case(b"Basic").then(|| rest.trim_ascii())?;
    let pair = BASE64_STANDARD.decode(pair).ok()?;
    let mut parts = pair.splitn(2, |&byte| byte == b':');
    let user = parts.next()?;
    Some(parts.next().filter(|password| !password.is_empty()).unwrap_or(user).into())
}

/// A browser names the page that makes a request. Only the daemon's own pages may.
fn check_origin(headers: &HeaderMap) -> Result<(), Failure> {
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
    let site = origin.to_str().ok().and_then(|origin| Some(origin.split_once("://")?.1));
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    if site.zip(host).is_some_and(|(site, host)| site.eq_ignore_ascii_case(host)) {
        return Ok(());
    }
    let message = format!("a page from the origin {origin:?} may not use this daemon");
    Err(Failure::new(FailureKind::Forbidden, message))
}

/// A page whose own name has been pointed at this machine passes [`check_origin`], but its
/// requests carry that name. Where there are keys, it lacks one.
fn check_host(headers: &HeaderMap) -> Result<(), Failure> {
    let Some(host) = headers.get(header::HOST) else { return Ok(()) };
    if Authority::try_from(host.as_bytes()).is_ok_and(|host| is_loopback(host.host())) {
        return Ok(());
    }
    let message = format!("a daemon without a key does not answer to the host {host:?}");
    Err(Failure::new(FailureKind::Forbidden, message)
        .with_hint("use localhost or 127.0.0.1, or give the daemon a key with EMBERD_API_KEY"))
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|it| it.to_canonical().is_loopback())
}
