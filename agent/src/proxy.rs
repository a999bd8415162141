//! Relays connections from a sandbox's loopback to the daemon's proxy, without reading them.

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use emberd_proto::link::{Channel, FromAgent, Link, PROXY_PORT, ToAgent, tunnel};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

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

    async fn carry(self, client: TcpStream) {
        let _place = self.places.acquire().await;
        relay(client, self.link.open()).await;
    }
}

/// Listens in the calling process's network namespace, where the socket stays whoever holds it.
pub(crate) fn listen() -> Result<OwnedFd> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT));
    Ok(listener.context("cannot listen for the proxy's clients")?.into())
}

/// One sandbox's way to the proxy. Dropping it ends every connection.
pub(crate) struct Relay {
    _task: JoinSet<()>,
}

impl Relay {
    pub(crate) fn start(listener: OwnedFd, exit: Exit) -> Result<Self> {
        let listener = TcpListener::from(listener);
        listener.set_nonblocking(true)?;
        let mut task = JoinSet::new();
        task.spawn(accept(listener.try_into()?, exit));
        Ok(Self { _task: task })
    }
}

async fn accept(listener: tokio::net::TcpListener, exit: Exit) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                let Ok((client, _)) = accepted else { return };
                connections.spawn(exit.clone().carry(client));
            }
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
