//! The HTTP API, as `docs/http.md` describes it.
//!
//! `connection` serves a client, and `authentication` decides who it is. emberd's own `routes`, and
//! those of other products in `compat`, are rows of a `table`, from which both the `router` and the
//! `openapi` document are made.

mod authentication;
mod body;
mod compat;
mod connection;
mod error;
mod openapi;
mod request_id;
mod requester;
mod router;
mod routes;
mod stream;
mod table;
mod timeouts;
mod tls;
mod transfer;

pub use self::tls::{NEEDS_TLS, accept_tls};
pub use authentication::Transport;
pub use connection::{Routes, bind, keep_alive, refuse};
pub use routes::frames::{FRAMES_PATH, FRAMES_PROTOCOL};
