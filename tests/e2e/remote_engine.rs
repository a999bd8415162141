//! An engine that cannot see the daemon's files. `scripts/with-remote-engine` runs the other tests so.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, fs};

use emberd_proto::Script;
use emberd_testkit::engine::docker;
use emberd_testkit::host::Signal;
use emberd_testkit::{Daemon, Home, Rig, eventually, host, in_modes};

use crate::certificates::{Authority, Pair};
use crate::environments::{home, publish, version};
use crate::forks::{restore, snapshot};

in_modes!([docker = DockerRecycle, docker_never = DockerNever]:
    runs_sessions_and_packages_work_and_leave_only_the_packages,
);
in_modes!([docker_never = DockerNever]: a_restore_takes_a_packages_programs_off_the_path);
in_modes!([docker = DockerRecycle]:
    it_is_recognised_over_tls_and_holds_no_log,
    what_needs_the_daemons_host_is_refused,
);

fn volumes(home: &Home) -> Vec<String> {
    let label = format!("label=emberd.socket={}", home.socket().display());
    docker(["volume", "ls", "--quiet", "--filter", &label]).ok().lines().map(Into::into).collect()
}

/// The names in a folder of the daemon's volume.
fn copies(daemon: &Daemon, folder: &str) -> usize {
    let root = docker(["volume", "inspect", "--format={{.Mountpoint}}", &volumes(daemon)[0]]);
    fs::read_dir(format!("{}/{folder}", root.ok().trim())).map_or(0, Iterator::count)
}

fn runs_sessions_and_packages_work_and_leave_only_the_packages(rig: &Rig) {
    let home = home(rig).set("EMBERD_REMOTE_ENGINE", "true");
    for release in ["alpha-1.0", "alpha-2.0", "beta-1.0"] {
        publish(&home, release, "", &[]);
    }
    let mut daemon = home.config("[profiles.based]\npackages = ['beta']").serve();
    let bytes: Vec<u8> = (0..=255).cycle().take(3 << 20).collect();
    let compare = "print(open('a', 'rb').read() == bytes(range(256)) * (3 << 12))";
    assert_eq!(daemon.run(Script::new(compare).file("a", bytes)).ok(), "True\n");
    assert_eq!(version(&daemon, "alpha", "alpha==1.0").unwrap(), "1.0");

    let session = daemon.session("based");
    session.run("import beta; x = 1\n%pip install alpha==2.0");
    assert_eq!(session.eval("import alpha; x, alpha.version, beta.version"), "(1, '2.0', '1.0')");
    let forge = "import glob, os\n\
        [name for name in glob.glob('/proc/1/fd/*') + [alpha.__file__] if os.access(name, os.W_OK)]";
    assert_eq!(session.eval(forge), "[]");
    assert_eq!(session.sh("echo $((6 * 7))"), "42\n");

    daemon.kill(Signal::SIGKILL);
    eventually("no container runs", || daemon.containers().iter().all(|it| it.state != "running"));
    daemon.restart();
    assert_eq!(daemon.sessions(false), []);
    assert_eq!(version(&daemon, "alpha", "alpha==1.0").unwrap(), "1.0");
    if nix::unistd::geteuid().is_root() {
        // Under `never`, the one in the pool has a folder.
        eventually("used copies go", || {
            copies(&daemon, "own") == usize::from(!rig.mode.recycles())
        });
    }
    daemon.kill(Signal::SIGTERM);
    assert_eq!(daemon.containers(), []);
}

fn a_restore_takes_a_packages_programs_off_the_path(rig: &Rig) {
    let home = home(rig).set("EMBERD_REMOTE_ENGINE", "true");
    publish(&home, "alpha-1.0", "", &[]);
    let daemon = home.serve();
    let session = daemon.session("default");
    session.run("%pip install \"none ; python_version < '3'\"").ok();
    snapshot(&session, "no-programs").unwrap();
    session.run("%pip install alpha").ok();
    assert_eq!(session.sh("alpha"), "1.0\n");
    restore(&session, "no-programs").unwrap();
    // The C library's search gives up at a link that loops.
    assert_eq!(session.sh("command -v alpha || env echo gone"), "gone\n");
}

fn it_is_recognised_over_tls_and_holds_no_log(rig: &Rig) {
    let home = rig.home();
    let authority = Authority::new(&home, "ca");
    let (Pair { certificate, key }, client) =
        (authority.issue("localhost"), authority.issue("client"));
    home.write("cert.pem", client.certificate);
    home.write("key.pem", client.key);
    let engine = env::var("DOCKER_HOST").unwrap_or("unix:///var/run/docker.sock".into());
    let mut relay = Command::new(host::python());
    relay.args(["-c", include_str!("engine_relay.py"), engine.trim_start_matches("unix://")]);
    relay.args([&home.write("server.pem", certificate + &key), &authority.file]);
    let mut relay =
        relay.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let port = BufReader::new(relay.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let folder = home.folder().to_owned();
    let at = |home: Home, host: &str| {
        let home = home.set("DOCKER_TLS_VERIFY", "1").set("DOCKER_CERT_PATH", &folder);
        home.set("DOCKER_HOST", format!("tcp://{host}:{port}"))
    };
    let misnamed = at(rig.home(), "127.0.0.1").try_serve().unwrap_err();
    assert!(misnamed.stderr.contains("not valid for name"), "{misnamed}");

    let state = home.state_dir().to_str().unwrap().to_owned();
    let hide = "mkdir \"$0\" && mount -t tmpfs -o mode=700 none \"$0\" && exec \"$@\"";
    let hidden = ["unshare", "--map-root-user", "--mount", "sh", "-c", hide, &state];
    let mut daemon = at(home, "localhost").try_serve_under(&hidden).unwrap();
    assert_eq!(daemon.run("print(1)").ok(), "1\n");
    assert!(daemon.log().contains("the engine is remote"), "{}", daemon.log());
    let container = &daemon.containers()[0].id;
    assert_eq!(
        docker(["inspect", "--format={{.HostConfig.LogConfig.Type}}", container]).ok(),
        "none\n"
    );
    assert_eq!(volumes(&daemon).len(), 1);
    daemon.kill(Signal::SIGTERM);
    assert_eq!((daemon.containers().len(), volumes(&daemon).len()), (0, 0));
    relay.wait().unwrap();
}

fn what_needs_the_daemons_host_is_refused(rig: &Rig) {
    for (toml, expected) in [
        ("[profiles.a]\nfolders = 'data:/data'", "the profile a has `folders`"),
        ("[profiles.a]\nworkspace = 'disk'", "the profile a has `workspace = \"disk\"`"),
        ("reuse = 'share'", "makes cgroups on its host"),
    ] {
        let home = rig.home().unset("EMBERD_REUSE").set("EMBERD_REMOTE_ENGINE", "true");
        home.write("data/file", "");
        let refusal = home.config(toml).try_serve().unwrap_err();
        assert!(refusal.stderr.contains(expected), "{refusal}");
    }
}
