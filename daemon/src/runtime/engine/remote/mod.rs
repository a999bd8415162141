//! An engine that cannot see the daemon's files: one on another host, or in a virtual machine.
//!
//! What a container would have mounted is copied into a `volume`, as an `archive`, and mounted from
//! there. The agent's link is the container's stdin and stdout, by `attach`.

mod archive;
mod attach;
mod caretaker;
mod volume;

use std::env::consts::ARCH;

use anyhow::Result;
use bollard::models::{ContainerCreateBody, HostConfig, SystemInfo};
use emberd_proto::api::Failure;

pub(super) use self::attach::{Attached, Stderr, over_stdio};
pub(super) use self::volume::{Copies, Volume};
use super::{Connection, OWNER_LABEL, PYTHON, addresses, container, hardening};
use crate::config::{Reuse, Settings};
use crate::platform;
use crate::runtime::daemon_dir::DaemonDir;
use crate::runtime::read_only;

/// How Docker refuses a mount.
pub(super) const NO_SOURCE: &str = "source path does not exist";

/// Finds out whether the engine is such a one.
pub(super) async fn detect(
    connection: &Connection,
    info: &SystemInfo,
    dir: &DaemonDir,
    image: &str,
) -> Result<bool> {
    // Docker Desktop shows folders to its virtual machine, but no socket in them works.
    if !platform::IS_LINUX || info.operating_system.as_deref() == Some("Docker Desktop") {
        return Ok(true);
    }
    let is_this_host = info.name.as_deref() == rustix::system::uname().nodename().to_str().ok();
    if connection.podman.is_some()
        || (is_this_host && connection.address == addresses::SYSTEM_DOCKER)
    {
        return Ok(false);
    }
    // Another host may have the same folders, but not one of this name.
    let unique = tempfile::tempdir_in(dir.path("run"))?;
    let mounts = Some(vec![hardening::bind(read_only(unique.path(), "/probe"))]);
    let probe = ContainerCreateBody {
        image: Some(image.into()),
        entrypoint: Some(vec![PYTHON.into()]),
        labels: Some([(OWNER_LABEL.into(), dir.id.clone())].into()),
        host_config: Some(HostConfig { mounts, ..Default::default() }),
        ..Default::default()
    };
    match connection.api.create_container(None, probe).await {
        Ok(created) => container::remove(&connection.api, &created.id).await.map(|()| false),
        Err(error) if error.to_string().contains(NO_SOURCE) => Ok(true),
        Err(error) => Err(error.into()),
    }
}

/// Refuses what cannot work with one.
pub(super) fn check(
    connection: &Connection,
    info: &SystemInfo,
    settings: &Settings,
) -> Result<(), Failure> {
    let processor = info.architecture.as_deref().unwrap_or_default();
    let (why, hint) = if connection.podman.is_some() {
        ("it is Podman".into(), "use Docker, or run the daemon on Podman's host")
    } else if processor != ARCH {
        (
            format!("its processor is {processor}, and this emberd is for {ARCH}"),
            "run the daemon on the engine's host",
        )
    } else if settings.reuse == Some(Reuse::Share) {
        ("`reuse = \"share\"` makes cgroups on its host".into(), "set EMBERD_REUSE=recycle")
    } else {
        return Ok(());
    };
    Err(Failure::unavailable(format!(
        "cannot use an engine that does not see the daemon's files: {why}"
    ))
    .with_hint(hint))
}
