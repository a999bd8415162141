//! `emberd serve`

use std::os::fd::OwnedFd;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use emberd_proto::api::{Failure, StopWhen};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::autostart::Starter;
use super::config::Files;
use super::reexec::{self, Successor};
use super::reload::Reloader;
use super::systemd::{self, Activation};
use super::{compare, connect, report, stdio};
use crate::cluster::Node;
use crate::config::{self, Loaded, Secret, Sources};
use crate::front::socket::{BoundSocket, SocketLock};
use crate::front::{self, Exit, Identity, Listeners, Stopping, http};
use crate::platform::MOST_OPEN_FILES;
use crate::service::Service;
use crate::telemetry;
use crate::tls::CertificateFiles;

/// How often the daemon that holds the socket is asked to give it up.
const TAKEOVER_RETRY: Duration = Duration::from_millis(50);
/// How long a start that is interrupted may go on, so that it can be undone cleanly.
const START_GRACE: Duration = Duration::from_secs(5);
/// How long the runtime's blocking tasks may delay the exit.
const EXIT_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    files: Files,
    /// Where no API key is set, make one and print it
    #[arg(long)]
    generate_key: bool,
    /// Run detached, for the client that passed the socket's lock as stdin
    #[arg(long, hide = true)]
    auto_started: bool,
    /// Go on for the daemon that this process was, which passed the socket's lock as stdin
    #[arg(long, hide = true)]
    restarted: bool,
}

pub(super) fn run(args: Args) -> Result<()> {
    crate::platform::check_has_daemon()?;
    let earlier_key = args.restarted.then(reexec::generated_key).flatten();
    let fallback_key = args.generate_key.then(|| earlier_key.unwrap_or_else(Secret::random));
    let sources = Sources { fallback_key, ..args.files.into_sources() };
    if !args.auto_started {
        let mut activation = Activation::adopt()?;
        let lock = args.restarted.then(reexec::take_lock).transpose()?;
        let sockets = std::mem::take(&mut activation.inherited);
        let successor = Successor::new(sockets, sources.fallback_key.clone());
        let sources = Sources { serve: true, flags: activation.flags()?, ..sources };
        let loaded = config::load(&sources)?;
        announce_generated_key(&sources, &loaded)?;
        return match daemon(&sources, &loaded, lock, activation, || {})? {
            Some(lock) => match successor.exec(lock)? {},
            None => Ok(()),
        };
    }
    let (starter, lock) = Starter::detach()?;
    let mut starter = Some(starter);
    let mut tell = |started| starter.take().map_or((), |starter| starter.tell(&started));
    let sources = Sources { for_any_client: true, ..sources };
    let serve = || {
        let loaded = config::load(&sources)?;
        // Only now, since the client's relative paths start from its folder.
        std::env::set_current_dir("/")?;
        daemon(&sources, &loaded, Some(lock), Activation::default(), || tell(Ok(())))
    };
    serve().map(drop).inspect_err(|error| tell(Err(report::to_failure(error))))
}

/// Prints the key of `--generate-key`, if it is in use.
fn announce_generated_key(sources: &Sources, loaded: &Loaded) -> Result<()> {
    let is_in_use = |key: &&Secret| loaded.settings.api_key.as_ref() == Some(*key);
    if let Some(key) = sources.fallback_key.as_ref().filter(is_in_use) {
        stdio::print(format!("EMBERD_API_KEY={}\n", key.expose()))?;
    }
    Ok(())
}

/// `handed_lock` comes from the client that started this daemon, or from the daemon that this process
/// was. Returns the lock where it is to restart in place.
fn daemon(
    sources: &Sources,
    loaded: &Loaded,
    handed_lock: Option<OwnedFd>,
    activation: Activation,
    on_ready: impl FnOnce(),
) -> Result<Option<SocketLock>> {
    let _logging = telemetry::init(&loaded.settings);
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let wanted = MOST_OPEN_FILES.map_or(most_files, |most| most.min(most_files));
    if let Err(error) = setrlimit(Resource::RLIMIT_NOFILE, wanted, most_files) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
    crate::platform::return_large_blocks();
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(sources, loaded, handed_lock, activation, on_ready));
    runtime.shutdown_timeout(EXIT_GRACE);
    result
}

