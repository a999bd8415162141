//! Nothing outlives a daemon, however it ends.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use emberd_testkit::host::{self, Signal};
use emberd_testkit::{Daemon, PATIENCE, Rig, Running, eventually, in_every_mode};

use crate::probe::probe;

in_every_mode!(
    a_killed_daemon_leaves_nothing_after_the_next_start,
    a_stopped_daemon_leaves_nothing
);

/// A daemon with a paused container, and a run that does all it can to stay.
struct Scene {
    daemon: Daemon,
    name: String,
    _run: Running,
}

impl Scene {
    fn new(rig: &Rig) -> Self {
        let home = rig.home().set("EMBERD_POOL_SIZE", "3").set("EMBERD_POOL_THAWED", "1");
        let home = home.set("EMBERD_POOL_PAUSE_AFTER", "0.05");
        let daemon = home.set("EMBERD_DRAIN_TIMEOUT", "1").serve();
        let name = host::unique_name();
        let code = format!(
            r"
import signal, time
take_name({name:?})
for number in signal.valid_signals() - {{signal.SIGKILL, signal.SIGSTOP}}:
    signal.signal(number, signal.SIG_IGN)
libc.prctl({pdeathsig}, 0)
if os.fork() == 0:
    os.setsid()
    print('both run', flush=True)
time.sleep(200)
",
            pdeathsig = libc::PR_SET_PDEATHSIG,
        );
        let mut run = daemon.start(probe(&code).timeout(3 * PATIENCE));
        assert_eq!(run.read_line(), "both run");
        assert_eq!(host::processes_named(&name).len(), 2);
        eventually("a container is paused", || daemon.pool().paused > 0);
        Self { daemon, name, _run: run }
    }
}

fn a_killed_daemon_leaves_nothing_after_the_next_start(rig: &Rig) {
    let Scene { mut daemon, name, _run } = Scene::new(rig);
    let processes = host::descendants(daemon.pid());
    let containers = if rig.mode.has_engine() { daemon.containers() } else { Vec::new() };
    let cgroups = cgroup_inodes(&daemon);
    assert!(processes.len() + containers.len() >= 2);
    if !rig.mode.has_engine() {
        assert_eq!(cgroups.is_empty(), daemon.status().limits == "watchdog");
    }

    daemon.kill(Signal::SIGKILL);
    eventually("no user code runs", || host::processes_named(&name).is_empty());

    daemon.restart();
    eventually("the old processes are gone", || !processes.iter().copied().any(host::is_alive));
    eventually("the old cgroups are gone", || cgroup_inodes(&daemon).is_disjoint(&cgroups));
    eventually("the old containers are gone", || {
        containers.iter().all(|old| daemon.containers().iter().all(|new| new.id != old.id))
    });
    assert_no_mounts(&daemon);
    assert_eq!(daemon.run("print('again')").ok(), "again\n");
}

fn a_stopped_daemon_leaves_nothing(rig: &Rig) {
    let Scene { mut daemon, name, _run } = Scene::new(rig);
    let (id, processes) = (daemon.id(), host::descendants(daemon.pid()));

    assert!(daemon.kill(Signal::SIGTERM).success());
    assert_eq!(host::processes_named(&name), [0; 0]);
    assert!(!processes.into_iter().any(host::is_alive));
    assert_eq!(host::cgroups_of(&id).first(), None);
    assert!(!rig.mode.has_engine() || daemon.containers().is_empty());
    assert!(!daemon.socket().exists());
    assert_no_mounts(&daemon);
}

/// A daemon uses the same names as the one before it, so only these tell their cgroups apart.
fn cgroup_inodes(daemon: &Daemon) -> BTreeSet<(u64, u64)> {
    let cgroups = host::cgroups_of(&daemon.id()).into_iter().flat_map(fs::metadata);
    cgroups.map(|cgroup| (cgroup.dev(), cgroup.ino())).collect()
}

fn assert_no_mounts(daemon: &Daemon) {
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    assert!(!mounts.contains(daemon.folder().to_str().unwrap()), "{mounts}");
}
