//! What a sandbox must prevent, between a session and its forks. [`crate::guards`] holds a runner to
//! exact values, so a branch is mostly held to what its parent finds.

use std::collections::BTreeSet;
use std::io::ErrorKind::WouldBlock;
use std::net::TcpListener;
use std::time::Duration;

use emberd_proto::api::{FailureKind, Fork, Status};
use emberd_proto::session::SessionOptions;
use emberd_testkit::{CANARY, Rig, Session, eventually, host, in_every_mode, in_modes};
use syscalls::Sysno;

use super::{fork, fork_snapshot, restore, snapshot, try_fork};
use crate::probe::backwards;

in_every_mode!(
    a_copy_is_confined_as_its_parent_is,
    neither_reaches_the_other,
    each_has_limits_of_its_own,
    each_draws_its_own_numbers,
    a_hostile_image_harms_only_its_own_copy,
);
in_modes!([embedded = EmbeddedRecycle, shared = EmbeddedShare]: a_flood_stops_at_the_space);

/// Lets a cell change what emberd's own code in the sandbox does, as hostile code can.
const TAMPER: &str = "import os, sys; ours = sys._getframe(1).f_globals['snapshot']
def saver(action): ours.native.run_snapshot_program = lambda _, image, report, seed: action(image, report)
def succeed(report): os.write(report, ours.encode(b'failed', b'')); os._exit(0)";

fn with_probe(session: Session) -> Session {
    session.eval(include_str!("../probe.py"));
    session
}

fn a_copy_is_confined_as_its_parent_is(rig: &Rig) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let calls = [Sysno::unshare, Sysno::setns, Sysno::ptrace, Sysno::bpf, Sysno::getpid];
    // The first two raise an alert, which retires the container.
    let daemon = rig.home().serve();
    let look = format!(
        r#"
import glob, socket, tempfile
for name in "Uid Gid Groups CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp Seccomp_filters".split():
    print(name, status().get(name))
print(read("/proc/self/oom_score_adj"), read("/proc/self/limits"), sorted(os.environ.items()))
print("open", [fd for fd in range(1024) if works(os.fstat, fd)], int(read("/proc/self/stat").split()[6]))
print("writable", [it for it in sorted(glob.glob("/*") + glob.glob("/dev/*") + glob.glob("/var/*"))
       if not os.path.islink(it) and works(lambda: tempfile.NamedTemporaryFile(dir=it).close())])
print(sorted(os.listdir("/dev")), read_or_nothing("/proc/kallsyms"), works(open, "/proc/1/mem"))
print("landlock", attempt(os.open, "/proc/self/comm", os.O_WRONLY))
print("calls", [attempt(syscall, number, *[-1] * 6) for number in {calls:?}])
with socket.socket() as outward:
    print("outside", attempt(outward.connect, ("127.0.0.1", {port})), in_memory({canary:?}), os.path.exists({socket:?}))
print("executable", [line for line in read("/proc/self/maps").splitlines() if b"snapshot" in line])
"#,
        calls = calls.map(|it| it.id()),
        port = listener.local_addr().unwrap().port(),
        canary = backwards(CANARY),
        socket = daemon.socket().to_str().unwrap(),
    );
    let parent = with_probe(daemon.session("default"));
    snapshot(&parent, "start").unwrap();
    let ([branch], stored) = (fork(&parent), fork_snapshot(&parent, "start").unwrap());
    let found = parent.run(&look).ok().to_owned();
    restore(&parent, "start").unwrap();
    for copy in [&branch, &stored, &parent] {
        assert_eq!(copy.run(&look).ok(), found);
    }
    for line in [
        "CapPrm 0000000000000000",
        "CapBnd 0000000000000000",
        "open [0, 1, 2, 200] 0",
        "writable ['/dev/shm', '/sandbox', '/tmp', '/var/tmp']",
        "calls ['EPERM', 'EPERM', 'EPERM', 'EPERM', 'ok']",
        "outside ECONNREFUSED False False",
        "executable []",
    ] {
        assert!(found.lines().any(|it| it == line), "{line} is not in\n{found}");
    }
    assert_eq!(listener.accept().unwrap_err().kind(), WouldBlock);

    let namespaces =
        "' '.join(os.readlink('/proc/self/ns/' + it) for it in 'pid mnt net ipc uts'.split())";
    let all = [&parent, &branch, &stored].map(|it| it.eval(namespaces).replace('\'', "")).join(" ");
    assert_eq!(all.split(' ').collect::<BTreeSet<_>>().len(), 3 * 5, "{all}");
}

