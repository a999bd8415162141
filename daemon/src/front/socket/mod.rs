//! The frame protocol on a unix socket, as `docs/protocol.md` describes it, and the loops that
//! accept clients there and on the HTTP port.

mod access;
mod backlog;
mod connection;
mod listener;
mod lock;
mod relay;
mod server;
mod wire;

pub use access::check_folder;
pub use listener::BoundSocket;
pub use lock::SocketLock;
pub use server::{Identity, serve};
