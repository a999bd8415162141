//! Secrets, against HTTPS servers that each test starts on the host's loopback.

use std::path::Path;
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use emberd_proto::Script;
use emberd_testkit::host::Signal;
use emberd_testkit::{Daemon, Exited, Home, PATIENCE, Rig, in_modes, rig};
use serde_json::Value;

use super::network::test_packages;
use crate::certificates::{Authority, Servers};

in_modes!(
    [docker = DockerRecycle, docker_never = DockerNever, embedded = EmbeddedRecycle]:
    pythons_clients_work_unchanged_and_never_see_the_value
);

/// A part of it that no encoding for a URL or for JSON changes.
const CORE: &str = "Real0Value0Of0The0Token";
const VALUE: &str = "Real0Value0Of0The0Token/+=";

const PRELUDE: &str = r#"
import http.client, json, os, subprocess, sys, urllib.error, urllib.request
ports, token = json.loads(sys.argv[1]), os.environ["TOKEN"]
good = f"https://localhost:{ports['good']}"
def get(url, method=None, **headers):
    request = urllib.request.Request(url, headers={"X-Token": token, **headers}, method=method)
    try:
        return urllib.request.urlopen(request)
    except urllib.error.HTTPError as response:
        return response
"#;

const CLIENTS: &str = r#"
sys.path.append("/packages")
import httpx, requests
big = bytes(range(256)) * 8192
for client in requests.Session(), httpx.Client():
    assert client.get(good + "/bearer", headers={"Authorization": f"Bearer {token}"}).text == "hello"
    assert client.get(good + "/close", headers={"X-Token": token}).text == "<" + "*" * 26 + ">"
    assert client.post(good + "/basic", auth=("me", token), data=big).content == big
    assert client.head(good + "/head").headers["Content-Length"] == "5"
echo = get(good + "/echo", Authorization=f"Bearer {token}")
print(echo.status, echo.reason, echo.headers, echo.read().decode())
print(get(good + "/away").url, get(good + "/gzip").read())
print(os.environ, open("/proc/self/environ").read(), open(os.environ["SSL_CERT_FILE"]).read().count("KEY-"))
"#;

const REFUSALS: &str = r#"
for name in "misnamed", "expired", "untrusted":
    try:
        get(f"https://localhost:{ports[name]}/")
    except urllib.error.URLError as error:
        print(str(error).partition("invalid peer certificate: ")[2][:19])
print(get(f"http://localhost:{ports['plain']}/").read().decode(), end="")
print(get(good + "/", "TRACE").status, get(good + "/", Upgrade="websocket").status)
print(get(good + "/", **{f"X-{number}": token for number in range(20)}).read().decode(), end="")
get(good + "/site?" + token, Host="elsewhere.test", Narrow=os.environ["NARROW"], Wide=os.environ["NARROW"])
try:
    get(good + "/short").read()
except http.client.IncompleteRead:
    print("cut short")
events = get(good + "/events")
print(events.readline(), get(good + "/next").status, events.readline())
"#;

const PROGRAMS: &str = r#"
subprocess.run(shell=True, check=True, args=f"""set -e
curl --silent --fail --header "Authorization: Bearer $TOKEN" {good}/bearer
curl --silent --fail --user "me:$TOKEN" {good}/basic
git clone --quiet "https://me:$TOKEN@localhost:{ports['good']}/git" clone 2>/dev/null
cd clone
git -c user.name=me -c user.email=me@example.test commit --quiet --allow-empty --message pushed
git push --quiet origin HEAD:refs/heads/new
""")
"#;

struct Scene {
    daemon: Daemon,
    servers: Servers,
}