fn neither_reaches_the_other(rig: &Rig) {
    let traces = |session: &Session, name: &str, action: &str| {
        let code = format!(
            "sys.argv[:] = ['', {:?}, {action:?}]; exec(open('traces.py').read())",
            backwards(name)
        );
        session.run(&code).ok().trim_end().to_owned()
    };
    for parent_is_hostile in [true, false] {
        let (parent, name) = (rig.shared().session("default"), host::unique_name());
        parent.write("probe.py", include_str!("../probe.py")).unwrap();
        parent.write("traces.py", include_str!("../guards/traces.py")).unwrap();
        parent.eval(
            "import mmap, os, sys; file = open('mapped', 'w+b', 0); file.write(b'old'); pipe = os.pipe()
memory = [bytearray(b'old'), mmap.mmap(-1, 3), mmap.mmap(file.fileno(), 3)]; memory[1][:] = b'old'",
        );
        snapshot(&parent, "start").unwrap();
        let [branch] = fork(&parent);
        let (hostile, other) =
            if parent_is_hostile { (&parent, &branch) } else { (&branch, &parent) };

        let control = traces(hostile, &name, "leave");
        assert!(control.contains("/sandbox /tmp") && control.ends_with("port socket process"));
        hostile.eval("for it in memory: it[:] = b'new'\nos.write(pipe[1], b'x'); file.seek(0)");
        let look = "import select; [bytes(it) for it in memory], file.tell(), select.select(pipe[:1], [], [], 0)[0]";
        let untouched = "([b'old', b'old', b'old'], 3, [])";
        hostile.eval("os.kill(-1, 9)");
        assert_eq!(hostile.run("os.kill(os.getpid(), 9)").outcome.status, Status::Killed);
        for session in [other, &fork_snapshot(&parent, "start").unwrap()] {
            assert_eq!((&*traces(session, &name, "look"), &*session.eval(look)), ("", untouched));
        }

        let survivor = if parent_is_hostile { (branch, parent).0 } else { (parent, branch).0 };
        assert_eq!(survivor.eval(look), untouched);
        survivor.eval(&format!("take_name({name:?})"));
        assert_eq!(host::processes_named(&name).len(), 1);
        drop(survivor);
        eventually("it has ended with its session", || host::processes_named(&name).is_empty());
    }
}

fn each_has_limits_of_its_own(rig: &Rig) {
    let (profile, memory_bytes) = (Some("tight".into()), Some(64 << 20));
    let options = SessionOptions { profile, memory_bytes, ..SessionOptions::default() };
    let parent = with_probe(rig.shared().try_session(options).unwrap());
    parent.eval(
        "import signal, time
def fill(): return attempt(write, 'full', bytes(5 << 20))
def spawn():
    for count in range(40):
        try:
            if os.fork() == 0: time.sleep(60); os._exit(0)
        except OSError: return 4 < count < 20",
    );
    let [branch, witness] = fork(&parent);
    for session in [&branch, &parent] {
        assert_eq!(session.eval("fill(), spawn()"), "('ENOSPC', True)");
        assert!(session.run("print('x' * 100_000)").outcome.truncated);
        let deaf = "signal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass";
        session.try_run(deaf, Some(Duration::from_millis(100))).unwrap().ended(Status::Timeout);
    }
    let [hoarder] = fork(&witness);
    let hoard = "hoard = [b'x' * (1 << 20) for _ in range(200)]; time.sleep(60)";
    hoarder.run(hoard).ended(Status::MemoryLimit);
    assert_eq!(witness.eval("attempt(write, 'room', bytes(3 << 20)), spawn()"), "('ok', True)");
}

