//! Other products' APIs, so that their clients work unchanged. `docs/switching.md` describes them.
//!
//! The two that are a single route are in the OpenAPI document. The others have routers of their own.

mod cell;
mod dify;
pub(super) mod e2b;
pub(super) mod jupyter;
mod sandbox_fusion;

use axum::extract::Query;
use axum::http::Uri;
use emberd_proto::api::{Failure, SessionInfo};
use serde::de::DeserializeOwned;

use super::table::Route;

pub(super) fn routes() -> Vec<Route> {
    [sandbox_fusion::routes(), dify::routes()].into_iter().flatten().collect()
}

fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T, Failure> {
    Query::try_from_uri(uri).map(|it| it.0).map_err(|error| Failure::invalid(error.body_text()))
}

fn label<'a>(session: &'a SessionInfo, name: &str) -> Option<&'a str> {
    session.labels.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
}
