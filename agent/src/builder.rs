//! The builder: a process that does nothing but fork inits, and mount environments for them.
//!
//! It is forked before any request arrives, so no init holds an earlier user's bytes, and the agent
//! itself needs no capabilities.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use emberd_proto::link::Setup;
use rustix::thread::{CapabilitySet, UnshareFlags};

use crate::init::{self, Init};
use crate::message::{self, Packets};
use crate::store::Store;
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

    /// Mounts the store's environment `name` in the sandbox of `init`.
    pub(crate) async fn attach(&self, init: &Init, name: &str) -> Result<()> {
        let (ours, theirs) = message::packet_pair()?;
        let descriptors = [init.mount_namespace(), theirs.as_fd()];
        message::send(self.0.as_fd(), &[b"attach", name.as_bytes()], &descriptors)
            .context("the builder has died")?;
        drop(theirs);
        Packets::new(ours)?.receive().await?.message.expect(b"done").map(drop)
    }
}

/// Carries out each order, and answers on the socket that comes with it.
fn serve(agent: BorrowedFd, setup: &Setup) -> Result<()> {
    let to_enter_sandboxes = CapabilitySet::SYS_CHROOT;
    privileges::keep_only(
        CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN | to_enter_sandboxes,
    )?;
    sys::reap_children_automatically();
    let plan = init::Plan::new(setup);
    let store = Store::hide()?;
    loop {
        let mut order = message::receive(agent)?;
        let socket = order.descriptors.pop().context("no socket was sent")?;
        let done = match (&order.message.fields()[..], &order.descriptors[..], &store) {
            ([b"build"], [], _) => {
                sys::spawn(init::NAMESPACES, socket.as_fd(), |agent| init::main(agent, &plan))
                    .context("cannot make a sandbox's namespaces")
            }
            ([b"attach", name], [namespace], Some(store)) => {
                let attached = store.attach(name, namespace.as_fd());
                // No init may be forked from within another sandbox.
                store.come_back()?;
                attached.and_then(|()| Ok(message::send(socket.as_fd(), &[b"done"], &[])?))
            }
            _ => Err(anyhow::anyhow!("this container cannot do that")),
        };
        if let Err(error) = done {
            message::send_failure(socket.as_fd(), &error);
        }
    }
}
