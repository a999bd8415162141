//! Version 2 of the protocol, in which a new field, event or request breaks no older reader.
//! `docs/protocol.md` describes it for other languages.
//!
//! Add a field at the end of its record, with zero meaning "as before". Build requests with
//! `..Default::default()`, and match events with a `_` arm, since later releases add to both.

#[macro_use]
mod record;

mod client;
mod command;
mod display;
mod event;
mod failure;
mod frames;
mod fs;
mod operations;
mod run;
mod session;
mod snapshot;
mod status;
mod tool_client;
mod tools;
mod translate;

pub use self::client::{Call, Client, ClientError, Step};
pub use self::command::*;
pub use self::display::{Display, Representation};
pub use self::event::{Event, Output};
pub use self::failure::Failure;
pub use self::frames::{ClientFrame, FromPeer, ServerFrame, ToPeer};
pub use self::fs::*;
pub use self::operations::{Done, Operation, Reply, Request};
pub(crate) use self::run::stdin_file;
pub use self::run::{Language, MAX_STDIN_FILE, Outcome, RunRequest, Script};
pub use self::session::*;
pub use self::snapshot::*;
pub use self::status::*;
pub use self::tools::*;
pub use self::translate::Frame;
// Both versions have these, so none of them can change.
pub use crate::replica::{Card, ReplicaId, Sought};
pub use crate::session::State;
pub use crate::socket::{INPUT_WINDOW, StopWhen};
pub use crate::{
    Diagnostic, ErrorInfo, Exit, FailureKind, Image, InputFile, Limit, LimitHit, OutputFile,
    PathError, Status, Usage, check_path,
};
