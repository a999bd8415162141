//! Every setting: its key, scope, kind, aliases and default. A new setting is one row here.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::num::NonZero;
use std::thread::available_parallelism;
use std::time::Duration;

use emberd_proto::api::Failure;
use emberd_proto::units::{GIB, MIB};
use tracing::level_filters::LevelFilter;

use super::Scope::{Daemon, Local, Request};
use super::packages::BuiltIn;
use super::reader::{Alias, Reader, row};
use super::{
    CgroupChoice, KeySettings, Limits, LogFormat, Machine, PoolSettings, Profile, RuntimeChoice,
    Settings, kinds,
};
use crate::tls::{CertificateFiles, Trust};

/// The standard modules that short programs import most.
const STANDARD_PRELOAD: [&str; 12] = [
    "bisect",
    "collections",
    "datetime",
    "functools",
    "heapq",
    "itertools",
    "json",
    "math",
    "random",
    "re",
    "string",
    "typing",
];

const DEBUG: Alias = Alias {
    name: "DEBUG",
    translate: |text| match text.to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(Some("debug".into())),
        "false" | "0" | "no" | "off" => Ok(None),
        _ => Err("expected true or false; if it is meant for another program, set EMBERD_LOG"),
    },
};

/// Docker's spelling, where a bare number is bytes.
const SANDBOX_MEMORY_LIMIT: Alias = Alias {
    name: "SANDBOX_MEMORY_LIMIT",
    translate: |text| {
        Ok(Some(kinds::whole_number(text).map_or(text.into(), |n| format!("{n} bytes"))))
    },
};

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[rustfmt::skip]
pub(super) fn read(from: &mut Reader, machine: &Machine) -> Result<Settings, Failure> {
    let max_timeout = from.get(row("max_timeout", Daemon, kinds::SECONDS).or(["MAX_EXECUTION_TIME"]), seconds(600))?;
    let max_memory_bytes = from.get(row("max_memory", Daemon, kinds::MEMORY), 4 * GIB)?;
    let limits = limits(from, max_timeout, max_memory_bytes)?;
    let sandboxes = sandboxes_that_fit(machine, limits.memory_bytes);
    let state_dir = from.get(row("state_dir", Daemon, kinds::PATH), machine.state_dir.clone())?;
    Ok(Settings {
        limits,
        max_timeout,
        max_memory_bytes,
        max_sandboxes: from.get(row("max_sandboxes", Daemon, kinds::count::<_, 1, 100_000>()).or(["MAX_SANDBOXES", "MAX_KERNELS"]), sandboxes)?,
        cores: from.get(row("cores", Daemon, kinds::count::<_, 1, 100_000>()), available_parallelism().map_or(1, NonZero::get))?,
        idle_timeout: from.get(row("idle_timeout", Daemon, kinds::SECONDS).or(["SANDBOX_TIMEOUT", "KERNEL_TIMEOUT"]), seconds(300))?,
        snapshot_bytes: from.get(row("snapshot_space", Daemon, kinds::DISK), 16 * GIB)?,
        profile: from.optional(row("profile", Request, kinds::PROFILE))?,
        runtime: from.get(row("runtime", Daemon, kinds::choice()), RuntimeChoice::Auto)?,
        remote_engine: from.get(row("remote_engine", Daemon, kinds::choice()), None)?,
        image: from.optional(row("image", Daemon, kinds::IMAGE).or(["DOCKER_IMAGE"]))?,
        python: from.get(row("python", Daemon, kinds::PROGRAM), machine.program("python3"))?,
        cgroups: from.get(row("cgroups", Daemon, kinds::choice()), CgroupChoice::Auto)?,
        reuse: from.get(row("reuse", Daemon, kinds::choice()), None)?,
        user: from.get(row("user", Daemon, kinds::USER).or(["SANDBOX_USER"]), "sandboxuser".into())?,
        idle_exit: from.get(row("idle_exit", Local, kinds::SECONDS), seconds(3600))?,
        socket: from.get(row("socket", Local, kinds::PATH), machine.socket_dir.join("emberd.sock"))?,
        socket_group: from.optional(row("socket_group", Daemon, kinds::GROUP))?,
        host: from.get(row("host", Local, kinds::ADDRESS).or(["HOST"]), Ipv4Addr::LOCALHOST.into())?,
        port: from.get(row("port", Local, kinds::count::<_, 0, 65_535>()).or(["PORT"]), 16010)?,
        certificate: certificate(from)?,
        trust: Trust { ca_file: from.optional(row("ca_file", Local, kinds::PATH))? },
        api_key: from.optional(row("api_key", Local, kinds::KEY).or(["API_KEY"]))?,
        keys: from.tables("keys", &kinds::PROFILE)?.into_iter().map(|name| named_key(from, name)).collect::<Result<_, _>>()?,
        replicas: super::replicas::read(from)?,
        url: from.optional(row("url", Local, kinds::URL))?,
        log_level: from.get(row("log", Local, kinds::choice()).or([DEBUG]).or(["LOG_LEVEL"]), LevelFilter::INFO)?,
        log_format: from.get(row("log_format", Local, kinds::choice()), LogFormat::Text)?,
        drain_timeout: from.get(row("drain_timeout", Local, kinds::DELAY), seconds(5))?,
        restart_timeout: from.get(row("restart_timeout", Local, kinds::DELAY), seconds(300))?,
        audit: super::watch::audit(from, &state_dir)?,
        alerts: super::watch::alerts(from)?,
        traces: super::watch::traces(from)?,
        pool: pool(from)?,
        packages: super::packages::read(from, machine, &state_dir)?,
        state_dir,
        profiles: profiles(from, limits, max_memory_bytes)?,
    })
}

