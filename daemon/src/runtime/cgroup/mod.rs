//! The cgroups that the daemon makes, of version 1 or 2 behind one interface.

mod claim;

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use emberd_proto::link::Mount;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join, try_join_all};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

pub(super) use self::claim::{claim, peers_of, rejoin_own};
use super::daemon_dir::DaemonDir;
use super::{CgroupLimits, read_only};

/// The file in a daemon's folder that names its cgroup, for the next daemon to clean up. Those of
/// earlier daemons stay in it while they have containers.
const RECORD: &str = "cgroup.json";
pub(super) const CPU_PERIOD_MICROS: u32 = 100_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Cgroup {
    /// A folder for each of [`V1_CONTROLLERS`]. Controllers that are mounted together share one.
    V1([PathBuf; 5]),
    V2(PathBuf),
}

const V1_CONTROLLERS: [&str; 5] = ["memory", "cpu", "cpuacct", "pids", "freezer"];

/// What the kernel limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Controllers {
    All,
    /// Memory and processes, which is all that systemd delegated to users before version 252.
    WithoutCpu,
}

impl Controllers {
    fn v2_names(self) -> &'static [&'static str] {
        match self {
            Self::All => &["memory", "cpu", "pids"],
            Self::WithoutCpu => &["memory", "pids"],
        }
    }
}

fn is_offered(folder: &Path, controller: &str) -> bool {
    let offered = fs::read_to_string(folder.join("cgroup.controllers")).unwrap_or_default();
    offered.split_whitespace().any(|name| name == controller)
}

/// Passes the controllers of a version 2 cgroup on to its children.
fn enable_controllers(folder: &Path) -> Result<()> {
    let names = Cgroup::V2(folder.to_owned()).controllers().v2_names();
    write(&folder.join("cgroup.subtree_control"), &format!("+{}", names.join(" +")))
}

fn write(file: &Path, value: &dyn ToString) -> Result<()> {
    fs::write(file, value.to_string()).with_context(|| format!("cannot write {}", file.display()))
}

/// Waits for something that the kernel does in its own time.
pub(super) async fn eventually(mut done: impl FnMut() -> bool) -> bool {
    for attempt in 0..100 {
        if done() {
            return true;
        }
        tokio::time::sleep(Duration::from_millis(attempt)).await;
    }
    false
}

