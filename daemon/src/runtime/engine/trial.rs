//! Finds out whether an engine that answers can also start emberd's containers.

use bollard::models::SystemInfo;
use emberd_proto::api::Failure;
use emberd_proto::link::ContainerLimits;
use emberd_proto::units::MIB;

use super::{Engine, addresses, container};
use crate::egress::Network;
use crate::runtime::{ContainerHandle, ContainerSpec};

pub(super) const SELINUX_HINT: &str = "SELinux keeps a labelled container from the daemon's files and socket; \
    set EMBERD_RUNTIME=embedded, or use an engine that applies no labels";

pub(super) fn has_selinux(info: &SystemInfo) -> bool {
    info.security_options.iter().flatten().any(|feature| feature.contains("name=selinux"))
}

/// A trial delays the daemon's start, so the system's Docker gets one only under `SELinux`. Any other
/// engine may also lack a cgroup controller, or not see the daemon's files.
pub(super) fn is_due(address: &str, info: &SystemInfo) -> bool {
    address != addresses::SYSTEM_DOCKER || has_selinux(info)
}

/// Starts a container, waits for its agent to connect, and removes it.
pub(super) async fn run(engine: &Engine) -> Result<(), Failure> {
    let spec = ContainerSpec {
        recycles: false,
        capacity: 1,
        python: None,
        oci_runtime: None,
        preload: Vec::new(),
        env: Vec::new(),
        mounts: Vec::new(),
        network: Network::default(),
        limits: ContainerLimits { millicpus: 1000, processes: 128, disk_bytes: MIB },
        has_disk: false,
        memory_bytes: 256 * MIB,
    };
    let (handle, _link) = container::start(engine, &spec, spec.memory_bytes).await?;
    handle.destroy().await.map_err(Failure::unavailable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_with_selinux_is_tried_first() {
        let with = |feature: &str| SystemInfo {
            security_options: Some(vec!["name=seccomp,profile=default".into(), feature.into()]),
            ..Default::default()
        };
        assert!(is_due(addresses::SYSTEM_DOCKER, &with("name=selinux")));
        assert!(!is_due(addresses::SYSTEM_DOCKER, &with("name=apparmor")));
        assert!(is_due("unix:///run/user/1000/docker.sock", &with("name=rootless")));
    }
}