async fn serve(
    sources: &Sources,
    loaded: &Loaded,
    handed_lock: Option<OwnedFd>,
    activation: Activation,
    on_ready: impl FnOnce(),
) -> Result<Option<SocketLock>> {
    let settings = &loaded.settings;
    let (published, watched) = watch::channel(compare::published(loaded));
    let identity = Identity {
        build: compare::build(),
        idle_exit: sources.for_any_client.then_some(settings.idle_exit),
        settings: watched,
    };
    let has_port = !sources.for_any_client && activation.allows_a_port(loaded);
    // Before another daemon is asked to leave.
    let certificate = settings.certificate.as_ref().filter(|_| !sources.for_any_client);
    let tls = certificate.map(CertificateFiles::acceptor).transpose().map_err(Failure::invalid)?;
    let lock = match handed_lock {
        Some(descriptor) => SocketLock::inherit(descriptor, settings)?,
        // Whoever holds it has lost the socket's name to systemd, and cannot be asked to leave.
        None if activation.socket.is_some() => SocketLock::acquire(settings).await?,
        None => take_over(loaded).await?,
    };
    let port = match activation.port {
        Some(port) => Some(port.try_into()?),
        None => has_port.then(|| http::bind((settings.host, settings.port).into())).transpose()?,
    };
    let scheme = if tls.is_some() { "https" } else { "http" };
    let address = port.as_ref().map(TcpListener::local_addr).transpose()?;
    let url = address.map(|address| format!("{scheme}://{address}"));
    let (stopping, lock_for_restart) = (stop_on_signals()?, lock.try_clone()?);
    let hangups = signal(SignalKind::hangup())?;
    let socket = match activation.socket {
        Some(listener) => BoundSocket::adopt(listener, settings, lock)?,
        None => BoundSocket::bind(settings, lock)?,
    };
    let _watching = telemetry::watch(settings)?;

    let mut start = pin!(Service::start(settings.clone()));
    let Some(service) = stopping.token.run_until_cancelled(&mut start).await else {
        if let Ok(Ok(service)) = timeout(START_GRACE, start).await {
            service.shutdown(|| stopping.keeps_sessions()).await;
        }
        bail!("stopped by a signal while starting");
    };
    let service = service?;
    let node = match identity.idle_exit {
        Some(_) => Ok(Node::alone(service.clone())),
        None => Node::join(service.clone(), stopping.token.clone()).await,
    };
    if node.is_err() {
        service.shutdown(|| true).await;
    }
    let node = node?.into();
    let reloader = Reloader { sources: sources.clone(), loaded: loaded.clone(), published };
    tokio::spawn(reloader.serve(hangups, service.clone()));
    let on_ready = || {
        tracing::info!(socket = %settings.socket.display(), url, "listening");
        systemd::report(&service, stopping.clone());
        on_ready();
    };
    front::serve(Listeners { socket, port, tls }, node, identity, stopping.clone(), on_ready)
        .await?;
    Ok((stopping.exit() == Some(Exit::Restart)).then_some(lock_for_restart))
}

/// Gets the socket's lock, and the sessions of a daemon that a client started if one has it.
async fn take_over(loaded: &Loaded) -> Result<SocketLock> {
    if let Some(lock) = SocketLock::try_acquire(&loaded.settings)? {
        return Ok(lock);
    }
    let socket = loaded.settings.socket.display();
    let evict = async {
        loop {
            match connect::answering(loaded).await? {
                Some((mut client, status)) if status.auto_started => {
                    tracing::info!(
                        pid = status.pid,
                        "taking over from a daemon that a client started"
                    );
                    // An earlier release can only stop. If that fails too, the next round finds out why.
                    if client.restart(StopWhen::AutoStarted).await.is_err() {
                        let _ = client.stop(StopWhen::AutoStarted).await;
                    }
                }
                Some((_, status)) => {
                    let owner =
                        format!("another `emberd serve` (pid {}) owns {socket}", status.pid);
                    let hint = "stop it with `emberd stop`, or set another EMBERD_SOCKET";
                    return Err(Failure::unavailable(owner).with_hint(hint).into());
                }
                None => {}
            }
            sleep(TAKEOVER_RETRY).await;
        }
    };
    let contest = async {
        tokio::select! {
            biased;
            lock = SocketLock::acquire(&loaded.settings) => lock,
            refused = evict => refused,
        }
    };
    connect::explained(contest, || format!("waiting for the daemon that holds {socket}")).await
}

fn stop_on_signals() -> Result<Stopping> {
    let stopping = Stopping::default();
    for (kind, exit) in [
        (SignalKind::terminate(), Exit::Stop),
        (SignalKind::interrupt(), Exit::Stop),
        (SignalKind::user_defined1(), Exit::HandOver),
    ] {
        let (mut signal, stopping) = (signal(kind)?, stopping.clone());
        tokio::spawn(async move {
            signal.recv().await;
            stopping.begin(exit);
        });
    }
    Ok(stopping)
}