impl Cgroup {
    pub(super) fn version(&self) -> &'static str {
        match self {
            Self::V1(_) => "cgroup v1",
            Self::V2(_) => "cgroup v2",
        }
    }

    pub(super) fn controllers(&self) -> Controllers {
        match self {
            Self::V2(folder) if !is_offered(folder, "cpu") => Controllers::WithoutCpu,
            _ => Controllers::All,
        }
    }

    fn folders(&self) -> &[PathBuf] {
        match self {
            Self::V1(folders) => folders,
            Self::V2(folder) => std::slice::from_ref(folder),
        }
    }

    pub(super) fn exists(&self) -> bool {
        self.folders().iter().all(|folder| folder.is_dir())
    }

    pub(super) fn below(&self, name: &str) -> Self {
        match self {
            Self::V1(folders) => Self::V1(folders.each_ref().map(|folder| folder.join(name))),
            Self::V2(folder) => Self::V2(folder.join(name)),
        }
    }

    /// A control file, given its names in the two versions. Version 1's starts with its controller.
    fn file(&self, v1: &str, v2: &str) -> PathBuf {
        match self {
            Self::V2(folder) => folder.join(v2),
            Self::V1(folders) => {
                let owns = |controller: &&str| v1.split('.').next() == Some(controller);
                folders[V1_CONTROLLERS.iter().position(owns).expect("a known controller")].join(v1)
            }
        }
    }

    pub(super) fn create_child(&self, name: &str) -> Result<Self> {
        let child = self.below(name);
        for folder in child.folders() {
            fs::create_dir_all(folder)
                // The agent reads it, whatever the daemon's umask.
                .and_then(|()| fs::set_permissions(folder, PermissionsExt::from_mode(0o755)))
                .with_context(|| format!("cannot make the cgroup {}", folder.display()))?;
        }
        Ok(child)
    }

    /// A child whose own children can be limited.
    pub(super) fn create_parent(&self, name: &str) -> Result<Self> {
        let child = self.create_child(name)?;
        if let Self::V2(folder) = &child {
            enable_controllers(folder)?;
        }
        Ok(child)
    }

    pub(super) fn set_cpu(&self, millicpus: u32) -> Result<()> {
        let quota = u64::from(millicpus) * u64::from(CPU_PERIOD_MICROS) / 1000;
        let cpu = self.file("cpu.cfs_quota_us", "cpu.max");
        match self {
            Self::V1(_) => write(&cpu, &quota),
            Self::V2(_) => write(&cpu, &format!("{quota} {CPU_PERIOD_MICROS}")),
        }
    }

    /// Allows no swap.
    pub(super) fn set_limits(
        &self,
        CgroupLimits { memory_bytes: bytes, processes }: CgroupLimits,
    ) -> Result<()> {
        write(&self.file("pids.max", "pids.max"), &processes)?;
        let limit = self.file("memory.limit_in_bytes", "memory.max");
        let swap = self.file("memory.memsw.limit_in_bytes", "memory.swap.max");
        // The file is absent where the kernel does not account for swap.
        let set_swap =
            |value: &dyn ToString| if swap.exists() { write(&swap, value) } else { Ok(()) };
        match self {
            Self::V2(_) => write(&limit, &bytes).and_then(|()| set_swap(&0)),
            Self::V1([memory, ..]) => {
                // Here swap counts together with memory, so its limit may never be the lower.
                set_swap(&-1)?;
                write(&limit, &bytes)?;
                set_swap(&bytes)?;
                write(&memory.join("memory.swappiness"), &0)
            }
        }
    }

    /// Moves a process in. This blocks for several milliseconds.
    pub(super) fn admit(&self, pid: u32) -> Result<()> {
        self.folders().iter().try_for_each(|folder| write(&folder.join("cgroup.procs"), &pid))
    }

    pub(super) fn set_frozen(&self, frozen: bool) -> Result<()> {
        let states = if matches!(self, Self::V1(_)) { ["THAWED", "FROZEN"] } else { ["0", "1"] };
        write(&self.file("freezer.state", "cgroup.freeze"), &states[usize::from(frozen)])
    }

    pub(super) fn ran_out_of_memory(&self) -> bool {
        let events = fs::read_to_string(self.file("memory.oom_control", "memory.events"));
        let events = events.unwrap_or_default();
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }

    /// Shows this cgroup to an agent at `target`, laid out as an engine would.
    pub(super) fn mounts(&self, target: &str) -> Vec<Mount> {
        match self {
            Self::V2(folder) => vec![read_only(folder, target)],
            Self::V1(folders) => (folders.iter().zip(V1_CONTROLLERS))
                .map(|(folder, name)| read_only(folder, format!("{target}/{name}")))
                .collect(),
        }
    }

    /// Kills what is in this cgroup and below it, and removes them.
    pub(super) fn remove(&self) -> BoxFuture<'_, Result<()>> {
        let remove = async move {
            // In version 1 the children's processes die only once this cgroup is thawed too.
            let thaw = async { self.kill_members() };
            let (children, ()) = join(self.remove_children(&[]), thaw).await;
            children.and(self.remove_self().await)
        };
        remove.boxed()
    }

    async fn remove_children(&self, kept: &[&Self]) -> Result<()> {
        let entries = self.folders().iter().flat_map(fs::read_dir).flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let names: BTreeSet<_> = children.map(|child| child.file_name()).collect();
        let children = names.iter().map(|name| self.below(&name.to_string_lossy()));
        let children: Vec<_> = children.filter(|child| !kept.contains(&child)).collect();
        // A container cannot end while one of its sandboxes is frozen, so these wait together.
        try_join_all(children.iter().map(Self::remove)).await.map(drop)
    }

    async fn remove_self(&self) -> Result<()> {
        let mut last_error = None;
        let removed = eventually(|| {
            self.kill_members();
            let results = self.folders().iter().map(fs::remove_dir);
            let errors: Vec<_> = results.filter_map(Result::err).collect();
            last_error = errors.into_iter().find(|error| error.kind() != io::ErrorKind::NotFound);
            last_error.is_none()
        });
        ensure!(removed.await, "cannot remove {}: {last_error:?}", self.folders()[0].display());
        Ok(())
    }

    pub(super) fn kill_members(&self) {
        // Forks are refused first, or the processes could fork faster than they are listed.
        let _ = write(&self.file("pids.max", "pids.max"), &0);
        let members =
            fs::read_to_string(self.folders()[0].join("cgroup.procs")).unwrap_or_default();
        // A member of another PID namespace is listed as 0, which `kill` takes for our own group.
        for pid in members.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid > 0) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        // Version 1 does not let a frozen process die.
        let _ = self.set_frozen(false);
    }
}

