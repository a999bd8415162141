//! E2B's three APIs. A sandbox is a session, and what E2B keeps about it is in the session's labels.
//!
//! `sandboxes`, `snapshots` and `listing` are its cloud's API, which takes the API key. The others
//! are servers that E2B runs inside each sandbox, and take that sandbox's token: `process`,
//! `filesystem`, `watch` and `files` are envd, and `interpreter` is the code interpreter.

mod access;
mod connect;
mod description;
mod errors;
mod files;
mod filesystem;
mod interpreter;
mod listing;
mod process;
mod sandboxes;
mod snapshots;
mod watch;

use std::sync::Arc;

use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{any, delete, get, post};

pub(in crate::front::http) use self::access::health;
use crate::cluster::Node;
use crate::front::http::authentication::require_caller;
use crate::front::http::body::{self, Format};

const NO_TEMPLATES: &str =
    "emberd builds no templates: a template is a snapshot, or a profile in the daemon's settings";
/// E2B's routes for what emberd does not have, with the cause.
const UNSUPPORTED: [(&[&str], &str); 5] = [
    (
        &[
            "/templates",
            "/templates/{id}/{*rest}",
            "/v2/templates",
            "/v2/templates/{*rest}",
            "/v3/templates",
        ],
        NO_TEMPLATES,
    ),
    (
        &["/volumes", "/volumes/{*rest}"],
        "emberd has no volumes: the daemon's settings can grant folders to a profile",
    ),
    (&["/secrets", "/secrets/{*rest}"], "emberd keeps no secrets for E2B's clients"),
    (&["/sandboxes/{id}/network"], sandboxes::FIXED_NETWORK),
    (
        &["/sandboxes/{id}/{*rest}", "/v2/sandboxes/{id}/{*rest}"],
        "emberd does not have this part of E2B's API",
    ),
];

pub(in crate::front::http) fn router(node: &Arc<Node>) -> Router<Arc<Node>> {
    cloud(node).merge(in_sandbox(node))
}

fn cloud(node: &Arc<Node>) -> Router<Arc<Node>> {
    let mut router = Router::new()
        .route("/sandboxes", post(sandboxes::create).get(listing::list))
        .route("/v2/sandboxes", post(sandboxes::create).get(listing::list))
        .route("/sandboxes/{id}", get(sandboxes::get).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/metrics", get(sandboxes::metrics))
        .route("/sandboxes/{id}/fork", post(snapshots::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route(
            "/templates/{id}",
            any(async || errors::unsupported(NO_TEMPLATES)).delete(snapshots::delete),
        )
        .route_layer(from_fn_with_state(Format::Json, body::buffer));
    for (paths, why) in UNSUPPORTED {
        for path in paths {
            router = router.route(path, any(async move || errors::unsupported(why)));
        }
    }
    router
        .route_layer(from_fn_with_state(node.service.clone(), require_caller))
        .route_layer(from_fn(errors::of_cloud))
}

fn in_sandbox(node: &Arc<Node>) -> Router<Arc<Node>> {
    Router::new()
        .route("/process.Process/Start", post(process::start))
        .route("/process.Process/Connect", post(process::connect))
        .route("/process.Process/List", post(process::list))
        .route("/process.Process/Update", post(process::update))
        .route("/process.Process/SendInput", post(process::send_input))
        .route("/process.Process/SendSignal", post(process::send_signal))
        .route("/process.Process/CloseStdin", post(process::close_stdin))
        .route("/filesystem.Filesystem/Stat", post(filesystem::stat))
        .route("/filesystem.Filesystem/ListDir", post(filesystem::list))
        .route("/filesystem.Filesystem/MakeDir", post(filesystem::make_folder))
        .route("/filesystem.Filesystem/Move", post(filesystem::rename))
        .route("/filesystem.Filesystem/Remove", post(filesystem::remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch::stream))
        .route("/filesystem.Filesystem/CreateWatcher", post(watch::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watch::events))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watch::remove))
        .route("/execute", post(interpreter::execute))
        .route("/contexts", post(interpreter::create_context).get(interpreter::list_contexts))
        .route("/contexts/{id}", delete(interpreter::remove_context))
        .route("/contexts/{id}/restart", post(interpreter::restart_context))
        .route_layer(from_fn_with_state(Format::Json, body::buffer))
        .route("/process.Process/StreamInput", post(process::stream_input))
        .route("/files", get(files::read).post(files::write))
        .route_layer(from_fn_with_state(node.clone(), access::require_token))
        .route_layer(from_fn(errors::of_sandbox))
}
