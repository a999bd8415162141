//! Reads the container's own cgroup, of version 1 or 2.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

use super::{field, reread};

pub(crate) struct Cgroup {
    is_v2: bool,
    memory_stat: File,
    memory_events: File,
    cpu_stat: File,
    /// Version 1 keeps this apart from `cpu_stat`.
    cpu_usage: Option<File>,
    pids_events: File,
}

/// Totals that only grow.
#[derive(Debug, Clone, Copy)]
pub(super) struct Counters {
    /// Less the agent's own.
    pub(super) cpu: Duration,
    pub(super) throttled: Duration,
    pub(super) oom_kills: u64,
    pub(super) refused_forks: u64,
}

impl Cgroup {
    pub(crate) fn open(root: &Path) -> Result<Self> {
        let is_v2 = root.join("cgroup.controllers").exists();
        let open = |v1: &str, v2: &str| {
            let path = root.join(if is_v2 { v2 } else { v1 });
            File::open(&path)
                .with_context(|| format!("cannot read the cgroup's {}", path.display()))
        };
        Ok(Self {
            is_v2,
            memory_stat: open("memory/memory.stat", "memory.stat")?,
            memory_events: open("memory/memory.oom_control", "memory.events")?,
            cpu_stat: open("cpu/cpu.stat", "cpu.stat")?,
            cpu_usage: (!is_v2).then(|| open("cpuacct/cpuacct.usage", "")).transpose()?,
            pids_events: open("pids/pids.events", "pids.events")?,
        })
    }

    /// The bytes that the kernel cannot take back: anonymous memory and tmpfs, but no file cache.
    pub(crate) fn memory(&self) -> Result<u64> {
        let stat = reread(&self.memory_stat)?;
        let anonymous = number(&stat, if self.is_v2 { "anon" } else { "rss" })?;
        Ok(anonymous + number(&stat, "shmem")?)
    }

    pub(super) fn counters(&self) -> Result<Counters> {
        // Reading our own clock first also brings our part of the cgroup's total up to date.
        let own = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime))?;
        let stat = reread(&self.cpu_stat)?;
        let (used, throttled) = match &self.cpu_usage {
            Some(usage) => (reread(usage)?.trim().parse()?, number(&stat, "throttled_time")?),
            None => (number(&stat, "usage_usec")? * 1000, number(&stat, "throttled_usec")? * 1000),
        };
        Ok(Counters {
            cpu: Duration::from_nanos(used).saturating_sub(own),
            throttled: Duration::from_nanos(throttled),
            oom_kills: number(&reread(&self.memory_events)?, "oom_kill")?,
            refused_forks: number(&reread(&self.pids_events)?, "max")?,
        })
    }
}

fn number(text: &str, key: &str) -> Result<u64> {
    field(text, key).with_context(|| format!("the cgroup does not report `{key}`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[(&str, &str)]) -> (u64, Counters) {
        let root = tempfile::tempdir().unwrap();
        for (path, contents) in files {
            crate::mounts::write_file(&root.path().join(path), contents).unwrap();
        }
        let cgroup = Cgroup::open(root.path()).unwrap();
        (cgroup.memory().unwrap(), cgroup.counters().unwrap())
    }

    #[test]
    fn both_versions_give_the_same_figures() {
        let v1 = read(&[
            ("memory/memory.stat", "cache 9000\nrss 500\nrss_huge 7\nshmem 20\n"),
            ("memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n"),
            ("cpu/cpu.stat", "nr_throttled 1\nthrottled_time 3000000\n"),
            ("cpuacct/cpuacct.usage", "900000000000\n"),
            ("pids/pids.events", "max 4\n"),
        ]);
        let v2 = read(&[
            ("cgroup.controllers", ""),
            ("memory.stat", "anon 500\nfile 9000\nshmem 20\nanon_thp 7\n"),
            ("memory.events", "max 9\noom 3\noom_kill 2\n"),
            ("cpu.stat", "usage_usec 900000000\nthrottled_usec 3000\n"),
            ("pids.events", "max 4\n"),
        ]);
        for (memory, counters) in [v1, v2] {
            assert_eq!((memory, counters.oom_kills, counters.refused_forks), (520, 2, 4));
            assert_eq!(counters.throttled, Duration::from_millis(3));
            assert!((850..900).contains(&counters.cpu.as_secs()));
        }
    }
}
