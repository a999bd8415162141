//! All that the settings take from the process and its host, so that the rest can be tested.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use emberd_proto::units::KIB;

#[derive(Debug, Clone)]
pub(super) struct Machine {
    pub(super) variables: BTreeMap<String, OsString>,
    pub(super) working_dir: PathBuf,
    pub(super) home: Option<PathBuf>,
    /// Where an `emberd.toml` may be, the strongest first.
    pub(super) config_dirs: Vec<PathBuf>,
    pub(super) socket_dir: PathBuf,
    pub(super) state_dir: PathBuf,
    /// The memory that this process may use, where the host says.
    pub(super) memory_bytes: Option<u64>,
}

impl Machine {
    pub(super) fn current() -> Self {
        let ours = |dir: Option<PathBuf>| dir.map(|dir| dir.join("emberd"));
        let fallback = env::temp_dir().join(format!("emberd-{}", nix::unistd::geteuid()));
        Self {
            variables: env::vars_os()
                .map(|(name, value)| (name.to_string_lossy().into_owned(), value))
                .collect(),
            // A deleted working folder matters only to relative paths, which then fail by name.
            working_dir: env::current_dir().unwrap_or_default(),
            home: dirs::home_dir(),
            config_dirs: ours(dirs::config_dir())
                .into_iter()
                .chain(["/etc/emberd".into()])
                .collect(),
            state_dir: ours(dirs::cache_dir()).unwrap_or_else(|| fallback.join("state")),
            socket_dir: ours(dirs::runtime_dir()).unwrap_or(fallback),
            memory_bytes: usable_memory(Path::new("/")),
        }
    }

    /// `text` as a path from `base`. No shell has expanded a `~` in a file, so this does.
    pub(super) fn path(&self, base: &Path, text: &str) -> PathBuf {
        let path = match (Path::new(text).strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => base.join(text),
        };
        path.components().collect()
    }

    /// The program's path where it is on `PATH`; otherwise its name, for the runtime to report.
    pub(super) fn program(&self, name: &str) -> PathBuf {
        which::which_in(name, self.variables.get("PATH"), &self.working_dir)
            .map_or_else(|_| name.into(), |path| self.working_dir.join(path))
    }
}

/// The host's memory, or this process's limit if that is less.
fn usable_memory(root: &Path) -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let installed = read(Path::new("proc/meminfo")).lines().find_map(|line| {
        let kibibytes = line.strip_prefix("MemTotal:")?.split_whitespace().next()?;
        kibibytes.parse::<u64>().ok()?.checked_mul(KIB)
    });
    cgroup_memory_limit(root).into_iter().chain(installed).min()
}

/// The least of the limits of this process's cgroups and their ancestors, where `root` is `/`.
pub fn cgroup_memory_limit(root: &Path) -> Option<u64> {
    /// Version 1 spells "none" as a number above this.
    const UNLIMITED: u64 = 1 << 62;
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let cgroups = read(Path::new("proc/self/cgroup"));
    let files = cgroups.lines().filter_map(memory_limit_files).flatten();
    files
        .filter_map(|file| read(&file).trim().parse().ok())
        .min()
        .filter(|limit| *limit < UNLIMITED)
}

/// The files that may limit memory, for one line of `/proc/self/cgroup`.
fn memory_limit_files(line: &str) -> Option<impl Iterator<Item = PathBuf>> {
    let (controllers, cgroup) = line.split_once(':')?.1.split_once(":/")?;
    let (mount, file) = match controllers {
        "" => ("sys/fs/cgroup", "memory.max"),
        "memory" => ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
        _ => return None,
    };
    Some(Path::new(cgroup).ancestors().map(move |dir| Path::new(mount).join(dir).join(file)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in
            [("proc/meminfo", "MemTotal:   8 kB\nMemFree: 1 kB\n")].iter().chain(files)
        {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        usable_memory(root.path())
    }

    #[test]
    fn the_tightest_v2_ancestor_bounds_memory() {
        let files = [
            ("proc/self/cgroup", "0::/a/b\n"),
            ("sys/fs/cgroup/a/b/memory.max", "max\n"),
            ("sys/fs/cgroup/a/memory.max", "4096\n"),
        ];
        assert_eq!(memory_with(&files), Some(4096));
    }

    #[test]
    fn a_v1_container_finds_its_limit_at_the_root_of_the_mount() {
        let files = [
            ("proc/self/cgroup", "5:pids:/docker/abc\n4:memory:/docker/abc\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "2048\n"),
        ];
        assert_eq!(memory_with(&files), Some(2048));
    }

    #[test]
    fn without_a_limit_all_of_the_memory_is_usable() {
        let files = [
            ("proc/self/cgroup", "4:memory:/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
        ];
        assert_eq!(memory_with(&files), Some(8192));
    }
}
