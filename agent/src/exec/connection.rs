//! The agent's connections to the daemon that started it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use emberd_proto::codec;
use emberd_proto::link::{STDIO_LINK, Setup, SetupReply};

pub(crate) enum Connection {
    Sockets {
        link: UnixStream,
        lifeline: UnixStream,
    },
    /// A remote engine's attach stream. It has no lifeline, so the container ends with it.
    Pipes {
        input: File,
        output: File,
    },
}

impl Connection {
    /// A local engine's container is given the path of a socket, and an embedded one the link and the
    /// lifeline as stdin and stdout.
    pub(crate) fn open() -> io::Result<Self> {
        match std::env::args_os().nth(1) {
            None => take_stdio().map(|[link, lifeline]| Self::Sockets { link, lifeline }),
            Some(word) if word == STDIO_LINK => {
                take_stdio().map(|[input, output]| Self::Pipes { input, output })
            }
            Some(path) => Ok(Self::Sockets {
                link: UnixStream::connect(&path)?,
                lifeline: UnixStream::connect(&path)?,
            }),
        }
    }

    pub(crate) fn read_setup(&mut self) -> anyhow::Result<Setup> {
        Ok(match self {
            Self::Sockets { link, .. } => codec::read_blocking(link)?,
            Self::Pipes { input, .. } => codec::read_blocking(input)?,
        })
    }

    pub(crate) fn reply(&mut self, reply: &SetupReply) -> anyhow::Result<()> {
        let frame = codec::encode(reply)?;
        Ok(match self {
            Self::Sockets { link, .. } => link.write_all(&frame),
            Self::Pipes { output, .. } => output.write_all(&frame),
        }?)
    }

    /// What hangs up when this daemon goes, and what does when the container is to end.
    pub(super) fn link_and_lifeline(&self) -> [BorrowedFd<'_>; 2] {
        match self {
            Self::Sockets { link, lifeline } => [link.as_fd(), lifeline.as_fd()],
            Self::Pipes { input, .. } => [input.as_fd(); 2],
        }
    }
}

/// Moves stdin and stdout to where no child inherits them.
fn take_stdio<T: From<OwnedFd>>() -> io::Result<[T; 2]> {
    let taken =
        [io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?];
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(taken.map(T::from))
}
