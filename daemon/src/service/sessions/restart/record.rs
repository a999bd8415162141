//! What is stored of a session. It is JSON, and later releases read it: give a new field a default,
//! and raise [`VERSION`] only where that will not do.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use emberd_proto::api::SessionOptions;
use emberd_proto::link::SandboxId;
use serde::{Deserialize, Serialize};

use crate::config::{Profile, Workspace};
use crate::environments::StoredMounts;
use crate::sandbox::StoredContainer;
use crate::service::Service;
use crate::types::Owner;

pub(super) const VERSION: u32 = 1;

/// The fields that every version has.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Header {
    pub(super) version: u32,
    pub(super) owner: String,
    pub(super) id: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "they are separate facts about the session")]
pub(super) struct Record {
    #[serde(flatten)]
    pub(super) header: Header,
    pub(super) profile: String,
    pub(super) basis: Basis,
    pub(super) limits: FixedLimits,
    pub(super) idle_timeout: Duration,
    pub(super) tether: Option<u64>,
    pub(super) checkpoint: bool,
    pub(super) env: Vec<(String, String)>,
    pub(super) labels: Vec<(String, String)>,
    pub(super) mount_home: bool,
    pub(super) lifetime: Lifetime,
    pub(super) created_at: SystemTime,
    pub(super) totals: Totals,
    pub(super) skipped_last_cell: bool,
    pub(super) installs_in_background: bool,
    pub(super) imports: BTreeMap<String, String>,
    pub(super) notice: Option<Notice>,
    pub(super) mounts: StoredMounts,
    /// `None` where its files are in an archive, and wait for a new sandbox.
    pub(super) sandbox: Option<(SandboxId, StoredContainer)>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Lifetime {
    pub(super) length: Option<Duration>,
    pub(super) ends_at: Option<SystemTime>,
    pub(super) is_suspended: bool,
    pub(super) suspend_at_end: bool,
    pub(super) resume_on_use: bool,
}

/// The limits that its container was made with.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct FixedLimits {
    pub(super) memory_bytes: u64,
    pub(super) millicpus: u32,
    pub(super) processes: u32,
    pub(super) disk_bytes: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Totals {
    pub(super) cells: u64,
    pub(super) inherited_cells: u64,
    pub(super) cpu: Duration,
    pub(super) wall: Duration,
    pub(super) peak_memory_bytes: u64,
}

/// What a session's next call is to be told.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::service::sessions) enum Notice {
    /// The call fails with it, since going on as if nothing were lost would mislead.
    Loss(String),
    /// A loss that a call has been told of, but no cell. Another client may have made that call.
    LossForCell(String),
    Remark(String),
}

/// The settings that a live sandbox cannot follow a change of.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(in crate::service::sessions) struct Basis {
    packages: PackageBasis,
    oci_runtime: Option<String>,
    has_disk: bool,
    folders: Vec<String>,
    /// The sources of those that it can write.
    pub(super) writable: Vec<PathBuf>,
}

/// Those of them that decide which packages suit it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct PackageBasis {
    runtime: String,
    python: String,
    store: PathBuf,
}

impl Record {
    pub(super) fn owner(&self) -> Owner {
        Owner(self.header.owner.as_str().into())
    }

    pub(super) fn options(&self) -> SessionOptions {
        SessionOptions {
            profile: Some(self.profile.clone()),
            idle_timeout: Some(self.idle_timeout),
            memory_bytes: Some(self.limits.memory_bytes),
            tether: self.tether,
            checkpoint: self.checkpoint,
            env: self.env.clone(),
            labels: self.labels.clone(),
            lifetime: self.lifetime.length,
            suspend_at_end: self.lifetime.suspend_at_end,
            resume_on_use: self.lifetime.resume_on_use,
            mount_home: self.mount_home,
        }
    }
}

impl Basis {
    pub(super) fn of(service: &Service, profile: &Profile) -> Self {
        let (runtime, python) = service.pools.runtime_and_python();
        let python = profile.python.as_ref().map_or(python, |own| &own.executable).into();
        let store = service.settings().packages.store.clone();
        let folders = profile.grants.folders.iter();
        Self {
            packages: PackageBasis { runtime: runtime.into(), python, store },
            oci_runtime: profile.oci_runtime.clone(),
            has_disk: profile.workspace == Workspace::Disk,
            writable: folders
                .clone()
                .filter(|it| it.writable)
                .map(|it| it.source.clone())
                .collect(),
            folders: folders.map(|it| format!("{it}:{}", it.as_owner)).collect(),
        }
    }

    pub(super) fn suits_packages_of(&self, other: &Self) -> bool {
        self.packages == other.packages
    }

    /// What is different `now`, for a session's user.
    pub(super) fn change(&self, now: &Self) -> Option<&'static str> {
        let changes = [
            (self.packages.runtime != now.packages.runtime, "the daemon's runtime has changed"),
            (self.packages.python != now.packages.python, "its Python has changed"),
            (self.folders != now.folders, "its profile's folders have changed"),
            (self != now, "the settings of its container have changed"),
        ];
        changes.into_iter().find_map(|(has_changed, words)| has_changed.then_some(words))
    }
}