/// Removes the cgroups that `dir` records, with every container in them but the `kept`.
pub(super) async fn sweep(dir: &DaemonDir, kept: &[&Cgroup]) -> Result<()> {
    let mut left = Vec::new();
    for cgroup in recorded(dir) {
        let is_inside = |it: &&Cgroup| {
            it.folders().iter().zip(cgroup.folders()).all(|(child, own)| child.starts_with(own))
        };
        if kept.iter().any(is_inside) {
            cgroup.remove_children(kept).await?;
            left.push(cgroup);
        } else {
            cgroup.remove().await?;
        }
    }
    record(dir, &left)
}

fn recorded(dir: &DaemonDir) -> Vec<Cgroup> {
    let text = fs::read(dir.path(RECORD)).unwrap_or_default();
    serde_json::Deserializer::from_slice(&text).into_iter().map_while(Result::ok).collect()
}

fn record(dir: &DaemonDir, cgroups: &[Cgroup]) -> Result<()> {
    let (path, draft) = (dir.path(RECORD), dir.path("cgroup.new"));
    if cgroups.is_empty() {
        return if path.exists() { Ok(fs::remove_file(path)?) } else { Ok(()) };
    }
    let lines: Result<Vec<_>, _> = cgroups.iter().map(serde_json::to_string).collect();
    fs::write(&draft, lines?.join("\n"))?;
    Ok(fs::rename(draft, path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(parent: &Cgroup) {
        let cgroup = parent.create_child("c").unwrap();
        cgroup.set_cpu(500).unwrap();
        cgroup.set_limits(CgroupLimits { memory_bytes: 4096, processes: 132 }).unwrap();
        cgroup.set_frozen(true).unwrap();
    }

    #[test]
    fn each_version_gets_its_own_files() {
        let root = tempfile::tempdir().unwrap();
        limit(&Cgroup::V1(V1_CONTROLLERS.map(|name| root.path().join(name))));
        limit(&Cgroup::V2(root.path().join("unified")));
        for (file, expected) in [
            ("cpu/c/cpu.cfs_quota_us", "50000"),
            ("pids/c/pids.max", "132"),
            ("memory/c/memory.limit_in_bytes", "4096"),
            ("freezer/c/freezer.state", "FROZEN"),
            ("unified/c/cpu.max", "50000 100000"),
            ("unified/c/pids.max", "132"),
            ("unified/c/memory.max", "4096"),
            ("unified/c/cgroup.freeze", "1"),
        ] {
            assert_eq!(fs::read_to_string(root.path().join(file)).unwrap(), expected, "{file}");
        }
    }
}
