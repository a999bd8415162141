//! A sandbox's environments, as the next daemon finds them again.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use emberd_proto::api::Failure;
use serde::{Deserialize, Serialize};

use super::store::{Held, Scratch};
use super::{Environment, EnvironmentMounts, Environments, Record};
use crate::types::Requirements;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredMounts {
    base: Option<StoredEnvironment>,
    attached: Option<StoredEnvironment>,
    own_folder: Option<PathBuf>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredEnvironment {
    path: PathBuf,
    key: String,
    record: Record,
    requirements: String,
}

impl StoredMounts {
    /// The environment that the sandbox had, if that was not simply its profile's.
    pub fn installed(&self) -> Option<&StoredEnvironment> {
        let base = self.base.as_ref().map(|base| &base.path);
        self.attached.as_ref().filter(|attached| Some(&attached.path) != base)
    }
}

impl StoredEnvironment {
    fn of(environment: &Environment) -> Self {
        let Environment { tree, key, record, requirements } = environment;
        let (path, requirements) = (tree.path.clone(), requirements.to_string());
        Self { path, key: key.clone(), record: record.clone(), requirements }
    }

    pub fn requirements(&self) -> Result<Requirements, Failure> {
        Requirements::parse([&self.requirements])
    }

    pub fn open(&self) -> Result<Arc<Environment>> {
        let tree = Held::shared(self.path.clone()).context("its packages have been removed")?;
        let (key, record) = (self.key.clone(), self.record.clone());
        Ok(Arc::new(Environment { tree, key, record, requirements: self.requirements()? }))
    }
}

impl EnvironmentMounts {
    /// Also returns the locks that keep its folders in the store, for as long as any process has them open.
    pub fn stored(&self) -> io::Result<(StoredMounts, Vec<OwnedFd>)> {
        let attached = self.attached.lock().clone();
        let own_folder = self.own_folder.as_ref().map(|folder| &folder.0);
        let held = self.base.iter().chain(&attached).map(|it| &it.tree).chain(own_folder);
        let locks =
            held.map(|it| it.lock.try_clone().map(Into::into)).collect::<io::Result<_>>()?;
        let stored = StoredMounts {
            base: self.base.as_deref().map(StoredEnvironment::of),
            attached: attached.as_deref().map(StoredEnvironment::of),
            own_folder: own_folder.map(|folder| folder.path.clone()),
        };
        Ok((stored, locks))
    }
}

impl Environments {
    pub fn reopen(&self, stored: &StoredMounts) -> Result<EnvironmentMounts> {
        let own_folder = stored.own_folder.clone().map(Held::shared).transpose();
        Ok(EnvironmentMounts {
            base: stored.base.as_ref().map(StoredEnvironment::open).transpose()?,
            attached: stored.attached.as_ref().map(StoredEnvironment::open).transpose()?.into(),
            own_folder: own_folder
                .context("its packages have been removed")?
                .map(Scratch)
                .map(Arc::new),
            store: self.store.clone(),
        })
    }
}
