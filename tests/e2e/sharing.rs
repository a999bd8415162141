//! Many sandboxes in one container. The guards, limits and cases run in these modes too.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{array, fs, thread};

use emberd_proto::session::{SessionOptions, State};
use emberd_proto::units::MIB;
use emberd_proto::{FailureKind, Status};
use emberd_testkit::host::{self, Signal};
use emberd_testkit::{Rig, Session, eventually, in_modes, rig};
use serde_json::json;

use crate::probe::Bystander;

in_modes!([docker = DockerShare, embedded = EmbeddedShare]:
    neighbours_are_limited_measured_and_paused_alone,
    a_containers_death_takes_no_more_than_its_capacity,
    keys_never_share_a_container,
    a_container_that_raised_an_alert_takes_no_new_sandbox,
    a_paused_session_does_not_outlive_its_daemon,
);

/// Code that gives its process a name, by which the host finds it.
fn naming(name: &str) -> String {
    format!("import ctypes; ctypes.CDLL(None).prctl(15, b{name:?})")
}

/// The host's id of the session's runner.
fn runner(session: &Session) -> u32 {
    let name = host::unique_name();
    session.eval(&naming(&name));
    host::processes_named(&name)[0]
}

/// A runner's parent, of which each container has one.
fn template(runner: u32) -> u32 {
    host::status_field(runner, "PPid").unwrap().parse().unwrap()
}

fn cgroups(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap()
}

fn cpu_time(pid: u32) -> Duration {
    let figures = fs::read_to_string(format!("/proc/{pid}/schedstat")).unwrap();
    Duration::from_nanos(figures.split(' ').next().unwrap().parse().unwrap())
}

fn neighbours_are_limited_measured_and_paused_alone(rig: &Rig) {
    let daemon = rig.home().set("EMBERD_MEMORY", "64m").set("EMBERD_PROCESSES", "8").serve();
    let [greedy, modest] = array::from_fn(|_| daemon.session("default"));
    let run = Bystander::start(&daemon);
    let runners = [runner(&greedy), runner(&modest), run.pid];
    assert_eq!(runners.map(template), [template(run.pid); 3]);
    assert_eq!(BTreeSet::from(runners.map(cgroups)).len(), 3);

    // Children that each reported the interrupt would take the session to its memory limit.
    let fills = "import os, signal, time\nhoard = b'x' * (40 << 20)\ntry:\n    \
        for _ in range(50): os.fork() or (signal.signal(2, signal.SIG_DFL), time.sleep(60))\n\
        except OSError: print('full')\nwhile 1: pass";
    let busy = greedy.start(fills).once_it_prints();
    let waits = "import os, time; os.system('true'); print()\n\
        while not os.path.exists('go'): time.sleep(0.1)";
    let quiet = modest.start(waits).once_it_prints();
    let (before, burnt) = (cpu_time(runners[0]), Duration::from_millis(300));
    eventually("its neighbour has computed", || cpu_time(runners[0]) > before + burnt);
    modest.write("go", "").unwrap();
    let quiet = quiet.finish();
    let usage = quiet.ended(Status::Ok).outcome.usage;
    assert!(quiet.value.is_none() && quiet.outcome.limits_hit.is_empty(), "{}", *quiet);
    assert!(usage.cpu < burnt && usage.peak_memory_bytes < 20 * MIB, "{usage:?}");
    eventually("the idle one is paused", || modest.info().is_paused);
    let before = cpu_time(runners[0]);
    eventually("the busy one goes on", || cpu_time(runners[0]) > before);
    let cancelled = busy.cancel();
    assert_eq!(cancelled.state, State::Kept);
    assert!(cancelled.outcome.usage.peak_memory_bytes > 40 * MIB);

    let hoards = "more = b'x' * (40 << 20); __import__('time').sleep(60)";
    assert_eq!(greedy.run(hoards).outcome.status, Status::MemoryLimit);
    assert_ne!(cgroups(runner(&greedy)), cgroups(template(run.pid)));
    greedy.write("uploaded", vec![0; 40 << 20]).unwrap();
    assert_eq!(greedy.run(hoards).outcome.status, Status::MemoryLimit);
    assert_eq!(modest.run("time").state, State::Kept);
    let options =
        SessionOptions { profile: Some("default".into()), checkpoint: true, ..Default::default() };
    let careful = daemon.try_session(options).unwrap();
    careful.eval("import os");
    assert_eq!(careful.run("os.abort()").state, State::RolledBack);
    drop((greedy, modest, careful));
    run.assert_unharmed();
    daemon.run("pass").ok();
    assert_eq!(daemon.pool().started_total, 1);
    let sandboxes = || {
        let all = host::cgroups_of(&daemon.id());
        let below =
            all.iter().filter(|it| it.parent().unwrap().to_string_lossy().contains("shared-"));
        below.map(|it| it.file_name().unwrap().to_owned()).collect::<BTreeSet<_>>().len()
    };
    eventually("only the spare has a cgroup", || sandboxes() == 1);
}

