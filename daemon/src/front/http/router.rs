//! Puts each route behind the checks that its row asks for.

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::any_service;
use axum::{Router, middleware};
use emberd_proto::api::{Failure, FailureKind};

use super::body::{self, Format};
use super::error::ApiError;
use super::{authentication, compat, routes, stream};
use crate::cluster::Node;
use crate::front::mcp;

pub(super) fn new(node: &Arc<Node>) -> Router {
    let (mut open, mut guarded) = (Router::new(), Router::new());
    let buffer = |format| middleware::from_fn_with_state(format, body::buffer);
    for mut route in routes::all() {
        // Only a body without a schema is streamed.
        if let Some((content, _)) = route.request.filter(|(it, _)| it.schema.is_some()) {
            let format =
                if content.media_type == stream::JSON { Format::Json } else { Format::Bytes };
            route.handler = route.handler.route_layer(buffer(format));
        }
        if route.path == "/health" {
            route.handler = route
                .handler
                .route_layer(middleware::from_fn_with_state(node.clone(), compat::e2b::health));
        }
        let router = if route.is_open { &mut open } else { &mut guarded };
        *router = std::mem::take(router).route(route.path, route.handler);
    }
    let require_caller =
        middleware::from_fn_with_state(node.service.clone(), authentication::require_caller);
    let guarded = guarded
        .route("/mcp", any_service(mcp::http_service(node.clone())).layer(buffer(Format::Mcp)))
        .method_not_allowed_fallback(wrong_method)
        .route_layer(require_caller);
    open.method_not_allowed_fallback(wrong_method)
        .merge(guarded)
        .merge(compat::e2b::router(node))
        .merge(compat::jupyter::router(node))
        .fallback(no_route)
        // `body` has limits of its own.
        .layer(DefaultBodyLimit::disable())
        .with_state(node.clone())
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}

async fn no_route(uri: Uri) -> ApiError {
    let failure = Failure::new(FailureKind::NotFound, format!("there is no route {}", uri.path()));
    failure.with_hint("the page /docs lists the routes").into()
}
