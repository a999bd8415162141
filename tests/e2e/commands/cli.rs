//! `emberd exec`, `shell`, `cp` and `forward`, and `--folder`.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Command, Stdio};

use emberd_testkit::{Exited, Rig, eventually, host, in_modes, on_each_runtime};

on_each_runtime!(
    a_project_is_copied_in_fixed_served_and_copied_out,
    a_shell_works_from_a_pipe_and_at_a_terminal,
    what_is_copied_out_stays_in_its_folder,
);
in_modes!([docker = DockerRecycle, embedded = EmbeddedRecycle, unprivileged = Unprivileged]:
    a_persons_own_folders_are_readable_and_writable);

const TEST: &str = "
import unittest, calc
class Add(unittest.TestCase):
    def test(self): self.assertEqual(calc.add(2, 3), 5)
";

fn a_project_is_copied_in_fixed_served_and_copied_out(rig: &Rig) {
    let (daemon, id) = (rig.shared(), host::unique_name());
    let exec = |args: &[&str]| {
        daemon.cli([&["exec", "--cwd", "/workspace/project", &id, "--"], args].concat())
    };
    daemon.write(format!("{id}/project/calc.py"), "def add(a, b): return a - b\n");
    daemon.write(format!("{id}/project/tests/test_calc.py"), TEST);
    let script = daemon.write(
        format!("{id}/project/check"),
        "#!/bin/sh\npython -B -m unittest discover -s tests\n",
    );
    fs::set_permissions(script, Permissions::from_mode(0o755)).unwrap();

    assert!(exec(&["true"]).failed(125).contains("--create"));
    daemon.cli(["exec", "--create", "--profile", "default", &id, "true"]).ok();
    daemon.cli(["cp", &format!("{id}/project"), &format!("{id}:/workspace")]).ok();
    assert!(exec(&["./check"]).failed(1).contains("-1 != 5"));
    exec(&["sed", "-i", "s/a - b/a + b/", "calc.py"]).ok();
    assert!(exec(&["./check"]).failed(0).ends_with("OK\n"));

    daemon.cli(["exec", "--background", &id, "cd project && python -m http.server 8000"]).ok();
    let mut forward = daemon.command();
    let mut forward = forward
        .args(["forward", &id, "0:8000"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let address = BufReader::new(forward.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let fetch = || {
        Exited::of(
            Command::new("curl").args([
                "-s",
                "--noproxy",
                "*",
                &format!("http://{address}/calc.py"),
            ]),
            b"",
        )
    };
    eventually("the server answers", || fetch().status.success());
    let page = fetch();
    forward.kill().and_then(|()| forward.wait()).unwrap();
    assert_eq!(page.ok(), "def add(a, b): return a + b\n");

    daemon.cli(["cp", &format!("{id}:project"), &format!("{id}/fixed")]).ok();
    daemon.cli(["cp", &format!("{id}:project/calc.py"), &id]).ok();
    let here = daemon.folder().join(&id);
    for copy in ["fixed/calc.py", "calc.py"] {
        assert_eq!(fs::read_to_string(here.join(copy)).unwrap(), page.stdout);
    }
    assert_eq!(fs::read_to_string(here.join("fixed/tests/test_calc.py")).unwrap(), TEST);
    assert_eq!(here.join("fixed/check").metadata().unwrap().mode() & 0o777, 0o755);
    daemon.http().send("DELETE", &format!("/api/v1/sessions/{id}"), b"").json();
}

/// Runs its arguments at a terminal of 33 rows, and types a line once there is a prompt.
const AT_A_TERMINAL: &str = r#"
import fcntl, os, pty, struct, sys, termios
pid, terminal = pty.fork()
if pid == 0:
    fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", 33, 99, 0, 0))
    os.execv(sys.argv[1], sys.argv[1:])
def until(text, seen=b""):
    while text not in seen: seen += os.read(terminal, 999)
until(b"$ ")
# One job, since bash mishandles a Ctrl-C that comes between two.
os.write(terminal, b"sh -c 'stty size; exec sleep 80'\r"), until(b"33 99")
os.write(terminal, b"\x03"), until(b"$ ")
os.write(terminal, b"exit 6\r")
sys.exit(os.waitpid(pid, 0)[1] >> 8)
"#;

fn a_shell_works_from_a_pipe_and_at_a_terminal(rig: &Rig) {
    let (daemon, session) = (rig.shared(), rig.shared().session("default"));
    let piped = Exited::of(
        daemon.command().args(["shell", &session.id]),
        b"cd /tmp\npwd | tee kept\nexit 4\n",
    );
    assert_eq!((piped.code(), &*piped.stdout), (4, "/tmp\n"));
    assert_eq!(
        Exited::of(daemon.command().args(["exec", &session.id, "cat /tmp/kept -"]), b"in").ok(),
        "/tmp\nin"
    );
    daemon.cli(["exec", "--timeout", "0.1", &session.id, "sleep", "9"]).failed(124);

    let mut typist = daemon.program(host::python());
    typist.args(["-c", AT_A_TERMINAL]).arg(rig.binary()).args(["shell", "--profile", "default"]);
    Exited::of(&mut typist, b"").failed(6);
}

fn what_is_copied_out_stays_in_its_folder(rig: &Rig) {
    let (daemon, session, name) =
        (rig.shared(), rig.shared().session("default"), host::unique_name());
    let canary = daemon.write(format!("{name}/canary"), "untouched");
    let (from, to) = (format!("{}:out/.", session.id), format!("{name}/copy"));
    session.sh(&format!(
        "mkdir out; cd out; echo x > file; ln -s file good; ln -s .. up; ln -s {} far",
        canary.display()
    ));
    assert_eq!(daemon.cli(["cp", &from, &to]).failed(0).matches("left out").count(), 2);

    // A link that is already there leads nothing out either.
    let copy = daemon.folder().join(&to);
    std::os::unix::fs::symlink("..", copy.join("up")).unwrap();
    std::os::unix::fs::symlink(&canary, copy.join("far")).unwrap();
    session.sh("cd out; rm up far; mkdir up; echo harm | tee far up/canary");
    daemon.cli(["cp", &from, &to]);
    assert_eq!(fs::read_to_string(canary).unwrap(), "untouched");
    assert_eq!(fs::read_to_string(copy.join("good")).unwrap(), "x\n");
}

fn a_persons_own_folders_are_readable_and_writable(rig: &Rig) {
    let home = rig.home();
    let owner = home.folder().metadata().unwrap().uid();
    for name in ["private/in.csv", "results/old"] {
        let file = home.write(name, "a,b");
        for (path, mode) in [(&*file, 0o600), (file.parent().unwrap(), 0o700)] {
            std::os::unix::fs::chown(path, Some(owner), None).unwrap();
            fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        }
    }
    let code = "import os\nopen('/host/results/new', 'w').write(open('/host/private/in.csv').read())\nos.access('/host/private', os.W_OK)\n";
    let args = ["repl", "--profile", "default", "--folder", "private", "--folder", "results:rw"];
    assert_eq!(Exited::of(home.command().args(args), code.as_bytes()).ok(), "3\nFalse\n");
    let made = home.folder().join("results/new");
    assert_eq!(
        (fs::read_to_string(&made).unwrap(), made.metadata().unwrap().uid()),
        ("a,b".into(), owner)
    );
    assert!(home.cli(["repl", "--folder", "absent"]).failed(125).contains("--folder absent"));

    let is_socket = |entry: fs::DirEntry| entry.path().extension().is_some_and(|it| it == "sock");
    eventually("its daemon exits", || {
        !home.socket().with_file_name("").read_dir().unwrap().flatten().any(is_socket)
    });
}
