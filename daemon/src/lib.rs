//! The emberd daemon and its command line. Each layer imports only from those below it in this
//! list, and a test holds them to that. `docs/architecture.md` follows a request through them.
//!
//! - `cli`: the commands
//! - `front`: the socket, HTTP and MCP, which only translate
//! - `cluster`: which replica owns a session, and forwarding to it
//! - `service`: runs, sessions, batches and checks, with all policy
//! - `scheduler`: admission, quotas, and the pool of each profile
//! - `environments`: packages, built by uv and kept in a store
//! - `sandbox`: the handle on a sandbox, and the conversation with its agent
//! - `runtime`: containers, from an engine or from namespaces, and cgroups
//! - `egress`, `telemetry`, `config`
//! - `tls`, `spool`, `fair_semaphore`, `platform`
//! - `types`: plain data that several layers share

pub mod cli;
pub mod cluster;
pub mod config;
pub mod egress;
pub mod environments;
pub mod fair_semaphore;
pub mod front;
mod platform;
pub mod runtime;
pub mod sandbox;
pub mod scheduler;
pub mod service;
pub mod spool;
pub mod telemetry;
pub mod tls;
pub mod types;
