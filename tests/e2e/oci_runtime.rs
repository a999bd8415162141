//! A profile's `oci_runtime`, and the choice between engines.

use emberd_proto::session::{SessionOptions, State};
use emberd_testkit::{Rig, engine, in_modes, rig};

in_modes!([docker = DockerNever]: an_unknown_runtime_is_refused, the_engines_own_can_be_named);

fn profile_with(runtime: &str) -> String {
    format!("[profiles.other]\noci_runtime = {runtime:?}")
}

#[test]
fn it_is_never_left_out_for_lack_of_an_engine() {
    let home = || rig!(EmbeddedRecycle).home().config(&profile_with("runsc"));
    let embedded = home().try_serve().unwrap_err();
    assert!(embedded.failed(125).contains("`profiles.other.oci_runtime` needs a container engine"));

    let auto = home().set("EMBERD_RUNTIME", "auto").unset("EMBERD_IMAGE");
    let nowhere = format!("unix://{}/no.sock", auto.folder().display());
    let auto = auto.set("DOCKER_HOST", nowhere).try_serve().unwrap_err();
    assert!(auto.failed(125).contains("cannot reach a container engine"));
}

#[test]
#[ignore = "needs an engine that has runsc; docs/hosts.md has the command"]
fn gvisor_holds_every_guard() {
    let config = format!("{}\nprocesses = 16", profile_with("runsc"));
    let daemon = rig!(DockerNever).home().config(&config).serve();
    let kernel = "import os; print(os.uname().release)";
    let release = daemon.cli(["run", "--profile=other", "-c", kernel]);
    assert_ne!(release.ok(), std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap());
    daemon.cli(["doctor", "--profile=other"]).ok();
}

#[test]
#[ignore = "needs an engine that has Debian's runsc; docs/hosts.md has the command"]
fn gvisor_serves_sessions_within_limits_that_it_cannot_move() {
    let config = format!("{}\nmemory = \"256M\"", profile_with("runsc"));
    let daemon = rig!(DockerNever).home().config(&config).serve();
    let raised = daemon.cli(["run", "--profile=other", "--memory=300", "-c", "pass"]);
    assert!(raised.failed(125).contains("gVisor cannot raise the profile's memory"), "{raised}");

    let profile = Some("other".into());
    let options = SessionOptions { profile, checkpoint: true, ..SessionOptions::default() };
    let session = daemon.try_session(options).unwrap();
    session.eval("import os, signal, time; x = 1");
    session.eval("x = 2");
    assert_eq!((session.undo().unwrap().state, &*session.eval("x")), (State::RolledBack, "1"));
    let died = session.run("x = 3; os._exit(3)");
    assert_eq!((died.state, &*session.eval("x")), (State::RolledBack, "1"));
    let deaf = "x = 4; signal.signal(signal.SIGINT, signal.SIG_IGN); print(); time.sleep(60)";
    let cancelled = session.start(deaf).once_it_prints().cancel();
    assert_eq!((cancelled.state, &*session.eval("x")), (State::RolledBack, "1"));
}

fn an_unknown_runtime_is_refused(rig: &Rig) {
    let exited = rig.home().config(&profile_with("no-such")).try_serve().unwrap_err();
    assert!(exited.failed(125).contains("no-such"), "{exited}");
    if !engine::is_podman() {
        let exited = rig.home().set("EMBERD_RUNTIME", "podman");
        let host = engine::docker(["context", "inspect", "--format={{.Endpoints.docker.Host}}"]);
        let exited = exited.set("DOCKER_HOST", host.ok().trim()).try_serve().unwrap_err();
        assert!(exited.failed(125).contains("is not Podman"), "{exited}");
    }
}

fn the_engines_own_can_be_named(rig: &Rig) {
    let usual = engine::docker(["info", "--format={{.DefaultRuntime}}"]);
    let daemon = rig.home().config(&profile_with(usual.ok().trim())).serve();
    assert_eq!(daemon.cli(["run", "--profile=other", "-c", "print(1)"]).ok(), "1\n");
}
