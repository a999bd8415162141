//! Sessions that follow a command's settings, and end when it does.

use anyhow::Result;
use emberd_proto::Client;
use emberd_proto::session::{ProfileInfo, SessionRequest};

use super::compare::Choices;
use super::connect;
use crate::config::{Loaded, Sources};

/// The connection whose end removes the command's sessions.
pub(super) struct Tether {
    pub(super) client: Client,
    pub(super) terms: Terms,
}

#[derive(Debug, Clone)]
pub(super) struct Terms {
    tether: u64,
    choices: Choices,
}

impl Tether {
    pub(super) async fn open(sources: &Sources, loaded: &Loaded) -> Result<Self> {
        let (mut client, daemon) = connect::suitable(sources, loaded).await?;
        let choices = Choices::new(loaded, &daemon, "data");
        let terms = Terms { tether: client.tether().await?, choices };
        Ok(Self { client, terms })
    }
}

impl Terms {
    /// Fills in what `request` leaves open.
    pub(super) fn apply(&self, request: &mut SessionRequest) {
        let Choices { profile, timeout, memory_bytes } = &self.choices;
        match request {
            SessionRequest::Create { options, .. } => {
                options.tether = Some(self.tether);
                options.profile = options.profile.take().or_else(|| profile.clone());
                options.memory_bytes = options.memory_bytes.or(*memory_bytes);
            }
            SessionRequest::Execute(cell) => cell.timeout = cell.timeout.or(*timeout),
            SessionRequest::Describe { profile: asked @ None } => asked.clone_from(profile),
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
