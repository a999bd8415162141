//! The builder: a process that does nothing but fork inits, and add mounts to their sandboxes.
//!
//! It is forked before any request arrives, so no init holds an earlier user's bytes, and the agent
//! itself needs no capabilities.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use emberd_proto::codec::{Decode, Encode};
use emberd_proto::link::Setup;
use rustix::thread::{CapabilitySet, UnshareFlags};

use super::init::{self, Init, InitConfig};
use super::socket::{self, Answer};
use super::store::Store;
use super::{home, mounts, privileges, sys};

/// The last descriptor of each is the socket for its answer.
#[derive(Encode, Decode)]
enum Request {
    /// The new init answers.
    BuildSandbox,
    /// The first descriptor is the sandbox's mount namespace.
    MountEnvironment { name: String },
    /// With the same descriptor.
    MountHome,
}

/// The agent's handle on the builder.
pub(super) struct Builder(OwnedFd);

impl Builder {
    pub(super) fn start(setup: &Setup) -> Result<Self> {
        let (ours, theirs) = socket::pair()?;
        sys::spawn(UnshareFlags::empty(), theirs.as_fd(), |agent| drop(serve(agent, setup)))
            .context("cannot start the builder")?;
        Ok(Self(ours))
    }

    /// Makes the namespaces of one sandbox.
    pub(super) async fn build(&self) -> Result<Init> {
        let asked = socket::ask(&self.0, &Request::BuildSandbox, &[]);
        Init::wait_until_built(asked.context("the builder has died")?).await
    }

    pub(super) async fn mount_environment(&self, init: &Init, name: &str) -> Result<()> {
        self.mount_in(init, &Request::MountEnvironment { name: name.into() }).await
    }

    pub(super) async fn mount_home(&self, init: &Init) -> Result<()> {
        self.mount_in(init, &Request::MountHome).await
    }

    async fn mount_in(&self, init: &Init, request: &Request) -> Result<()> {
        let asked = socket::ask(&self.0, request, &[init.mount_namespace()]);
        let (answer, _) = asked.context("the builder has died")?.receive::<Answer<()>>().await?;
        answer.map_err(anyhow::Error::msg)
    }
}

/// The builder's main loop.
fn serve(agent: BorrowedFd, setup: &Setup) -> Result<()> {
    let to_enter_sandboxes = CapabilitySet::SYS_CHROOT;
    privileges::keep_only(
        CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN | to_enter_sandboxes,
    )?;
    sys::reap_children_automatically();
    let config = InitConfig::new(setup);
    let store = Store::hide()?;
    let own_namespace = File::open("/proc/self/ns/mnt")?;
    loop {
        let (request, mut descriptors) = socket::receive(agent)?;
        let reply = descriptors.pop().context("no socket was sent")?;
        let after_mounting = |mounted: Result<()>| {
            // Or the next init would start from a copy of this sandbox's mounts.
            mounts::enter(own_namespace.as_fd())?;
            anyhow::Ok(mounted.and_then(|()| Ok(socket::send(&reply, &Answer::Ok(()), &[])?)))
        };
        let done = match (request, &descriptors[..], &store) {
            (Request::BuildSandbox, [], _) => {
                sys::spawn(init::NAMESPACES, reply.as_fd(), |agent| init::main(agent, &config))
                    .context("cannot make a sandbox's namespaces")
            }
            (Request::MountEnvironment { name }, [namespace], Some(store)) => {
                after_mounting(store.mount_in(namespace.as_fd(), &name))?
            }
            (Request::MountHome, [namespace], _) => {
                after_mounting(mounts::enter(namespace.as_fd()).and_then(|()| home::mount()))?
            }
            _ => Err(anyhow!("this container cannot do that")),
        };
        if let Err(error) = done {
            socket::send_error(&reply, &error);
        }
    }
}
