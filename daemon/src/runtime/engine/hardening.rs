//! What is asked of an engine for each container, and the check that it was granted.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigCgroupnsModeEnum, Mount, MountType,
    ResourcesUlimits,
};
use emberd_proto::link::{self, HOSTNAME, SANDBOX_ID, paths};
use rustix::process::{Resource, getrlimit};

use super::{Engine, OWNER_LABEL, PYTHON, SOCKET_LABEL};
use crate::runtime::cgroup::CPU_PERIOD_MICROS;
use crate::runtime::system::Processors;
use crate::runtime::{ContainerSpec, apparmor, read_only, scratch_folders, system};

/// What a container has of the daemon's files, but for its agent's socket.
pub(super) fn mounts(engine: &Engine, spec: &ContainerSpec) -> Result<Vec<link::Mount>> {
    let processors =
        engine.volume.as_ref().map_or_else(Processors::of_this_host, |it| it.processors());
    let mut mounts = engine.dir.mounts();
    mounts.extend(system::mounts(&engine.dir, spec, (PYTHON, &processors), spec.recycles)?);
    mounts.extend(spec.mounts.iter().cloned());
    // An engine follows the image's links when it mounts a granted folder. With this one in place,
    // a folder that is granted at an alias would cover the working directory.
    let is_at_alias = |mount: &link::Mount| {
        paths::WORKDIR_ALIASES.iter().any(|it| Path::new(&mount.target).starts_with(it))
    };
    if !mounts.iter().any(is_at_alias) {
        mounts.push(read_only(engine.dir.aliases(), paths::ALIASES));
    }
    Ok(mounts)
}

