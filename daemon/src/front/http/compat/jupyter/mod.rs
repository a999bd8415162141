//! Jupyter's kernel API. A kernel is a session, and a kernel spec is a profile.

mod channels;
mod messages;

use std::sync::Arc;

use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use emberd_proto::api::{
    CreateSession, GetSession, Interrupt, ListSessions, RemoveSession, SessionInfo, SessionOptions,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{cell, label};
use crate::cluster::Node;
use crate::front::http::authentication::require_caller;
use crate::front::http::body::{self, Format, JsonBody};
use crate::front::http::error::{ErrorBody, Result};
use crate::front::http::requester::Requester;
use crate::front::http::stream;
use crate::types::timestamp;

/// The spec that clients ask for by themselves. It stands for the usual profile.
const USUAL_SPEC: &str = "python3";
/// The label of a kernel's spec, which tells kernels from other sessions.
const SPEC: &str = "jupyter.spec";

#[derive(Deserialize)]
struct NewKernel {
    name: Option<String>,
    env: Option<std::collections::BTreeMap<String, String>>,
}

pub(in crate::front::http) fn router(node: &Arc<Node>) -> Router<Arc<Node>> {
    Router::new()
        .route("/api/kernelspecs", get(specs))
        .route("/api/kernels", get(list).post(start))
        .route("/api/kernels/{id}", get(describe).delete(delete))
        .route("/api/kernels/{id}/interrupt", post(interrupt))
        .route("/api/kernels/{id}/restart", post(restart))
        .route_layer(from_fn_with_state(Format::Json, body::buffer))
        .route("/api/kernels/{id}/channels", get(channels::open))
        .route_layer(from_fn_with_state(node.service.clone(), require_caller))
        .route_layer(map_response(reword))
}

/// Gives an error Jupyter's form.
async fn reword(mut response: Response) -> Response {
    if let Some(error) = response.extensions_mut().remove::<ErrorBody>() {
        if response.status() == StatusCode::GONE {
            *response.status_mut() = StatusCode::NOT_FOUND;
        }
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = json!({"message": error.text(), "reason": null}).to_string().into();
    }
    response
}

async fn specs(Requester { service, caller, .. }: Requester) -> Json<Value> {
    let settings = service.settings();
    let profiles = settings.profiles.keys().map(String::as_str).filter(|name| caller.may_use(name));
    let spec = |name: &str| {
        let shown =
            if name == USUAL_SPEC { "Python 3".into() } else { format!("Python 3 ({name})") };
        let spec = json!({"argv": [], "display_name": shown, "language": "python", "env": {}, "metadata": {}});
        (name.to_owned(), json!({"name": name, "spec": spec, "resources": {}}))
    };
    let specs: Map<_, _> = [USUAL_SPEC].into_iter().chain(profiles).map(spec).collect();
    Json(json!({"default": USUAL_SPEC, "kernelspecs": specs}))
}

async fn start(requester: Requester, JsonBody(new): JsonBody<NewKernel>) -> Result<Response> {
    let name = new.name.filter(|name| !name.is_empty()).unwrap_or_else(|| USUAL_SPEC.into());
    let is_profile =
        name != USUAL_SPEC || requester.service.settings().profiles.contains_key(&name);
    let options = SessionOptions {
        profile: is_profile.then(|| name.clone()),
        labels: vec![(SPEC.into(), name)],
        env: new.env.into_iter().flatten().collect(),
        ..SessionOptions::default()
    };
    let session = requester.api.ask(CreateSession { id: None, options }).await?;
    let location = [(header::LOCATION, format!("/api/kernels/{}", session.id))];
    Ok((StatusCode::CREATED, location, Json(kernel(&session))).into_response())
}

async fn list(requester: Requester) -> Result<Response> {
    let sessions = requester.api.ask(ListSessions::default()).await?.sessions;
    let kernels: Vec<_> =
        sessions.iter().filter(|it| label(it, SPEC).is_some()).map(kernel).collect();
    stream::json(requester.owner(), kernels).await
}

async fn describe(requester: Requester, Path(id): Path<String>) -> Result<Json<Value>> {
    Ok(Json(kernel(&requester.api.ask(GetSession { id }).await?)))
}

async fn delete(requester: Requester, Path(id): Path<String>) -> Result<StatusCode> {
    requester.api.ask(RemoveSession { id, force: true }).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn interrupt(requester: Requester, Path(id): Path<String>) -> Result<StatusCode> {
    requester.api.ask(Interrupt { id }).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn restart(requester: Requester, Path(id): Path<String>) -> Result<Json<Value>> {
    requester.api.ask(Interrupt { id: id.clone() }).await?;
    cell::restart(&requester, &id, None).await?;
    describe(requester, Path(id)).await
}

fn kernel(session: &SessionInfo) -> Value {
    json!({
        "id": session.id,
        "name": label(session, SPEC).unwrap_or(&session.profile),
        "last_activity": timestamp(session.last_used),
        "execution_state": if session.is_busy { "busy" } else { "idle" },
        "connections": 0,
    })
}
