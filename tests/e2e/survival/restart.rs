//! Sessions outlast their daemon.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use emberd_proto::api::{self, Command, Event};
use emberd_proto::session::SessionOptions;
use emberd_proto::{FailureKind, Status};
use emberd_testkit::host::{self, Signal};
use emberd_testkit::{
    Daemon, Exited, Home, PATIENCE, Rig, Session, eventually, in_every_mode, in_modes, rig,
};
use serde_json::json;

in_every_mode!(a_session_outlasts_a_kill_and_a_restart_and_does_nothing_in_between);
in_modes!(
    [docker = DockerRecycle, embedded_share = EmbeddedShare, unprivileged = Unprivileged]:
    sessions_end_when_no_daemon_comes
);
in_modes!(
    [embedded_share = EmbeddedShare]:
    a_session_keeps_its_owner_its_environment_and_its_way_to_the_network,
    a_branch_is_kept_and_can_be_forked_again_but_a_snapshot_is_gone,
);

/// Gives the interpreter a name that no other process has, and returns its id on the host.
pub(super) fn interpreter(session: &Session) -> u32 {
    let name = host::unique_name();
    session.eval(&format!("__import__('ctypes').CDLL(None).prctl(15, b'{name}')"));
    host::processes_named(&name)[0]
}

/// Changes whenever a thread of these processes runs.
fn progress(processes: &[u32]) -> Vec<Vec<u8>> {
    let threads =
        processes.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task"))).flatten();
    threads.flatten().flat_map(|thread| fs::read(thread.path().join("schedstat"))).collect()
}

fn stand_still(processes: &[u32]) -> bool {
    let before = progress(processes);
    thread::sleep(Duration::from_millis(300));
    progress(processes) == before
}

pub(super) fn own_folder(home: &Home) -> PathBuf {
    fs::read_dir(home.state_dir().join("daemons")).unwrap().next().unwrap().unwrap().path()
}

fn keeper(daemon: &Daemon) -> Option<u32> {
    let keepers = host::processes_named("emberd-keeper");
    host::children(daemon.pid()).into_iter().find(|pid| keepers.contains(pid))
}

/// The agents of the embedded containers that daemons in `home` have made.
fn agents(home: &Home) -> Vec<u32> {
    let folder = home.state_dir().to_str().unwrap();
    let agents = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
        let command = fs::read(entry.path().join("cmdline")).ok()?;
        String::from_utf8_lossy(&command).contains(folder).then_some(pid)
    });
    agents.filter(|&pid| host::is_alive(pid)).collect()
}

/// Stops the daemon, which must leave nothing of itself or of those before it.
pub(super) fn assert_stops_cleanly(daemon: &mut Daemon) {
    assert!(daemon.kill(Signal::SIGTERM).success());
    assert_eq!(agents(daemon), [0; 0]);
    assert_eq!(host::cgroups_of(&daemon.id()).first(), None);
    assert!(!daemon.mode.has_engine() || daemon.containers().is_empty());
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    assert!(!mounts.contains(daemon.folder().to_str().unwrap()), "{mounts}");
    let names = fs::read_dir(own_folder(daemon)).unwrap().map(|it| it.unwrap().file_name());
    let left: Vec<_> =
        names.filter(|it| !["id", "run", "used-engine"].contains(&it.to_str().unwrap())).collect();
    assert!(left.is_empty(), "{left:?}");
}

/// Sends a cell, and returns the client once the cell has printed.
fn begin(daemon: &Daemon, session: &Session, code: &str) -> std::process::Child {
    let body = json!({"session_id": session.id, "code": code, "timeout": 300}).to_string();
    let mut curl =
        daemon.http().header("Content-Type: application/json").command("POST", "/api/v1/execute");
    curl.stderr(Stdio::null());
    let mut curl = curl.args(["--data", &body]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(curl.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("stdout")));
    curl
}

const BUSY: &str = r"
import ctypes, itertools, threading, time
ctypes.CDLL(None).prctl(15, b'NAME')
ticks = itertools.count()
threading.Thread(target=lambda: [time.sleep(0.01) for _ in ticks], daemon=True).start()
began += 1
while True:
    print('at work', flush=True)
    time.sleep(0.01)
";

