//! Sessions that the next daemon cannot take over as they are.

use std::fs;

use emberd_proto::FailureKind;
use emberd_proto::api::Install;
use emberd_testkit::host::{self, Signal};
use emberd_testkit::{Rig, eventually, in_modes, rig};
use serde_json::json;

use super::restart::{assert_stops_cleanly, interpreter, own_folder};
use crate::environments;

in_modes!(
    [docker_never = DockerNever, embedded_share = EmbeddedShare]:
    packages_are_kept_and_files_outlast_a_change_of_grants
);
in_modes!(
    [embedded_share = EmbeddedShare]:
    a_record_of_a_later_version_ends_its_session_alone,
    a_session_whose_empty_cgroup_systemd_has_removed_moves_alone,
);

fn packages_are_kept_and_files_outlast_a_change_of_grants(rig: &Rig) {
    let home = environments::home(rig).config("");
    for release in ["a-1.0", "b-1.0", "c-1.0"] {
        environments::publish(&home, release, "", &[]);
    }
    let mut daemon = home.serve();
    let sessions = [(); 2].map(|()| daemon.session("default"));
    let install = |package: &str| {
        let packages = vec![package.into()];
        sessions[0].call(|id| Install { id, packages, timeout: None }, b"").unwrap();
    };
    install("a");
    install("b");
    for (number, session) in sessions.iter().enumerate() {
        session.eval(&format!("number = {number}"));
        session.sh(&format!(
            "mkdir -p d; echo {number} > d/f; ln -s /etc/passwd link; touch shut; chmod 0 shut"
        ));
    }
    daemon.kill(Signal::SIGKILL);
    daemon.cli(["env", "prune"]).ok();
    daemon.restart();
    assert_eq!(sessions[0].eval("import a; a.version, number"), "('1.0', 0)");
    install("c");
    assert_eq!(sessions[0].eval("import b, c; b.version"), "'1.0'");

    daemon.write("granted/f", "");
    daemon.write("test.toml", "profiles.default.folders = ['granted:/data']");
    daemon.cli(["restart"]).ok();
    for (number, session) in sessions.iter().enumerate() {
        let failure = session.try_run("open('ran', 'w')", None).unwrap_err();
        let says = |words| failure.message.contains(words);
        assert!(says("folders have changed") && says("lost its variables"), "{failure}");
        assert_eq!((failure.kind, says("its packages")), (FailureKind::Conflict, number == 0));
        let found = session.sh("cat d/f; readlink link; ls /data .");
        assert_eq!(found, format!("{number}\n/etc/passwd\n.:\nd\nlink\nshut\n\n/data:\nf\n"));
        assert_eq!(session.eval("'number' in dir()"), "False");
    }
    assert_eq!(sessions[0].eval("import a, b, c; c.version"), "'1.0'");
    assert_stops_cleanly(&mut daemon);
}

fn a_record_of_a_later_version_ends_its_session_alone(rig: &Rig) {
    let mut daemon = rig.home().serve();
    let [later, other] = [(); 2].map(|()| daemon.session("default"));
    let pids = [&later, &other].map(interpreter);
    daemon.kill(Signal::SIGKILL);
    for entry in fs::read_dir(own_folder(&daemon).join("sessions")).unwrap() {
        let path = entry.unwrap().path();
        let text = fs::read_to_string(&path).unwrap();
        if text.contains(&later.id) {
            fs::write(path, text.replace("\"version\":1", "\"version\":2")).unwrap();
        }
    }
    fs::write(own_folder(&daemon).join("sessions/empty.json"), "").unwrap();
    daemon.restart();
    assert!(later.try_run("1", None).unwrap_err().message.contains("cannot read"));
    assert_eq!((host::is_alive(pids[0]), interpreter(&other)), (false, pids[1]));
}

fn a_session_whose_empty_cgroup_systemd_has_removed_moves_alone(rig: &Rig) {
    let mut daemon = rig.home().serve();
    let [dead, other] = [(); 2].map(|()| daemon.session("default"));
    let pids = [&dead, &other].map(interpreter);
    dead.run("print(1, file=open('kept', 'w'), flush=True); import os; os._exit(1)");
    eventually("it has died", || host::status_field(pids[0], "State").is_none());
    daemon.kill(Signal::SIGKILL);
    assert!(host::cgroups_of(&daemon.id()).iter().flat_map(fs::remove_dir).count() > 0);
    daemon.restart();
    assert!(dead.try_run("1", None).unwrap_err().message.contains("its interpreter had died"));
    assert_eq!((dead.sh("cat kept").as_str(), interpreter(&other)), ("1\n", pids[1]));
    assert_eq!(other.sh("echo fine"), "fine\n");
    assert_stops_cleanly(&mut daemon);
}

#[test]
fn a_session_that_could_swap_a_newly_granted_folder_is_not_thawed() {
    let home = rig!(EmbeddedRecycle).home();
    home.write("granted/inner/f", "");
    let mut daemon = home.config("profiles.default.folders = ['granted:/data:rw']").serve();
    let session = daemon.session("default");
    let pid = interpreter(&session);
    daemon.write("test.toml", "profiles.default.folders = ['granted/inner:/data']");
    daemon.cli(["restart"]).ok();
    let failure = session.try_run("1", None).unwrap_err();
    assert!(failure.message.contains("lies in one which it could write"), "{failure}");
    eventually("it has ended", || !host::is_alive(pid));
    assert_stops_cleanly(&mut daemon);
}

#[test]
fn a_session_leaves_a_profile_that_its_key_has_lost_and_its_first_cell_is_told() {
    let settings = |profile: &str| {
        format!(
            "profiles.wide.timeout = 99\nkeys.red = {{ key = 'red', profiles = ['{profile}'] }}"
        )
    };
    let daemon = rig!(EmbeddedRecycle).home().config(&settings("wide")).serve();
    let http = || daemon.http().key("red").header("Accept: application/json");
    let cell = |code| http().post("/api/v1/execute", &json!({"session_id": "s", "code": code}));
    assert_eq!(cell("x = 1").json()["status"], "ok");
    daemon.write("test.toml", settings("default"));
    daemon.cli(["restart"]).ok();
    let list = || http().get("/api/v1/sessions/s/files").status;
    assert_eq!([list(), list(), cell("1").status], [409, 200, 409]);
    assert_eq!(cell("'x' in dir()").json()["value"], "False");
    assert_eq!(http().get("/api/v1/sessions/s").json()["profile"], "default");
}
