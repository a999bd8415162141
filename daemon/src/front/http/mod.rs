//! The HTTP API, as `docs/http.md` describes it.
//!
//! `connection` serves a client, `gate` decides who it is, and `table` lists the `routes` for both
//! the router and the `openapi` document.

mod body;
mod connection;
mod error;
mod gate;
mod openapi;
mod patient;
mod reception;
mod routes;
mod stream;
mod table;

pub use connection::{Api, Transport, bind, keep_alive, turn_away};
pub use routes::frames::{FRAMES_PATH, FRAMES_PROTOCOL};
