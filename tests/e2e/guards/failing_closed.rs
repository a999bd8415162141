//! Where something required is missing, no user code runs and the error names it.

use emberd_proto::FailureKind;
use emberd_testkit::{Daemon, Exited, Home, Rig, in_modes, on_each_runtime};
use syscalls::Sysno;

on_each_runtime!(a_preload_that_does_not_import_is_named);
in_modes!([docker = DockerRecycle]: a_missing_image_is_named, a_missing_engine_is_named);
in_modes!([embedded = EmbeddedRecycle]: forbidden_namespaces_are_named, required_cgroups_are_named);
in_modes!([unprivileged = Unprivileged]:
    a_daemon_without_cgroups_says_that_memory_has_no_hard_limit,
    a_kernel_without_seccomp_is_named,
    a_missing_interpreter_is_named,
    a_preload_that_leaves_threads_is_named,
);

/// Asserts that the daemon did not start, or refuses to run anything, for a reason with `words`.
#[track_caller]
fn assert_refuses(started: Result<Daemon, Exited>, words: &[&str]) {
    let reason = match started {
        Err(exited) => exited.failed(125).to_owned(),
        Ok(daemon) => {
            let failure = daemon.try_run("print('ran')").unwrap_err();
            assert_eq!(failure.kind, FailureKind::Unavailable, "{failure}");
            format!("{failure}\n{}", failure.hint.as_deref().unwrap_or_default())
        }
    };
    assert!(words.iter().all(|word| reason.contains(word)), "not all of {words:?} in: {reason}");
}

#[track_caller]
fn assert_serves(started: Result<Daemon, Exited>) {
    assert_eq!(started.unwrap().run("print('ran')").ok(), "ran\n");
}

fn forbidden_namespaces_are_named(rig: &Rig) {
    // The limit is that of a user namespace of the test's own. One is spent on shedding root.
    let with_namespaces = |count: u32| {
        let script = format!(
            "echo {count} > /proc/sys/user/max_user_namespaces && \
             exec unshare --map-user=1000 --map-group=1000 \"$@\""
        );
        rig.home().try_serve_under(&["unshare", "--map-root-user", "sh", "-c", &script, "sh"])
    };
    assert_refuses(with_namespaces(1), &["namespace", "max_user_namespaces"]);
    assert_serves(with_namespaces(100));
}

fn a_kernel_without_seccomp_is_named(rig: &Rig) {
    let without = |call: Sysno| {
        let home = rig.home();
        let python = home.python().to_str().unwrap().to_owned();
        let numbers = [call, Sysno::prctl].map(|call| call.id().to_string());
        let option = if call == Sysno::seccomp { libc::PR_SET_SECCOMP } else { -1 }.to_string();
        let wrapper = include_str!("without_syscall.py");
        home.try_serve_under(&[&python, "-c", wrapper, &numbers[0], &numbers[1], &option])
    };
    assert_refuses(without(Sysno::seccomp), &["seccomp"]);
    assert_serves(without(Sysno::acct));
}

fn required_cgroups_are_named(rig: &Rig) {
    // An empty folder in their place, in case this user has been given cgroups.
    let script = "mount -t tmpfs -o ro none /sys/fs/cgroup && \
                  exec unshare --map-user=1000 --map-group=1000 \"$@\"";
    let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"];
    let with_cgroups = |choice| rig.home().set("EMBERD_CGROUPS", choice).try_serve_under(&wrapper);
    assert_refuses(with_cgroups("required"), &["cgroup"]);
    let daemon = with_cgroups("auto").unwrap();
    assert_eq!(daemon.status().limits, "watchdog");
    assert_serves(Ok(daemon));
}

fn a_missing_interpreter_is_named(rig: &Rig) {
    let home = rig.home();
    let python = home.folder().join("no-such-python");
    assert_refuses(home.set("EMBERD_PYTHON", python).try_serve(), &["no-such-python"]);
}

fn a_missing_image_is_named(rig: &Rig) {
    // An id, unlike a name, sends the engine to no registry.
    let image = format!("sha256:{}", "0123".repeat(16));
    assert_refuses(rig.home().set("EMBERD_IMAGE", &image).try_serve(), &[&image]);
}

fn a_missing_engine_is_named(rig: &Rig) {
    let home = rig.home();
    let address = format!("unix://{}/no-engine.sock", home.folder().display());
    assert_refuses(home.set("DOCKER_HOST", address).try_serve(), &["no-engine.sock"]);
}

fn preloading(home: Home, module: &str) -> Result<Daemon, Exited> {
    home.config(&format!("profiles.default.preload = [{module:?}]")).try_serve()
}

fn a_preload_that_does_not_import_is_named(rig: &Rig) {
    assert_refuses(preloading(rig.home(), "no_such_module"), &["no_such_module"]);
}

fn a_preload_that_leaves_threads_is_named(rig: &Rig) {
    // No standard module starts a thread, so this is an installation with one more module.
    let with_module = |code: &str| {
        let home = rig.home();
        let prefix = home.folder().join("python");
        let mut copy = home.program("/usr/bin/python3");
        Exited::of(copy.args(["-c", COPY_PYTHON]).arg(&prefix).arg(code), b"").ok();
        preloading(home.set("EMBERD_PYTHON", prefix.join("bin/python3")), "worker")
    };
    let timer = "import threading; timer = threading.Timer(100, print); timer.daemon = True";
    assert_refuses(with_module(&format!("{timer}; timer.start()")), &["preload", "thread"]);
    assert_serves(with_module(timer));
}

const COPY_PYTHON: &str = r#"
import os, pathlib, shutil, sys
prefix, library = pathlib.Path(sys.argv[1]), pathlib.Path(os.__file__).parent
copy = prefix / library.relative_to(sys.base_prefix)
shutil.copytree(library, copy, ignore=shutil.ignore_patterns("*-packages", "test", "config-*"))
(copy / "worker.py").write_text(sys.argv[2])
(prefix / "bin").mkdir()
shutil.copy(sys.executable, prefix / "bin/python3")
"#;

fn a_daemon_without_cgroups_says_that_memory_has_no_hard_limit(rig: &Rig) {
    let daemon = rig.shared();
    assert!(daemon.cli(["status"]).ok().contains("memory has no hard limit"));
    // Otherwise the tests have turned cgroups off, which needs no warning.
    if nix::unistd::geteuid().is_root() {
        assert!(daemon.log().contains("MEMORY HAS NO HARD LIMIT"), "{}", daemon.log());
    }
}
