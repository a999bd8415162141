//! Finds a cgroup under which the daemon may make its containers' own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::{
    Cgroup, Controllers, V1_CONTROLLERS, enable_controllers, eventually, is_offered, record,
    recorded,
};
use crate::platform;
use crate::runtime::daemon_dir::DaemonDir;

const ROOT: &str = "/sys/fs/cgroup";
/// Where the daemon itself goes: in version 2 a cgroup holds processes or limited children, not both.
const LEAF: &str = "daemon";

/// Makes the daemon's cgroup below the one that it runs in, so that limits from above still hold.
pub(in crate::runtime) async fn claim(dir: &DaemonDir, needed: Controllers) -> Result<Cgroup> {
    let name = format!("emberd-{}", dir.id);
    let parent = if is_v2() {
        Cgroup::V2(delegated(&name, needed).await?)
    } else {
        let [memory, cpu, cpuacct, pids, freezer] = V1_CONTROLLERS.map(own);
        Cgroup::V1([memory?, cpu?, cpuacct?, pids?, freezer?])
    };
    let (mut all, ours) = (recorded(dir), parent.below(&name));
    all.retain(|earlier| *earlier != ours);
    all.push(ours);
    record(dir, &all)?;
    parent.create_parent(&name)
}

fn is_v2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// The processes in the cgroup of `pid`.
pub(in crate::runtime) fn peers_of(pid: u32) -> Result<Vec<u32>> {
    let list = process_list(&pid.to_string())?;
    Ok(fs::read_to_string(list)?.lines().flat_map(str::parse).collect())
}

/// Moves the daemon to the cgroup that it is in, which changes nothing.
pub(in crate::runtime) fn rejoin_own() -> Result<()> {
    Ok(fs::write(process_list("self")?, "0")?)
}

fn process_list(process: &str) -> Result<PathBuf> {
    Ok(folder_of(process, if is_v2() { "" } else { "pids" })?.join("cgroup.procs"))
}

fn own(controller: &str) -> Result<PathBuf> {
    folder_of("self", controller)
}

/// A process's cgroup for a version 1 `controller`, or for version 2 where that is empty.
fn folder_of(process: &str, controller: &str) -> Result<PathBuf> {
    let memberships = fs::read_to_string(format!("/proc/{process}/cgroup"))
        .context("the daemon cannot see its containers' processes")?;
    let path = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then_some(path)
    });
    let path = path.with_context(|| format!("this host has no {controller} cgroups"))?;
    let folder = Path::new(ROOT).join(controller).join(path.trim_start_matches('/'));
    ensure!(folder.is_dir(), "{} is not mounted", folder.display());
    Ok(folder)
}

/// A version 2 cgroup whose children can be limited: the daemon's own where that is given to it
/// alone, as in a service or a container, and otherwise a new scope from systemd.
async fn delegated(name: &str, needed: Controllers) -> Result<PathBuf> {
    let shared = own("")?;
    if let Some(above) = above_leaf(&shared)
        && !is_kept_by_systemd(above).await
    {
        return take_over(above, needed).map(|()| above.to_owned());
    }
    let members = fs::read_to_string(shared.join("cgroup.procs"))?;
    let is_alone = members.trim() == std::process::id().to_string();
    if is_alone && shared.extension().is_some_and(|kind| kind == "service") {
        // In a scope, the daemon would be outside its service's limits and out of its reach.
        let is_kept = is_kept_by_systemd(&shared).await;
        ensure!(!is_kept, "the daemon's service does not have Delegate=yes");
        take_over(&shared, needed)?;
        return Ok(shared);
    }
    // Only the true root, which has no type, may hold processes beside limited children.
    let has_room = is_alone || !shared.join("cgroup.type").exists();
    if has_room && !is_kept_by_systemd(&shared).await && take_over(&shared, needed).is_ok() {
        return Ok(shared);
    }
    start_scope(name)
        .await
        .context("the daemon shares its cgroup, and systemd gave it no other")?;
    let moved = eventually(|| own("").is_ok_and(|now| now.to_string_lossy().contains(name)));
    ensure!(moved.await, "systemd did not move the daemon into its scope");
    let scope = own("")?;
    take_over(&scope, needed)?;
    Ok(scope)
}

