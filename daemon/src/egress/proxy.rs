//! The HTTP proxy: `CONNECT` tunnels, and plain requests for an `http://` URL.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior};

use super::dial::{self, Refusal, Upstream};
use super::forward::{self, Origin};
use super::intercept::Interception;
use super::{Network, substitution};
use crate::telemetry::Incidents;
use crate::types::Destination;

/// Each refusal is a line in the log, so a program gets them no faster than this.
const REFUSAL_PACE: Duration = Duration::from_millis(10);

/// One container's proxy.
pub(super) struct Proxy {
    network: Network,
    incidents: Arc<Incidents>,
    lookups: Arc<Semaphore>,
    refusals: tokio::sync::Mutex<Interval>,
}

/// What goes on behind a client's connection. Dropping it ends that.
#[derive(Default)]
struct Background {
    tunnel: JoinSet<()>,
    /// That of the latest plain request.
    origin: Option<Origin>,
}

impl Proxy {
    pub(super) fn new(network: Network, incidents: Arc<Incidents>) -> Self {
        let mut refusals = tokio::time::interval(REFUSAL_PACE);
        refusals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            network,
            incidents,
            lookups: Semaphore::new(dial::LOOKUP_SHARE).into(),
            refusals: refusals.into(),
        }
    }

    /// Serves one connection, and checks each request on it.
    pub(super) async fn converse(self: &Arc<Self>, client: DuplexStream) {
        let background = Mutex::default();
        let service = service_fn(|request| async {
            Ok::<_, Infallible>(match self.answer(request, &background).await {
                Ok(response) => response,
                Err(refusal) => self.refuse(refusal).await,
            })
        });
        let connection = forward::server().serve_connection(TokioIo::new(client), service);
        // hyper has answered a malformed request itself, and a client that left wants no answer.
        if connection.with_upgrades().await.is_ok() {
            let Background { mut tunnel, .. } = background.into_inner();
            tunnel.join_next().await;
        }
    }

    async fn answer(
        self: &Arc<Self>,
        mut request: Request<Incoming>,
        background: &Mutex<Background>,
    ) -> Result<Response<Body>, Refusal> {
        // It holds one of the daemon's connections, for which the next may have to wait.
        background.lock().origin = None;
        let checked = self.check(&request);
        let dialled = async {
            let to = checked?;
            Ok((self.dial(&to).await?, to))
        };
        let (upstream, to) = match dialled.await {
            Ok(dialled) => dialled,
            Err(refusal) => {
                forward::drain(request).await;
                return Err(refusal);
            }
        };
        if request.method() == Method::CONNECT {
            if let Some(secrets) =
                self.network.secrets.clone().filter(|it| !it.sent_to(&to).is_empty())
            {
                let opened =
                    Box::pin(Interception::open(self.clone(), secrets, to, upstream)).await?;
                background.lock().tunnel.spawn(async { drop(opened.serve(request).await) });
            } else {
                background.lock().tunnel.spawn(tunnel(request, upstream));
            }
            return Ok(Response::default());
        }
        let site = host_and_port(request.uri()).to_owned();
        forward::address(&mut request, &site);
        let failed = |error| dial::unreachable(&to, &error);
        let mut origin = Origin::over(upstream.stream, upstream.permit).await.map_err(failed)?;
        let response = origin.send(request).await.map_err(failed)?;
        background.lock().origin = Some(origin);
        Ok(response.map(Body::new))
    }

    /// Where the request is to go. A placeholder in plain HTTP would only puzzle whoever sent it.
    fn check(&self, request: &Request<Incoming>) -> Result<Destination, Refusal> {
        let to = destination(request.method(), request.uri())?;
        for grant in self.network.secrets.iter().flat_map(|secrets| &*secrets.grants) {
            if grant.hosts.iter().any(|host| host.covers(&to.host))
                && substitution::has_placeholder(request.headers(), grant)
            {
                let why = format!("the secret {} is sent only to an https:// URL", grant.name);
                return Err(Refusal(StatusCode::BAD_REQUEST, why));
            }
        }
        Ok(to)
    }

    pub(super) async fn dial(&self, to: &Destination) -> Result<Upstream, Refusal> {
        let allowed = &self.network.allowed;
        let upstream = dial::dial(allowed, &self.lookups, to).await?;
        tracing::debug!(profile = &*allowed.owner, %to, "a sandbox connected");
        metrics::counter!("emberd_egress_total", "result" => "connected").increment(1);
        Ok(upstream)
    }

    pub(super) async fn refuse(&self, Refusal(status, why): Refusal) -> Response<Body> {
        if status == StatusCode::FORBIDDEN {
            self.incidents.denied_host(&why);
        }
        self.refusals.lock().await.tick().await;
        let result = if status.is_client_error() { "refused" } else { "failed" };
        tracing::warn!(
            profile = &*self.network.allowed.owner,
            result,
            "a sandbox's connection: {why}"
        );
        metrics::counter!("emberd_egress_total", "result" => result).increment(1);

        let why = format!("emberd: {why}");
        let mut response = Response::new(Body::from(format!("{why}\n")));
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        // Of a refused CONNECT, clients show only the status line.
        if let Ok(reason) = ReasonPhrase::try_from(why) {
            response.extensions_mut().insert(reason);
        }
        response
    }
}

pub(super) fn destination(method: &Method, uri: &Uri) -> Result<Destination, Refusal> {
    let malformed = |why: &str| Refusal(StatusCode::BAD_REQUEST, why.into());
    let usual_port = match (method, uri.scheme_str()) {
        (&Method::CONNECT, None) => None,
        (_, Some("http")) => Some(80),
        _ => return Err(malformed("this proxy takes CONNECT, or a request for an http:// URL")),
    };
    let host = uri.host().unwrap_or_default();
    // `Uri` takes a port that is out of range for an absent one.
    let port = match host_and_port(uri).strip_prefix(host) {
        Some("" | ":") => usual_port,
        _ => uri.port_u16(),
    };
    Ok(Destination {
        host: host.parse().map_err(|why: String| malformed(&why))?,
        port: port.ok_or_else(|| malformed("the port is missing or out of range"))?,
    })
}

fn host_and_port(uri: &Uri) -> &str {
    uri.authority().and_then(|it| it.as_str().rsplit('@').next()).unwrap_or_default()
}

async fn tunnel(request: Request<Incoming>, mut upstream: Upstream) {
    if let Ok(client) = hyper::upgrade::on(request).await {
        // Either end learns of the other's failure when its own connection closes.
        let _ =
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut upstream.stream).await;
    }
}