fn a_session_outlasts_a_kill_and_a_restart_and_does_nothing_in_between(rig: &Rig) {
    let mut daemon = rig.home().serve();
    let session = daemon.session("default");
    session.eval("began = 0; open('kept', 'w').write('in a file')");
    let (name, run_name) = (host::unique_name(), host::unique_name());
    let looping = |name| {
        format!(
            "import ctypes, time; ctypes.CDLL(None).prctl(15, b'{name}'); print(flush=True)\nwhile 1: time.sleep(0.01)"
        )
    };
    let command = session.spawn(Command::argv(["python", "-c", &looping(&name)]));
    let mut run = daemon.start(emberd_proto::Script::new(looping(&run_name)).timeout(3 * PATIENCE));
    run.read_line();
    let mut client = begin(&daemon, &session, &BUSY.replace("NAME", &name));
    eventually("the command has begun", || host::processes_named(&name).len() == 2);
    let (kept, created) = (host::processes_named(&name), session.info().created_at);
    let all = [kept.clone(), host::processes_named(&run_name)].concat();
    assert!(!stand_still(&all));

    daemon.kill(Signal::SIGKILL);
    client.wait().unwrap();
    eventually("no user code runs", || stand_still(&all));
    // For longer than an interrupted cell has to end.
    assert!((0..5).all(|_| stand_still(&all)));

    daemon.restart();
    assert_eq!(host::processes_named(&run_name), [0; 0]);
    assert_eq!((session.info().created_at, session.info().execution_count), (created, 2));
    let cell = |id| api::Cell { session: Some(id), code: "began".into(), ..api::Cell::default() };
    let mut notices = Vec::new();
    let answer = session.watch(cell, |event| notices.push(event)).unwrap();
    assert_eq!(answer.value.as_deref(), Some("1"));
    let is_told =
        |event: &Event| matches!(event, Event::Progress(it) if it.contains("`cancelled`"));
    assert!(notices.iter().any(is_told), "{notices:?}");
    assert!(kept.iter().all(|&pid| !stand_still(&[pid])));

    let pid = daemon.pid();
    daemon.cli(["restart"]).ok();
    assert_eq!((daemon.status().pid, daemon.log().matches("took over").count()), (pid, 2));
    // Both of these need files that the first daemon mounted.
    assert_eq!(session.sh("python -c 'print(open(\"kept\").read())'"), "in a file\n");
    assert_eq!(session.run("!echo {began}").ok(), "1\n");
    let command_id = command.command_id.clone();
    session.call(|id| api::SignalCommand { id, command_id, signal: 15 }, b"").unwrap();
    assert_eq!(session.follow(&command).ended(Status::Killed).stdout, "\n");
    // A shared container's new process needs the daemon to place it.
    session.run("import os; os._exit(1)");
    assert_eq!(session.eval("open('kept').read()"), "'in a file'");

    assert_stops_cleanly(&mut daemon);
    assert!(!kept.into_iter().any(host::is_alive));
}

fn sessions_end_when_no_daemon_comes(rig: &Rig) {
    let mut daemon = rig.home().set("EMBERD_RESTART_TIMEOUT", "0.5").serve();
    let session = daemon.session("default");
    let pid = interpreter(&session);
    eventually("it is paused", || session.info().is_paused);
    let keeper = keeper(&daemon).unwrap();
    assert!(daemon.kill(Signal::SIGUSR1).success());
    eventually("all is gone", || !host::is_alive(pid) && !host::is_alive(keeper));
    assert_eq!(host::cgroups_of(&daemon.id()).first(), None);
    assert!(!rig.mode.has_engine() || daemon.containers().is_empty());

    daemon.restart();
    let failure = session.try_run("1", None).unwrap_err();
    assert_eq!(failure.kind, FailureKind::Expired);
    assert!(failure.message.contains("no other took it over"), "{failure}");
    assert_stops_cleanly(&mut daemon);
}

#[test]
fn a_cell_that_takes_the_variables_with_it_is_reported_once() {
    let mut daemon = rig!(EmbeddedRecycle).home().serve();
    let plain = daemon.session("default");
    let options = SessionOptions {
        profile: Some("default".into()),
        checkpoint: true,
        ..SessionOptions::default()
    };
    let copied = daemon.try_session(options).unwrap();
    let deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); x = 2; print(flush=True); time.sleep(300)";
    let clients = [&plain, &copied].map(|session| {
        session.eval("x = 1");
        begin(&daemon, session, deaf)
    });
    daemon.kill(Signal::SIGKILL);
    for mut client in clients {
        client.wait().unwrap();
    }
    daemon.restart();
    // What has yet to be said outlasts another restart.
    daemon.cli(["restart"]).ok();
    for (session, words, x) in [(&plain, "are lost", "0"), (&copied, "as they were before it", "1")]
    {
        let failure = session.try_run("x = 3", None).unwrap_err();
        assert!(
            failure.message.contains("`cancelled`") && failure.message.contains(words),
            "{failure}"
        );
        daemon.cli(["restart"]).ok();
        assert_eq!(session.eval("globals().get('x', 0)"), x);
    }
}