fn certificate(from: &mut Reader) -> Result<Option<CertificateFiles>, Failure> {
    let chain = from.optional(row("tls.cert", Local, kinds::PATH))?;
    match (chain, from.optional(row("tls.key", Local, kinds::PATH))?) {
        (Some(chain), Some(key)) => Ok(Some(CertificateFiles { chain, key })),
        (None, None) => Ok(None),
        _ => Err(Failure::invalid("only one of `tls.cert` and `tls.key` is set")
            .with_hint("set EMBERD_TLS_CERT and EMBERD_TLS_KEY; they may name the same file")),
    }
}

/// The built-in time and memory limits give way to a lower ceiling; the operator's are checked.
#[rustfmt::skip]
fn limits(from: &mut Reader, max_timeout: Duration, max_memory: u64) -> Result<Limits, Failure> {
    Ok(Limits {
        timeout: from.get(row("timeout", Request, kinds::SECONDS).or(["MAX_EXECUTION_TIME", "EXECUTION_TIMEOUT"]), seconds(30).min(max_timeout))?,
        memory_bytes: from.get(row("memory", Request, kinds::MEMORY).or(["MAX_MEMORY_MB"]).or([SANDBOX_MEMORY_LIMIT]), max_memory.min(512 * MIB))?,
        millicpus: from.get(row("cpus", Daemon, kinds::CPUS).or(["SANDBOX_CPU_LIMIT"]), 1000)?,
        processes: from.get(row("processes", Daemon, kinds::PROCESSES), 128)?,
        disk_bytes: from.get(row("disk", Daemon, kinds::DISK), 256 * MIB)?,
        output_bytes: from.get(row("output", Daemon, kinds::OUTPUT), 8 * MIB)?,
    })
}

#[rustfmt::skip]
fn pool(from: &mut Reader) -> Result<PoolSettings, Failure> {
    Ok(PoolSettings {
        size: from.get(row("pool.size", Daemon, kinds::count::<_, 0, 10_000>()), 4)?,
        thawed: from.get(row("pool.thawed", Daemon, kinds::count::<_, 0, 10_000>()), 3)?,
        queue: from.get(row("pool.queue", Daemon, kinds::count::<_, 0, 1_000_000>()), 4096)?,
        pause_after: from.get(row("pool.pause_after", Daemon, kinds::DELAY), seconds(2))?,
        shrink_after: from.get(row("pool.shrink_after", Daemon, kinds::DELAY), seconds(60))?,
        max_uses: from.get(row("pool.max_uses", Daemon, kinds::count::<_, 1, 1_000_000_000>()), 10_000)?,
        max_age: from.get(row("pool.max_age", Daemon, kinds::SECONDS), seconds(3600))?,
        capacity: from.get(row("pool.capacity", Daemon, kinds::count::<_, 2, 512>()), 256)?,
    })
}

