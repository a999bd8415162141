//! Folders of the host.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;

use emberd_proto::link::SANDBOX_ID;
use emberd_proto::session::{SessionReply, SessionRequest};
use emberd_testkit::{Home, Rig, in_every_mode, rig};

use crate::probe::probe;

in_every_mode!(a_folder_is_read_only_unless_stated);

const LOOK: &str = r#"
print(read("/data/in.txt"), attempt(write, "/data/in.txt"), attempt(write, "/data/new"))
print(attempt(read, "/data/link"), attempt(read, "/data/../beside.txt"))
print(attempt(write, "/srv/out/result", b"42"))
"#;

const TALK: &str = r#"
import socket
landlock_version = libc.syscall(444, 0, 0, 1)
if landlock_version >= 9:
    for path in "/data/late.sock", "/srv/out/late.sock":
        assert attempt(socket.socket(socket.AF_UNIX).connect, path) == "EACCES", path
    assert attempt(os.mkfifo, "/srv/out/fifo") == "EACCES"
    assert attempt(socket.socket(socket.AF_UNIX).bind, "/srv/out/own.sock") == "EACCES"
own = socket.create_server("/tmp/own.sock", family=socket.AF_UNIX)
socket.socket(socket.AF_UNIX).connect("/tmp/own.sock")
"#;

fn open_to_all(home: &Home, name: &str) {
    fs::set_permissions(home.folder().join(name), Permissions::from_mode(0o777)).unwrap();
}

fn a_folder_is_read_only_unless_stated(rig: &Rig) {
    let home = rig.home().config("profiles.p.folders = ['shown:/data', 'out:/srv/out:rw']");
    home.write("shown/in.txt", "input");
    home.write("out/old", "");
    symlink(home.write("beside.txt", "canary"), home.folder().join("shown/link")).unwrap();
    for name in ["shown", "shown/in.txt", "out"] {
        open_to_all(&home, name);
    }
    let daemon = home.serve();

    let ran = daemon.run(probe(LOOK).profile("p"));
    assert_eq!(ran.ok(), "b'input' EROFS EROFS\nENOENT ENOENT\nok\n");
    let result = daemon.folder().join("out/result");
    assert_eq!(fs::read(&result).unwrap(), b"42");
    let owners = [SANDBOX_ID, daemon.state_dir().metadata().unwrap().uid()];
    let owner = result.metadata().unwrap().uid();
    assert!(owner != 0 && owners.contains(&owner), "{owner}");

    let ran = daemon.run(probe("print(attempt(os.stat, '/data'), attempt(os.stat, '/srv/out'))"));
    assert_eq!(ran.ok(), "ENOENT ENOENT\n");

    let described = daemon.ask(SessionRequest::Describe { profile: Some("p".into()) });
    let Ok((SessionReply::Profile(info), _)) = described else { panic!("{described:?}") };
    assert_eq!(info.folders, ["/data (read-only)", "/srv/out (writable)"]);

    let _listeners = ["shown/late.sock", "out/late.sock"].map(|name| {
        let listener = UnixListener::bind(daemon.folder().join(name)).unwrap();
        open_to_all(&daemon, name);
        listener
    });
    daemon.run(probe(TALK).profile("p")).ok();
}

#[test]
fn a_folder_that_would_give_more_than_files_is_refused() {
    for (folders, why) in [
        ("'.:/data'", "would expose the daemon's socket"),
        ("'to-state:/data'", "would expose the daemon's state"),
        ("'state/inner:/data'", "would expose the daemon's state"),
        ("'.:/data:rw'", "and grant itself more"),
        ("'config:/data:rw'", "config/emberd, and grant itself more"),
        ("'absent:/data'", "No such file"),
        ("'a/b/file:/data'", "not a folder"),
        ("'a:/one:rw', 'a/b:/two'", "which sandboxes may write"),
        ("'busy:/data'", "busy/deep/door is a socket"),
        ("'a:/tmp/data'", "a sandbox has its own /tmp"),
        ("'a:/'", "a sandbox has its own"),
        ("'a:/data/../proc'", "without `..`"),
        ("'a:/data', 'a:/data/more'", "overlap"),
        ("'a'", "expected SOURCE:TARGET"),
    ] {
        let home =
            rig!(EmbeddedRecycle).home().config(&format!("profiles.p.folders = [{folders}]"));
        for file in ["a/b/file", "state/inner/file", "busy/deep/file"] {
            home.write(file, "");
        }
        symlink("state", home.folder().join("to-state")).unwrap();
        UnixListener::bind(home.folder().join("busy/deep/door")).unwrap();
        let refusal = home.try_serve().unwrap_err();
        assert!(refusal.stderr.contains(why), "{folders}: {refusal}");
    }
}