fn a_session_keeps_its_owner_its_environment_and_its_way_to_the_network(rig: &Rig) {
    let origin = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = origin.local_addr().unwrap().port();
    let settings = |keys: &[&str]| {
        let keys = keys.iter().map(|name| format!("keys.{name}.key = 'the-key-of-{name}'\n"));
        format!(
            "profile = 'default'\nprofiles.default.network = ['localhost:{port}']\n{}",
            keys.collect::<Vec<_>>().concat()
        )
    };
    let mut daemon = rig.home().config(&settings(&["red", "blue", "gone"])).serve();
    let cell = |daemon: &Daemon, name: &str, code: &str| {
        let http =
            daemon.http().key(&format!("the-key-of-{name}")).header("Accept: application/json");
        http.post("/api/v1/execute", &json!({"session_id": "same", "code": code})).json()
    };
    let mark = host::unique_name();
    for name in ["red", "blue", "gone"] {
        let create = json!({"session_id": "same", "env": {"MINE": name}});
        daemon.http().key(&format!("the-key-of-{name}")).post("/api/v1/sessions", &create).json();
        cell(
            &daemon,
            name,
            &format!("mine = '{name}'; __import__('ctypes').CDLL(None).prctl(15, b'{mark}')"),
        );
    }
    daemon.write("test.toml", settings(&["red", "blue"]));
    daemon.kill(Signal::SIGKILL);
    daemon.restart();
    assert_eq!(host::processes_named(&mark).len(), 2, "a withdrawn key's session ends");
    assert_eq!(daemon.sessions(true), []);
    for name in ["red", "blue"] {
        let code = "import os; print(mine, os.environ['MINE'])";
        assert_eq!(cell(&daemon, name, code)["stdout"], format!("{name} {name}\n"));
    }
    thread::spawn(move || {
        let mut stream = origin.accept().unwrap().0;
        assert!(stream.read(&mut [0; 4096]).unwrap() > 0);
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi").unwrap();
    });
    let fetch =
        format!("import urllib.request; urllib.request.urlopen('http://localhost:{port}').read()");
    assert_eq!(cell(&daemon, "red", &fetch)["value"], "b'hi'");
}

#[test]
fn labels_a_lifetime_and_a_suspension_are_kept() {
    let mut daemon = rig!(EmbeddedRecycle).home().serve();
    let session = daemon.session("default");
    session.eval("x = 1");
    let update = |suspended, labels| {
        let (suspended, lifetime) = (Some(suspended), Some(10 * PATIENCE));
        let update =
            |id| api::UpdateSession { id, suspended, lifetime, labels, only_extend: false };
        session.call(update, b"").unwrap().0
    };
    let before = update(true, vec![("a".into(), Some("b".into()))]);
    daemon.kill(Signal::SIGKILL);
    daemon.restart();
    let info = || session.call(|id| api::GetSession { id }, b"").unwrap().0;
    eventually("it is frozen again", || info().is_paused);
    assert_eq!((info().labels, info().ends_at), (before.labels, before.ends_at));
    assert!(session.try_run("x", None).unwrap_err().message.contains("suspended"));
    update(false, Vec::new());
    assert_eq!(session.eval("x"), "1");
}

fn a_branch_is_kept_and_can_be_forked_again_but_a_snapshot_is_gone(rig: &Rig) {
    let mut daemon = rig.home().serve();
    let parent = daemon.session("default");
    parent.eval("x = 1");
    let name = || "saved".to_owned();
    let save = |id| api::CreateSnapshot { id, name: name(), ..api::CreateSnapshot::default() };
    let restore = || parent.call(|id| api::Restore { id, name: name() }, b"");
    let fork = |id: &str| {
        let fork = |_| api::Fork { id: id.into(), ..api::Fork::default() };
        parent.call(fork, b"").unwrap().0.session_ids.remove(0)
    };
    let eval = |id: &str, code: &str| {
        let (session, code) = (Some(id.into()), code.into());
        parent.call(|_| api::Cell { session, code, ..api::Cell::default() }, b"").unwrap().0.value
    };
    parent.call(save, b"").unwrap();
    restore().unwrap();
    let branch = fork(&parent.id);
    eval(&branch, "x += 1");
    daemon.kill(Signal::SIGKILL);
    daemon.restart();

    let info = parent.call(|_| api::GetSession { id: branch.clone() }, b"").unwrap().0;
    assert_eq!(info.execution_count, 2);
    assert_eq!(eval(&fork(&branch), "x").as_deref(), Some("2"));
    assert_eq!(parent.eval("x"), "1");
    assert_eq!(restore().unwrap_err().kind, FailureKind::NotFound);
    parent.call(save, b"").unwrap();
    restore().unwrap();
    assert_eq!(parent.eval("x"), "1");
}

