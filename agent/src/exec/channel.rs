//! The agent's ends of the link to the daemon.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use emberd_proto::link::{self, Channel, FromAgent, Incoming, Link, Side, ToAgent};

use super::sync::lock;

/// The two directions of one operation's channel.
pub(crate) type Replies = link::Sender<FromAgent>;
pub(crate) type Requests = link::Receiver<ToAgent>;

type Operations = Incoming<FromAgent, ToAgent>;

/// The link to the latest daemon.
#[derive(Clone)]
pub(crate) struct DaemonLink(Arc<Mutex<Link<FromAgent, ToAgent>>>);

impl DaemonLink {
    pub(crate) fn new(stream: UnixStream) -> io::Result<(Self, Operations)> {
        let (link, operations) = spawn(stream)?;
        Ok((Self(Arc::new(link.into())), operations))
    }

    pub(crate) fn replace(&self, stream: UnixStream) -> io::Result<Operations> {
        let (link, operations) = spawn(stream)?;
        *lock(&self.0) = link;
        Ok(operations)
    }

    pub(crate) fn open(&self) -> Channel<FromAgent, ToAgent> {
        lock(&self.0).open()
    }
}

fn spawn(stream: UnixStream) -> io::Result<(Link<FromAgent, ToAgent>, Operations)> {
    stream.set_nonblocking(true)?;
    let (reader, writer) = tokio::net::UnixStream::from_std(stream)?.into_split();
    Ok(Link::spawn(Side::Agent, reader, writer))
}
