//! The allow-list, against web servers that each test starts on the host's loopback.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use emberd_proto::Script;
use emberd_proto::session::State;
use emberd_testkit::{Daemon, Exited, Mode, Rig, eventually, host, in_modes, on_each_runtime};

use crate::probe::probe;

// Where the container is the sandbox, the listener is made in another way.
in_modes!(
    [docker = DockerRecycle, docker_never = DockerNever, embedded = EmbeddedRecycle]:
    only_what_is_listed_is_reached_and_only_through_the_proxy
);
on_each_runtime!(common_clients_work_unchanged);

const PRELUDE: &str = r#"
import hashlib, http.client, socket, sys, urllib.request
from urllib.request import urlopen
plain, tls, unlisted = map(int, sys.argv[1:])
def proxy():
    return http.client.HTTPConnection(os.environ["http_proxy"].split("//")[1])
"#;

const CLIENTS: &str = r#"
sys.path.append("/packages")
import httpx, requests
def by_urllib(url, data=None):
    return urlopen(url, data).read()
def by(library):
    def fetch(url, data=None):
        response = library.request("POST" if data else "GET", url, data=data)
        response.raise_for_status()
        return response.content
    return fetch
big = bytes(range(256)) * 8192
for fetch in by_urllib, by(requests), by(httpx):
    for scheme, port in ("http", plain), ("https", tls):
        url = f"{scheme}://localhost:{port}"
        assert fetch(f"{url}/a?b=c") == b"hello /a?b=c"
        assert fetch(f"{url}/big") == big
        assert fetch(url, big).decode() == hashlib.sha256(big).hexdigest()
        try:
            fetch(f"{scheme}://localhost:{unlisted}/", big)
        except Exception as error:
            print(f"emberd: localhost:{unlisted} is not in this sandbox's network" in str(error))
"#;

const BOUNDARIES: &str = r#"
kept = proxy()
for url in f"localhost:{plain}/1", f"localhost:{unlisted}/2", f"127.1:{unlisted}/3", f"LocalHost.:{plain}/4":
    kept.request("GET", "http://" + url)
    response = kept.getresponse()
    print(response.status, response.read().decode().replace(str(unlisted), "N").strip())
    assert not response.will_close
kept.request("GET", f"http://localhost:{plain}/headers", headers={"Host": "other", "Proxy-Authorization": "x", "X-kept": "1"})
print(sorted(kept.getresponse().read().decode().replace(str(plain), "N").strip().splitlines()))
print(attempt(socket.socket().connect, ("127.0.0.1", plain)))
try:
    urlopen(f"http://localhost:{plain}/away")
except urllib.error.HTTPError as error:
    print(error.code)
"#;

const CROWD: &str = r#"
crowd = [proxy() for _ in range(300)]
for connection in crowd:
    connection.request("GET", f"http://localhost:{plain}/crowd", headers={"Connection": "close"})
print({connection.getresponse().read() for connection in crowd})
held = urlopen(f"http://localhost:{plain}/hold")
"#;

/// A daemon whose profile `net` may reach two of three servers.
struct Scene {
    daemon: Daemon,
    origin: Child,
    ports: Vec<String>,
}

impl Scene {
    fn new(rig: &Rig, folders: &str) -> Self {
        let home = rig.home();
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem \
            -out cert.pem -subj /CN=localhost -addext subjectAltName=DNS:localhost";
        Exited::of(
            Command::new("openssl").args(request.split(' ')).current_dir(home.folder()),
            b"",
        )
        .ok();
        let mut origin = Command::new(host::python());
        origin.args(["-c", include_str!("origin.py")]).current_dir(home.folder());
        let mut origin = origin.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(origin.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let ports: Vec<String> = line.split(' ').map(Into::into).collect();
        let [plain, tls, unlisted] = &ports[..] else { panic!("{line}") };
        let config = format!(
            "[profiles.net]\nnetwork = ['localhost:{plain}', 'localhost:{tls}']\nfolders = [{folders}]\n\
            [profiles.public]\nnetwork = ['*:{unlisted}']"
        );
        Self { daemon: home.config(&config).serve(), origin, ports }
    }

    fn script(&self, code: &str) -> Script {
        probe(&[PRELUDE, code].concat()).args(&self.ports).profile("net")
    }

    fn heard(&self) -> String {
        fs::read_to_string(self.daemon.folder().join("heard")).unwrap_or_default()
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        // Waiting closes its stdin.
        self.origin.wait().unwrap();
    }
}

/// The folder with the packages of `tests/requirements.txt`.
pub(super) fn test_packages() -> PathBuf {
    let venv = env::var_os("TEST_VENV").expect("scripts/test sets TEST_VENV");
    let code = "import sysconfig; print(sysconfig.get_path('purelib'), end='')";
    Exited::of(Command::new(Path::new(&venv).join("bin/python")).args(["-c", code]), b"")
        .ok()
        .into()
}

fn common_clients_work_unchanged(rig: &Rig) {
    let scene = Scene::new(rig, &format!("'{}:/packages'", test_packages().display()));
    let certificate = fs::read(scene.daemon.folder().join("cert.pem")).unwrap();
    let script =
        scene.script(CLIENTS).file("ca.pem", certificate).timeout(emberd_testkit::PATIENCE);
    let script = script.env("SSL_CERT_FILE", "ca.pem").env("REQUESTS_CA_BUNDLE", "ca.pem");
    assert_eq!(scene.daemon.run(script).ok(), "True\n".repeat(6));
    assert!(!scene.heard().contains("unlisted"));
}

fn only_what_is_listed_is_reached_and_only_through_the_proxy(rig: &Rig) {
    let scene = Scene::new(rig, "");
    let (daemon, unlisted) = (&scene.daemon, &scene.ports[2]);
    let expected = "200 hello /1\n\
        403 emberd: localhost:N is not in this sandbox's network allow-list\n\
        403 emberd: 127.0.0.1:N is not in this sandbox's network allow-list\n\
        200 hello /4\n\
        ['Accept-Encoding: identity', 'Host: localhost:N', 'X-kept: 1']\n\
        ECONNREFUSED\n403\n";
    assert_eq!(daemon.run(scene.script(BOUNDARIES)).ok(), expected);
    let logged = format!("localhost:{unlisted} is not in");
    eventually("the refusal is logged", || daemon.log().contains(&logged));

    let inward =
        "c = proxy(); c.request('CONNECT', f'localhost:{unlisted}'); print(c.getresponse().reason)";
    let ran = daemon.run(scene.script(inward).profile("public"));
    assert!(ran.ok().contains("is loopback, and the network allow-list does not list it"), "{ran}");
    assert_eq!(scene.heard(), "plain /1\nplain /4\nplain /headers\nplain /away\n");

    let none =
        "print('http_proxy' in os.environ, attempt(socket.socket().connect, ('127.0.0.1', 61080)))";
    assert_eq!(daemon.run(scene.script(none).profile("default")).ok(), "False ECONNREFUSED\n");

    assert_eq!(daemon.run(scene.script(CROWD)).ok(), "{b'hello /crowd'}\n");
    eventually("a connection ends with its sandbox", || scene.heard().ends_with("released\n"));

    let session = daemon.session("net");
    let url = format!("http://localhost:{}/cell", scene.ports[0]);
    let fetch = format!("import urllib.request; urllib.request.urlopen('{url}').read()");
    assert_eq!(session.eval(&fetch), "b'hello /cell'");
    assert_eq!(session.run("import os; os._exit(1)").state, State::Lost);
    if rig.mode != Mode::DockerNever {
        assert_eq!(session.eval(&fetch), "b'hello /cell'");
    }
}
