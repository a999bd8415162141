//! Figures from `/proc`.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

/// The whole machine's, with the kernel's own and without caches that it would give up.
pub(crate) fn memory_in_use() -> Result<u64> {
    let figures = fs::read_to_string("/proc/meminfo")?;
    let bytes = |key: &str| {
        let line =
            figures.lines().find_map(|line| line.strip_prefix(key)).context("no such key")?;
        anyhow::Ok(line.trim().trim_end_matches(" kB").parse::<u64>()? << 10)
    };
    Ok(bytes("MemTotal:")? - bytes("MemAvailable:")?)
}

/// What a process's present threads have used.
pub(crate) fn cpu_time(pid: u32) -> Result<Duration> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let figures = threads.flat_map(|thread| fs::read_to_string(thread.path().join("schedstat")));
    let nanos = figures.filter_map(|line| line.split(' ').next()?.parse::<u64>().ok());
    Ok(Duration::from_nanos(nanos.sum()))
}

pub(crate) fn descriptors(pid: u32) -> Result<u64> {
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64)
}

pub(crate) fn mounts(pid: u32) -> Result<u64> {
    Ok(fs::read_to_string(format!("/proc/{pid}/mountinfo"))?.lines().count() as u64)
}

/// The cgroups below `folder`, whoever made them.
pub(crate) fn cgroups(folder: &Path) -> Result<u64> {
    let mut count = 0;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            count += 1 + cgroups(&entry.path())?;
        }
    }
    Ok(count)
}
