//! Packages for a live session.

use std::time::Duration;

use emberd_proto::{Event, Failure};
use tokio::sync::mpsc;

use super::sessions::Visit;
use super::{Service, job};
use crate::config::Profile;

impl Service {
    /// The profile that a new session gets.
    pub(super) async fn session_profile(
        &self,
        name: Option<&str>,
        _events: &mpsc::Sender<Event>,
    ) -> Result<&Profile, Failure> {
        job::profile(&self.settings, name)
    }

    /// Installs `packages` into a session whose turn the caller holds, and says what that did.
    pub(super) async fn install(
        &self,
        _session: &Visit,
        _packages: Vec<String>,
        _timeout: Option<Duration>,
        _events: &mpsc::Sender<Event>,
    ) -> Result<String, Failure> {
        Err(Failure::invalid("this daemon cannot install packages"))
    }
}
