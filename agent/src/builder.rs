//! The builder: a process that does nothing but fork inits.
//!
//! It is forked before any request arrives, so no init holds an earlier user's bytes, and the agent
//! itself needs no capabilities.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use emberd_proto::link::Setup;
use rustix::thread::{CapabilitySet, UnshareFlags};

use crate::init::{self, Init};
use crate::message::{self, Packets};
use crate::{privileges, sys};

/// The agent's handle on the builder.
pub(crate) struct Builder(OwnedFd);

impl Builder {
    pub(crate) fn start(setup: &Setup) -> Result<Self> {
        let (ours, theirs) = message::packet_pair()?;
        sys::spawn(UnshareFlags::empty(), theirs.as_fd(), |agent| drop(serve(agent, setup)))
            .context("cannot start the builder")?;
        Ok(Self(ours))
    }

    /// Makes the namespaces of one sandbox.
    pub(crate) async fn build(&self) -> Result<Init> {
        let (ours, theirs) = message::packet_pair()?;
        message::send(self.0.as_fd(), &[b"build"], &[theirs.as_fd()])
            .context("the builder has died")?;
        drop(theirs);
        Init::meet(Packets::new(ours)?).await
    }
}

/// Starts an init on each socket that the agent sends.
fn serve(agent: BorrowedFd, setup: &Setup) -> Result<()> {
    privileges::keep_only(CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN)?;
    sys::reap_children_automatically();
    let plan = init::Plan::new(setup);
    loop {
        let socket = message::receive(agent)?.descriptors.pop().context("no socket was sent")?;
        let started =
            sys::spawn(init::NAMESPACES, socket.as_fd(), |agent| init::main(agent, &plan));
        if let Err(error) = started {
            let error = anyhow::Error::new(error).context("cannot make a sandbox's namespaces");
            message::send_failure(socket.as_fd(), &error);
        }
    }
}