impl Scene {
    fn new(home: Home) -> Self {
        let authority = Authority::new(&home, "authority");
        let servers = Servers::start(&home, &authority);
        let named = servers.ports.iter().filter(|(name, _)| *name != "other");
        let hosts: Vec<_> = named.map(|(_, port)| format!("localhost:{port}")).collect();
        home.write("narrow", "\u{feff}narrow-value\r\n");
        let config = format!(
            "[profiles.net]\nnetwork = ['127.0.0.1:{}']\nfolders = ['{}:/packages']\n\
             [profiles.net.secrets.TOKEN]\nfrom_env = 'REAL_TOKEN'\nhosts = {hosts:?}\n\
             [profiles.net.secrets.NARROW]\nfrom_file = 'narrow'\nhosts = 'localhost'\nheaders = 'Narrow'",
            servers.ports["other"],
            test_packages().display(),
        );
        let home = home.config(&config).set("EMBERD_CA_FILE", &authority.file);
        let home = home
            .set("REAL_TOKEN", VALUE)
            .set("EMBERD_LOG", "trace")
            .set("EMBERD_AUDIT_CODE", "full");
        Self { daemon: home.serve(), servers }
    }

    fn script(&self, code: &str) -> Script {
        let ports = serde_json::to_string(&self.servers.ports).unwrap();
        Script::new([PRELUDE, code].concat()).args([ports]).profile("net").timeout(PATIENCE)
    }

    /// A header of each request that `good` has had for a path that starts so.
    fn sent(&self, path: &str, header: &str) -> Vec<Value> {
        let mut requests = self.servers.heard_by("good");
        requests.retain(|request| request["path"].as_str().unwrap().starts_with(path));
        requests.into_iter().map(|mut request| request["headers"][header].take()).collect()
    }
}

fn basic() -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("me:{VALUE}")))
}

#[track_caller]
fn assert_hidden(text: &str) {
    let in_base64 = [0, 1, 2].map(|skipped| BASE64_STANDARD.encode(&CORE[skipped..][..18]));
    for form in in_base64.into_iter().chain([CORE.into(), CORE.to_uppercase()]) {
        assert!(!text.contains(&form), "{form} is in {text}");
    }
}

fn pythons_clients_work_unchanged_and_never_see_the_value(rig: &Rig) {
    let scene = Scene::new(rig.home());
    let seen = scene.daemon.run(scene.script(CLIENTS)).ok().to_owned();
    assert_eq!(scene.sent("/bearer", "authorization"), vec![format!("Bearer {VALUE}"); 2]);
    assert_eq!(scene.sent("/basic", "authorization"), vec![basic(); 2]);
    assert_eq!(scene.sent("/echo", "x-token"), [VALUE]);
    assert_hidden(&seen);
    for expected in ["401 Unauthorized", "X-Echo: ****", "Bearer ****", "compressed its answer"] {
        assert!(seen.contains(expected), "{expected} is not in {seen}");
    }
    assert!(seen.ends_with(" 0\n"), "the bundle has a key");

    let [redirected] = &scene.servers.heard_by("other")[..] else { panic!("it was not followed") };
    assert!(redirected["headers"]["x-token"].as_str().unwrap().starts_with("emberd_secret_TOKEN_"));
    assert_hidden(&redirected.to_string());
    let told = [["config", "--serve"], ["status", "--json"]]
        .map(|it| scene.daemon.cli(it).ok().to_owned());
    assert_hidden(
        &(told.concat() + &scene.daemon.log() + &Value::from(scene.daemon.audit()).to_string()),
    );
}

#[test]
fn it_goes_only_in_headers_over_tls_to_a_host_that_proves_its_name() {
    // The newest Python is the strictest about certificates.
    let python = Path::new(&env::var_os("TEST_PYTHONS").unwrap()).join("3.14/bin/python3");
    let home = rig!(EmbeddedRecycle).home();
    let scene = Scene::new(if python.exists() { home.set("EMBERD_PYTHON", python) } else { home });
    let expected = "certificate not val\ncertificate expired\nUnknownIssuer (set \n\
        emberd: the secret TOKEN is sent only to an https:// URL\n501 501\n\
        emberd: over 16 headers have a placeholder\ncut short\nb'one\\n' 200 b'two\\n'\n";
    assert_eq!(scene.daemon.run(scene.script(REFUSALS)).ok(), expected);
    for name in ["misnamed", "expired", "untrusted", "plain"] {
        assert_eq!(scene.servers.heard_by(name).len(), 0, "{name}");
    }
    let sent =
        |header| scene.sent("/site?emberd_secret_TOKEN_", header)[0].as_str().unwrap().to_owned();
    assert_eq!(sent("host"), format!("localhost:{}", scene.servers.ports["good"]));
    assert_eq!(sent("narrow"), "narrow-value");
    assert!(sent("wide").starts_with("emberd_secret_NARROW_"));
    assert_hidden(&scene.daemon.log());
}

