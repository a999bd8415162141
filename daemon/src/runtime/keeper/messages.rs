//! What a daemon and its keeper say to each other: a `u32` length, then JSON.
//!
//! A keeper outlasts upgrades, so a later release may add fields here but change none.

use std::io::{self, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::runtime::{Location, descriptors};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    /// Comes with the container's lifeline, then any other files to keep open. It replaces an earlier
    /// one with this key.
    Hold {
        key: String,
        location: Box<Location>,
        timeout: Duration,
    },
    Release {
        key: String,
    },
    /// Answered by an [`Answer::Held`] for each key, then [`Answer::Done`].
    List,
    /// Destroys what is held, and exits.
    End,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Answer {
    /// Comes with the lifeline.
    Held {
        key: String,
    },
    Done {
        pid: i32,
    },
}

pub(super) fn send(
    socket: &UnixStream,
    message: &impl Serialize,
    files: &[BorrowedFd],
) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    descriptors::send(socket, &[&length.to_le_bytes()[..], &body].concat(), files)
}

pub(super) fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let (mut length, mut body) = ([0; 4], Vec::new());
    let files = descriptors::receive(socket, &mut length)?;
    socket.take(u32::from_le_bytes(length).into()).read_to_end(&mut body)?;
    Ok((serde_json::from_slice(&body)?, files))
}
