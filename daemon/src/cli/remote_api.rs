//! The service of a daemon in another process, for a command that makes many calls at once.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use emberd_proto::api::{Client, ClientError, Failure, Reply, Request, Step};
use futures_util::StreamExt;
use tokio::sync::Mutex;
use tokio_util::io::StreamReader;

use super::tether::{SessionDefaults, Tether};
use super::{connect, report};
use crate::config::{Loaded, Sources};
use crate::service::Api;
use crate::types::Streams;

pub(super) struct RemoteApi(Arc<Connections>);

struct Connections {
    sources: Sources,
    loaded: Loaded,
    tether: Mutex<Option<Tether>>,
    /// Those that no call is using.
    idle: parking_lot::Mutex<Vec<Client>>,
}

impl RemoteApi {
    pub(super) fn new(sources: Sources, loaded: Loaded) -> Self {
        let (tether, idle) = Default::default();
        Self(Connections { sources, loaded, tether, idle }.into())
    }
}

impl Connections {
    /// A connection for one call. Starts the daemon, or starts it again, where it must.
    async fn take(self: Arc<Self>) -> Result<(Client, SessionDefaults)> {
        let mut slot = self.tether.lock().await;
        let defaults = match &mut *slot {
            Some(tether) => tether.renew().await.map(|()| tether.defaults.clone())?,
            None => slot.insert(Tether::open(&self.sources, &self.loaded).await?).defaults.clone(),
        };
        while let Some(mut client) = { self.idle.lock().pop() } {
            if !client.is_closed().await {
                return Ok((client, defaults));
            }
        }
        Ok((connect::another(&self.loaded).await?, defaults))
    }
}

#[async_trait]
impl Api for RemoteApi {
    async fn serve(&self, mut request: Request, streams: Streams) -> Result<Reply, Failure> {
        // In a task of its own, so that a call that gives up does not abandon a starting daemon.
        let taken = streams.cancel.run_until_cancelled(tokio::spawn(self.0.clone().take())).await;
        let (mut client, defaults) = taken
            .ok_or_else(|| Failure::unavailable("the call was cancelled"))?
            .map_err(Failure::internal)?
            .map_err(|error| report::to_failure(&error))?;
        defaults.apply(&mut request);
        let answer = match exchange(&mut client, request, streams).await {
            Ok(Reply::ProfileInfo(profile)) => Ok(defaults.amend(profile).into()),
            Ok(reply) => Ok(reply),
            Err(ClientError::Failed(failure)) => Err(failure),
            Err(error) => {
                let hint = "the call may have run; sessions outlast a restart of the daemon, but not a stop";
                return Err(Failure::internal(anyhow::Error::from(error)).with_hint(hint));
            }
        };
        self.0.idle.lock().push(client);
        answer
    }
}

async fn exchange(
    client: &mut Client,
    request: Request,
    Streams { input, events, cancel }: Streams,
) -> Result<Reply, ClientError> {
    let mut call = client.start(request, StreamReader::new(input.map(io::Result::Ok)))?;
    let mut is_cancelled = false;
    loop {
        tokio::select! {
            biased;
            () = cancel.cancelled(), if !is_cancelled => {
                is_cancelled = true;
                call.cancel()?;
            }
            step = call.next() => match step? {
                // A reader that is gone has cancelled the call.
                Step::Event(event) => drop(events.send(event).await),
                Step::Done(reply) => return Ok(reply),
            },
        }
    }
}
