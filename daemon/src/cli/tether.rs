//! Sessions that follow a command's settings, and end when it does.

use anyhow::Result;
use emberd_proto::api::{Client, CreateSession, OpenTether, ProfileInfo, Request, ResumeTether};

use super::compare::Choices;
use super::connect;
use crate::config::{Loaded, Sources};

/// The connection whose end removes the command's sessions.
pub(super) struct Tether {
    pub(super) client: Client,
    pub(super) defaults: SessionDefaults,
    settings: Box<(Sources, Loaded)>,
}

#[derive(Debug, Clone)]
pub(super) struct SessionDefaults {
    tether: u64,
    choices: Choices,
}

impl Tether {
    pub(super) async fn open(sources: &Sources, loaded: &Loaded) -> Result<Self> {
        Self::connect(sources, loaded, None).await
    }

    /// Connects again if the daemon has gone. Sessions that have outlasted it stay tethered.
    pub(super) async fn renew(&mut self) -> Result<()> {
        if self.client.is_closed().await {
            let (sources, loaded) = &*self.settings;
            *self = Self::connect(sources, loaded, Some(self.defaults.tether)).await?;
        }
        Ok(())
    }

    async fn connect(sources: &Sources, loaded: &Loaded, earlier: Option<u64>) -> Result<Self> {
        let (mut client, daemon) = connect::suitable(sources, loaded).await?;
        let tether = match earlier {
            Some(id) if client.ask(ResumeTether { id }).await.is_ok() => id,
            _ => client.ask(OpenTether::default()).await?.id,
        };
        let defaults = SessionDefaults { tether, choices: Choices::new(loaded, &daemon, "data") };
        Ok(Self { client, defaults, settings: (sources.clone(), loaded.clone()).into() })
    }
}

impl SessionDefaults {
    /// Fills in what `request` leaves open.
    pub(super) fn apply(&self, request: &mut Request) {
        let Choices { profile, timeout, memory_bytes } = &self.choices;
        match request {
            Request::CreateSession(CreateSession { options, .. }) => {
                options.tether = Some(self.tether);
                options.profile = options.profile.take().or_else(|| profile.clone());
                options.memory_bytes = options.memory_bytes.or(*memory_bytes);
            }
            Request::Cell(cell) => cell.timeout = cell.timeout.or(*timeout),
            Request::RunCommand(run) => run.command.timeout = run.command.timeout.or(*timeout),
            Request::DescribeProfile(it) if it.profile.is_none() => it.profile.clone_from(profile),
            _ => {}
        }
    }

    /// `profile` with the limits that [`Self::apply`] sets.
    pub(super) fn amend(&self, profile: ProfileInfo) -> ProfileInfo {
        ProfileInfo {
            timeout: self.choices.timeout.unwrap_or(profile.timeout),
            memory_bytes: self.choices.memory_bytes.unwrap_or(profile.memory_bytes),
            ..profile
        }
    }
}
