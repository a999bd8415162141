//! Relays connections from a sandbox's loopback to the daemon's proxy, without reading them.

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use emberd_proto::link::{Channel, FromAgent, Link, PROXY_PORT, ToAgent, tunnel};
use rustix::net::{SocketFlags, accept_with};
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::sys;

/// For a sandbox, and for all in its container. Further ones wait. The link allows 256.
const MAX_CONNECTIONS: usize = 64;
const MAX_IN_CONTAINER: usize = 192;

pub(crate) type DaemonLink = Arc<Link<FromAgent, ToAgent>>;

/// A container's way to the proxy.
#[derive(Clone)]
pub(crate) struct Exit {
    link: DaemonLink,
    places: Arc<Semaphore>,
}

impl Exit {
    pub(crate) fn new(link: DaemonLink) -> Self {
        Self { link, places: Semaphore::new(MAX_IN_CONTAINER).into() }
    }
}

/// Listens in the calling process's network namespace, where the socket stays whoever holds it.
pub(crate) fn listen() -> Result<OwnedFd> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT));
    Ok(listener.context("cannot listen for the proxy's clients")?.into())
}

/// One sandbox's way to the proxy. Dropping it ends every connection.
pub(crate) struct Relay {
    _task: JoinSet<Result<()>>,
}

impl Relay {
    pub(crate) fn start(listener: OwnedFd, exit: Exit) -> Result<Self> {
        rustix::io::ioctl_fionbio(&listener, true)?;
        let mut task = JoinSet::new();
        task.spawn(accept(sys::watch_readable(listener)?, exit));
        Ok(Self { _task: task })
    }
}

async fn accept(listener: AsyncFd<OwnedFd>, exit: Exit) -> Result<()> {
    let mut connections = JoinSet::new();
    loop {
        while connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        // In this order, a connection that waits takes no descriptor, and an idle sandbox no place.
        let mut waiting = listener.readable().await?;
        let place = exit.places.clone().acquire_owned().await?;
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        if let Ok(client) = waiting.try_io(|listener| Ok(accept_with(listener, flags)?)) {
            let relayed = relay(TcpStream::from_std(client?.into())?, exit.link.open());
            connections.spawn(async move {
                relayed.await;
                drop(place);
            });
        }
    }
}

async fn relay(mut client: TcpStream, (sender, mut receiver): Channel<FromAgent, ToAgent>) {
    // It fails only for a client that has already gone.
    let _ = client.set_nodelay(true);
    let (reader, writer) = client.split();
    let send = async {
        tunnel::send(reader, &sender).await;
        std::future::pending::<()>().await;
    };
    tokio::select! {
        () = tunnel::receive(&mut receiver, writer) => {}
        () = send => {}
    }
}