fn each_draws_its_own_numbers(rig: &Rig) {
    let parent = rig.shared().session("default");
    let draw = "print(random.random(), secrets.token_hex(), ssl.RAND_bytes(8).hex(), tempfile.mktemp(), uuid.uuid4())";
    parent.eval(&format!("import random, secrets, ssl, tempfile, uuid; {draw}"));
    let [one, other] = fork(&parent);
    // It has not drawn since its parent did, whose id a careless copy would get again.
    let [grandchild] = fork(&one);
    let all = [&parent, &one, &other, &grandchild];
    let draws: String = all.iter().map(|it| it.run(draw).ok().to_owned()).collect();
    assert_eq!(draws.split_whitespace().collect::<BTreeSet<_>>().len(), 4 * 5, "{draws}");

    // What is asked for keeps `random` as it was, and never a generator of secrets.
    snapshot(&parent, "drawn").unwrap();
    let fork = Fork { keep_random_state: true, ..Fork::default() };
    let twin = try_fork(&parent, fork).unwrap().remove(0);
    let mut draws = twin.run(draw).ok().to_owned() + parent.run(draw).ok();
    for _ in 0..2 {
        restore(&parent, "drawn").unwrap();
        draws += parent.run(draw).ok();
    }
    assert_eq!(draws.split_whitespace().collect::<BTreeSet<_>>().len(), 1 + 4 * 4, "{draws}");
}

fn a_hostile_image_harms_only_its_own_copy(rig: &Rig) {
    let (parent, bystander) = (rig.shared().session("default"), rig.shared().session("default"));
    parent.eval(TAMPER);
    for bytes in ["b'short'", "b'\\xff' * 100_000", "b'\\x01\\0\\0\\0\\0\\0\\0\\0' * 10_000"] {
        parent.eval(&format!(
            "saver(lambda image, report: (os.read(image, 99), os.write(image, {bytes}), succeed(report)))"
        ));
        let refusal = try_fork(&parent, Fork::default()).unwrap_err();
        assert_eq!(refusal.kind, FailureKind::Conflict, "{refusal}");
    }
    snapshot(&parent, "garbage").unwrap();
    let refusal = fork_snapshot(&parent, "garbage").unwrap_err();
    assert!(refusal.message.starts_with("cannot load the copy"), "{refusal}");
    assert_eq!(
        [parent.eval("ours.__name__"), bystander.eval("1")],
        ["'emberd_sandbox.snapshot'", "1"]
    );

    let refusal = restore(&parent, "garbage").unwrap_err();
    assert!(refusal.hint.unwrap().contains("lost its variables"));
    assert_eq!(parent.eval("'ours' in dir()"), "False");
}

fn a_flood_stops_at_the_space(rig: &Rig) {
    let daemon = rig.home().set("EMBERD_SNAPSHOT_SPACE", "200m").serve();
    let session = daemon.session("default");
    session.eval("x = 1");
    snapshot(&session, "honest").unwrap();
    session.eval(&format!(
        "{TAMPER}\nsaver(lambda image, _: [os.write(image, bytes(1 << 20)) for _ in range(400)])"
    ));
    let before = host::memory(daemon.pid(), "VmHWM");
    let refusal = snapshot(&session, "flood").unwrap_err();
    assert_eq!(refusal.kind, FailureKind::TooLarge, "{refusal}");
    assert!(host::memory(daemon.pid(), "VmHWM") < before + (32 << 20));
    restore(&session, "honest").unwrap();
    snapshot(&session, "its-space-is-free").unwrap();
}
