//! What cannot be copied faithfully is refused, and the session is unharmed.

use emberd_proto::api::{FailureKind, Fork};
use emberd_testkit::{Rig, in_modes, rig};

use super::{fork, snapshot, try_fork};

in_modes!([docker = DockerRecycle, never = DockerNever, shared = EmbeddedShare]:
    each_obstacle_is_named_and_nothing_is_left
);

/// What makes the obstacle, what removes it, and part of the reason.
const OBSTACLES: [(&str, &str, &str); 16] = [
    (
        "done = threading.Event(); it = threading.Thread(target=done.wait); it.start()",
        "done.set(); it.join()",
        "threads",
    ),
    ("it = subprocess.Popen(['sleep', '60'])", "it.kill(); it.wait()", "child process"),
    ("it = socket.create_server(('127.0.0.1', 0))", "it.close()", "a socket is open"),
    ("it = sqlite3.connect('new.db')", "it.close()", "SQLite database /sandbox/new.db"),
    ("it = sqlite3.connect('new.db'); it.execute('create table t (n)')", "it.close()", "SQLite"),
    ("it = select.epoll()", "it.close()", "eventpoll"),
    ("it = tempfile.TemporaryFile()", "it.close()", "deleted"),
    (
        "it = open('locked', 'w'); fcntl.lockf(it, fcntl.LOCK_EX)",
        "it.close()",
        "lock on /sandbox/locked",
    ),
    ("it = os.scandir('/usr/lib'); next(it)", "it.close()", "listing of /usr/lib"),
    (
        "it = os.pipe(); os.write(it[1], b'x')",
        "assert os.read(it[0], 9) == b'x'",
        "has not been read",
    ),
    ("signal.alarm(1000)", "assert signal.alarm(0)", "timer"),
    ("it = mmap.mmap(-1, 1 << 30)", "it.close()", "shared memory"),
    (
        "it = mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE); it.madvise(mmap.MADV_DONTFORK)",
        "it.close()",
        "MADV_DONTFORK",
    ),
    (
        "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
        "os.chdir('/sandbox')",
        "working directory",
    ),
    (
        "os.close(os.open('secret', os.O_CREAT, 0))",
        "os.remove('secret')",
        "/sandbox/secret: Permission denied",
    ),
    ("it = open('/proc/self/status')", "it.close()", "no ordinary file"),
];

fn each_obstacle_is_named_and_nothing_is_left(rig: &Rig) {
    let session = rig.shared().session("default");
    session.eval(
        "import fcntl, mmap, os, select, signal, socket, sqlite3, subprocess, tempfile, threading",
    );
    for (index, (make, remove, reason)) in OBSTACLES.into_iter().enumerate() {
        session.eval(make);
        let mut refusals = vec![snapshot(&session, "never").unwrap_err()];
        // Under `never` each fork costs a container.
        if index < 3 {
            refusals.push(try_fork(&session, Fork::default()).unwrap_err());
        }
        for refusal in refusals {
            assert!(refusal.message.contains(reason), "{make}: {refusal}");
            assert_eq!(refusal.kind, FailureKind::Conflict, "{make}: {refusal}");
        }
        session.eval(remove);
    }
    let [branch] = fork(&session);
    let look = "[fd for fd in range(1024) if os.path.exists(f'/proc/self/fd/{fd}')]";
    assert_eq!(branch.eval(look), session.eval(look));
    assert_eq!(session.eval(look).matches(',').count(), 5, "four, and the pipe's two");
}

#[test]
fn a_fork_makes_all_of_its_sessions_or_none() {
    let daemon = rig!(EmbeddedRecycle).home().set("EMBERD_MAX_SANDBOXES", "3").serve();
    let session = daemon.session("default");
    session.eval("x = 1");
    for (count, kind) in
        [(3, FailureKind::Busy), (0, FailureKind::Invalid), (257, FailureKind::Invalid)]
    {
        let refusal = try_fork(&session, Fork { count: Some(count), ..Fork::default() });
        assert_eq!(refusal.unwrap_err().kind, kind);
        assert_eq!(daemon.sessions(true).len(), 1);
    }
    assert_eq!(fork::<2>(&session).map(|branch| branch.eval("x")), ["1"; 2]);
}

#[test]
#[cfg(not(target_arch = "x86_64"))]
fn without_x86_64_only_files_are_copied() {
    let session = rig!(EmbeddedRecycle).shared().session("default");
    session.write("kept", "before").unwrap();
    let [branch] = fork(&session);
    assert_eq!(branch.eval("open('kept').read()"), "'before'");
    snapshot(&session, "files").unwrap();

    session.eval("x = open('kept', 'w').write('after')");
    let refusals = [
        snapshot(&session, "never").unwrap_err(),
        try_fork(&session, Fork::default()).unwrap_err(),
    ];
    for refusal in refusals {
        assert!(refusal.message.contains("x86-64"), "{refusal}");
        assert_eq!(refusal.kind, FailureKind::Conflict, "{refusal}");
    }
    assert_eq!(session.eval("x"), "5");

    super::restore(&session, "files").unwrap();
    assert_eq!(session.eval("open('kept').read(), 'x' in dir()"), "('before', False)");
}