/// The unit's or container's cgroup, where the daemon is in its [`LEAF`] already: through
/// `DelegateSubgroup=`, or from before a restart in place.
fn above_leaf(own: &Path) -> Option<&Path> {
    let is_containers =
        |folder: &Path| folder == Path::new(ROOT) && folder.join("cgroup.type").exists();
    own.parent().filter(|above| own.ends_with(LEAF) && (is_unit(above) || is_containers(above)))
}

fn is_unit(folder: &Path) -> bool {
    folder.extension().is_some_and(|kind| kind == "service" || kind == "scope")
}

/// Whether `folder` is a unit's, and not delegated. Root can write there all the same, but systemd
/// may switch its controllers off at any time, and every limit below would silently go with them.
async fn is_kept_by_systemd(folder: &Path) -> bool {
    is_unit(folder) && !shows_delegation(folder) && !is_delegated_by_user_manager(folder).await
}

fn shows_delegation(unit: &Path) -> bool {
    let is_marked = ["user.delegate", "trusted.delegate"]
        .into_iter()
        .any(|name| platform::is_marked(unit, name));
    // Before version 251 only root can read the mark, but systemd also gives the folder away.
    let owner = |path: &Path| path.metadata().ok().map(|metadata| metadata.uid());
    is_marked || owner(unit) != owner(&unit.join(".."))
}

/// A user's own systemd sets no mark, and the user owns all of its folders, so it has to be asked.
async fn is_delegated_by_user_manager(unit: &Path) -> bool {
    let manager = format!("user@{}.service", nix::unistd::geteuid());
    let Some(name) = unit.file_name().filter(|_| unit.iter().any(|part| *part == *manager)) else {
        return false;
    };
    let question = ["--user", "show", "--property=Delegate", "--value", "--"];
    let answer = Command::new("systemctl").args(question).arg(name).output().await;
    answer.is_ok_and(|answer| answer.stdout == b"yes\n")
}

fn take_over(folder: &Path, needed: Controllers) -> Result<()> {
    for wanted in needed.v2_names() {
        ensure!(
            is_offered(folder, wanted),
            "the {wanted} controller is not delegated to {}",
            folder.display()
        );
    }
    if folder.join("cgroup.type").exists() {
        Cgroup::V2(folder.to_owned()).create_child(LEAF)?.admit(std::process::id())?;
    }
    enable_controllers(folder)
}

async fn start_scope(name: &str) -> Result<()> {
    let pid = std::process::id().to_string();
    let output = Command::new("busctl")
        .arg(if nix::unistd::geteuid().is_root() { "--system" } else { "--user" })
        .args(["call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
        .args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"])
        .args([&format!("{name}-{pid}.scope"), "fail", "3", "PIDs", "au", "1", &pid])
        .args(["Delegate", "b", "true", "CollectMode", "s", "inactive-or-failed", "0"])
        .output()
        .await
        .context("cannot run busctl")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enabled(offered: &str, needed: Controllers) -> Result<String> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("cgroup.controllers"), offered)?;
        take_over(folder.path(), needed)?;
        Ok(fs::read_to_string(folder.path().join("cgroup.subtree_control"))?)
    }

    #[test]
    fn only_the_leaf_of_a_unit_leads_to_the_cgroup_above() {
        let above = |own: &'static str| above_leaf(Path::new(own)).and_then(Path::to_str);
        assert_eq!(above("/c/emberd.service/daemon"), Some("/c/emberd.service"));
        assert_eq!(above("/c/emberd-1-2.scope/daemon"), Some("/c/emberd-1-2.scope"));
        assert_eq!([above("/c/emberd.service"), above("/c/tenants/daemon")], [None; 2]);
    }

    #[test]
    fn only_the_cpu_controller_can_be_done_without() {
        use Controllers::{All, WithoutCpu};
        assert_eq!(enabled("cpu io memory pids\n", WithoutCpu).unwrap(), "+memory +cpu +pids");
        assert_eq!(enabled("cpuset memory pids\n", WithoutCpu).unwrap(), "+memory +pids");
        for (offered, needed, named) in
            [("memory pids\n", All, "the cpu "), ("cpu pids\n", WithoutCpu, "the memory ")]
        {
            assert!(enabled(offered, needed).unwrap_err().to_string().starts_with(named));
        }
    }
}