#[test]
fn curl_and_git_work_unchanged() {
    let scene = Scene::new(rig!(EmbeddedRecycle).home());
    let git =
        |args: &[&str]| Exited::of(scene.daemon.program("git").args(args), b"").ok().to_owned();
    git(&["init", "--quiet", "--bare", "servers/git"]);
    assert_eq!(scene.daemon.run(scene.script(PROGRAMS)).ok(), "hellohello");
    assert_eq!(scene.sent("/bearer", "authorization"), [format!("Bearer {VALUE}")]);
    assert_eq!(scene.sent("/basic", "authorization"), [basic()]);
    assert_eq!(scene.sent("/git/git-receive-pack", "authorization"), [basic()]);
    assert_eq!(git(&["-C", "servers/git", "log", "--format=%s", "new"]), "pushed\n");
}

#[test]
fn a_session_follows_the_file_and_outlasts_the_daemon() {
    let mut scene = Scene::new(rig!(EmbeddedRecycle).home());
    let (session, port) = (scene.daemon.session("net"), scene.servers.ports["good"]);
    session.run(
        "import os, sys; sys.path.append('/packages'); import requests; kept = requests.Session()",
    );
    let fetch = format!(
        "kept.get('https://localhost:{port}/', headers={{'Narrow': os.environ['NARROW']}}).text"
    );
    assert_eq!(session.eval(&fetch), "'hello'");
    scene.daemon.write("narrow", "rotated-value");
    assert_eq!(session.eval(&fetch), "'hello'");
    scene.daemon.kill(Signal::SIGKILL);
    scene.daemon.restart();
    assert_eq!(session.eval(&fetch), "'hello'");
    fs::remove_file(scene.daemon.folder().join("narrow")).unwrap();
    assert_eq!(session.eval(&fetch), r"'emberd: the secret NARROW cannot be read\n'");
    assert_eq!(scene.sent("/", "narrow"), ["narrow-value", "rotated-value", "rotated-value"]);
}

#[test]
fn a_mistake_in_the_settings_is_named_without_the_value() {
    for (rest, expected) in [
        ("from_env = 'UNSET'\nhosts = 'a.test'".into(), "its `from_env` variable is not set"),
        (format!("from_env = '{VALUE}'\nhosts = 'a.test'"), "expected a variable's name"),
        (format!("value = '{VALUE}'\nhosts = 'a.test'"), "needs one of `from_env` and `from_file`"),
        ("from_env = 'DOTTED'".into(), "needs the `hosts`"),
        ("from_env = 'DOTTED'\nhosts = '*'".into(), "name the hosts"),
        ("from_file = 'lines'\nhosts = 'a.test'".into(), "one line of ASCII"),
        ("from_file = 'short'\nhosts = 'a.test'".into(), "8 to 8192 characters"),
        (
            "from_file = 'a/b'\nhosts = 'a.test'\n[profiles.b]\nfolders = 'a:/a'".into(),
            "a/b holds a secret",
        ),
        (
            "from_env = 'DOTTED'\nhosts = 'a.test'\n[profiles.b]\nfolders = '.:/a'".into(),
            ".env holds a secret",
        ),
        (
            "from_file = 'a/up/sound'\nhosts = 'a.test'\n[profiles.b]\nfolders = 'a:/a:rw'".into(),
            "sound holds a secret",
        ),
    ] {
        let home = rig!(EmbeddedRecycle)
            .home()
            .config(&format!("[profiles.a]\n[profiles.a.secrets.A]\n{rest}"));
        home.write(".env", format!("DOTTED={VALUE}"));
        home.write("lines", format!("{VALUE}\n{VALUE}"));
        home.write("short", "1234");
        home.write("a/b", VALUE);
        std::os::unix::fs::symlink("..", home.folder().join("a/up")).unwrap();
        home.write("sound", VALUE);
        let refusal = home.try_serve().unwrap_err();
        assert!(refusal.stderr.contains(expected), "{refusal}");
        assert_hidden(&refusal.stderr);
    }
}
