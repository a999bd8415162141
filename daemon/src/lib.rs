//! The emberd daemon and its command line. Imports point down this list:
//!
//! - `cli`: the commands, which are clients of the daemon
//! - `front`: the socket, HTTP and MCP; translation only, no policy
//! - `service`: runs and admission, the one API behind every front
//! - `pool`: the life cycle of containers
//! - `runtime`: containers, from an engine or from namespaces
//!
//! `config`, `egress`, `json`, `platform`, `ration` and `telemetry` stand beside them.

pub mod cli;
pub mod config;
pub mod egress;
pub mod environments;
pub mod front;
pub mod json;
mod platform;
pub mod pool;
pub mod ration;
pub mod runtime;
pub mod service;
pub mod telemetry;
