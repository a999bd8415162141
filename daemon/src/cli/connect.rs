//! Finds the daemon: waits for one that is starting, and starts or replaces one where it must.

use std::io::ErrorKind::{ConnectionRefused, NotFound, WouldBlock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use emberd_proto::api::{
    Client, ClientError, DaemonStatus, Failure, FailureKind, GetStatus, StopWhen,
};
use emberd_proto::codec::FrameError;
use emberd_proto::handshake::HandshakeError;
use tokio::time::{sleep, timeout};

use super::{autostart, compare, remote, report};
use crate::config::{Loaded, Origin, Scope, Sources};
use crate::front::socket::{SocketLock, check_folder};
use crate::platform;

/// How long a daemon that listens may take to say what it is.
const ANSWER_TIME: Duration = Duration::from_secs(30);
/// How long a daemon that is in the way has to fall idle.
const IDLE_WAIT: Duration = Duration::from_secs(2);
/// How long a wait goes unexplained.
const QUIET_WAIT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(20);
/// Daemons that one client starts, only to find them gone or replaced, before it gives up.
const MAX_STARTS: u32 = 5;

pub(super) type Connected = (Client, DaemonStatus);

/// A further connection to a daemon that has been found.
pub(super) async fn another(loaded: &Loaded) -> Result<Client> {
    let settings = &loaded.settings;
    match &settings.url {
        Some(url) => remote::connect(url, settings).await,
        None => Ok(Client::connect(&settings.socket).await?),
    }
}

async fn at_url(loaded: &Loaded) -> Result<Connected> {
    let mut client = another(loaded).await?;
    let status = client.ask(GetStatus::default()).await?;
    Ok((client, status))
}

/// The daemon at `url`, or else the one that owns the socket, if one does.
pub(super) async fn running(loaded: &Loaded) -> Result<Option<Connected>> {
    if loaded.settings.url.is_some() {
        return at_url(loaded).await.map(Some);
    }
    let find = async {
        loop {
            let found = answering(loaded).await?;
            if found.is_some() || !SocketLock::is_held(&loaded.settings.socket) {
                return Ok(found);
            }
            sleep(RETRY).await;
        }
    };
    explained(find, || "waiting for a daemon that is starting or stopping".into()).await
}

/// As [`running`], but starts a daemon where sessions wait for one.
pub(super) async fn with_sessions(loaded: &Loaded) -> Result<Option<Connected>> {
    match running(loaded).await? {
        None if crate::service::has_waiting_sessions(&loaded.settings) => {
            suitable(&Sources::default(), loaded).await.map(Some)
        }
        found => Ok(found),
    }
}

pub(super) fn none_running(loaded: &Loaded) -> String {
    format!("no daemon is running on {}", loaded.settings.socket.display())
}

/// A daemon that honours the settings that were `loaded` from `sources`.
pub(super) async fn suitable(sources: &Sources, loaded: &Loaded) -> Result<Connected> {
    if loaded.settings.url.is_some() {
        let chosen = loaded.entries.iter().filter(|entry| entry.origin != Origin::Default);
        let local = chosen.filter(|entry| entry.scope == Scope::Daemon).map(|entry| &entry.key[..]);
        let local = local.collect::<Vec<_>>().join(", ");
        if !local.is_empty() {
            report::note(format!("the daemon at `url` has its own settings for: {local}"));
        }
        return at_url(loaded).await;
    }
    let log = || autostart::log_path(&loaded.settings);
    let slow = || format!("waiting for the daemon to start; its log is {}", log().display());
    explained(find_or_start(sources, loaded), slow).await
}

async fn find_or_start(sources: &Sources, loaded: &Loaded) -> Result<Connected> {
    let (mut starts, mut in_the_way_since) = (0, None::<Instant>);
    loop {
        if let Some((client, status)) = answering(loaded).await? {
            let Some(difference) = compare::difference(loaded, &status) else {
                return Ok((client, status));
            };
            // Another start would not help: this one's daemon is the best that there is, or has
            // already been replaced by another client's.
            if difference.is_tolerable() && starts > 0 {
                return Ok((client, status));
            }
            if difference.is_tolerable() && in_the_way_since.is_some() {
                report::note(format!("{difference}; it is in use, so it is not replaced"));
                return Ok((client, status));
            }
            let refusal = |hint| Err(Failure::invalid(&difference).with_hint(hint).into());
            if !status.auto_started {
                return refusal("leave it unset here, or restart `emberd serve` with it");
            }
            if client.stop(StopWhen::AutoStartedAndIdle).await.is_ok() {
                continue;
            }
            if in_the_way_since.get_or_insert_with(Instant::now).elapsed() > IDLE_WAIT {
                return refusal(
                    "it is in use: wait, run `emberd stop`, or set another EMBERD_SOCKET",
                );
            }
        } else if let Some(lock) = SocketLock::try_acquire(&loaded.settings)? {
            starts += 1;
            if starts > MAX_STARTS {
                bail!("other clients keep stopping or replacing the daemon");
            }
            autostart::launch(lock, sources, &loaded.settings).await?;
            continue;
        }
        sleep(RETRY).await;
    }
}

/// The daemon that answers now. `None` for one that is absent, starting or stopping.
pub(super) async fn answering(loaded: &Loaded) -> Result<Option<Connected>> {
    platform::check_has_daemon()?;
    let socket = &loaded.settings.socket;
    // A socket that the user names may well be another user's; the default one must not be.
    if loaded.entry("socket").is_some_and(|entry| entry.origin == Origin::Default) {
        if !socket.exists() {
            return Ok(None);
        }
        check_folder(socket)?;
    }
    let greet = async {
        let mut client = Client::connect(socket).await?;
        let status = client.ask(GetStatus::default()).await?;
        Ok((client, status))
    };
    let unusable = || format!("cannot use the daemon on {}", socket.display());
    match timeout(ANSWER_TIME, greet).await {
        Ok(Ok(connected)) => Ok(Some(connected)),
        Ok(Err(error)) if is_absence(&error) => Ok(None),
        Ok(Err(error @ ClientError::Connect { .. })) => Err(error.into()),
        Ok(Err(error)) => Err(error).with_context(unusable),
        Err(_) => Err(anyhow!("it did not answer within {ANSWER_TIME:?}")).with_context(unusable),
    }
}

fn is_absence(error: &ClientError) -> bool {
    match error {
        ClientError::Connect { source, .. } => {
            matches!(source.kind(), NotFound | ConnectionRefused | WouldBlock)
        }
        ClientError::Failed(failure) => failure.kind == FailureKind::Unavailable,
        ClientError::Closed
        | ClientError::Handshake(HandshakeError::Io(_))
        | ClientError::Frame(FrameError::Io(_)) => true,
        _ => false,
    }
}

/// Awaits `work`, and says what it is if it takes long.
pub(super) async fn explained<T>(work: impl Future<Output = T>, why: impl FnOnce() -> String) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(result) = timeout(QUIET_WAIT, &mut work).await {
        return result;
    }
    report::note(why());
    work.await
}
