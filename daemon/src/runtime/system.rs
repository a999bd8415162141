//! The files that give a sandbox its `python` command, and tell libraries of its limits in place of
//! the host's size. They are made once for all containers that are alike.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use emberd_proto::link::{Mount, paths};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::cgroup::CPU_PERIOD_MICROS;
use super::daemon_dir::DaemonDir;
use super::payload::{public_file, public_folder};
use super::{ContainerSpec, read_only};

const CPUS: &str = "/sys/devices/system/cpu";
const LISTS: [&str; 2] = ["possible", "present"];

/// What is in [`CPUS`] on the containers' host. A sandbox is shown that: allocators size tables by
/// it, and index those by the real processor.
#[derive(Clone, Default, Deserialize)]
pub(super) struct Processors {
    lists: Vec<(String, String)>,
    folders: Vec<String>,
}

/// What shows them in a container whose runtime's own interpreter is `python`.
pub(super) fn mounts(
    dir: &DaemonDir,
    spec: &ContainerSpec,
    (python, processors): (&str, &Processors),
    is_nested: bool,
) -> Result<Vec<Mount>> {
    let folder = prepare(dir, spec, spec.python.as_deref().unwrap_or(python), processors)
        .context("cannot write a container's system files")?;
    let mut mounts = vec![read_only(&folder, paths::SYSTEM)];
    if !is_nested {
        // The agent cannot cover /sys there, and needs the real cgroup in it.
        let online = format!("{CPUS}/online");
        mounts.push(read_only(folder.join(&online[1..]), online));
    }
    Ok(mounts)
}

fn prepare(
    dir: &DaemonDir,
    spec: &ContainerSpec,
    python: &str,
    processors: &Processors,
) -> io::Result<PathBuf> {
    let key = format!("{} {} {python}", spec.limits.millicpus, spec.memory_bytes);
    let folder = dir.path(format!("run/system-{}", hex::encode(&Sha256::digest(key)[..8])));
    if folder.exists() {
        return Ok(folder);
    }
    let draft = tempfile::tempdir_in(dir.path("run"))?;
    write_commands(draft.path(), python)?;
    write_limits(draft.path(), spec)?;
    processors.write(draft.path())?;
    match fs::rename(&draft, &folder) {
        // Another container's start may have been quicker.
        Err(error) if !folder.exists() => Err(error),
        _ => Ok(folder),
    }
}

/// Makes the folder at `path` below `root`, with every step open to the sandbox's user.
fn make_folder(root: &Path, path: &str) -> io::Result<PathBuf> {
    let folder = root.join(path.trim_start_matches('/'));
    folder.ancestors().take_while(|it| it.starts_with(root)).try_for_each(public_folder)?;
    Ok(folder)
}

fn write_commands(root: &Path, python: &str) -> io::Result<()> {
    public_file(&root.join("interpreter"), python.as_bytes(), 0o444)?;
    let commands = make_folder(root, "bin")?;
    if !Path::new(python).ends_with("python3") {
        symlink(paths::AGENT, commands.join("python3"))?;
    }
    ["python", "pip", "pip3"].iter().try_for_each(|it| symlink(paths::AGENT, commands.join(it)))
}

fn write_limits(root: &Path, spec: &ContainerSpec) -> io::Result<()> {
    let last = spec.processors() - 1;
    let quota = u64::from(spec.limits.millicpus) * u64::from(CPU_PERIOD_MICROS) / 1000;
    let memory = spec.memory_bytes;
    // Libraries pick a cgroup version by /proc/self/cgroup, which is the host's.
    for (folder, name, value) in [
        (CPUS, "online", if last == 0 { "0".to_owned() } else { format!("0-{last}") }),
        (paths::CGROUP, "cpu.max", format!("{quota} {CPU_PERIOD_MICROS}")),
        (paths::CGROUP, "memory.max", memory.to_string()),
        ("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", quota.to_string()),
        ("/sys/fs/cgroup/cpu", "cpu.cfs_period_us", CPU_PERIOD_MICROS.to_string()),
        ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", memory.to_string()),
    ] {
        let file = make_folder(root, folder)?.join(name);
        public_file(&file, format!("{value}\n").as_bytes(), 0o444)?;
    }
    Ok(())
}

impl Processors {
    pub(super) fn of_this_host() -> Self {
        let list = |name: &str| {
            Some((name.to_owned(), fs::read_to_string(Path::new(CPUS).join(name)).ok()?))
        };
        let names = fs::read_dir(CPUS).into_iter().flatten().flatten().map(|it| it.file_name());
        Self {
            lists: LISTS.into_iter().filter_map(list).collect(),
            folders: names.filter_map(|name| name.into_string().ok()).collect(),
        }
    }

    fn write(&self, root: &Path) -> io::Result<()> {
        let folder = make_folder(root, CPUS)?;
        // Older C libraries count the folders, so there must be one even where the host shows none.
        public_folder(&folder.join("cpu0"))?;
        for name in &self.folders {
            if name.strip_prefix("cpu").is_some_and(|number| number.parse::<u32>().is_ok()) {
                public_folder(&folder.join(name))?;
            }
        }
        let mut lists = self.lists.iter().filter(|(name, _)| LISTS.contains(&name.as_str()));
        lists.try_for_each(|(name, text)| public_file(&folder.join(name), text.as_bytes(), 0o444))
    }
}