fn a_containers_death_takes_no_more_than_its_capacity(rig: &Rig) {
    let daemon = rig.home().set("EMBERD_POOL_CAPACITY", "2").serve();
    let sessions: [_; 3] = array::from_fn(|_| daemon.session("default"));
    let templates = sessions.each_ref().map(|session| template(runner(session)));
    assert!(templates[0] == templates[1] && templates[1] != templates[2], "{templates:?}");
    eventually("one is paused", || sessions[0].info().is_paused);
    host::signal(templates[0], Signal::SIGKILL);
    eventually("two sessions end", || daemon.sessions(false).len() == 1);
    for lost in &sessions[..2] {
        assert_eq!(lost.try_run("1", None).unwrap_err().kind, FailureKind::Expired);
    }
    assert_eq!(sessions[2].eval("'ctypes' in dir()"), "True");
}

fn keys_never_share_a_container(rig: &Rig) {
    let keys = "keys.one.key = 'the-first-key-of-two'\nkeys.two.key = 'the-other-key-of-two'";
    let daemon = rig.home().config(keys).serve();
    let template_for = |key: &str| {
        let name = host::unique_name();
        let cell = json!({"code": naming(&name), "session_id": name, "profile": "default"});
        daemon
            .http()
            .header(&format!("Authorization: Bearer {key}"))
            .post("/api/v1/execute", &cell)
            .lines();
        template(host::processes_named(&name)[0])
    };
    let keys = ["the-first-key-of-two", "the-other-key-of-two", "the-first-key-of-two"];
    let [first, other, again] = keys.map(template_for);
    assert!(first == again && first != other);
}

fn a_container_that_raised_an_alert_takes_no_new_sandbox(rig: &Rig) {
    // Were it let through, it would do nothing.
    let forbidden = "assert __import__('ctypes').CDLL(None).unshare(0) == -1";
    let daemon = rig.home().serve();
    let [first, second] = array::from_fn(|_| daemon.session("default"));
    assert_eq!(template(runner(&first)), template(runner(&second)));

    daemon.run(forbidden).ok();
    let after_a_run = daemon.session("default");
    after_a_run.eval(forbidden);
    let after_a_cell = daemon.session("default");
    let templates = [&first, &after_a_run, &after_a_cell].map(|it| template(runner(it)));
    assert_eq!(BTreeSet::from(templates).len(), 3, "{templates:?}");
    drop((first, second));
    eventually("it goes with its last sandbox", || !host::is_alive(templates[0]));
}

fn a_paused_session_does_not_outlive_its_daemon(rig: &Rig) {
    let mut daemon = rig.home().set("EMBERD_RESTART_TIMEOUT", "0").serve();
    let session = daemon.session("default");
    let pid = runner(&session);
    // A thread would keep it from being paused.
    session.eval("from signal import *; signal(SIGALRM, lambda *_: exec('while 1: pass')); setitimer(ITIMER_REAL, 0.3)");
    eventually("it is paused", || session.info().is_paused);
    let progress = || {
        fs::read_dir(format!("/proc/{pid}/task")).map_or(Vec::new(), |threads| {
            threads.flatten().flat_map(|it| fs::read(it.path().join("schedstat"))).collect()
        })
    };
    eventually("it stands still", || {
        let before = progress();
        thread::sleep(Duration::from_millis(100));
        progress() == before
    });
    daemon.kill(Signal::SIGKILL);
    daemon.restart();
    assert!(!host::is_alive(pid));
}

#[test]
fn without_cgroups_sharing_is_refused_with_the_fix() {
    let refused = rig!(Unprivileged).home().set("EMBERD_REUSE", "share").try_serve().unwrap_err();
    let said = refused.failed(125);
    assert!(said.contains("a cgroup for each sandbox") && said.contains("Delegate=yes"), "{said}");
}
