//! Network access for a profile that is granted hosts: an HTTP proxy in the daemon.
//!
//! ```text
//! program ── TCP on the sandbox's loopback ── agent ══ link ══ proxy ── TCP ── host
//! ```
//!
//! The sandbox has no route and no resolver. An allow-list decides, `dial` connects, and `proxy` and
//! `forward` speak HTTP.
//!
//! For a secret's hosts, `intercept` opens the TLS with a certificate from the `authority`. Then
//! `substitution` puts the secret into each request, and `masking` keeps it out of each response.

mod authority;
mod dial;
mod forward;
mod intercept;
mod masking;
mod network;
mod proxy;
mod substitution;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use emberd_proto::codec::CHUNK;
use emberd_proto::link::{Channel, FromAgent, Incoming, ToAgent, tunnel};

pub use self::authority::Authority;
pub use self::network::{Network, Secrets};
use self::proxy::Proxy;
use crate::telemetry::Incidents;

/// Answers the connections that one container's agent relays, for as long as its link lasts.
pub fn serve(
    network: Network,
    mut incoming: Incoming<ToAgent, FromAgent>,
    incidents: Arc<Incidents>,
) {
    if network.allowed.is_empty() {
        return;
    }
    let proxy = Arc::new(Proxy::new(network, incidents));
    tokio::spawn(async move {
        while let Some(channel) = incoming.recv().await {
            tokio::spawn(attend(proxy.clone(), channel));
        }
    });
}

/// Everything about a connection is within this one future, so it all ends with the sandbox.
async fn attend(proxy: Arc<Proxy>, (sender, mut receiver): Channel<ToAgent, FromAgent>) {
    let (ours, client) = tokio::io::duplex(CHUNK);
    let (reader, writer) = tokio::io::split(ours);
    let receive = async {
        tunnel::receive(&mut receiver, writer).await;
        std::future::pending::<()>().await;
    };
    tokio::select! {
        () = sender.closed() => {}
        () = receive => {}
        _ = async { tokio::join!(proxy.converse(client), tunnel::send(reader, &sender)) } => {}
    }
}