/// A container whose agent finds the daemon at [`paths::LINK`].
pub(super) fn request(
    engine: &Engine,
    spec: &ContainerSpec,
    memory_bytes: u64,
    mounts: Vec<link::Mount>,
) -> ContainerCreateBody {
    let labels = [
        (OWNER_LABEL.to_owned(), engine.dir.id.clone()),
        (SOCKET_LABEL.to_owned(), engine.dir.socket.to_string_lossy().into_owned()),
    ];
    let mut host = HostConfig {
        mounts: Some(mounts.into_iter().map(bind).collect()),
        ..host_config(spec, memory_bytes.cast_signed())
    };
    // A volume would be the host's disk, with no limit on it.
    let volumes =
        engine.volumes.iter().filter(|path| spec.mounts.iter().all(|it| it.target != **path));
    for volume in volumes {
        host.tmpfs.get_or_insert_default().entry(volume.clone()).or_insert_with(|| "ro".into());
    }
    if spec.recycles {
        allow_nesting(&mut host, engine);
    }
    if engine.uses_gvisor(spec) {
        host.pids_limit = host.pids_limit.map(gvisor_tasks);
    }
    if engine.connection.podman.is_some() {
        reword_for_podman(&mut host, spec);
    }
    ContainerCreateBody {
        image: Some(engine.image.clone()),
        entrypoint: Some(vec![paths::AGENT.to_owned()]),
        cmd: Some(vec![paths::LINK.to_owned()]),
        user: Some(format!("{SANDBOX_ID}:{SANDBOX_ID}")),
        hostname: Some(HOSTNAME.to_owned()),
        working_dir: Some("/".to_owned()),
        labels: Some(labels.into()),
        // An image's own check would run beside the sandbox.
        healthcheck: engine
            .has_health_check
            .then(|| HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        host_config: Some(host),
        ..Default::default()
    }
}

fn host_config(spec: &ContainerSpec, memory_bytes: i64) -> HostConfig {
    let limits = spec.limits;
    let scratch = scratch_folders(&spec.mounts).into_iter().map(|folder| {
        let mode = if folder == paths::WORKDIR { "755" } else { "1777" };
        let owner = format!("mode={mode},uid={SANDBOX_ID},gid={SANDBOX_ID}");
        (folder, format!("rw,exec,nosuid,nodev,{},{owner}", limits.scratch_options()))
    });
    let open_files =
        ResourcesUlimits { name: Some("nofile".into()), soft: Some(16384), hard: Some(16384) };
    HostConfig {
        privileged: Some(false),
        cap_drop: Some(vec!["ALL".into()]),
        security_opt: Some(vec!["no-new-privileges".into()]),
        readonly_rootfs: Some(true),
        network_mode: Some("none".into()),
        // Private, but without the engine's own /dev/shm.
        ipc_mode: Some("none".into()),
        cgroupns_mode: Some(HostConfigCgroupnsModeEnum::PRIVATE),
        init: Some(false),
        runtime: spec.oci_runtime.clone(),
        tmpfs: Some(scratch.collect()),
        memory: Some(memory_bytes),
        memory_swap: Some(memory_bytes),
        cpu_period: Some(CPU_PERIOD_MICROS.into()),
        cpu_quota: Some(
            i64::from(spec.container_millicpus()) * i64::from(CPU_PERIOD_MICROS) / 1000,
        ),
        pids_limit: Some(spec.container_processes(spec.recycles).into()),
        ulimits: Some(vec![open_files]),
        ..Default::default()
    }
}

/// Lets the agent, which still has no capabilities, make namespaces. Sandboxes get none of this.
fn allow_nesting(host: &mut HostConfig, engine: &Engine) {
    let options = host.security_opt.get_or_insert_default();
    options.push(format!("seccomp={}", engine.seccomp));
    options
        .extend(engine.has_apparmor.then(|| format!("apparmor={}", apparmor::CONTAINER_PROFILE)));
    // The kernel mounts no new /proc where a part of the old is covered. Each init masks its own.
    host.masked_paths = Some(Vec::new());
    host.readonly_paths = Some(Vec::new());
}

/// The host's tasks that gVisor needs to run `processes`. It crashes if it is refused one.
pub(super) fn gvisor_tasks(processes: i64) -> i64 {
    128 + 4 * processes
}

/// Changes the request so that Podman gives the same isolation as Docker.
fn reword_for_podman(host: &mut HostConfig, spec: &ContainerSpec) {
    let tmpfs = host.tmpfs.get_or_insert_default();
    // With a read-only root, Podman would mount the first two writable. On RHEL and Fedora it fills
    // the last with the host's subscription keys, unless something else is mounted there.
    for folder in ["/run", paths::VAR_TMP, "/run/secrets"] {
        if spec.mounts.iter().all(|mount| mount.target != folder) {
            tmpfs.entry(folder.into()).or_insert_with(|| "ro".into());
        }
    }
    for options in tmpfs.values_mut() {
        // Podman refuses a limit on inodes, so only memory bounds them. `U` is the container's user.
        let reworded = options.split(',').filter_map(|option| match option.split_once('=') {
            Some(("nr_inodes" | "gid", _)) => None,
            Some(("uid", _)) => Some("U"),
            _ => Some(option),
        });
        *options = reworded.chain(["notmpcopyup"]).collect::<Vec<_>>().join(",");
    }
    if spec.recycles {
        host.security_opt.get_or_insert_default().push("unmask=ALL".into());
    }
    // Podman's default `nproc` is above its own hard limit, which not even every root may raise.
    // The cgroup limits processes anyway.
    let pid_max = fs::read_to_string("/proc/sys/kernel/pid_max").ok();
    let pid_max = pid_max.and_then(|text| text.trim().parse().ok());
    if let Some(most) = pid_max.into_iter().chain(getrlimit(Resource::Nproc).maximum).min() {
        let most = most.cast_signed();
        let limit =
            ResourcesUlimits { name: Some("nproc".into()), soft: Some(most), hard: Some(most) };
        host.ulimits.get_or_insert_default().push(limit);
    }
    // Podman's service has one OCI runtime for all containers, which `check_oci_runtime` checked.
    host.runtime = None;
}

pub(super) fn bind(mount: link::Mount) -> Mount {
    Mount {
        typ: Some(MountType::BIND),
        source: Some(mount.source),
        target: Some(mount.target),
        read_only: Some(!mount.writable),
        ..Default::default()
    }
}

/// An engine that cannot enforce a setting, as a rootless one often cannot, drops it silently.
pub(super) fn check_granted(asked: &HostConfig, granted: &HostConfig) -> Result<()> {
    let log_driver = |host: &HostConfig| host.log_config.clone()?.typ;
    for (guard, holds) in [
        ("memory limit", granted.memory == asked.memory),
        ("CPU limit", granted.cpu_quota == asked.cpu_quota),
        ("process limit", granted.pids_limit == asked.pids_limit),
        ("read-only root", granted.readonly_rootfs == asked.readonly_rootfs),
        ("empty network", granted.network_mode == asked.network_mode),
        ("OCI runtime", asked.runtime.is_none() || granted.runtime == asked.runtime),
        ("ban on logs", asked.log_config.is_none() || log_driver(granted) == log_driver(asked)),
        ("ban on privileges", granted.privileged != Some(true)),
    ] {
        ensure!(holds, "the engine does not enforce a container's {guard}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_limit_is_named() {
        let asked = HostConfig { memory: Some(1), pids_limit: Some(2), ..Default::default() };
        check_granted(&asked, &asked).unwrap();
        let error = check_granted(&asked, &HostConfig { pids_limit: None, ..asked.clone() });
        assert!(error.unwrap_err().to_string().ends_with("process limit"));
    }
}
