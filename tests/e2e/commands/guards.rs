//! What a sandbox must prevent, for commands and file operations. [`crate::guards`] holds a runner to
//! exact values, so a command is mostly held to what a cell in the same session finds.

use std::io::ErrorKind::WouldBlock;
use std::net::TcpListener;

use emberd_proto::api::{Command, ListFolder, ReadArchive, RemovePath, StatPath};
use emberd_testkit::{CANARY, Rig, Session, eventually, host, in_every_mode};
use nix::sys::signal::Signal;
use syscalls::Sysno;

in_every_mode!(
    a_command_is_confined_as_a_cell_is,
    a_command_inherits_nothing_and_cannot_reach_emberd,
    the_host_and_other_sessions_are_out_of_reach,
    no_link_or_race_leads_a_file_operation_further,
    garbage_from_a_worker_harms_nothing,
    nothing_outlives_the_session_or_the_daemon,
);

fn with_probe(code: &str) -> String {
    format!("{}\n{code}", include_str!("../probe.py"))
}

fn python(session: &Session, code: &str) -> String {
    session.exec(Command::argv(["python", "-c", &with_probe(code)])).ok().to_owned()
}

fn a_command_is_confined_as_a_cell_is(rig: &Rig) {
    let session = rig.shared().session("default");
    let look = format!(
        r#"
import glob, resource, socket, tempfile
for name in "Uid Gid Groups CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp Seccomp_filters".split():
    print(name, status().get(name))
for name in "pid mnt net ipc uts user cgroup".split():
    print(os.readlink("/proc/self/ns/" + name))
print(read("/proc/self/cgroup"), read("/proc/self/oom_score_adj"), read("/proc/self/limits"))
print(sorted(set(os.environ) - {{"PWD"}}), os.umask(0o22))
print("writable", [it for it in sorted(glob.glob("/*") + glob.glob("/dev/*") + glob.glob("/var/*"))
       if not os.path.islink(it) and works(lambda: tempfile.NamedTemporaryFile(dir=it).close())])
print("landlock", attempt(os.open, "/proc/self/comm", os.O_WRONLY), works(os.readlink, "/proc/1/cwd"))
print("calls", [attempt(syscall, number, *[-1] * 6) for number in {calls:?}])
print("sockets", attempt(socket.socket, socket.AF_PACKET, socket.SOCK_RAW), attempt(socket.socket))
"#,
        calls = [
            Sysno::unshare,
            Sysno::mount,
            Sysno::ptrace,
            Sysno::bpf,
            Sysno::keyctl,
            Sysno::clone3,
            Sysno::getpid
        ]
        .map(|it| it.id()),
    );
    let found = python(&session, &look);
    assert_eq!(found, session.run(&with_probe(&look)).ok());
    for line in [
        "CapBnd 0000000000000000",
        "writable ['/dev/shm', '/sandbox', '/tmp', '/var/tmp']",
        "calls ['EPERM', 'EPERM', 'EPERM', 'EPERM', 'EPERM', 'ENOSYS', 'ok']",
        "sockets EPERM ok",
    ] {
        assert!(found.lines().any(|it| it == line), "{line} is not in\n{found}");
    }
}

fn a_command_inherits_nothing_and_cannot_reach_emberd(rig: &Rig) {
    let session = rig.shared().session("default");
    let found = python(
        &session,
        r#"
import signal
print([fd for fd in range(1024) if works(os.fstat, fd)], int(read("/proc/self/stat").split()[6]))
for number in signal.valid_signals():
    attempt(os.kill, 1, number)
print(works(open, "/proc/1/mem"), works(os.listdir, "/proc/1/fd"), works(open, "/proc/self/mem"))
monitor = os.getppid()
for pid in monitor, int(status(monitor)["PPid"]):
    kinds = {os.readlink(f"/proc/{pid}/fd/{fd}").split(":")[0] for fd in os.listdir(f"/proc/{pid}/fd")}
    print(sorted(kinds - {"pipe"}), read(f"/proc/{pid}/environ"))
"#,
    );
    assert_eq!(
        found,
        "[0, 1, 2] 0\nFalse False True\n".to_owned() + &"['/dev/null', 'socket'] b''\n".repeat(2)
    );
    assert!(
        !session
            .sh("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>&1; true")
            .contains(CANARY)
    );
    assert_eq!(session.eval("1 + 1"), "2");
}

fn the_host_and_other_sessions_are_out_of_reach(rig: &Rig) {
    let daemon = rig.shared();
    let (session, sibling, name) =
        (daemon.session("default"), daemon.session("default"), host::unique_name());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    let leave = format!(
        "import socket, time; s = socket.create_server(('127.0.0.1', {port})); take_name({name:?}); write('/tmp/{name}'); time.sleep(200)"
    );
    sibling.spawn(Command::argv(["python", "-c", &with_probe(&leave)]));
    eventually("the sibling is ready", || sibling.read(format!("/tmp/{name}")).is_ok());

    let look = format!(
        "import socket
print(works(socket.socket().connect, ('127.0.0.1', {port})), os.path.exists('/tmp/{name}'))
print(any(b'{name}' in read_or_nothing(f'/proc/{{pid}}/comm') for pid in pids()))"
    );
    assert_eq!(python(&sibling, &look), "True True\nTrue\n");
    assert_eq!(python(&session, &look), "False False\nFalse\n");
    assert_eq!(listener.accept().unwrap_err().kind(), WouldBlock);
}

