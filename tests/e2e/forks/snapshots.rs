//! Going back to a snapshot, and how long one lasts.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use emberd_proto::api::{
    Command, CreateSnapshot, DeleteSnapshot, FailureKind, ListCommands, ListSnapshots,
    RemoveSession, Status,
};
use emberd_testkit::{Rig, Session, eventually, in_every_mode, rig, skip};

use super::{fork, fork_snapshot, restore, snapshot};

in_every_mode!(a_restore_puts_back_variables_and_files_and_ends_every_process);

fn names(session: &Session) -> Vec<String> {
    let (list, _) = session.call(|id| ListSnapshots { id: Some(id) }, b"").unwrap();
    list.snapshots.into_iter().map(|it| it.name).collect()
}

fn a_restore_puts_back_variables_and_files_and_ends_every_process(rig: &Rig) {
    let session = rig.shared().session("default");
    let state = || {
        let files =
            session.sh("find /sandbox /tmp /var/tmp /dev/shm -type f | sort | xargs -r grep -H .");
        (session.eval("globals().get('x')"), files)
    };
    assert_eq!(snapshot(&session, "empty").unwrap().bytes, 0);
    session.eval("x = 1");
    session.sh("mkdir a; for it in a /tmp /var/tmp /dev/shm; do echo one > $it/file; done");
    let (one, server) = (state(), session.spawn(Command::shell("sleep 600")));
    snapshot(&session, "one").unwrap();
    let [branch] = fork(&session);
    assert_eq!(branch.call(|id| ListCommands { id }, b"").unwrap().0.commands, []);
    assert_eq!(names(&branch), [""; 0]);

    session.eval("x = 2; import subprocess; subprocess.run('setsid sleep 600 &', shell=True)");
    session.sh("echo two > /tmp/file; rm /dev/shm/file; mkdir -p b/c; echo new > b/c/new");
    let two = state();
    snapshot(&session, "two").unwrap();
    session.sh("chmod 0 b/c b");

    restore(&session, "one").unwrap();
    session.follow(&server).ended(Status::Killed);
    assert_eq!(session.run("1").output.files, []);
    assert_eq!(
        (state(), &*session.sh("grep -l ^sleep /proc/*/comm | wc -l")),
        (one.clone(), "0\n")
    );
    session.run("import os; os.abort()").ended(Status::Killed);
    restore(&session, "two").unwrap();
    assert_eq!(state(), two);
    restore(&session, "empty").unwrap();
    assert_eq!(state(), (String::new(), String::new()));
    restore(&session, "one").unwrap();
    assert_eq!((state(), names(&session)), (one, ["empty", "one", "two"].map(Into::into).into()));
}

#[test]
fn a_snapshot_ends_with_its_session_unless_it_is_kept() {
    let daemon = rig!(EmbeddedRecycle).home().set("EMBERD_SNAPSHOT_SPACE", "160m").serve();
    let session = daemon.session("default");
    let create = |name: &str, replace, keep| {
        session.call(|id| CreateSnapshot { id, name: name.into(), replace, keep }, b"").map(drop)
    };
    session.eval("x = 1");
    create("kept", false, true).unwrap();
    assert_eq!(create("kept", false, true).unwrap_err().kind, FailureKind::Conflict);
    session.eval("x = 2");
    create("kept", true, true).unwrap();
    let fill = "large = b'x' * (60 << 20)";
    session.eval(fill);
    create("large", false, false).unwrap();
    let full = create("another", false, false).unwrap_err();
    assert!(
        full.kind == FailureKind::TooLarge && full.message.contains("snapshot_space"),
        "{full}"
    );
    assert_eq!(session.eval("len(large)"), (60 << 20).to_string());

    session.call(|id| RemoveSession { id, force: true }, b"").unwrap();
    assert_eq!(names(&session), ["kept"]);
    assert_eq!(fork_snapshot(&session, "large").unwrap_err().kind, FailureKind::NotFound);
    let heir = fork_snapshot(&session, "kept").unwrap();
    assert_eq!(heir.eval(&format!("{fill}; x")), "2");
    eventually("the space is free again", || snapshot(&heir, "large").is_ok());

    session.call(|id| DeleteSnapshot { id, name: "kept".into() }, b"").unwrap();
    assert_eq!(fork_snapshot(&session, "kept").unwrap_err().kind, FailureKind::NotFound);
}

#[test]
fn a_key_has_a_limited_number() {
    let daemon = rig!(EmbeddedRecycle).home().serve();
    let session = daemon.session("default");
    let refused = (0..300).find(|number| snapshot(&session, &number.to_string()).is_err());
    assert_eq!(refused, Some(256));
}

#[test]
fn a_workspace_on_disk_is_copied_and_a_granted_folder_is_left_alone() {
    if !nix::unistd::Uid::effective().is_root() {
        return skip("a workspace on disk needs root");
    }
    let granted = tempfile::tempdir().unwrap();
    let config = format!(
        "[profiles.disk]\nworkspace = 'disk'\nfolders = ['{}:/var/tmp/out:rw']",
        granted.path().display()
    );
    fs::set_permissions(granted.path(), Permissions::from_mode(0o777)).unwrap();
    let daemon = rig!(EmbeddedRecycle).home().config(&config).serve();
    let session = daemon.session("disk");
    session
        .eval("import os; open('own', 'w').write('one'); os.setxattr('own', 'user.note', b'kept')");
    snapshot(&session, "one").unwrap();
    session.sh("echo two > own; echo later > /var/tmp/out/hosts");
    restore(&session, "one").unwrap();
    let look = "open('own').read(), os.getxattr('own', 'user.note'), os.listdir('/var/tmp/out')";
    let [branch] = fork(&session);
    assert_eq!([session.eval(look), branch.eval(look)], ["('one', b'kept', ['hosts'])"; 2]);
}