#[rustfmt::skip]
fn named_key(from: &mut Reader, name: String) -> Result<(String, KeySettings), Failure> {
    let key = |field: &str| format!("keys.{name}.{field}");
    let missing = || Failure::invalid(format!("`[keys.{name}]` has no `key`"));
    let settings = KeySettings {
        key: from.optional(row(key("key"), Local, kinds::KEY))?.ok_or_else(missing)?,
        profiles: from.optional(row(key("profiles"), Local, kinds::PROFILES))?,
        concurrency: from.optional(row(key("concurrency"), Local, kinds::count::<_, 1, 100_000>()))?,
        rate: from.optional(row(key("rate"), Local, kinds::count::<_, 1, 100_000_000>()))?,
        sessions: from.optional(row(key("sessions"), Local, kinds::count::<_, 0, 100_000>()))?,
    };
    Ok((name, settings))
}

fn profiles(
    from: &mut Reader,
    inherited: Limits,
    max_memory: u64,
) -> Result<BTreeMap<String, Profile>, Failure> {
    let mut names = from.tables("profiles", &kinds::PROFILE)?;
    // A `dev` that settings define is their own, as it was before there was a built-in one.
    let is_dev_defined = names.iter().any(|name| name == "dev");
    names.extend(["data", "default", "dev"].map(Into::into));
    let mut for_data = inherited;
    if from.is_default("memory") {
        for_data.memory_bytes = super::packages::DATA_MEMORY.min(max_memory);
    }
    let read = |name: String| {
        let limits = if name == "data" { for_data } else { inherited };
        let built_in = if name == "dev" && is_dev_defined { "" } else { &name };
        let built_in = super::packages::built_in(built_in);
        Ok((name.clone(), profile(from, name, limits, built_in)?))
    };
    names.into_iter().map(read).collect()
}

#[rustfmt::skip]
fn profile(from: &mut Reader, name: String, top: Limits, (packages, modules): BuiltIn) -> Result<Profile, Failure> {
    let key = |field: &str| format!("profiles.{name}.{field}");
    let modules = STANDARD_PRELOAD.iter().chain(modules).map(ToString::to_string);
    let preload = from.get(row(key("preload"), Daemon, kinds::MODULES), modules.collect())?;
    let packages = from.inherit(row(key("packages"), Daemon, super::packages::REQUIREMENTS), packages)?;
    let limits = Limits {
        timeout: from.inherit(row(key("timeout"), Daemon, kinds::SECONDS), top.timeout)?,
        memory_bytes: from.inherit(row(key("memory"), Daemon, kinds::MEMORY), top.memory_bytes)?,
        millicpus: from.inherit(row(key("cpus"), Daemon, kinds::CPUS), top.millicpus)?,
        processes: from.inherit(row(key("processes"), Daemon, kinds::PROCESSES), top.processes)?,
        disk_bytes: from.inherit(row(key("disk"), Daemon, kinds::DISK), top.disk_bytes)?,
        output_bytes: from.inherit(row(key("output"), Daemon, kinds::OUTPUT), top.output_bytes)?,
    };
    let grants = super::grants::read(from, &name)?;
    let policy = super::policy::read(from, &name)?;
    let nix = from.inherit(row(key("nix"), Daemon, kinds::INSTALLABLE), None)?;
    let oci_runtime = from.inherit(row(key("oci_runtime"), Daemon, kinds::OCI_RUNTIME), None)?;
    let workspace = from.inherit(row(key("workspace"), Daemon, kinds::choice()), super::Workspace::Memory)?;
    Ok(Profile { name, packages, preload, grants, policy, nix, python: None, oci_runtime, workspace, limits })
}

/// Few programs come near their memory limit, so each sandbox is counted at half of it.
fn sandboxes_that_fit(machine: &Machine, memory_limit: u64) -> usize {
    let fit = machine.memory_bytes.unwrap_or(0) / (memory_limit / 2);
    fit.clamp(4, 1024) as usize
}