#[test]
fn a_lost_keeper_is_replaced_and_without_one_the_sessions_end() {
    let mut daemon = rig!(Unprivileged).home().serve();
    let session = daemon.session("default");
    let pid = interpreter(&session);
    eventually("the keeper is up", || keeper(&daemon).is_some());
    let first = keeper(&daemon).unwrap();
    host::signal(first, Signal::SIGKILL);
    eventually("there is another", || keeper(&daemon).is_some_and(|it| it != first));
    let second = keeper(&daemon).unwrap();
    daemon.kill(Signal::SIGKILL);
    daemon.restart();
    assert_eq!(interpreter(&session), pid);

    daemon.kill(Signal::SIGKILL);
    host::signal(second, Signal::SIGKILL);
    eventually("the session ends", || !host::is_alive(pid));
    daemon.restart();
    assert_eq!(session.try_run("1", None).unwrap_err().kind, FailureKind::Expired);
}

#[test]
fn only_the_daemons_user_reaches_waiting_sessions_and_stop_ends_them() {
    let mut daemon = rig!(EmbeddedRecycle).home().serve();
    let session = daemon.session("default");
    let (pid, folder) = (interpreter(&session), own_folder(&daemon));
    let socket = folder.join("keeper.sock");
    assert_eq!(
        session.eval(&format!("import os; os.path.exists('{}')", folder.display())),
        "False"
    );
    daemon.kill(Signal::SIGKILL);

    if nix::unistd::Uid::effective().is_root() {
        let list = r#"
import socket, sys
keeper = socket.socket(socket.AF_UNIX)
try:
    keeper.connect(sys.argv[1])
    keeper.sendall(b'\6\0\0\0"list"')
    print(b"held" in keeper.recv(4096))
except OSError:
    print(False)
"#;
        let is_answered = |user| {
            let mut python = daemon.program("/usr/bin/python3");
            Exited::of(python.uid(user).args(["-c", list]).arg(&socket), b"").ok() == "True\n"
        };
        assert!(is_answered(0) && !is_answered(65_534));
        // The keeper does not rely on the modes alone.
        let mut chmod = daemon.program("chmod");
        Exited::of(chmod.args(["-R", "a+rwX"]).arg(daemon.state_dir()), b"").ok();
        assert!(!is_answered(65_534));
    }

    daemon.cli(["stop"]).ok();
    assert!(!host::is_alive(pid));
    daemon.restart();
    assert_eq!(session.try_run("1", None).unwrap_err().kind, FailureKind::NotFound);
}

#[test]
fn the_repl_goes_on_after_a_restart_and_its_session_still_ends_with_it() {
    let home = rig!(EmbeddedRecycle).home();
    let mut repl = home.command();
    repl.args(["repl", "--profile", "default"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut repl = repl.spawn().unwrap();
    let (mut typed, mut shown) =
        (repl.stdin.take().unwrap(), BufReader::new(repl.stdout.take().unwrap()).lines());
    let count = || home.cli(["sessions", "--json"]).stdout.matches("\"default\"").count();
    // A piped statement runs once the next has begun.
    typed.write_all(b"x = 41\nx\nx + 1\n").unwrap();
    assert_eq!(shown.next().unwrap().unwrap(), "41");
    let daemon = || home.cli(["status", "--json"]).json()["pid"].clone();
    let before = daemon();
    home.cli(["restart"]).ok();
    assert_ne!(daemon(), before);
    assert_eq!(count(), 1);
    typed.write_all(b"x + 2\n").unwrap();
    drop(typed);
    assert_eq!(shown.map(Result::unwrap).collect::<Vec<_>>(), ["42", "43"]);
    assert!(repl.wait().unwrap().success());
    eventually("its session ends", || count() == 0);
}

#[test]
fn a_generated_key_outlasts_a_restart_until_the_settings_have_one() {
    let home = rig!(EmbeddedRecycle).home().config("");
    let printed = home.write("printed", "");
    let script = format!(r#"exec "$0" "$@" --generate-key > '{}'"#, printed.display());
    let daemon = home.try_serve_under(&["sh", "-c", &script]).unwrap();
    let line = fs::read_to_string(printed).unwrap();
    let key = line.trim().strip_prefix("EMBERD_API_KEY=").unwrap();
    for (settings, status) in [("", 200), ("keys.red.key = 'red'", 401)] {
        daemon.write("test.toml", settings);
        daemon.cli(["restart"]).ok();
        assert_eq!(daemon.http().key(key).get("/api/v1/sessions").status, status);
    }
}
