//! Faults under load. No answer lies, no code runs twice, and the pool heals by itself.

use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{env, fs, io, thread};

use emberd_proto::{ClientError, FailureKind, Status};
use emberd_testkit::host::{self, Signal};
use emberd_testkit::{Daemon, Rig, Running, engine, eventually, on_each_runtime, rig, skip};

use super::load::{self, Load};
use crate::probe::probe;

on_each_runtime!(each_process_can_be_killed);

/// A run that stays, and the host's ids of its runner, its template, its agent and that one's parent.
fn victim(daemon: &Daemon) -> (Running, [u32; 4]) {
    let name = host::unique_name();
    let code = format!("import time; take_name({name:?}); print(flush=True); time.sleep(600)");
    let mut run = daemon.start(probe(&code));
    run.read_line();
    let mut pids = [host::processes_named(&name)[0]; 4];
    for level in 1..pids.len() {
        pids[level] = host::status_field(pids[level - 1], "PPid").unwrap().parse().unwrap();
    }
    (run, pids)
}

#[track_caller]
fn assert_told_of_the_fault(run: Running) {
    match run.try_finish() {
        Err(ClientError::Failed(failure)) => assert_eq!(failure.kind, FailureKind::Internal),
        other => panic!("{other:?}"),
    }
}

/// Waits until the pool is idle, and the host has its containers and no others.
#[track_caller]
fn assert_healed(daemon: &Daemon) {
    eventually("the pool has just its own containers", || {
        let pool = daemon.pool();
        let found = if daemon.mode.has_engine() {
            daemon.containers().len()
        } else {
            host::children(daemon.pid()).len()
        };
        found > 0 && found == (pool.ready + pool.paused) as usize
    });
}

fn each_process_can_be_killed(rig: &Rig) {
    let mut daemon = load::home(rig).serve();
    let load = Load::start(&daemon);

    let (run, [runner, ..]) = victim(&daemon);
    host::signal(runner, Signal::SIGKILL);
    run.finish().ended(Status::Killed);
    for level in [1, 2] {
        let (run, pids) = victim(&daemon);
        host::signal(pids[level], Signal::SIGKILL);
        assert_told_of_the_fault(run);
        load.await_successes();
    }

    // Every container at once, with whatever the load has in them.
    let (run, [.., keeper]) = victim(&daemon);
    if rig.mode.has_engine() {
        let containers = daemon.containers();
        engine::docker(["kill"].into_iter().chain(containers.iter().map(|it| it.id.as_str())));
    } else {
        let keepers = host::children(daemon.pid());
        assert!(keepers.contains(&keeper));
        for pid in keepers {
            host::signal(pid, Signal::SIGKILL);
        }
    }
    assert_told_of_the_fault(run);
    load.await_successes();

    let (run, [runner, ..]) = victim(&daemon);
    daemon.kill(Signal::SIGKILL);
    run.try_finish().unwrap_err();
    eventually("no user code runs on", || !host::is_alive(runner));
    daemon.restart();
    load.await_successes();
    load.finish();
    assert_healed(&daemon);
    let events = daemon.audit().into_iter().map(|mut record| record["event"].take());
    let lives: Vec<_> = events.filter(|event| event == "start" || event == "stop").collect();
    assert_eq!(lives, ["start", "start"], "the audit log shows the crash");
}

/// Passes connections on to the engine. Without its list of them, it is cut.
struct Cable(Arc<Mutex<Option<Vec<UnixStream>>>>);

impl Cable {
    fn lay(path: &Path) -> Self {
        let engine = env::var("DOCKER_HOST").unwrap_or("unix:///var/run/docker.sock".into());
        let (listener, open) =
            (UnixListener::bind(path).unwrap(), Arc::new(Mutex::new(Some(vec![]))));
        let cable = Self(open.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(open) = &mut *open.lock().unwrap() else { continue };
                let server = UnixStream::connect(engine.trim_start_matches("unix://")).unwrap();
                for ends in [[&client, &server], [&server, &client]] {
                    let [from, to] = ends.map(|end| end.try_clone().unwrap());
                    thread::spawn(move || {
                        let _ = io::copy(&mut &from, &mut &to);
                        to.shutdown(Shutdown::Write)
                    });
                }
                open.push(client);
            }
        });
        cable
    }

    fn cut(&self) {
        for client in self.0.lock().unwrap().take().into_iter().flatten() {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    fn mend(&self) {
        *self.0.lock().unwrap() = Some(Vec::new());
    }
}

#[test]
fn the_engine_can_be_cut_off() {
    let rig = rig!(DockerRecycle);
    if !rig.is_available() {
        return;
    }
    let home = load::home(&rig).set("EMBERD_POOL_MAX_USES", "8");
    let path = home.folder().join("engine.sock");
    let cable = Cable::lay(&path);
    let daemon = home.set("DOCKER_HOST", format!("unix://{}", path.display())).serve();
    let load = Load::start(&daemon);

    let since = Instant::now();
    cable.cut();
    load.await_refusals(150);
    assert_eq!(daemon.metric("emberd_engine_up", &[]), 0);
    assert_eq!(daemon.http().get("/health").json()["status"], "degraded");
    // Each round starts up to three, and the delays double from 0.1 s to 10 s.
    let tries = daemon.metric("emberd_pool_failed_starts_total", &[]);
    assert!((1..=3 * (9 + since.elapsed().as_secs() / 10)).contains(&tries), "{tries} tries");

    cable.mend();
    load.await_successes();
    load.finish();
    assert_healed(&daemon);
}

#[test]
fn the_state_folder_can_fill_up() {
    if !nix::unistd::geteuid().is_root() {
        return skip("a small disk needs root");
    }
    let mount = r#"mkdir state && mount -t tmpfs -o size=24m,mode=700 tmpfs state && exec "$@""#;
    let home = load::home(&rig!(EmbeddedRecycle)).set("EMBERD_POOL_MAX_USES", "8");
    let mut daemon =
        home.try_serve_under(&["unshare", "--mount", "sh", "-c", mount, "sh"]).unwrap();
    let state = format!("/proc/{}/root{}", daemon.pid(), daemon.state_dir().display());
    let [filler, audit] = ["filler", "audit.jsonl"].map(|name| Path::new(&state).join(name));
    let load = Load::start(&daemon);

    let full = fs::write(&filler, vec![1; 25 << 20]).unwrap_err();
    assert_eq!(full.kind(), io::ErrorKind::StorageFull);
    eventually("the failure shows", || daemon.metric("emberd_sink_failing", &["sink=audit"]) == 1);
    eventually("the log says why", || daemon.log().contains("No space left on device"));
    load.await_successes();

    fs::remove_file(filler).unwrap();
    let requests = load.finish();
    let text = || fs::read_to_string(&audit).unwrap();
    eventually("every request has its record", || text().lines().count() == 1 + requests);
    assert!(text().lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()));
    assert_healed(&daemon);
    assert!(daemon.kill(Signal::SIGTERM).success());
}
