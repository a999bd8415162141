//! Each profile's way to the network.

use std::path::PathBuf;
use std::sync::Arc;

use emberd_proto::api::Failure;
use parking_lot::Mutex;

use crate::config::{Profile, Settings};
use crate::egress::{Authority, Network, Secrets};
use crate::runtime;
use crate::tls::Trust;

pub struct Networks {
    folder: PathBuf,
    trust: Trust,
    /// Made for the first profile that has secrets.
    authority: Mutex<Option<Arc<Authority>>>,
}

impl Networks {
    pub(super) fn new(settings: &Settings) -> Self {
        let (folder, trust) = (runtime::daemon_folder(settings), settings.trust.clone());
        Self { folder, trust, authority: None.into() }
    }

    pub fn of(&self, profile: &Profile) -> Result<Network, Failure> {
        let (allowed, grants) = (profile.grants.network.clone(), &profile.grants.secrets);
        if grants.is_empty() {
            return Ok(allowed.into());
        }
        let secrets = Secrets { grants: grants.as_slice().into(), authority: self.authority()? };
        Ok(Network { allowed, secrets: Some(secrets) })
    }

    fn authority(&self) -> Result<Arc<Authority>, Failure> {
        let mut authority = self.authority.lock();
        if let Some(opened) = &*authority {
            return Ok(opened.clone());
        }
        let opened = Authority::open(&self.folder, &self.trust).map_err(|error| {
            Failure::unavailable(error.context("cannot set up the proxy's certificate authority"))
        })?;
        Ok(authority.insert(opened.into()).clone())
    }
}
