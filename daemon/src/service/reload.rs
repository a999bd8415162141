//! Changes keys, limits and profiles while the daemon runs: all of them, or none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use emberd_proto::api::Failure;

use super::{Service, folders, secrets};
use crate::config::{Folder, Profile, Settings};
use crate::{runtime, telemetry};

const TIDY_INTERVAL: Duration = Duration::from_secs(2);

/// The settings that a reload applies, each by the first part of its key. All are in [`merged`].
const RELOADABLE: [&str; 14] = [
    "api_key",
    "keys",
    "profile",
    "profiles",
    "timeout",
    "memory",
    "cpus",
    "processes",
    "disk",
    "output",
    "max_timeout",
    "max_memory",
    "idle_timeout",
    "drain_timeout",
];

/// What a reload has to know of the settings before it.
pub(super) struct History {
    /// The profiles in force, as they were before their folders and Pythons were looked up.
    pub(super) written: BTreeMap<String, Profile>,
    /// Every folder that has been granted. A session may still have it.
    pub(super) granted: Vec<Folder>,
}

pub fn is_reloadable(key: &str) -> bool {
    key.split('.').next().is_some_and(|first| RELOADABLE.contains(&first))
}

fn merged(old: &Settings, new: Settings) -> Settings {
    Settings {
        api_key: new.api_key,
        keys: new.keys,
        profile: new.profile,
        profiles: new.profiles,
        limits: new.limits,
        max_timeout: new.max_timeout,
        max_memory_bytes: new.max_memory_bytes,
        idle_timeout: new.idle_timeout,
        drain_timeout: new.drain_timeout,
        ..old.clone()
    }
}

impl Service {
    /// Applies what is reloadable in `settings`. Work in progress keeps its own.
    pub async fn reload(self: &Arc<Self>, settings: Settings) -> Result<(), Failure> {
        let mut history = self.history.lock().await;
        let old = self.settings();
        let mut new = merged(&old, settings);
        // The file may have been checked against another `host`, which only a restart applies.
        if self.has_keys() && new.all_keys().next().is_none() {
            return Err(Failure::invalid("the daemon has keys, and would be left with none")
                .with_hint("restart it, if it is to be open to all"));
        }
        // Only changed profiles are checked again. Otherwise a folder that has gone bad would block
        // the reload that withdraws a leaked key.
        let (written, secret_files) = (new.profiles.clone(), folders::secret_files(&new));
        new.profiles.retain(|name, profile| history.written.get(name) != Some(profile));
        secrets::check(&new)?;
        let granted = folders::vet(&mut new, &history.granted, &secret_files)?;
        runtime::nix::realise_changed(&mut new).await?;
        for profile in new.profiles.values() {
            let is_wanted = self.pools.is_open(&profile.name)
                || new.profile.as_deref().unwrap_or("default") == profile.name;
            if is_wanted && old.profiles.get(&profile.name) != Some(profile) {
                self.pools.try_out(profile).await.map_err(|why| Failure {
                    message: format!("the profile {} does not start: {why}", profile.name),
                    ..why
                })?;
            }
        }
        for name in written.keys() {
            new.profiles.entry(name.clone()).or_insert_with(|| old.profiles[name].clone());
        }
        *history = History { written, granted };
        let new = Arc::new(new);
        // Before the keys, so that a new key finds the profiles that it names.
        *self.settings.write() = new.clone();
        for owner in self.keys.replace(&new) {
            self.sessions.end_those_of(&owner, "its key was withdrawn");
            self.snapshots.remove_those_of(&owner);
        }
        *self.data_failure.lock() = None;
        self.warm_up();
        Ok(())
    }

    /// Does the upkeep that no request waits for, for as long as the service lives.
    pub(super) fn start_upkeep(self: &Arc<Self>) {
        let service = Arc::downgrade(self);
        tokio::spawn(async move {
            while let Some(service) = service.upgrade() {
                service.pools.retire_outdated(&service.settings()).await;
                service.replace_lost_keeper().await;
                drop(service);
                telemetry::metrics::tidy();
                tokio::time::sleep(TIDY_INTERVAL).await;
            }
        });
    }
}