fn no_link_or_race_leads_a_file_operation_further(rig: &Rig) {
    let (daemon, session) = (rig.shared(), rig.shared().session("default"));
    let canary = daemon.write(format!("{}/canary", host::unique_name()), "secret");
    let (outside, canary) = (canary.parent().unwrap().display().to_string(), canary);
    session.sh("mkdir /tmp/inside; echo plain > /tmp/inside/canary; ln -s /tmp/inside control");
    assert_eq!(session.read("/sandbox/control/canary").unwrap(), b"plain\n");
    for root in ["", "/../..", "/proc/1/root", "/proc/self/root/..", "/proc/1/cwd/.."] {
        session.sh(&format!("ln -sfn {root}{outside} link"));
        let path = || b"/sandbox/link/canary".to_vec();
        assert!(session.read(path()).is_err(), "{root}");
        assert!(session.write(path(), "harm").is_err(), "{root}");
        assert!(session.call(|id| StatPath { id, path: path(), no_follow: false }, b"").is_err());
        assert!(session.call(|id| RemovePath { id, path: path(), recursive: true }, b"").is_err());
        assert!(session.call(|id| ListFolder { id, path: b"link".into(), depth: 1 }, b"").is_err());
        assert!(session.call(|id| ReadArchive { id, path: b"link".into() }, b"").is_err());
    }
    // The agent's own memory, environment and descriptors are closed to the sandbox, and so to these.
    for path in ["/proc/1/environ", "/proc/1/mem", "/proc/1/fd/0"] {
        assert!(session.read(path).is_err(), "{path}");
    }
    assert!(session.write("/.emberd/bin/boot.py", "harm").is_err());

    let swap = format!(
        "while True:\n for to in '{outside}', '/tmp/inside': os.symlink(to, 'new'); os.rename('new', 'link')"
    );
    session.spawn(Command::argv(["python", "-c", &with_probe(&swap)]));
    let mut reads = 0;
    eventually("forty reads have found the inner file", || {
        for _ in 0..20 {
            if let Ok(bytes) = session.read("/sandbox/link/canary") {
                assert_eq!(bytes, b"plain\n");
                reads += 1;
            }
            let _ = session.write("/sandbox/link/canary", "plain\n");
        }
        reads >= 40
    });
    assert_eq!(std::fs::read(canary).unwrap(), b"secret");
}

/// A path can name the worker's own descriptors, and output can look like its frames.
fn garbage_from_a_worker_harms_nothing(rig: &Rig) {
    let session = rig.shared().session("default");
    for fd in 0..8 {
        assert!(session.write(format!("/proc/self/fd/{fd}"), [0xff; 64]).is_err(), "{fd}");
    }
    // A frame that says that the command has exited with 0.
    let forged = "\\x08\\0\\0\\0\\x02\\0\\0\\0\\0\\0\\0\\0";
    let text =
        format!("for to in /dev/stdout /proc/$PPID/fd/*; do printf '{forged}' > $to; done; exit 3");
    let ran = session.exec(Command::shell(text));
    assert_eq!((ran.outcome.exit_code(), ran.output.stdout.len()), (3, 12), "{}", ran.stderr);
    assert_eq!(session.sh("echo fine"), "fine\n");
}

fn nothing_outlives_the_session_or_the_daemon(rig: &Rig) {
    // `survival::restart` has the sessions that wait for another daemon.
    let home = rig.home().set("EMBERD_RESTART_TIMEOUT", "0");
    let mut daemon = home.set("EMBERD_MAX_SANDBOXES", "1").serve();
    let start = |session: &Session| {
        let name = host::unique_name();
        session.sh(&format!("cp $(command -v sleep) /tmp/{name}; (setsid /tmp/{name} 200 &)"));
        session.spawn(Command::argv([&format!("/tmp/{name}"), "200"]));
        eventually("both are running", || host::processes_named(&name).len() == 2);
        name
    };
    let name = start(&daemon.session("default"));
    eventually("they end with the session", || host::processes_named(&name).is_empty());
    for _ in 0..2 {
        let found = daemon.session("default").sh("ls -A /tmp /sandbox; cat /proc/[0-9]*/comm");
        assert!(!found.contains(&name), "{found}");
    }
    if rig.mode.recycles() {
        assert_eq!(daemon.pool().started_total, 1, "one container served them all");
    }

    let session = daemon.session("default");
    let name = start(&session);
    daemon.kill(Signal::SIGKILL);
    eventually("they end with the daemon", || {
        host::processes_named(&name).iter().all(|&pid| !host::is_alive(pid))
    });
}
