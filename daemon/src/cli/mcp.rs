//! `emberd mcp`

use std::io::Cursor;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use emberd_proto::session::{Cell, SessionOptions, SessionReply, SessionRequest};
use emberd_proto::{Client, ClientError, Event, Failure};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::stdio::Stdin;
use super::tether::{Terms, Tether};
use super::{connect, report};
use crate::config::{self, Loaded, Sources};
use crate::front::mcp::{self, Backend};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The kind of sandbox to use
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Read settings from this file of NAME=VALUE lines
    #[arg(long, value_name = "FILE")]
    env_file: Option<PathBuf>,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let sources = Sources::with_flags([("profile", args.profile)]);
    let sources = Sources { env_file: args.env_file, ..sources };
    let loaded = config::load(&sources)?;
    let profile = loaded.settings.profile.clone();
    let daemon = Arc::new(Daemon { sources, loaded, tether: Mutex::default() });
    let socket = Arc::new(Socket(daemon));
    tokio::spawn(warm_up(socket.clone(), profile));
    Box::pin(mcp::serve_stdio(socket, Stdin::default())).await
}

/// Starts the daemon and builds the profile while the model is still thinking.
async fn warm_up(socket: Arc<Socket>, profile: Option<String>) {
    let create = Some(SessionOptions { profile, ..SessionOptions::default() });
    let request = SessionRequest::Execute(Cell { create, ..Cell::default() });
    let warmed = socket.session(request, Vec::new(), &mut drop, CancellationToken::new()).await;
    if let Err(failure) = warmed {
        report::error(&failure.into());
    }
}

struct Daemon {
    sources: Sources,
    loaded: Loaded,
    tether: Mutex<Option<Tether>>,
}

impl Daemon {
    /// A connection for one call. Starts the daemon, or starts it again, where it must.
    async fn reach(self: Arc<Self>) -> Result<(Client, Terms)> {
        let mut slot = self.tether.lock().await;
        let mut tether = slot.take();
        if let Some(held) = &mut tether
            && held.client.status().await.is_err()
        {
            tether = None;
        }
        let tether = slot.insert(match tether {
            Some(tether) => tether,
            None => Tether::open(&self.sources, &self.loaded).await?,
        });
        Ok((connect::another(&self.loaded).await?, tether.terms.clone()))
    }
}

struct Socket(Arc<Daemon>);

#[async_trait]
impl Backend for Socket {
    async fn session(
        &self,
        mut request: SessionRequest,
        input: Vec<u8>,
        on_event: &mut (dyn FnMut(Event) + Send),
        cancel: CancellationToken,
    ) -> Result<SessionReply, Failure> {
        // In a task of its own, so that a call that gives up does not abandon a starting daemon.
        let reached = cancel.run_until_cancelled(tokio::spawn(self.0.clone().reach())).await;
        let (mut client, terms) = reached
            .ok_or_else(|| Failure::unavailable("the call was cancelled"))?
            .map_err(Failure::internal)?
            .map_err(|error| report::to_failure(&error))?;
        terms.apply(&mut request);
        let on_event = |event| {
            on_event(event);
            Ok(())
        };
        match client.session(request, Cursor::new(input), on_event, cancel.cancelled()).await {
            Ok(SessionReply::Profile(profile)) => Ok(SessionReply::Profile(terms.amend(profile))),
            Ok(reply) => Ok(reply),
            Err(ClientError::Failed(failure)) => Err(failure),
            Err(error) => Err(Failure::internal(anyhow::Error::from(error))
                .with_hint("try again; if the daemon has stopped, its sandboxes have ended too")),
        }
    }
}
