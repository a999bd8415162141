//! A row for each route, from which both the router and the OpenAPI document are made.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::handler::Handler;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{MethodFilter, MethodRouter, any_service, on};
use axum::{Router, middleware};
use emberd_proto::{Failure, FailureKind};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::Value;

use super::error::ApiError;
use super::{body, gate, routes, stream};
use crate::front::mcp;
use crate::service::Service;

pub(super) struct Route {
    pub(super) method: Method,
    pub(super) path: &'static str,
    pub(super) id: &'static str,
    pub(super) summary: &'static str,
    /// Whether it needs no key.
    pub(super) is_open: bool,
    /// The body, and whether it is required.
    pub(super) request: Option<(Content, bool)>,
    pub(super) responses: BTreeMap<u16, Vec<Content>>,
    /// The statuses of its errors, beside those that follow from the rest of the row.
    pub(super) refusals: BTreeSet<u16>,
    handler: MethodRouter<Arc<Service>>,
}

/// A body in one media type.
pub(super) struct Content {
    pub(super) media_type: &'static str,
    /// Of each line, where the body has many. Plain text and bytes have none.
    pub(super) schema: Option<fn(&mut SchemaGenerator) -> Schema>,
    pub(super) example: Value,
}

pub(super) fn router(service: &Arc<Service>) -> Router {
    let (mut open, mut guarded) = (Router::new(), Router::new());
    let buffer = middleware::from_fn_with_state(body::Room::new(), body::buffer);
    for mut route in routes::all() {
        // Only a body without a schema is streamed.
        if route.request.is_some_and(|(content, _)| content.schema.is_some()) {
            route.handler = route.handler.route_layer(buffer.clone());
        }
        let router = if route.is_open { &mut open } else { &mut guarded };
        *router = std::mem::take(router).route(route.path, route.handler);
    }
    let guarded = guarded
        .route("/mcp", any_service(mcp::http_service(service.clone())).layer(buffer))
        .method_not_allowed_fallback(wrong_method)
        .route_layer(middleware::from_fn_with_state(service.clone(), gate::require_caller));
    open.method_not_allowed_fallback(wrong_method)
        .merge(guarded)
        .fallback(no_route)
        // `body` has limits of its own.
        .layer(DefaultBodyLimit::disable())
        .with_state(service.clone())
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}

async fn no_route(uri: Uri) -> ApiError {
    let failure = Failure::new(FailureKind::NotFound, format!("there is no route {}", uri.path()));
    failure.with_hint("the page /docs lists the routes").into()
}

impl Route {
    pub(super) fn new<T: 'static>(
        method: Method,
        path: &'static str,
        id: &'static str,
        handler: impl Handler<T, Arc<Service>>,
    ) -> Self {
        let filter = MethodFilter::try_from(method.clone()).expect("a standard method");
        Self {
            method,
            path,
            id,
            summary: "",
            is_open: false,
            request: None,
            responses: BTreeMap::new(),
            refusals: BTreeSet::new(),
            handler: on(filter, handler),
        }
    }

    pub(super) fn about(self, summary: &'static str) -> Self {
        Self { summary, ..self }
    }

    pub(super) fn open(self) -> Self {
        Self { is_open: true, ..self }
    }

    pub(super) fn takes(self, content: Content) -> Self {
        Self { request: Some((content, true)), ..self }
    }

    pub(super) fn may_take(self, content: Content) -> Self {
        Self { request: Some((content, false)), ..self }
    }

    pub(super) fn gives(mut self, status: u16, content: Content) -> Self {
        self.responses.entry(status).or_default().push(content);
        self
    }

    pub(super) fn gives_nothing(mut self, status: u16) -> Self {
        self.responses.entry(status).or_default();
        self
    }

    pub(super) fn refuses(mut self, statuses: &[u16]) -> Self {
        self.refusals.extend(statuses);
        self
    }
}

impl Content {
    pub(super) fn of<T: JsonSchema>(media_type: &'static str, example: Value) -> Self {
        Self { media_type, schema: Some(SchemaGenerator::subschema_for::<T>), example }
    }

    pub(super) fn json<T: JsonSchema>(example: Value) -> Self {
        Self::of::<T>(stream::JSON, example)
    }

    pub(super) fn text(media_type: &'static str, example: &str) -> Self {
        Self { media_type, schema: None, example: example.into() }
    }
}
