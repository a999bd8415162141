//! What the daemon and systemd say to each other. Elsewhere, all of this does nothing.

use std::net::TcpListener;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{AddressFamily, sockopt};
use sd_notify::NotifyState;

use crate::config::{Loaded, Origin};
use crate::front::{Exit, Stopping};
use crate::platform;
use crate::service::Service;

/// The sockets that systemd listens on for this daemon. They outlast it, and so do their clients.
#[derive(Debug, Default)]
pub(super) struct Activation {
    pub(super) socket: Option<UnixListener>,
    pub(super) port: Option<TcpListener>,
    /// The same as they came, for a restart in place.
    pub(super) inherited: Vec<OwnedFd>,
}

impl Activation {
    /// Must be called only once, and before anything here opens a file.
    #[expect(unsafe_code, reason = "the descriptors come as numbers")]
    pub(super) fn adopt() -> Result<Self> {
        let mut adopted = Self::default();
        for number in sd_notify::listen_fds().context("cannot find systemd's sockets")? {
            // SAFETY: `listen_fds` has found it open, and nothing else in this process knows of it.
            let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
            let added = adopted.add(descriptor.try_clone()?);
            adopted.inherited.push(descriptor);
            added.with_context(|| format!("cannot use descriptor {number} from systemd"))?;
        }
        Ok(adopted)
    }

    fn add(&mut self, descriptor: OwnedFd) -> Result<()> {
        let family = platform::listener_family(&descriptor)
            .context("it does not listen; the unit needs ListenStream= and Accept=no")?;
        rustix::io::ioctl_fionbio(&descriptor, true)?;
        let is_first = match family {
            AddressFamily::UNIX => self.socket.replace(descriptor.into()).is_none(),
            AddressFamily::INET | AddressFamily::INET6 => {
                // Accepted connections inherit these.
                sockopt::set_tcp_nodelay(&descriptor, true)?;
                crate::front::http::keep_alive(&descriptor)?;
                self.port.replace(descriptor.into()).is_none()
            }
            _ => bail!("it is neither a unix socket nor a TCP port"),
        };
        ensure!(is_first, "emberd listens on one unix socket and one TCP port at most");
        Ok(())
    }

    /// The sockets' addresses as settings, so that the usual checks apply: an open port needs a key.
    pub(super) fn flags(&self) -> Result<Vec<(&'static str, String)>> {
        let mut flags = Vec::new();
        if let Some(socket) = &self.socket {
            let address = socket.local_addr()?;
            let path = address.as_pathname().and_then(|path| path.to_str());
            flags.push(("socket", path.context("systemd's unix socket has no path")?.to_owned()));
        }
        if let Some(port) = &self.port {
            let address = port.local_addr()?;
            flags.push(("host", address.ip().to_string()));
            flags.push(("port", address.port().to_string()));
        }
        Ok(flags)
    }

    /// Where systemd listens, the daemon opens no port that nobody asked for: every local user
    /// could run code through it.
    pub(super) fn allows_a_port(&self, loaded: &Loaded) -> bool {
        let is_set = |key| loaded.entry(key).is_some_and(|entry| entry.origin != Origin::Default);
        self.socket.is_none() || is_set("host") || is_set("port")
    }
}

/// Says that the daemon is ready, then that it is still alive, and at last that it is stopping.
pub(super) fn report(service: &Arc<Service>, stopping: Stopping) {
    let status = service.status();
    let status = format!("{}, reuse = {}, {}", status.runtime, status.reuse, status.limits);
    notify(&[NotifyState::Ready, NotifyState::Status(&status)]);
    tokio::spawn(async move {
        stopping.token.cancelled().await;
        // After `Stopping`, systemd would wait for the process to exit.
        let is_in_place = stopping.exit() == Some(Exit::Restart);
        notify(&[if is_in_place { NotifyState::Reloading } else { NotifyState::Stopping }]);
    });
    let Some(deadline) = sd_notify::watchdog_enabled() else { return };
    let service = Arc::downgrade(service);
    tokio::spawn(async move {
        // The status takes the locks that requests need, so a deadlock there stops the heartbeat.
        while service.upgrade().map(|service| service.status()).is_some() {
            notify(&[NotifyState::Watchdog]);
            tokio::time::sleep(deadline / 3).await;
        }
    });
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}
