//! The agent's ends of the link to the daemon.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use emberd_proto::link::{self, Channel, FromAgent, Incoming, Link, Side, ToAgent};
use tokio::net::unix::pipe;

use super::connection::Connection;
use super::sync::lock;

/// The two directions of one operation's channel.
pub(crate) type Replies = link::Sender<FromAgent>;
pub(crate) type Requests = link::Receiver<ToAgent>;

type Operations = Incoming<FromAgent, ToAgent>;

/// The link to the latest daemon.
#[derive(Clone)]
pub(crate) struct DaemonLink(Arc<Mutex<Link<FromAgent, ToAgent>>>);

impl DaemonLink {
    /// Also returns the lifeline, if there is one.
    pub(crate) fn new(daemon: Connection) -> io::Result<(Self, Operations, Option<UnixStream>)> {
        let ((link, operations), lifeline) = match daemon {
            Connection::Sockets { link, lifeline } => (spawn(link)?, Some(lifeline)),
            Connection::Pipes { input, output } => {
                // Some OCI runtimes give sockets, which serve as well.
                rustix::io::ioctl_fionbio(&input, true)?;
                rustix::io::ioctl_fionbio(&output, true)?;
                let reader = pipe::Receiver::from_file_unchecked(input)?;
                (Link::spawn(Side::Agent, reader, pipe::Sender::from_file_unchecked(output)?), None)
            }
        };
        Ok((Self(Arc::new(link.into())), operations, lifeline))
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
